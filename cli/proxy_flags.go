package cli

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/proxy"
	"github.com/onceward/onceward/oncehttp"
)

// proxyFlags is the proxy's command line. A flag that needs no checking writes
// straight into Config or store, and finish fills in the rest.
type proxyFlags struct {
	proxy.Config
	store  onceward.Options
	keying proxy.Keying

	listen, monitor, upstream, reconcileURL string
	authURL, scopeHeader, scopeCredential   string
	formerCredential                        string
	profile, keyHeader, keyMember           string
	tlsCert, tlsKey                         string
	noteHeaders, noteMembers                []string
	sharedScope                             bool
	wait, lease                             time.Duration
	maxBody, maxRequest, maxResponse        int64
}

func (f *proxyFlags) add(cmd *cobra.Command) {
	f.Guard.Timeout, f.AuthTimeout, f.Grace = 5*time.Minute, 10*time.Second, 10*time.Second
	f.HeaderTimeout, f.BodyTimeout, f.SendTimeout = 10*time.Second, time.Minute, time.Minute
	f.Guard.MaxBufferedBytes, f.maxRequest, f.maxResponse = 256<<20, 1<<30, 10<<20
	var profiles []string
	for _, p := range oncehttp.Profiles() {
		profiles = append(profiles, p.Name)
	}

	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&f.listen, "listen", "", "serve clients on `ADDR`, such as 127.0.0.1:8080")
	flags.StringVar(&f.tlsCert, "tls-cert", "", "serve HTTPS with the certificate chain in the PEM `FILE`; a renewed one is taken up by itself")
	flags.StringVar(&f.tlsKey, "tls-key", "", "the PEM `FILE` with that certificate's private key")
	flags.StringVar(&f.upstream, "upstream", "", "the `URL` of the service, such as http://127.0.0.1:3000")
	flags.BoolVar(&f.UpstreamHost, "upstream-host", false, "send the upstream its own name as Host, and not the client's")
	flags.StringVar(&f.authURL, "auth-url", "",
		"send the headers of each guarded request to `URL`, which names the caller in Onceward-Scope or refuses")
	flags.Var(spanFlag{to: &f.AuthTimeout}, "auth-timeout", "give --auth-url `D` to answer")
	flags.StringVar(&f.scopeHeader, "scope-header", "",
		"the header `NAME` holds the caller's identity; only behind a gateway that authenticates, and sets it")
	flags.StringVar(&f.scopeCredential, "scope-credential", "",
		"the header `NAME` holds the caller's credential, of which only a digest is kept; a refreshed token is another scope, in which a retry is not replayed")
	flags.BoolVar(&f.sharedScope, "shared-scope", false, "all callers share their keys, and can read each other's responses")
	flags.StringVar(&f.formerCredential, "former-scope-credential", "",
		"after a move from --scope-credential `NAME`, also find the records that it stored")
	flags.BoolVar(&f.keying.Replace, "accept-reruns", false,
		"start although live records were stored under other scope or key flags; their retries run again")

	flags.StringVar(&f.profile, "profile", profiles[0], "the dialect's `NAME`: "+strings.Join(profiles, ", "))
	flags.StringVar(&f.keyHeader, "key-header", "", "take the key from the header `NAME`, and not from the profile's")
	flags.StringVar(&f.keyMember, "key-member", "", "take the key from the JSON or form body at `POINTER`, such as /id")
	flags.BoolVar(&f.Guard.RequireKey, "require-key", false, "refuse guarded requests that bring no key")
	flags.StringSliceVar(&f.Guard.FingerprintHeaders, "match-header", nil, "a retry must also have the same header `NAME`; may be repeated")
	flags.BoolVar(&f.Guard.IgnoreHost, "ignore-host", false, "take a retry to another host name for the same request, where several names are one service")
	flags.Var(spanFlag{to: &f.Guard.TTL}, "ttl", "replay a response for `D`, such as 90m or 7d (default: the profile's)")
	flags.Var(spanFlag{to: &f.Guard.ReferenceTTL}, "reference-ttl", "after --ttl, answer 410 rather than run again until `D` has passed")
	flags.Var(spanFlag{to: &f.Guard.Timeout}, "timeout", "give the upstream `D` for a guarded request, after which its outcome is unknown")
	flags.Var(spanFlag{to: &f.wait, orZero: true}, "wait", "a duplicate waits `D` for the first request; 0 refuses it at once (default: the profile's)")

	flags.StringVar(&f.Guard.Kind, "kind", "", "the `NAME` of this service's records; on PostgreSQL, required with --reconcile-url or --rerun-unknown")
	flags.StringSliceVar(&f.noteHeaders, "note-header", nil, "keep the request's header `NAME` on its record, in the clear; may be repeated")
	flags.StringSliceVar(&f.noteMembers, "note-member", nil, "keep the JSON or form body's value at `POINTER`, such as /amount, likewise; may be repeated")
	flags.StringVar(&f.reconcileURL, "reconcile-url", "", "ask `URL` what became of an operation whose outcome is unknown")
	flags.Var(spanFlag{to: &f.store.QuietPeriod}, "quiet-period",
		"believe \"it did not happen\" only `D` after the interruption; longer than the upstream can go on working (default: --timeout and 30s more)")
	flags.BoolVar(&f.RerunUnknown, "rerun-unknown", false, "forward the retry of an unknown outcome; only for an upstream that deduplicates by itself")

	flags.BoolVar(&f.store.Journal, "journal", f.store.Journal, "refuse to start where no journal can lie beside the file, rather than write straight to it")
	flags.BoolVar(&f.store.SingleFile, "single-file", f.store.SingleFile, "keep no journal, and write straight to the file: as durable, but slower")
	flags.BoolVar(&f.store.MustExist, "must-exist", f.store.MustExist, "do not create the store, so that a missing volume is not taken for an empty one")
	flags.Var(spanFlag{to: &f.store.LockWait}, "lock-wait", "wait `D` for another process to let go of the file, as in an upgrade")
	flags.Var(spanFlag{to: &f.lease}, "lease", "on PostgreSQL, take this replica for dead `D` after it was last heard from (default: 15s)")
	flags.Var(bytesFlag{&f.store.MaxBytes}, "max-store", "refuse new keys while the file's data takes `SIZE` (default: the store's quota)")
	flags.Var(bytesFlag{&f.maxRequest}, "max-request", "refuse a guarded request whose body is larger than `SIZE`")
	flags.Var(bytesFlag{&f.maxResponse}, "max-response", "do not keep a response larger than `SIZE`")
	flags.Var(bytesFlag{&f.maxBody}, "max-body", "set both --max-request and --max-response to `SIZE`")
	flags.Var(bytesFlag{&f.Guard.MaxBufferedBytes}, "max-buffered", "let bodies take `SIZE` of memory together")
	flags.StringVar(&f.Guard.TempDir, "temp-dir", "", "keep large bodies in private files in `DIR` (default: the system's temporary folder)")
	flags.Var(bytesFlag{&f.Guard.MaxTempBytes}, "max-temp", "answer 503 while those files take `SIZE` together (default: 4GiB)")
	flags.Var(spanFlag{to: &f.HeaderTimeout}, "header-timeout", "give a client `D` to send its headers")
	flags.Var(spanFlag{to: &f.BodyTimeout}, "body-timeout", "give a client `D` to send each 64KiB of a guarded request")
	flags.Var(spanFlag{to: &f.SendTimeout}, "send-timeout", "give a client `D` to read each 64KiB of a guarded response")
	flags.Var(spanFlag{to: &f.Grace}, "grace", "after SIGTERM, let unguarded traffic go on for `D`")

	flags.StringVar(&f.StatusPath, "status-path", "", "tell callers what became of a key at `PATH`, such as /idempotency-status")
	flags.StringVar(&f.monitor, "monitor-listen", "", "serve /metrics and /healthz on `ADDR`")

	// These fail only for a flag that does not exist.
	_ = cmd.MarkFlagRequired("listen")
	_ = cmd.MarkFlagRequired("upstream")
	_ = cmd.RegisterFlagCompletionFunc("profile", cobra.FixedCompletions(profiles, cobra.ShellCompDirectiveNoFileComp))
}

