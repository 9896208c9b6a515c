package oncehttp

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/http"
	"reflect"
	"slices"
	"time"

	"github.com/onceward/onceward"
)

const defaultBodyLimit = 10 << 20

// Options configures [Middleware] and [StatusHandler]. Only Scope is required.
type Options struct {
	// Scope names the caller that a request's key belongs to. It must be a
	// stable, authenticated identity such as an account ID, and not a token
	// that gets refreshed. An empty result refuses the request. Use
	// [SharedScope] if all callers may see each other's responses.
	Scope func(*http.Request) string

	// FormerScope is the Scope that this one replaces, for as long as its records
	// are live. A request whose key has a record there gets that record. It may
	// return "" for none. Default: there is no former scope.
	FormerScope func(*http.Request) string

	// SecretScope says that Scope is made from a secret, such as the digest of an API
	// key, and SecretFormerScope says so of FormerScope. An encrypted store then has
	// "keyed:" and a keyed digest in its place, against which nobody can test guesses.
	// Records from before are still found. To turn either off is to change that scope.
	// Default: scopes are stored as they are, and stay readable.
	SecretScope, SecretFormerScope bool

	// Profile is the wire dialect. Default: [DefaultProfile], with the store's
	// own retention.
	Profile Profile

	// Kind names the work, and so picks its reconciler. Default: "".
	Kind string

	// RequireKey refuses guarded requests that bring no key. Default: they
	// reach the handler unguarded, or get a derived key if the profile says so.
	RequireKey bool

	// TTL is how long a settled request is replayed. Default: the profile's.
	TTL time.Duration

	// ReferenceTTL is how long a late retry gets 410 rather than a second run.
	// Default: no longer than TTL.
	ReferenceTTL time.Duration

	// Wait is how long a duplicate waits for the running request before it is
	// refused as in progress. Default: the profile's.
	Wait time.Duration

	// Timeout ends the handler's context. Default: the store's WorkTimeout.
	Timeout time.Duration

	// FingerprintHeaders are request headers that must also match on a retry.
	// Default: only host name, method, path, query, media type and body count.
	FingerprintHeaders []string

	// IgnoreHost lets a retry go to another host name, where several name one
	// service. Default: that is a mismatch, since it may be another site.
	IgnoreHost bool

	// JSONRules names members of JSON bodies to ignore, and defaults for absent
	// ones. Default: every member counts.
	JSONRules onceward.JSONRules

	// Policy decides what a response does to its record, in place of the
	// profile's table, to which it can defer by returning zero. It must not
	// modify the response, whose body is missing if it was too large to store.
	// Default: the table alone.
	Policy func(*http.Request, onceward.Response) Outcome

	// MarksNoReturn declares that handlers call MarkNoReturn on their claim
	// before any effect, so that a 5xx, panic or crash before that call lets
	// the retry run. Default: those leave the outcome unknown.
	MarksNoReturn bool

	// Transactional declares that handlers have no effect but through [Commit] or
	// their claim's CompleteTx. The commit is then the point of no return: after any
	// failure or crash the retry runs or is replayed. No response is streamed, and
	// one that the store cannot record becomes a 503. Default: off.
	Transactional bool

	// Reconciler is for packages whose transactions are in another database, such as oncesql,
	// which sets it. It declares that handlers have no effect but through [CommitIn], and is
	// each request's onceward.Request.Reconciler. No response is streamed. Default: none.
	Reconciler string

	// InSteps declares that every effect of a handler is inside an [onceward.Step] on the
	// claim from [ClaimFrom]. After a 5xx, a panic or a crash between steps, the retry
	// then resumes. While a step is unknown no response is stored, and the client gets
	// [CodeOutcomeUnknown] in place of any but a 5xx. Default: off.
	InSteps bool

	// Input picks what a [Resumer] needs to finish the request without its client, such as
	// the caller and the body. It is stored in the clear until the request has its outcome.
	// It must not modify body, which has any gzip or deflate removed, and is nil if that is
	// over 10 MiB. An empty result leaves the request to its client, and one over
	// [onceward.MaxInputBytes] gets 413. It needs a Kind, and excludes BindRandomKeys. Default: none.
	Input func(r *http.Request, body []byte) []byte

	// Notes picks what is written with the reservation, for a reconciler or an
	// operator to read. Notes are stored in the clear, so leave secrets out. It
	// must not modify body, which is as it was sent, or nil if that is over 10 MiB.
	// It may read r.Body, which has all of it. A request whose notes are past the
	// store's limits gets 413. Default: nothing of the request is stored.
	Notes func(r *http.Request, body []byte) map[string]string

	// MaxRequestBytes limits the body of a guarded request. Default: 1 GiB, and
	// never more than there can be room for.
	MaxRequestBytes int

	// MaxResponseBytes limits the response body that is kept for replay; the
	// store's limit of the same name applies too. A larger one is sent in full,
	// and its retry gets 410. Default: 10 MiB.
	MaxResponseBytes int

	// MaxBufferedBytes caps the memory that requests, responses and replays take
	// together. A quarter is kept for small ones, and a request that finds no
	// room gets 503. Default: 256 MiB, shared by all guards that set none.
	MaxBufferedBytes int64

	// TempDir is the folder where bodies over 256 KiB wait, in private files,
	// which are encrypted if the store has keys.
	// Default: [os.TempDir], or /var/tmp if TMPDIR is unset and /tmp is in memory.
	TempDir string

	// MaxTempBytes caps the size of those files together: a request that would
	// exceed it, or nearly fill their volume, gets 503. Default: 4 GiB, or 256 MiB
	// if the folder is in memory, shared by all guards that set none.
	MaxTempBytes int64

	// BindRandomKeys is for a Scope that is made from a credential, and so changes
	// when a token is refreshed. A request under a plainly random key, such as a
	// UUID, is then refused if another scope has sent the same request under that
	// key. It costs a small second record for each such key. Default: off.
	BindRandomKeys bool

	// Logger is told why the store failed a request. Default: [slog.Default].
	Logger *slog.Logger
}

