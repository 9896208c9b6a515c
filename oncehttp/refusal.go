package oncehttp

import (
	"cmp"
	"encoding/json"
	"net/http"
	"strconv"
)

// A Code names a reason for answering a request without the handler's response.
type Code string

// The refusals, with the status that each has unless a profile changes it.
const (
	CodeKeyMissing       Code = "key_missing"       // 400: no key where one is required
	CodeKeyInvalid       Code = "key_invalid"       // 400: blank, malformed, too long, or two different keys
	CodeAgeInvalid       Code = "age_invalid"       // 400: a malformed age or date; 412: a date in the future
	CodeScopeMissing     Code = "scope_missing"     // 400: the request has no usable scope
	CodeBodyUnreadable   Code = "body_unreadable"   // 400: the body broke off
	CodeKeyNotFound      Code = "key_not_found"     // 404: the status handler has no such record
	CodeInProgress       Code = "in_progress"       // 409: the first request is still running
	CodeOutcomeUnknown   Code = "outcome_unknown"   // 409: held until there is a verdict
	CodeResponseGone     Code = "response_gone"     // 410: it ran, but its response is not kept
	CodeTooOld           Code = "request_too_old"   // 412: no record, and older than the retention
	CodeRequestTooLarge  Code = "request_too_large" // 413: the body is over the limit
	CodeRequestMismatch  Code = "request_mismatch"  // 422: another request used this key
	CodeRequestFailed    Code = "request_failed"    // 422: a verdict failed it and gave no response
	CodeNotRepeatable    Code = "not_repeatable"    // 501: it demands a safe retry, and is not guarded
	CodeStoreUnavailable Code = "store_unavailable" // 503: the store cannot reserve
	CodeServerBusy       Code = "server_busy"       // 503: out of room or time, before any effect
	CodeUnfinished       Code = "unfinished"        // 503: stopped between steps, and a retry goes on
)

var usualRefusals = map[Code]struct {
	status     int
	retryAfter string
	detail     string
}{
	CodeKeyMissing:       {400, "", "This request needs an idempotency key."},
	CodeKeyInvalid:       {400, "", "The idempotency key is not valid."},
	CodeAgeInvalid:       {400, "", "The request's age is not valid."},
	CodeScopeMissing:     {400, "", "The request does not say whose idempotency key this is. Send it with the caller's identity."},
	CodeBodyUnreadable:   {400, "", "The request body could not be read, so nothing was done. Send it again with the same key."},
	CodeKeyNotFound:      {404, "", "Nothing is recorded under this key. Its request never arrived, was turned away, or has expired."},
	CodeInProgress:       {409, "1", "An earlier request is still being processed. Retry later, and keep the same key."},
	CodeOutcomeUnknown:   {409, "10", "The request was interrupted and may have taken effect. Keep the key and retry later: a new key could repeat the effect."},
	CodeResponseGone:     {410, "", "This request has already been processed, but its response is not kept. Do not send it again under a new key."},
	CodeTooOld:           {412, "", "This request is older than its key is remembered, so it was not processed. An earlier attempt may have been: look its effect up before using a new key."},
	CodeRequestTooLarge:  {413, "", "The request body is too large."},
	CodeRequestMismatch:  {422, "", "This key was used for a different request. Repeat that request, or use a new key for a new one."},
	CodeRequestFailed:    {422, "", "This request failed for good. Use a new key to try again."},
	CodeNotRepeatable:    {501, "", "This request cannot be made repeatable here, so it was not processed."},
	CodeUnfinished:       {503, "1", "The request was stopped before its end, and part of it may have taken effect. Retry with the same key to finish it."},
	CodeStoreUnavailable: {503, "1", "The request could not be recorded, so it was not processed. Retry with the same key."},
	CodeServerBusy:       {503, "1", "The server is holding too many requests, so this one was not processed. Retry with the same key."},
}

// A Format is the shape of a refusal's JSON body.
type Format uint8

const (
	// FormatProblem is application/problem+json: {"title","status","detail","code"}.
	FormatProblem Format = iota
	// FormatNested is {"error":{"type","code","message"}}.
	FormatNested
	// FormatFlat is {"code","title","message"}.
	FormatFlat
)