// finish checks the flags before anything is opened or created.
func (f *proxyFlags) finish(cmd *cobra.Command, db string) (err error) {
	given := cmd.Flags().Changed
	if f.store.Journal && f.store.SingleFile {
		return usagef("--journal and --single-file contradict each other; give one of them, or neither")
	}
	// An unset shell variable must not turn a feature off, or pick a random port.
	for _, name := range []string{
		"listen", "monitor-listen", "auth-url", "scope-header", "scope-credential", "former-scope-credential",
		"key-header", "key-member", "kind", "reconcile-url", "status-path", "temp-dir", "tls-cert", "tls-key",
	} {
		value := cmd.Flag(name).Value.String()
		if given(name) && strings.TrimSpace(value) == "" {
			return usagef("--%s is empty", name)
		}
		if given(name) && strings.HasSuffix(name, "listen") {
			if err := checkListen(name, value); err != nil {
				return err
			}
		}
	}
	if given("tls-cert") != given("tls-key") {
		return usagef("--tls-cert and --tls-key go together; if one file holds both, give it twice")
	}
	for _, name := range []string{"kind", "key-member", "status-path", "temp-dir", "tls-cert", "tls-key"} { // these are used as typed
		value := cmd.Flag(name).Value.String()
		if why := human.Stray(value); why != "" {
			return usagef("--%s %q %s", name, value, why)
		}
	}
	if f.Upstream, err = proxy.ParseUpstream(f.upstream); err != nil {
		return usagef("--upstream: %w", err)
	}
	if f.StatusPath != "" && (!strings.HasPrefix(f.StatusPath, "/") || strings.ContainsAny(f.StatusPath, "?#")) {
		return usagef("--status-path is not a path such as /idempotency-status")
	}
	f.store.ReadOnly = false
	f.keying.Kind, f.keying.SharedStore = f.Guard.Kind, server.MatchString(db)
	if err := f.chooseLimits(given); err != nil {
		return err
	}
	if err := f.chooseScope(); err != nil {
		return usagef("the scope: %w", err)
	}
	if err := f.chooseFormerScope(); err != nil {
		return usagef("--former-scope-credential: %w", err)
	}
	if err := f.chooseProfile(given("wait")); err != nil {
		return err
	}
	if err := f.chooseNotes(given); err != nil {
		return err
	}
	return f.chooseReconciler()
}

