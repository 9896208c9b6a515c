package oncehttp

import (
	"net/http"
	"strings"
	"time"
)

const day = 24 * time.Hour

// Profiles returns a fresh copy of every built-in profile.
func Profiles() []Profile {
	return []Profile{
		DefaultProfile(), Stripe(), Midaz(), Matcher(), TED(),
		PixIndirect(), PixDirect(), Reporter(), Tracer(), Webhook(), Repeatable(),
	}
}

// ProfileByName returns the built-in profile of that name, in any letter case.
func ProfileByName(name string) (Profile, error) {
	var names []string
	for _, p := range Profiles() {
		if strings.EqualFold(p.Name, strings.TrimSpace(name)) {
			return p, nil
		}
		names = append(names, p.Name)
	}
	return Profile{}, invalid("no profile is named %q: use one of %s", name, strings.Join(names, ", "))
}

// DefaultProfile follows the IETF Idempotency-Key draft.
func DefaultProfile() Profile {
	return Profile{
		Name:         "default",
		Methods:      []string{http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete},
		KeyHeaders:   []string{"Idempotency-Key"},
		MaxKeyLength: maxKeyLength,
		TTL:          day,
		MaxTTL:       defaultMaxTTL,
		ReplayHeader: "Idempotent-Replayed",
		Outcomes: []StatusRule{
			{200, 399, Complete},
			{401, 401, Discard},
			{403, 403, Discard},
			{407, 407, Discard},
			{408, 408, Release},
			{421, 421, Release},
			{425, 425, Release},
			{429, 429, Release},
			{400, 499, Fail},
		},
		Refusals: map[Code]Refusal{},
	}
}

// Stripe is the dialect of Stripe's SDKs. Duplicates wait, because few of those
// clients retry a 409 for long enough.
func Stripe() Profile {
	retry := func(value string) http.Header { return http.Header{"Stripe-Should-Retry": {value}} }
	const badRequest, conflict = "invalid_request_error", "idempotency_error"
	p := DefaultProfile()
	p.Name = "stripe"
	p.EchoKey = true
	p.ScopeHeaders = []string{"Stripe-Account", "Stripe-Context"}
	p.Wait = 30 * time.Second
	p.ReplayUnknown, p.ReplayUnknownHeader = true, retry("false")
	p.ReconcilingHeader = retry("true")
	p.UnnestedAgent = "GoBindings" // stripe-go ignores that header on any error that it can parse
	// Stripe keeps no result for parameters that fail validation.
	p.Outcomes = append([]StatusRule{{400, 400, Discard}}, p.Outcomes...)
	p.Format = FormatNested
	p.Refusals = map[Code]Refusal{
		CodeKeyMissing:       {Type: badRequest},
		CodeKeyInvalid:       {Type: badRequest},
		CodeAgeInvalid:       {Type: badRequest},
		CodeScopeMissing:     {Type: badRequest},
		CodeBodyUnreadable:   {Type: badRequest},
		CodeKeyNotFound:      {Type: badRequest},
		CodeRequestTooLarge:  {Type: badRequest},
		CodeRequestFailed:    {Type: badRequest},
		CodeRequestMismatch:  {Type: conflict, Status: http.StatusBadRequest},
		CodeInProgress:       {Type: conflict, Code: "idempotency_key_in_use", Header: retry("true")},
		CodeOutcomeUnknown:   {Header: retry("false")},
		CodeResponseGone:     {Header: retry("false")},
		CodeTooOld:           {Type: conflict, Header: retry("false")},
		CodeUnfinished:       {Header: retry("true")},
		CodeStoreUnavailable: {Header: retry("true")},
		CodeServerBusy:       {Header: retry("true")},
	}
	return p
}

// Midaz is the dialect of Lerian's Midaz ledger. It guards only the routes that
// create transactions: elsewhere its derived keys would swallow the third of
// the edits A, B, A.
func Midaz() Profile {
	p := DefaultProfile()
	p.Name = "midaz"
	p.Methods = []string{http.MethodPost}
	p.Routes = []Route{
		{Pattern: "/transactions/json"},
		{Pattern: "/transactions/dsl"},
		{Pattern: "/transactions/inflow"},
		{Pattern: "/transactions/outflow"},
		{Pattern: "/transactions/annotation"},
		{Pattern: "/transactions/block"},
		{Pattern: "/transactions/unblock"},
		{Pattern: "/transactions/{id}/revert"},
		{Pattern: "/transactions/{id}/commit", Lock: "transaction"},
		{Pattern: "/transactions/{id}/cancel", Lock: "transaction"},
	}
	p.KeyHeaders, p.DeriveKey = []string{"X-Idempotency"}, true
	p.ScopePattern = "/organizations/{id}/ledgers/{id}"
	p.TTL, p.TTLHeader = 300*time.Second, "X-TTL"
	p.IgnoreMismatch = true
	p.Outcomes = []StatusRule{{200, 399, Complete}, {400, 499, Discard}}
	p.ReplayHeader, p.AlwaysMark = lerianReplayHeader, true
	p.Format = FormatFlat
	p.Refusals[CodeInProgress] = Refusal{Code: "0084"}
	p.LockedCode = "0486"
	// Midaz's Go SDK takes every 409 to mean that the transaction exists.
	p.Refusals[CodeOutcomeUnknown] = Refusal{Status: http.StatusServiceUnavailable}
	return p
}