// SharedScope is an [Options.Scope] that puts every caller in the one scope
// "shared". Whoever knows a key and its request can then read the response.
func SharedScope(*http.Request) string { return "shared" }

// checked returns o with its defaults filled in, sharing nothing that the
// caller could edit later.
func (o Options) checked() (Options, error) {
	if o.Scope == nil {
		return o, invalid("Options.Scope is nil: name the caller of each request, or use SharedScope")
	}
	for name, value := range map[string]int64{
		"TTL": int64(o.TTL), "ReferenceTTL": int64(o.ReferenceTTL), "Wait": int64(o.Wait), "Timeout": int64(o.Timeout),
		"MaxRequestBytes": int64(o.MaxRequestBytes), "MaxResponseBytes": int64(o.MaxResponseBytes), "MaxBufferedBytes": o.MaxBufferedBytes,
		"MaxTempBytes": o.MaxTempBytes,
	} {
		if value < 0 {
			return o, invalid("Options.%s is negative: use zero for the default", name)
		}
	}
	if err := validate(onceward.Request{Kind: o.Kind}); err != nil {
		return o, fmt.Errorf("Options.Kind: %w", err)
	}
	if o.InSteps && o.Transactional {
		return o, invalid("Options.InSteps and Transactional contradict each other: keep InSteps, under which Commit works too")
	}
	if o.Reconciler != "" && (o.InSteps || o.Transactional || o.MarksNoReturn || o.Input != nil) {
		return o, invalid("the only effect of these handlers is a transaction in another database: leave out Options.Transactional, " +
			"MarksNoReturn, InSteps and Input, or use oncehttp.Middleware with InSteps and make that transaction a step")
	}
	if o.Input != nil && o.Kind == "" {
		return o, invalid("Options.Input needs a Kind, under which the store finds its resumer")
	}
	if o.Input != nil && o.BindRandomKeys {
		return o, invalid("Options.Input needs a stable Scope in place of BindRandomKeys, which a resumer cannot check")
	}
	if reflect.ValueOf(o.Profile).IsZero() {
		o.Profile = DefaultProfile()
		o.Profile.TTL = 0 // a profile that nobody chose must not shorten the store's retention
	}
	var err error
	if o.Profile, err = o.Profile.checked(); err != nil {
		return o, err
	}
	if o.FingerprintHeaders, err = headerNames("Options.FingerprintHeaders", o.FingerprintHeaders); err != nil {
		return o, err
	}
	if slices.Contains(o.FingerprintHeaders, AgeHeader) {
		return o, invalid("Options.FingerprintHeaders: %s changes with each retry, so leave it out", AgeHeader)
	}
	// The order in which they were listed must not change a fingerprint.
	slices.Sort(o.FingerprintHeaders)
	o.FingerprintHeaders = slices.Compact(o.FingerprintHeaders)

	o.MarksNoReturn = o.MarksNoReturn || o.Transactional
	o.TTL = cmp.Or(o.TTL, o.Profile.TTL)
	o.Wait = cmp.Or(o.Wait, o.Profile.Wait)
	o.RequireKey = o.RequireKey || o.Profile.RequireKey
	o.MaxResponseBytes = cmp.Or(o.MaxResponseBytes, defaultBodyLimit)
	o.Logger = cmp.Or(o.Logger, slog.Default())
	return o, nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", onceward.ErrInvalid, fmt.Sprintf(format, args...))
}

// validate checks the fields of a request that are set, before the rest are known.
func validate(req onceward.Request) error {
	req.Scope, req.Key, req.Fingerprint = "scope", "key", onceward.NoFingerprint
	return req.Validate()
}
