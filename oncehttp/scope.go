package oncehttp

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/adapter"
)

// scopes are the scopes in which a request's record may be, before any is keyed. A new
// record is always in the current one.
type scopes struct {
	// caller and formerCaller are what Options.Scope and Options.FormerScope gave.
	caller, formerCaller string
	current              string
	// parts is what the profile added to the caller's name in current.
	parts []string
	// format1 is the scope that file format 1 used, which had no ScopeHeaders.
	format1 string
	// former and formerFormat1 are the same two for Options.FormerScope, or empty.
	former, formerFormat1 string
}

// scopesOf calls each of the two scope options once.
func (g *guard) scopesOf(r *http.Request, method, path string) (scopes, *problem) {
	caller := g.Scope(r)
	fromPath := g.patternParts(path)
	if g.Profile.ScopeMethod {
		fromPath = append(fromPath, method)
	}
	if g.Profile.ScopePath {
		fromPath = append(fromPath, path)
	}
	s := scopes{caller: caller, parts: slices.Concat(fromPath, g.headerParts(r.Header))}
	var refused *problem
	if s.current, refused = g.joinScope(caller, s.parts); refused != nil {
		return scopes{}, refused
	}
	s.format1 = s.current
	if len(s.parts) > len(fromPath) {
		s.format1, _ = g.joinScope(caller, fromPath)
	}
	if g.FormerScope != nil {
		// A former scope that would have been refused has no records.
		s.formerCaller = g.FormerScope(r)
		s.former, _ = g.joinScope(s.formerCaller, s.parts)
		s.formerFormat1, _ = g.joinScope(s.formerCaller, fromPath)
	}
	return s, nil
}

// patternParts returns what the wildcards of the profile's ScopePattern match in path.
func (g *guard) patternParts(path string) []string {
	if g.scopePattern == nil {
		return nil
	}
	segments := segmentsOf(path)
	for i := range segments {
		if values, ok := g.scopePattern.matchAt(segments, i); ok {
			return values
		}
	}
	return nil
}

// headerParts returns "Name=value" for each of the profile's ScopeHeaders that h has.
func (g *guard) headerParts(h http.Header) []string {
	var parts []string
	for _, name := range g.Profile.ScopeHeaders {
		if value := adapter.WithoutRepeats(strings.Join(h[name], ",")); value != "" {
			parts = append(parts, name+"="+value)
		}
	}
	return parts
}

func (g *guard) joinScope(caller string, parts []string) (string, *problem) {
	if strings.TrimSpace(caller) == "" {
		return "", &problem{code: CodeScopeMissing}
	}
	// A caller's name is stored as it is when nothing is added to it, so it could
	// spell a scope that is not its own.
	spellsHeader := func(name string) bool { return strings.Contains(caller, "/"+name+"=") }
	if strings.HasPrefix(caller, bindingScope) || slices.ContainsFunc(g.Profile.ScopeHeaders, spellsHeader) {
		return "", &problem{code: CodeScopeMissing, detail: "The caller's scope has a reserved form."}
	}
	scope := caller
	if len(parts) > 0 || g.scopePattern != nil {
		scope = joinWithin(onceward.MaxScopeBytes, caller, parts)
	}
	if len(scope) > onceward.MaxScopeBytes {
		return "", &problem{code: CodeScopeMissing, detail: fmt.Sprintf("The caller's scope is longer than %d bytes.", onceward.MaxScopeBytes)}
	}
	return scope, nil
}

// joinWithin joins first and rest, with a digest for rest if a long path would
// take the result past limit.
func joinWithin(limit int, first string, rest []string) string {
	joined := onceward.JoinScope(append([]string{first}, rest...)...)
	if len(joined) <= limit {
		return joined
	}
	return onceward.JoinScope(first, onceward.FingerprintBytes([]byte(joined)).String())
}