func checkListen(flag, address string) error {
	if _, port, _ := net.SplitHostPort(address); port == "" || strings.Contains(address, "/") {
		return usagef("--%s needs a host and a port: 127.0.0.1:8080 for this machine only, or :8080 for every interface", flag)
	}
	return nil
}

func (f *proxyFlags) chooseLimits(given func(flag string) bool) error {
	responseFlag := "max-response"
	if given("max-body") && !given("max-request") {
		f.maxRequest = f.maxBody
	}
	if given("max-body") && !given("max-response") {
		f.maxResponse, responseFlag = f.maxBody, "max-body"
	}
	if f.maxResponse > 256<<20 || given(responseFlag) && f.maxResponse > f.Guard.MaxBufferedBytes {
		return usagef("--%s is more than --max-buffered, or than the 256MiB that a record can hold; for larger uploads, give --max-request", responseFlag)
	}
	f.Guard.MaxRequestBytes = int(min(f.maxRequest, math.MaxInt))
	f.Guard.MaxResponseBytes, f.store.MaxResponseBytes = int(f.maxResponse), int(f.maxResponse)
	return nil
}

func (f *proxyFlags) chooseScope() (err error) {
	chosen := 0
	for _, given := range []bool{f.authURL != "", f.scopeHeader != "", f.scopeCredential != "", f.sharedScope} {
		if given {
			chosen++
		}
	}
	switch {
	case chosen != 1:
		return errors.New("give exactly one of --auth-url URL (your service names the caller), " +
			"--scope-header NAME (behind a gateway that authenticates), --scope-credential NAME (callers send an API key) " +
			"and --shared-scope (callers may read each other's responses)")
	case f.authURL != "":
		f.keying.Source = proxy.FromAuthURL
		if f.AuthURL, err = proxy.ParseAuthURL(f.authURL); err != nil {
			return fmt.Errorf("--auth-url: %w", err)
		}
		return nil
	case f.sharedScope:
		f.keying.Source, f.Guard.Scope = proxy.FromNothing, oncehttp.SharedScope
		return nil
	case f.scopeHeader != "":
		f.keying.Source = proxy.FromHeader
		f.Guard.Scope, err = proxy.HeaderScope(f.scopeHeader)
	default:
		f.keying.Source, f.Guard.BindRandomKeys, f.Guard.SecretScope = proxy.FromCredential, true, true
		f.Guard.Scope, err = proxy.CredentialScope(f.scopeCredential)
	}
	if err != nil {
		return err
	}
	f.keying.Header, err = proxy.HeaderName(cmp.Or(f.scopeHeader, f.scopeCredential))
	return err
}