// A Refusal is how a [Profile] spells one [Code]. Zero fields keep the default.
type Refusal struct {
	// Status replaces the code's usual status.
	Status int
	// Code replaces the code in the body.
	Code string
	// Type is the error's type in [FormatNested]. Default: "api_error".
	Type string
	// Header is set on the response.
	Header http.Header
}

// A problem is one refusal on its way to the client. Only code is required.
type problem struct {
	code   Code
	status int
	detail string
	// spelled replaces the code in the body, and header is set after the profile's.
	spelled string
	header  http.Header
	// unnested leaves out the outer member of FormatNested.
	unnested bool

	// What is left of a response that is gone.
	firstStatus int
	location    string
}

// refusalBody has the members of every Format.
type refusalBody struct {
	Error       *refusalBody `json:"error,omitempty"`
	Type        string       `json:"type,omitempty"`
	Code        string       `json:"code,omitempty"`
	Title       string       `json:"title,omitempty"`
	Status      int          `json:"status,omitempty"`
	Detail      string       `json:"detail,omitempty"`
	Message     string       `json:"message,omitempty"`
	FirstStatus int          `json:"original_status,omitempty"`
	Location    string       `json:"location,omitempty"`
}

func (p *Profile) spelling(code Code) Refusal {
	r := p.Refusals[code]
	r.Status = cmp.Or(r.Status, usualRefusals[code].status, http.StatusInternalServerError)
	r.Code = cmp.Or(r.Code, string(code))
	r.Type = cmp.Or(r.Type, "api_error")
	return r
}

// Refuse writes an error response in the profile's shape. The code may be one
// of the caller's own. A zero status or empty detail is the code's usual one.
// In a guarded handler it is a response like any other, so use [SetOutcome] to
// say what it means for the record.
func (p Profile) Refuse(w http.ResponseWriter, code Code, status int, detail string) {
	p.refuse(w, &problem{code: code, status: status, detail: detail})
}

func (p *Profile) refuse(w http.ResponseWriter, pr *problem) {
	spelling, usual := p.spelling(pr.code), usualRefusals[pr.code]
	status, detail := cmp.Or(pr.status, spelling.Status), cmp.Or(pr.detail, usual.detail)
	body := &refusalBody{Code: cmp.Or(pr.spelled, spelling.Code), FirstStatus: pr.firstStatus, Location: pr.location}
	contentType := "application/json"
	switch p.Format {
	case FormatNested:
		body.Type, body.Message = spelling.Type, detail
		if !pr.unnested {
			body = &refusalBody{Error: body}
		}
	case FormatFlat:
		body.Title, body.Message = http.StatusText(status), detail
	default:
		body.Title, body.Status, body.Detail = http.StatusText(status), status, detail
		contentType = "application/problem+json"
	}

	text, _ := json.Marshal(body) // strings and numbers always encode
	text = append(text, '\n')

	h := w.Header()
	// With a length, a refusal is whole as soon as it is flushed.
	h.Set("Content-Length", strconv.Itoa(len(text)))
	h.Set("Content-Type", contentType)
	h.Set("Cache-Control", "no-store")
	if usual.retryAfter != "" {
		h.Set("Retry-After", usual.retryAfter)
	}
	if pr.location != "" {
		h.Set("Location", pr.location)
	}
	setHeaders(h, spelling.Header)
	setHeaders(h, pr.header)
	w.WriteHeader(status)
	_, _ = w.Write(text) // fails only if the client has gone
}

// recognize is the client's side of refuse. It returns which of this package's
// refusals a response is, or "" if it is none of them.
func (p *Profile) recognize(status int, body []byte) Code {
	var got refusalBody
	if status < 400 {
		return ""
	}
	// A member of an unexpected type is skipped, and the rest still decode.
	_ = json.Unmarshal(body, &got)
	if p.Format == FormatNested && got.Error != nil {
		got = *got.Error
	}
	for code := range usualRefusals {
		if got.Code == p.spelling(code).Code {
			return code
		}
	}
	if p.LockedCode != "" && got.Code == p.LockedCode {
		return CodeInProgress
	}
	// Servers that nest their errors may tell a mismatch by its type alone.
	if mismatch := p.Refusals[CodeRequestMismatch]; mismatch.Type != "" && got.Type == mismatch.Type && status == mismatch.Status {
		return CodeRequestMismatch
	}
	return ""
}
