package oncehttp

import (
	"net/http"
	"strings"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/redact"
)

// label says what the request is, for an operator or a reconciler: its method, and its route's
// pattern or else its path. The query is left out, because it may hold a secret.
func (in *incoming) label() string {
	route := routePattern(in.original, in.next)
	if route == "" {
		route = in.path
	}
	return redact.ClipTo(requestMethod(in.original)+" "+route, onceward.MaxLabelBytes)
}

// routePattern returns the pattern that matches r, without its method. That comes from the
// ServeMux that next is, or from a router in front of the guard. It is "" if there is none,
// or if it matches a whole subtree and so says less than the path does.
func routePattern(r *http.Request, next http.Handler) string {
	pattern := r.Pattern
	if mux, ok := next.(*http.ServeMux); ok {
		_, pattern = mux.Handler(r)
	}
	if method, rest, found := strings.Cut(pattern, " "); found && !strings.Contains(method, "/") {
		pattern = strings.TrimSpace(rest)
	}
	if strings.HasSuffix(pattern, "/") || strings.HasSuffix(pattern, "...}") || strings.Contains(pattern, "/*") {
		return ""
	}
	return strings.TrimSuffix(pattern, "{$}")
}