func (f *proxyFlags) chooseFormerScope() (err error) {
	if f.formerCredential == "" {
		return nil
	}
	if f.keying.Source != proxy.FromAuthURL && f.keying.Source != proxy.FromHeader {
		return errors.New("it is for a move to --auth-url or --scope-header; give one of them")
	}
	if f.keying.FormerCredential, err = proxy.HeaderName(f.formerCredential); err != nil {
		return err
	}
	f.Guard.SecretFormerScope = true
	f.Guard.FormerScope, err = proxy.CredentialScope(f.formerCredential)
	return err
}

func (f *proxyFlags) chooseProfile(waitGiven bool) (err error) {
	p := &f.Guard.Profile
	if *p, err = oncehttp.ProfileByName(f.profile); err != nil {
		return err
	}
	builtIn := *p
	if waitGiven {
		p.Wait = f.wait
	}
	if f.keyHeader != "" || f.keyMember != "" {
		p.KeyHeaders, p.KeyMember = nil, f.keyMember
	}
	if !jsontext.Pointer(f.keyMember).IsValid() {
		return usagef("--key-member is not a JSON Pointer such as /id or /data/id")
	}
	if f.keyHeader != "" {
		p.KeyHeaders = []string{f.keyHeader}
	}
	for flag, names := range map[string][]string{"key-header": p.KeyHeaders, "match-header": f.Guard.FingerprintHeaders} {
		for i, name := range names {
			if names[i], err = proxy.HeaderName(name); err != nil {
				return usagef("--%s: %w", flag, err)
			}
			if names[i] == "Traceparent" || names[i] == "Tracestate" {
				return usagef("--%s: %s differs between a request and its retry; leave it out", flag, names[i])
			}
		}
	}
	f.keying.Flags = f.keyFlags(builtIn)
	return nil
}

// keyFlags spells, in one way, the flags that decide what a request's key is. A flag
// that only repeats the built-in profile is left out.
func (f *proxyFlags) keyFlags(builtIn oncehttp.Profile) string {
	p := &f.Guard.Profile
	words := []string{"--profile", p.Name}
	if !slices.EqualFunc(p.KeyHeaders, builtIn.KeyHeaders, strings.EqualFold) || p.KeyMember != builtIn.KeyMember {
		for _, name := range p.KeyHeaders {
			words = append(words, "--key-header", name)
		}
		if p.KeyMember != "" {
			words = append(words, "--key-member", p.KeyMember)
		}
	}
	if p.DeriveKey { // such a key is made from all that has to match
		for _, name := range slices.Compact(slices.Sorted(slices.Values(f.Guard.FingerprintHeaders))) {
			words = append(words, "--match-header", name)
		}
	}
	return strings.Join(words, " ")
}

