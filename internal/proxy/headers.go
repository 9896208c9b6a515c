package proxy

import (
	"fmt"
	"maps"
	"net/http"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"

	"github.com/onceward/onceward/internal/httpmsg"
	"github.com/onceward/onceward/oncehttp"
)

// The headers that pass between the proxy and the services behind it, and never
// between any of them and a client.
const (
	operationHeader = "Onceward-Operation-Id"
	attemptHeader   = "Onceward-Attempt"

	outcomeHeader = "Onceward-Outcome"
	causeHeader   = "Onceward-Cause"
	omitHeader    = "Onceward-Omit-Response"
	// verdictHeader is not outcomeHeader, because a service that marks every 503
	// as having done nothing would mark those of its reconcile endpoint too.
	verdictHeader = "Onceward-Verdict"
	certainHeader = "Onceward-Certain"
	// withoutIDHeader says that a look-up did not rely on the operation ID.
	withoutIDHeader = "Onceward-Without-Id"
	// repeatHeader says that the work is safe to repeat, and not that it did not happen.
	repeatHeader = "Onceward-May-Have-Happened"

	scopeHeader = "Onceward-Scope"
)

var privateHeaders = []string{
	operationHeader, attemptHeader, outcomeHeader, causeHeader, omitHeader, scopeHeader,
	verdictHeader, certainHeader, withoutIDHeader, repeatHeader,
}

// removePrivate deletes our headers in any spelling.
func removePrivate(h http.Header) { removeSpellings(h, "onceward", privateHeaders) }

// removeSpellings deletes the named headers, which all start with prefix, however
// they are punctuated. CGI, WSGI and PHP give Onceward_Operation.ID the same variable
// as Onceward-Operation-Id.
func removeSpellings(h http.Header, prefix string, names []string) {
	maps.DeleteFunc(h, func(name string, _ []string) bool {
		if len(name) < len(prefix) || !strings.EqualFold(name[:len(prefix)], prefix) {
			return false
		}
		return slices.ContainsFunc(names, func(unwanted string) bool { return letters(unwanted) == letters(name) })
	})
}

// removeHopByHop deletes the headers that concern one connection only.
func removeHopByHop(h http.Header) {
	listed := http.Header{"Connection": h["Connection"]} // which is itself deleted on the way
	maps.DeleteFunc(h, func(name string, _ []string) bool { return httpmsg.HopByHop(listed, name) })
}

// setForwarded says where a request came from. What a gateway in front has said
// stands, or the upstream would take a request that came over TLS for one that did not.
func setForwarded(r *httputil.ProxyRequest) {
	r.Out.Header["X-Forwarded-For"] = r.In.Header["X-Forwarded-For"]
	r.SetXForwarded()
	for _, name := range [...]string{"Forwarded", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values := r.In.Header[name]; values != nil {
			r.Out.Header[name] = values
		}
	}
}

func letters(name string) string {
	return strings.Map(func(r rune) rune {
		if r < 'a' || r > 'z' {
			return -1
		}
		return r
	}, strings.ToLower(name))
}

// outcomes are named for the states that they lead to, as the CLI spells those.
var outcomes = map[string]oncehttp.Outcome{
	"completed": oncehttp.Complete,
	"failed":    oncehttp.Fail,
	"retryable": oncehttp.Release,
	"discard":   oncehttp.Discard,
	"unknown":   oncehttp.Unknown,
}

// outcomeIn reads the outcome that a header names, or zero if there is no such
// header. One that is unclear is Unknown, with an error.
func outcomeIn(h http.Header, name string) (outcome oncehttp.Outcome, err error) {
	for _, value := range h[name] {
		next := outcomes[strings.ToLower(strings.Trim(value, `" `))]
		if next == 0 || (outcome != 0 && next != outcome) {
			return oncehttp.Unknown, fmt.Errorf("%s is %.100q; send one of completed, failed, retryable, discard and unknown",
				name, strings.Join(h[name], ", "))
		}
		outcome = next
	}
	return outcome, nil
}

// omitsResponse reports whether a response asks to be kept off the disk. It takes
// any spelling of yes, since a secret is at stake.
func omitsResponse(h http.Header) bool {
	value := h.Get(omitHeader)
	omit, err := strconv.ParseBool(value)
	return value != "" && (omit || err != nil)
}
