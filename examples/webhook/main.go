// Webhook receives Standard Webhooks, and acts on each event once however often it
// is delivered. Run it with the sender's secret in WEBHOOK_SECRET.
package main

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/oncehttp"
	"github.com/onceward/onceward/outbox"
)

func main() { log.Fatal(run()) }

func run() error {
	secret, err := outbox.ParseSecret(os.Getenv("WEBHOOK_SECRET"))
	if err != nil {
		return fmt.Errorf("WEBHOOK_SECRET: %w", err)
	}
	store, err := onceward.Open("webhooks.db", onceward.Options{})
	if err != nil {
		return err
	}
	defer store.Close()
	if err := admin.Serve(store); err != nil { // for: onceward list --db webhooks.db
		return err
	}
	handler, err := receiver(store, secret, func(w http.ResponseWriter, r *http.Request) {
		event, _ := io.ReadAll(r.Body) // the guard has buffered it
		log.Printf("event %q: %q", r.Header.Get("webhook-id"), event)
		w.WriteHeader(http.StatusNoContent)
	})
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.Handle("POST /webhooks/billing", handler)
	server := &http.Server{Addr: "127.0.0.1:8080", Handler: mux, ReadTimeout: 30 * time.Second}
	log.Printf("receiving at http://%s/webhooks/billing", server.Addr)
	return server.ListenAndServe()
}

func receiver(store *onceward.Store, secret outbox.Secret, act http.HandlerFunc) (http.Handler, error) {
	guard, err := oncehttp.Middleware(store, oncehttp.Options{
		Profile: oncehttp.Webhook(),
		Scope:   func(*http.Request) string { return "billing" }, // the sender whose secret this is
	})
	if err != nil {
		return nil, err
	}
	once := guard(act)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// First, or a stranger could read an event's response, or occupy its ID.
		if err := outbox.Verify(r, secret); err != nil {
			http.Error(w, err.Error(), http.StatusUnauthorized)
			return
		}
		once.ServeHTTP(w, r)
	}), nil
}