// Matcher is the dialect of Lerian's Matcher.
func Matcher() Profile {
	p := lerian("matcher", "X-Idempotency-Key", "Idempotency-Key")
	p.Methods = []string{http.MethodPost, http.MethodPut, http.MethodPatch}
	p.MaxKeyLength = 128
	p.KeyAlphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789:_-"
	p.ScopeMethod, p.ScopePath = true, true
	p.TTL = 7 * day
	p.Outcomes = []StatusRule{{200, 399, Complete}, {400, 499, Discard}}
	p.Refusals[CodeInProgress] = Refusal{Code: "MTCH-0018"}
	return p
}

// TED is the dialect of Lerian's TED service.
func TED() Profile { return lerian("ted", "X-Idempotency-Key") }

// PixIndirect is the dialect of Lerian's indirect Pix service. Make the account
// the caller's scope.
func PixIndirect() Profile {
	p := lerian("pix-indirect", "X-Idempotency")
	p.TTLHeader = "X-TTL"
	return p
}

// PixDirect is the dialect of Lerian's direct Pix service, which does not mark
// replays.
func PixDirect() Profile {
	p := DefaultProfile()
	p.Name, p.ReplayHeader = "pix-direct", ""
	return p
}

// Reporter is the dialect of Lerian's Reporter.
func Reporter() Profile {
	p := lerian("reporter", "X-Idempotency")
	p.Refusals[CodeInProgress] = Refusal{Code: "TPL-0039"}
	return p
}

// Tracer is the dialect of Lerian's Tracer: the key is the body's requestId,
// and a 201 replays as 200.
func Tracer() Profile {
	p := DefaultProfile()
	p.Name = "tracer"
	p.KeyHeaders, p.KeyMember = nil, "/requestId"
	p.ReplayHeader, p.ReplayStatus = "", map[int]int{http.StatusCreated: http.StatusOK}
	return p
}

// Webhook deduplicates deliveries by their Standard Webhooks ID. For another
// sender, set KeyHeaders or KeyMember. Choosing it states that a handler which
// answers anything but 2xx has stopped and may run again, so check signatures
// and apply timeouts outside the middleware. A gateway's 502 or 504 says no such
// thing, and leaves the delivery unknown.
func Webhook() Profile {
	p := DefaultProfile()
	p.Name = "webhook"
	p.KeyHeaders, p.RequireKey = []string{"webhook-id"}, true
	p.ScopePath = true
	p.TTL = 7 * day
	p.IgnoreMismatch = true
	p.Outcomes = []StatusRule{{200, 299, Complete}}
	for _, status := range gatewayStatuses {
		p.Outcomes = append(p.Outcomes, StatusRule{status, status, Unknown})
	}
	p.Outcomes = append(p.Outcomes, StatusRule{300, 999, Release})
	p.AcknowledgeGone = true // a sender disables an endpoint that answers 410
	return p
}

// Repeatable follows OASIS Repeatable Requests 1.0, which Azure's SDKs speak. A request says
// when it was first sent, so a retry that comes after the retention is refused and does not run.
func Repeatable() Profile {
	result := func(value string) http.Header { return http.Header{"Repeatability-Result": {value}} }
	p := DefaultProfile()
	p.Name = "repeatable"
	p.KeyHeaders, p.FoldUUIDs = []string{"Repeatability-Request-ID"}, true
	p.FirstSentHeader = "Repeatability-First-Sent"
	p.AcceptedHeader = result("accepted")
	p.Wait = 30 * time.Second
	p.Format = FormatNested
	p.Refusals = map[Code]Refusal{
		CodeRequestMismatch: {Status: http.StatusBadRequest, Header: result("rejected")},
		// Not all of Azure's SDKs retry a 409, and some take it to mean that the resource exists.
		CodeInProgress:     {Status: http.StatusServiceUnavailable},
		CodeOutcomeUnknown: {Status: http.StatusServiceUnavailable},
	}
	for _, code := range []Code{
		CodeKeyMissing, CodeKeyInvalid, CodeAgeInvalid, CodeScopeMissing, CodeBodyUnreadable,
		CodeTooOld, CodeRequestTooLarge, CodeNotRepeatable,
	} {
		p.Refusals[code] = Refusal{Header: result("rejected")}
	}
	return p
}

const lerianReplayHeader = "X-Idempotency-Replayed"

func lerian(name string, keyHeaders ...string) Profile {
	p := DefaultProfile()
	p.Name, p.KeyHeaders, p.ReplayHeader = name, keyHeaders, lerianReplayHeader
	return p
}
