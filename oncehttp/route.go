package oncehttp

import (
	"net/http"
	"net/netip"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/onceward/onceward"
)

// requestPath returns the path that the client asked for. A prefix that was
// stripped on the way here is put back, or /v1/pay and /v2/pay would be one.
func requestPath(r *http.Request) string {
	escaped := r.URL.EscapedPath()
	if sent, _, _ := strings.Cut(r.RequestURI, "?"); strings.HasPrefix(sent, "/") && strings.HasSuffix(sent, escaped) {
		escaped = sent
	}
	return normalPath(escaped)
}

// normalPath gives every spelling of an escaped path the same escapes, and
// keeps %2F apart from a slash.
func normalPath(escaped string) string {
	segments := strings.Split(escaped, "/")
	for i, segment := range segments {
		if plain, err := url.PathUnescape(segment); err == nil {
			segments[i] = url.PathEscape(plain)
		}
	}
	return strings.Join(segments, "/")
}

var validPattern = regexp.MustCompile(`^(/(\{\w*\}|[^/{}\s]+))+/?$`).MatchString

// segmentsOf splits a path as a forgiving router would, so that a doubled or
// trailing slash does not take a request around the guard.
func segmentsOf(p string) []string {
	return strings.Split(strings.TrimPrefix(path.Clean(p), "/"), "/")
}

// A pattern is the segments of a Route.Pattern or a ScopePattern.
type pattern []string

func compilePattern(text string) pattern {
	p := segmentsOf(text)
	for i, segment := range p {
		if !strings.HasPrefix(segment, "{") {
			p[i] = normalPath(segment)
		}
	}
	return p
}

// matchAt returns the wildcards' values if p matches segments from index i on.
func (p pattern) matchAt(segments []string, i int) (values []string, ok bool) {
	if i < 0 || i+len(p) > len(segments) {
		return nil, false
	}
	for j, want := range p {
		if got := segments[i+j]; strings.HasPrefix(want, "{") {
			values = append(values, got)
		} else if !strings.EqualFold(want, got) {
			return nil, false
		}
	}
	return values, true
}

// requestMethod returns r's method as a forgiving server would read it. Some take
// "patch" for PATCH, and it must not go around the guard.
func requestMethod(r *http.Request) string { return strings.ToUpper(r.Method) }

// route reports whether r is guarded and, on a lock-only route, its lock's key.
func (g *guard) route(r *http.Request) (lock string, guarded bool) {
	if !slices.Contains(g.Profile.Methods, requestMethod(r)) {
		return "", false
	}
	if len(g.routes) == 0 {
		return "", true
	}
	segments := segmentsOf(requestPath(r))
	for i, p := range g.routes {
		values, ok := p.matchAt(segments, len(segments)-len(p))
		if !ok {
			continue
		}
		if name := g.Profile.Routes[i].Lock; name != "" {
			for j, value := range values {
				values[j] = strings.ToLower(value) // a UUID names one resource in either case
			}
			return joinWithin(onceward.MaxKeyBytes, name, values), true
		}
		return "", true
	}
	return "", false
}

// hostName returns the name that r was sent to, or "" if it was sent to an address,
// which picks a replica and not a site.
func hostName(r *http.Request) string {
	name := (&url.URL{Host: r.Host}).Hostname()
	name = strings.TrimSuffix(strings.ToLower(name), ".")
	if _, err := netip.ParseAddr(name); err == nil || name == "localhost" {
		return ""
	}
	return name
}
