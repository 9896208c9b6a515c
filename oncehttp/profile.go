package oncehttp

import (
	"cmp"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"
)

const (
	maxKeyLength  = 255
	defaultMaxTTL = 30 * 24 * time.Hour
)

// A Profile is a wire dialect: where the key comes from, what it is scoped by,
// and how each outcome is spelled. It is plain data. To make your own, take one
// from a function such as [DefaultProfile] or [Stripe] and change its fields.
type Profile struct {
	// Name is what [ProfileByName] finds it by. It has no other effect.
	Name string

	// Methods are the guarded methods, in any letter case. Default: POST, PUT,
	// PATCH and DELETE.
	Methods []string
	// Routes are the guarded paths; the first match wins. Default: all paths.
	Routes []Route

	// KeyHeaders are the request headers that carry the key; the first one
	// present wins. If none is, the usual ones count, such as Idempotency-Key and
	// X-Idempotency-Key. A profile needs KeyHeaders, KeyMember or DeriveKey.
	KeyHeaders []string
	// KeyMember is a JSON Pointer, such as "/requestId", to the string or number
	// in the body that is the key when no header gave one. It leads through
	// objects and arrays, or names a form's field, and finds a name in another letter
	// case if there is none as written. Default: none.
	KeyMember string
	// DeriveKey makes the request's fingerprint the key when it brings none.
	// That also swallows a second, intended, identical request. Default: off.
	DeriveKey bool
	// RequireKey refuses a guarded request that brings no key, as
	// [Options.RequireKey] does. Default: off.
	RequireKey bool
	// MaxKeyLength is the longest key in characters. Default and maximum: 255.
	MaxKeyLength int
	// KeyAlphabet lists the characters of a valid key. Default: all but control
	// characters.
	KeyAlphabet string
	// EchoKey repeats the key's header in the response. Default: off.
	EchoKey bool
	// FoldUUIDs takes a key that is a UUID for the same in any letter case. Default:
	// letter case counts.
	FoldUUIDs bool
	// AcceptedHeader is set on every answer to a request that has a key. A refusal's own
	// Header can overrule it. Default: nothing.
	AcceptedHeader http.Header

	// FirstSentHeader is the request header with the date of the first attempt, as in
	// OASIS Repeatable Requests. It and the profile's key must come together, and a request
	// that has it and would not be guarded gets [CodeNotRepeatable]. Default: none.
	FirstSentHeader string

	// ScopeMethod and ScopePath add the request's method and path to the
	// caller's scope. Default: off.
	ScopeMethod, ScopePath bool
	// ScopePattern is a run of segments, such as "/ledgers/{id}", to look for in
	// the path. What its wildcards match is added to the scope. Default: none.
	ScopePattern string
	// ScopeHeaders are request headers that name the account which a caller acts
	// for. Those that a request has are added to the scope. Default: none.
	ScopeHeaders []string

	// TTL is the retention. Default: the store's.
	TTL time.Duration
	// TTLHeader lets a client choose the retention, in whole seconds. A value
	// that is not a number or is below 1 is ignored. Default: none.
	TTLHeader string
	// MaxTTL caps what a client may choose. Default: 30 days.
	MaxTTL time.Duration

	// Wait is how long a duplicate waits for the running request. Default: not
	// at all.
	Wait time.Duration
	// IgnoreMismatch treats any request under a key as a retry of the first.
	// Default: another request is refused.
	IgnoreMismatch bool
	// Outcomes says what each status does to the record. The first match wins,
	// and a status with none is [Unknown]. A 4xx that would [Fail] is released if it
	// has Retry-After. Default: those of [DefaultProfile].
	Outcomes []StatusRule

	// ReplayHeader is set to "true" on a replay. Default: no marker.
	ReplayHeader string
	// AlwaysMark sets ReplayHeader to "false" on every other guarded response.
	// Default: off.
	AlwaysMark bool
	// ReplayStatus maps a stored status to the one that a replay gets. Default:
	// the same.
	ReplayStatus map[int]int
	// ReplayUnknown replays the response, usually a 500, that left a record
	// unknown, until a verdict replaces it. Default: retries are refused with
	// [CodeOutcomeUnknown].
	ReplayUnknown bool
	// ReplayUnknownHeader is added to those replays. Default: nothing.
	ReplayUnknownHeader http.Header
	// ReconcilingHeader is set last on every answer about an unknown record, if the
	// store has a reconciler that may soon know more. Default: nothing.
	ReconcilingHeader http.Header
	// UnnestedAgent is part of the User-Agent of a client that retries no error in
	// [FormatNested]. While a reconciler may know more, it gets [CodeOutcomeUnknown]
	// without the outer "error" member. Default: no such client.
	UnnestedAgent string
	// AcknowledgeGone answers a completed record whose response is not kept with an
	// empty 2xx, and a failed one with [CodeRequestFailed]. Default: [CodeResponseGone].
	AcknowledgeGone bool

	// Format is the shape of a refusal's body. Default: [FormatProblem].
	Format Format
	// Refusals respells refusals. Default: each has its [Code] and usual status.
	Refusals map[Code]Refusal
	// LockedCode is the code in the body when a lock-only route is taken. Default:
	// that of [CodeInProgress].
	LockedCode string
}

// A Route is a kind of path that a [Profile] guards.
type Route struct {
	// Pattern is matched against the end of the path, in any letter case. A
	// segment in braces matches any one segment: "/transactions/{id}/revert".
	Pattern string
	// Lock, if set, makes the route lock-only: one request at a time runs for
	// each scope and value of the wildcards, in any letter case. The rest are refused
	// as in progress, and nothing is kept. Routes with the same Lock exclude each other.
	// If the work may outlive its request, as after a timeout or a crash, the lock holds
	// for five more minutes.
	Lock string
}

