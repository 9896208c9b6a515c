//go:build linux

package sqltest

import (
	"context"
	"database/sql"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
	"github.com/onceward/onceward/oncesql"
	"github.com/onceward/onceward/oncetest"
)

func guardOptions() oncehttp.Options {
	return oncehttp.Options{Scope: func(*http.Request) string { return "shop" }}
}

// post sends a request to a handler under oncesql.Middleware. The key may be empty.
func (db *database) post(ctx context.Context, store *onceward.Store, key string, handler http.HandlerFunc) (*httptest.ResponseRecorder, error) {
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodPost, "/orders", strings.NewReader("order"))
	if key != "" {
		r.Header.Set("Idempotency-Key", key)
	}
	guard, err := oncesql.Middleware(ctx, store, db.DB, guardOptions())
	if err == nil {
		guard(handler).ServeHTTP(w, r)
	}
	return w, err
}

func (db *database) mustPost(t *testing.T, store *onceward.Store, key string, handler http.HandlerFunc) *httptest.ResponseRecorder {
	t.Helper()
	resp, err := db.post(t.Context(), store, key, handler)
	require.NoError(t, err)
	return resp
}

func creating(do work) http.HandlerFunc { return answering(http.StatusCreated, do) }

// answering returns a handler that commits work, and answers with a status and its value.
func answering(status int, do work) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		err := oncesql.Commit(w, r, func(w http.ResponseWriter, r *http.Request, tx *sql.Tx) error {
			name, err := do(r.Context(), tx)
			w.Header().Set("Location", "/orders/"+name)
			w.Header().Set("Set-Cookie", "session=secret")
			w.WriteHeader(status)
			_, _ = io.WriteString(w, name)
			return err
		})
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	}
}

func TestTheClientAndTheReplayGetTheCommittedResponse(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	store := attached(t, db).Store()
	const body = "\xff\x00\nnot text"
	handler := func(w http.ResponseWriter, r *http.Request) {
		creating(func(ctx context.Context, tx *sql.Tx) (string, error) {
			_, err := effect("first")(ctx, tx)
			return body, err
		})(w, r)
		_, _ = io.WriteString(w, "written after the commit")
	}
	first := db.mustPost(t, store, "k", handler)
	replay := db.mustPost(t, store, "k", handler)
	for _, resp := range []*httptest.ResponseRecorder{first, replay} {
		assert.Equal(t, http.StatusCreated, resp.Code)
		assert.Equal(t, body, resp.Body.String())
		assert.Empty(t, resp.Header().Get("Set-Cookie"))
	}
	assert.Equal(t, 1, db.count(t, effects))
	assert.Zero(t, db.count(t, receipts+` AND instr(result, 'Cookie')`))
}

func TestAHandlerThatDoesNotSucceedCommitsNothing(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	store := attached(t, db).Store()
	failing := effectThen(func(context.Context, *sql.Tx) error { return errRefused })
	assert.Equal(t, http.StatusInternalServerError, db.mustPost(t, store, "k", creating(failing)).Code)
	assert.Equal(t, http.StatusBadGateway, db.mustPost(t, store, "k", answering(http.StatusBadGateway, effect("first"))).Code)
	assert.Equal(t, http.StatusConflict, db.mustPost(t, store, "refused", answering(http.StatusConflict, effect("first"))).Code)

	ignoresTheError := func(w http.ResponseWriter, r *http.Request) {
		_ = oncesql.Commit(w, r, func(http.ResponseWriter, *http.Request, *sql.Tx) error { return errRefused })
		w.WriteHeader(http.StatusCreated)
	}
	assert.Equal(t, http.StatusServiceUnavailable, db.mustPost(t, store, "k", ignoresTheError).Code)
	assert.Zero(t, db.count(t, effects))
	assert.Equal(t, "retry", db.mustPost(t, store, "k", creating(effect("retry"))).Body.String())
}

func TestAHandlerWhoseCommitIsInDoubt(t *testing.T) {
	t.Parallel()
	for _, commits := range []bool{true, false} {
		db := newDatabase(t, sqlite)
		h := attached(t, db)
		db.loseAnswer(commits, true)
		assert.Equal(t, http.StatusServiceUnavailable, db.mustPost(t, h.Store(), "k", creating(effect("first"))).Code)
		db.down.Store(false)
		assert.Equal(t, survivor(commits), db.mustPost(t, h.Store(), "k", creating(effect("retry"))).Body.String())
		assert.Equal(t, 1, db.count(t, effects))
	}
}

func TestAHandlerCommitsOnce(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	resp := db.mustPost(t, attached(t, db).Store(), "k", func(w http.ResponseWriter, r *http.Request) {
		creating(effect("first"))(w, r)
		creating(effect("second"))(w, r)
	})
	assert.Equal(t, "first", resp.Body.String())
	assert.Equal(t, 1, db.count(t, effects))
}

