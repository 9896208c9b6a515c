package oncehttp

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/redact"
)

// StatusHandler returns a handler that tells a caller what became of a key in
// its own scope. Give it the options of the [Middleware] that it reports on,
// and place it after the same authentication.
//
// It answers GET with the key in the query parameter "key" or in the profile's
// header. If the profile scopes keys by the request, the parameters "path" and
// "method" (default POST) name that request. The answer is a JSON object with
// key, state, attempt and created_at, and where known status, location and
// expires_at; or 404 with [CodeKeyNotFound]. A retryable request that is partly done,
// or waits for a resumer, also has "unfinished":true.
func StatusHandler(store *onceward.Store, opts Options) (http.Handler, error) {
	g, err := newGuard(store, opts)
	if err != nil {
		return nil, err
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		rec, refused := g.lookUp(w, r)
		if refused != nil {
			g.Profile.refuse(w, refused)
			return
		}
		status := keyStatus{
			Key: rec.Key, State: rec.State.String(), Unfinished: rec.Unfinished, Attempt: rec.Attempt,
			CreatedAt: rec.CreatedAt.UTC(), ExpiresAt: rec.ExpiresAt.UTC(),
		}
		if rec.State == onceward.StateCompleted || rec.State == onceward.StateFailed {
			status.Status, status.Location = rec.Response.Status, http.Header(rec.Response.Header).Get("Location")
		}
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Cache-Control", "no-store")
		_ = json.NewEncoder(w).Encode(status) // fails only if the client has gone
	}), nil
}

// keyStatus leaves out notes, causes and reasons, which are written for operators.
type keyStatus struct {
	Key        string    `json:"key"`
	State      string    `json:"state"`
	Unfinished bool      `json:"unfinished,omitzero"`
	Attempt    int       `json:"attempt"`
	Status     int       `json:"status,omitzero"`
	Location   string    `json:"location,omitzero"`
	CreatedAt  time.Time `json:"created_at"`
	ExpiresAt  time.Time `json:"expires_at,omitzero"`
}

func (g *guard) lookUp(w http.ResponseWriter, r *http.Request) (*onceward.Record, *problem) {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		w.Header().Set("Allow", "GET, HEAD")
		return nil, &problem{code: "method_not_allowed", status: http.StatusMethodNotAllowed, detail: "Ask for a key's status with GET."}
	}
	p, query := &g.Profile, r.URL.Query()
	key, header, err := p.keyIn(r.Header, slices.Concat(p.KeyHeaders, usualKeyHeaders))
	field := r.Header.Get(header)
	if query.Has("key") {
		field = query.Get("key")
		key, err = p.parseKey(field)
	}
	if err != nil {
		return nil, keyInvalid(err)
	}
	if key == "" {
		return nil, &problem{code: CodeKeyMissing, detail: "Name the key in the query parameter key."}
	}
	path := query.Get("path")
	if (p.ScopePath || p.ScopePattern != "") && !strings.HasPrefix(path, "/") {
		return nil, &problem{code: CodeScopeMissing, detail: "Keys here belong to a path. Name the first request's in the query parameter path."}
	}
	scopes, refused := g.scopesOf(r, strings.ToUpper(cmp.Or(query.Get("method"), http.MethodPost)), normalPath(path))
	if refused != nil {
		return nil, refused
	}
	rec, err := g.findForStatus(r.Context(), scopes, key, format1Key(field))
	if err != nil {
		scope := scopes.current
		if g.encrypted && g.SecretScope {
			scope = redact.Withheld
		}
		g.logError("onceward: a key's status could not be read", err, "scope", scope, "key", key)
		return nil, &problem{code: CodeStoreUnavailable, detail: "The key's status could not be read. Ask again later."}
	}
	if rec == nil {
		return nil, &problem{code: CodeKeyNotFound}
	}
	return rec, nil
}