// A StatusRule gives the statuses From to To, inclusive, an outcome.
type StatusRule struct {
	From, To int
	Outcome  Outcome
}

func (p *Profile) outcome(status int) Outcome {
	for _, rule := range p.Outcomes {
		if rule.From <= status && status <= rule.To {
			return rule.Outcome
		}
	}
	return Unknown
}

// clientTTL returns the retention that the client chose, or zero.
func (p *Profile) clientTTL(h http.Header) time.Duration {
	if p.TTLHeader == "" {
		return 0
	}
	// ParseInt gives zero for what is no number, and saturates on overflow.
	seconds, _ := strconv.ParseInt(strings.TrimSpace(h.Get(p.TTLHeader)), 10, 64)
	if seconds > int64(p.MaxTTL/time.Second) {
		return p.MaxTTL
	}
	return time.Duration(max(seconds, 0)) * time.Second
}

// checked returns a deep copy of p with its defaults filled in.
func (p Profile) checked() (Profile, error) {
	switch {
	case len(p.KeyHeaders) == 0 && p.KeyMember == "" && !p.DeriveKey:
		return p, invalid("the profile has no KeyHeaders, KeyMember or DeriveKey: start from DefaultProfile and change its fields")
	case !jsontext.Pointer(p.KeyMember).IsValid():
		return p, invalid(`Profile.KeyMember %q is not a JSON Pointer such as "/requestId"`, p.KeyMember)
	case p.MaxKeyLength < 0 || p.MaxKeyLength > maxKeyLength:
		return p, invalid("Profile.MaxKeyLength is %d: use 1 to %d", p.MaxKeyLength, maxKeyLength)
	case p.TTL < 0 || p.MaxTTL < 0 || p.Wait < 0:
		return p, invalid("Profile.TTL, MaxTTL and Wait must not be negative")
	case p.Format > FormatFlat:
		return p, invalid("Profile.Format %d is not a Format", p.Format)
	case p.AlwaysMark && p.ReplayHeader == "":
		return p, invalid("Profile.AlwaysMark needs a ReplayHeader")
	case p.ScopePattern != "" && !validPattern(p.ScopePattern):
		return p, invalid(`Profile.ScopePattern %q is not a pattern such as "/ledgers/{id}"`, p.ScopePattern)
	}
	for _, name := range []string{p.TTLHeader, p.ReplayHeader, p.FirstSentHeader} {
		if name != "" && !token.MatchString(name) {
			return p, invalid("the profile's %q is not a header name", name)
		}
	}
	var err error
	if p.KeyHeaders, err = headerNames("Profile.KeyHeaders", p.KeyHeaders); err != nil {
		return p, err
	}
	if p.ScopeHeaders, err = headerNames("Profile.ScopeHeaders", p.ScopeHeaders); err != nil {
		return p, err
	}
	p.TTLHeader, p.ReplayHeader = http.CanonicalHeaderKey(p.TTLHeader), http.CanonicalHeaderKey(p.ReplayHeader)
	p.FirstSentHeader, p.AcceptedHeader = http.CanonicalHeaderKey(p.FirstSentHeader), p.AcceptedHeader.Clone()
	p.MaxKeyLength = cmp.Or(p.MaxKeyLength, maxKeyLength)
	p.MaxTTL = cmp.Or(p.MaxTTL, defaultMaxTTL)
	if len(p.Methods) == 0 {
		p.Methods = DefaultProfile().Methods
	}
	if len(p.Outcomes) == 0 {
		p.Outcomes = DefaultProfile().Outcomes
	}

	p.Methods, p.Routes, p.Outcomes = slices.Clone(p.Methods), slices.Clone(p.Routes), slices.Clone(p.Outcomes)
	p.ReplayStatus, p.Refusals = maps.Clone(p.ReplayStatus), maps.Clone(p.Refusals)
	p.ReplayUnknownHeader, p.ReconcilingHeader = p.ReplayUnknownHeader.Clone(), p.ReconcilingHeader.Clone()
	for i, method := range p.Methods {
		if !token.MatchString(method) {
			return p, invalid("Profile.Methods: %q is not a method", method)
		}
		p.Methods[i] = strings.ToUpper(method)
	}
	for _, route := range p.Routes {
		if !validPattern(route.Pattern) {
			return p, invalid(`Profile.Routes: %q is not a pattern such as "/orders/{id}/pay"`, route.Pattern)
		}
	}
	for _, rule := range p.Outcomes {
		if rule.From > rule.To || rule.Outcome < Complete || rule.Outcome > Unknown {
			return p, invalid("Profile.Outcomes: the rule for %d to %d needs From <= To and an Outcome", rule.From, rule.To)
		}
	}
	for from, to := range p.ReplayStatus {
		if !finalStatus(to) {
			return p, invalid("Profile.ReplayStatus maps %d to %d, which is not a final status", from, to)
		}
	}
	for code, refusal := range p.Refusals {
		if refusal.Status != 0 && (refusal.Status < 400 || refusal.Status > 599) {
			return p, invalid("Profile.Refusals: %s has status %d: use 400 to 599", code, refusal.Status)
		}
		refusal.Header = refusal.Header.Clone()
		p.Refusals[code] = refusal
	}
	return p, nil
}

// token matches a header name or a method.
var token = regexp.MustCompile("^[A-Za-z0-9!#$%&'*+.^_`|~-]+$")

// headerNames returns a canonical copy of names.
func headerNames(field string, names []string) ([]string, error) {
	canonical := make([]string, len(names))
	for i, name := range names {
		if !token.MatchString(name) {
			return nil, invalid("%s: %q is not a header name", field, name)
		}
		canonical[i] = http.CanonicalHeaderKey(name)
	}
	return canonical, nil
}
