package proxy

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/onceward/onceward/oncehttp"
)

// The headers that pass between the proxy and the upstream, and never between
// either of them and a client.
const (
	operationHeader = "Onceward-Operation-Id"
	attemptHeader   = "Onceward-Attempt"

	outcomeHeader = "Onceward-Outcome"
	causeHeader   = "Onceward-Cause"
	omitHeader    = "Onceward-Omit-Response"
	// verdictHeader is not outcomeHeader, because a service that marks every 503
	// as having done nothing would mark those of its reconcile endpoint too.
	verdictHeader = "Onceward-Verdict"
)

var privateHeaders = []string{operationHeader, attemptHeader, outcomeHeader, causeHeader, omitHeader, verdictHeader}

// removePrivate deletes our headers in any spelling. CGI, WSGI and PHP give
// Onceward_Operation.ID the same variable as Onceward-Operation-Id.
func removePrivate(h http.Header) {
	const prefix = "onceward"
	maps.DeleteFunc(h, func(name string, _ []string) bool {
		if len(name) < len(prefix) || !strings.EqualFold(name[:len(prefix)], prefix) {
			return false
		}
		return slices.ContainsFunc(privateHeaders, func(private string) bool { return letters(private) == letters(name) })
	})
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