func TestAnOmittedResponseLeavesOnlyItsReferenceInItsReceipt(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	h := attached(t, db)
	secretive := func(w http.ResponseWriter, r *http.Request) {
		_ = oncesql.Commit(w, r, func(w http.ResponseWriter, r *http.Request, _ *sql.Tx) error {
			oncehttp.ClaimFrom(r.Context()).OmitResponse()
			w.Header().Set("Location", "/tokens/7")
			w.WriteHeader(http.StatusCreated)
			_, err := io.WriteString(w, "secret")
			return err
		})
	}
	assert.Equal(t, "secret", db.mustPost(t, h.Store(), "whole", secretive).Body.String())
	h.CrashAfterWork()
	db.mustPost(t, h.Store(), "crashed", secretive)
	assert.Zero(t, db.count(t, receipts+` AND instr(result, 'secret')`))

	for _, key := range []string{"whole", "crashed"} {
		replay := db.mustPost(t, h.Store(), key, creating(effect("retry")))
		assert.Equal(t, http.StatusGone, replay.Code, key)
		assert.Equal(t, "/tokens/7", replay.Header().Get("Location"), key)
	}
	assert.Zero(t, db.count(t, effects))
}

func TestARequestWithoutAKeyCommitsWithoutAReceipt(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	store := attached(t, db).Store()
	assert.Equal(t, "first", db.mustPost(t, store, "", creating(effect("first"))).Body.String())
	assert.Equal(t, http.StatusConflict, db.mustPost(t, store, "", answering(http.StatusConflict, effect("refused"))).Code)
	assert.Equal(t, 1, db.count(t, effects))
	assert.Zero(t, db.count(t, receipts))
}

func TestCommitNeedsItsOwnMiddleware(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	w := httptest.NewRecorder()
	creating(effect("first"))(w, httptest.NewRequest(http.MethodPost, "/orders", nil))
	assert.Contains(t, w.Body.String(), "needs a handler under oncesql.Middleware")

	opts := guardOptions()
	opts.InSteps = true
	_, err := oncesql.Middleware(t.Context(), oncetest.New(t, onceward.Options{}).Store(), db.DB, opts)
	assert.ErrorIs(t, err, onceward.ErrInvalid)
}

func TestACommittedRedirectDoesNotAnswerTheRequestThatFollowsIt(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	guard, err := oncesql.Middleware(t.Context(), attached(t, db).Store(), db.DB, guardOptions())
	require.NoError(t, err)
	send := func(path string, handler http.HandlerFunc) *httptest.ResponseRecorder {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, path, strings.NewReader("order"))
		r.Header.Set("Idempotency-Key", "k")
		guard(handler).ServeHTTP(w, r)
		return w
	}
	moved := answering(http.StatusTemporaryRedirect, func(context.Context, *sql.Tx) (string, error) { return "new", nil })
	require.Equal(t, http.StatusTemporaryRedirect, send("/orders", moved).Code)
	failing := effectThen(func(context.Context, *sql.Tx) error { return errRefused })
	require.Equal(t, http.StatusInternalServerError, send("/orders/new", creating(failing)).Code)
	for range 2 {
		assert.Equal(t, "retry", send("/orders/new", creating(effect("retry"))).Body.String())
	}
	assert.Equal(t, 1, db.count(t, effects))
}

func TestTheStepOfARedirectDoesNotAnswerTheRequestThatFollowsIt(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	store := attached(t, db).Store()
	opts := guardOptions()
	opts.InSteps = true
	guard, err := oncehttp.Middleware(store, opts)
	require.NoError(t, err)
	send := func(path string, status int, do work) *httptest.ResponseRecorder {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, path, strings.NewReader("order"))
		r.Header.Set("Idempotency-Key", "k")
		guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			name, err := oncesql.Step(r.Context(), store, db.DB, oncehttp.ClaimFrom(r.Context()), "order", do)
			if err != nil {
				http.Error(w, err.Error(), http.StatusServiceUnavailable)
				return
			}
			w.Header().Set("Location", "/orders/"+name)
			w.WriteHeader(status)
			_, _ = io.WriteString(w, name)
		})).ServeHTTP(w, r)
		return w
	}
	moved := func(context.Context, *sql.Tx) (string, error) { return "new", nil }
	require.Equal(t, http.StatusTemporaryRedirect, send("/orders", http.StatusTemporaryRedirect, moved).Code)
	failing := effectThen(func(context.Context, *sql.Tx) error { return errRefused })
	require.Equal(t, http.StatusServiceUnavailable, send("/orders/new", http.StatusCreated, failing).Code)

	// This attempt did not replace the redirect itself, and the reconciler must find its receipt.
	db.loseAnswer(true, true)
	require.Equal(t, http.StatusServiceUnavailable, send("/orders/new", http.StatusCreated, effect("second")).Code)
	db.down.Store(false)
	assert.Equal(t, "second", send("/orders/new", http.StatusCreated, effect("third")).Body.String())
	assert.Equal(t, 1, db.count(t, effects))
}
