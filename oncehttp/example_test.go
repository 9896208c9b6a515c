package oncehttp_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

func ExampleMiddleware() {
	store, remove := temporaryStore(onceward.Options{})
	defer remove()

	guard, err := oncehttp.Middleware(store, oncehttp.Options{
		Scope: accountOf,        // the authenticated caller
		Wait:  10 * time.Second, // a duplicate waits for the first answer
	})
	if err != nil {
		log.Fatal(err)
	}
	mux := http.NewServeMux()
	mux.Handle("POST /orders", guard(http.HandlerFunc(createOrder)))

	show(mux, "/orders", "Idempotency-Key")
	show(mux, "/orders", "Idempotency-Key")
	// Output:
	// creating the order
	// 201 order 1
	// 201 order 1 (replayed)
}

func ExampleSetOutcome() {
	store, remove := temporaryStore(onceward.Options{})
	defer remove()
	guard, err := oncehttp.Middleware(store, oncehttp.Options{Scope: accountOf})
	if err != nil {
		log.Fatal(err)
	}
	down := errors.New("the database is down")
	connect := func() (err error) { err, down = down, nil; return err }

	orders := guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := connect(); err != nil {
			oncehttp.SetOutcome(r.Context(), oncehttp.Release) // this 503 did nothing
			oncehttp.SetCause(r.Context(), err)
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		createOrder(w, r)
	}))

	show(orders, "/orders", "Idempotency-Key")
	show(orders, "/orders", "Idempotency-Key")
	// Output:
	// 503
	// creating the order
	// 201 order 1
}

func ExampleReconciler() {
	orders := map[string]string{} // by operation ID
	lookUp := func(_ context.Context, w http.ResponseWriter, rec *onceward.Record) (onceward.Verdict, error) {
		order, found := orders[rec.OperationID]
		if !found {
			return onceward.Verdict{State: onceward.StateRetryable}, nil
		}
		w.WriteHeader(http.StatusCreated)
		fmt.Fprint(w, order)
		return onceward.Verdict{State: onceward.StateCompleted}, nil
	}
	store, remove := temporaryStore(onceward.Options{
		Reconcilers: map[string]onceward.Reconciler{"order": oncehttp.Reconciler(lookUp)},
	})
	defer remove()
	guard, err := oncehttp.Middleware(store, oncehttp.Options{Scope: accountOf, Kind: "order"})
	if err != nil {
		log.Fatal(err)
	}
	failsAfterItsEffect := guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		orders[oncehttp.ClaimFrom(r.Context()).OperationID()] = "order 1"
		w.WriteHeader(http.StatusInternalServerError)
	}))

	show(failsAfterItsEffect, "/orders", "Idempotency-Key")
	show(failsAfterItsEffect, "/orders", "Idempotency-Key")
	// Output:
	// 500
	// 201 order 1 (replayed)
}

func ExampleStatusHandler() {
	store, remove := temporaryStore(onceward.Options{})
	defer remove()
	status, err := oncehttp.StatusHandler(store, oncehttp.Options{Scope: accountOf})
	if err != nil {
		log.Fatal(err)
	}

	w := httptest.NewRecorder()
	r := httptest.NewRequest(http.MethodGet, "/keys?key=never-sent", nil)
	r.SetBasicAuth("acme", "")
	status.ServeHTTP(w, r)
	var answer struct{ Code string }
	if err := json.NewDecoder(w.Body).Decode(&answer); err != nil {
		log.Fatal(err)
	}
	fmt.Println(w.Code, answer.Code)
	// Output: 404 key_not_found
}

func ExampleProfile() {
	store, remove := temporaryStore(onceward.Options{})
	defer remove()

	profile := oncehttp.Webhook()
	profile.KeyHeaders = []string{"X-GitHub-Delivery"}
	guard, err := oncehttp.Middleware(store, oncehttp.Options{Scope: oncehttp.SharedScope, Profile: profile})
	if err != nil {
		log.Fatal(err)
	}

	hook := guard(http.HandlerFunc(createOrder))
	show(hook, "/hook", "X-GitHub-Delivery")
	show(hook, "/hook", "X-GitHub-Delivery")
	// Output:
	// creating the order
	// 201 order 1
	// 201 order 1 (replayed)
}

// accountOf relies on earlier middleware to have checked the password.
func accountOf(r *http.Request) string {
	account, _, _ := r.BasicAuth()
	return account
}

func createOrder(w http.ResponseWriter, _ *http.Request) {
	fmt.Println("creating the order")
	w.WriteHeader(http.StatusCreated)
	fmt.Fprint(w, "order 1")
}

// show sends h a request with the same key each time, and prints the answer.
func show(h http.Handler, target, keyHeader string) {
	w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, target, nil)
	r.SetBasicAuth("acme", "")
	r.Header.Set(keyHeader, "7c9e6679")
	h.ServeHTTP(w, r)
	fmt.Print(w.Code)
	if w.Body.Len() > 0 {
		fmt.Print(" ", w.Body)
	}
	if w.Header().Get("Idempotent-Replayed") == "true" {
		fmt.Print(" (replayed)")
	}
	fmt.Println()
}

func temporaryStore(opts onceward.Options) (store *onceward.Store, remove func()) {
	dir, err := os.MkdirTemp("", "onceward")
	if err != nil {
		log.Fatal(err)
	}
	opts.Logger = slog.New(slog.DiscardHandler)
	if store, err = onceward.Open(filepath.Join(dir, "keys.db"), opts); err != nil {
		log.Fatal(err)
	}
	return store, func() { _ = errors.Join(store.Close(), os.RemoveAll(dir)) }
}