func (f *proxyFlags) chooseNotes(given func(flag string) bool) error {
	for flag, values := range map[string][]string{"note-header": f.noteHeaders, "note-member": f.noteMembers} {
		if given(flag) && len(values) == 0 {
			return usagef("--%s is empty", flag)
		}
	}
	var notes proxy.Notes
	for _, name := range f.noteHeaders {
		if err := notes.AddHeader(name, f.scopeCredential, f.formerCredential); err != nil {
			return usagef("--note-header: %w", err)
		}
		f.Guard.Notes = notes.Pick
	}
	for _, pointer := range f.noteMembers {
		if err := notes.AddMember(pointer); err != nil {
			return usagef("--note-member: %w", err)
		}
		f.Guard.Notes = notes.Pick
	}
	return nil
}

func (f *proxyFlags) chooseReconciler() error {
	f.store.Reconcilers = map[string]onceward.Reconciler{}
	var reconciler onceward.Reconciler
	switch {
	case f.RerunUnknown && f.reconcileURL != "":
		return usagef("--rerun-unknown would never ask --reconcile-url; give one of them")
	case f.RerunUnknown:
		reconciler = onceward.Rerun
	case f.reconcileURL != "":
		endpoint, err := proxy.ParseURL(f.reconcileURL)
		if err != nil {
			return usagef("--reconcile-url: %w", err)
		}
		reconciler = proxy.Reconciler(endpoint)
	default:
		return nil
	}
	if f.keying.SharedStore && f.Guard.Kind == "" {
		return usagef("on PostgreSQL, --reconcile-url and --rerun-unknown need --kind NAME, such as --kind payments, " +
			"or they would judge other services' records too; give every proxy of one service the same name")
	}
	f.store.Reconcilers[f.Guard.Kind] = reconciler
	if !f.keying.SharedStore {
		f.store.Reconcilers[""] = reconciler // in a file, records with no kind are this service's too
	}
	return nil
}

// spanFlag is a length of time. Zero is refused unless it has a meaning, since the
// store would take it for its default, and the user for "no limit".
type spanFlag struct {
	to     *time.Duration
	orZero bool
}

func (spanFlag) Type() string { return "duration" }

func (f spanFlag) String() string {
	if *f.to == 0 {
		return ""
	}
	return f.to.String()
}

func (f spanFlag) Set(s string) (err error) {
	const longest = 50 * 365 * 24 * time.Hour // so that a few can be added up
	*f.to, err = human.ParseDuration(s)
	if errors.Is(err, human.ErrMonths) {
		return err
	}
	if err != nil || *f.to > longest || (*f.to == 0 && !f.orZero) {
		return errors.New("give a positive length of time with its unit, such as 30s, 90m or 7d, and at most 50 years")
	}
	return nil
}

// bytesFlag is a size.
type bytesFlag struct{ to *int64 }

var numberAndUnit = regexp.MustCompile(`^(\d+(?:\.\d+)?) *(?:([KMGT])(I?B)?|B)?$`)

func (bytesFlag) Type() string { return "size" }

func (f bytesFlag) String() string {
	if *f.to == 0 {
		return ""
	}
	return human.Size(*f.to)
}

func (f bytesFlag) Set(s string) error {
	if m := numberAndUnit.FindStringSubmatch(strings.ToUpper(strings.TrimSpace(s))); m != nil {
		n, _ := strconv.ParseFloat(m[1], 64) // too many digits give an infinity
		base := 1024.0
		if m[3] == "B" {
			base = 1000
		}
		if m[2] != "" {
			n *= math.Pow(base, float64(1+strings.Index("KMGT", m[2])))
		}
		if n >= 1 && n < 1<<60 {
			*f.to = int64(n)
			return nil
		}
	}
	return errors.New("give a positive size, such as 512KiB, 10MiB or 2GB")
}
