package main

import (
	"context"
	"encoding/json"
	"net/http"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

type service struct{ bank *bank }

// routes guards POST /payments, so that it runs once for each Idempotency-Key.
func (s service) routes(store *onceward.Store) (http.Handler, error) {
	guard, err := oncehttp.Middleware(store, oncehttp.Options{
		Scope:      oncehttp.SharedScope, // with several customers, return the authenticated account
		Kind:       "payment",
		RequireKey: true,
		Wait:       10 * time.Second, // a duplicate waits for the first request's answer
	})
	if err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	mux.Handle("POST /payments", guard(http.HandlerFunc(s.pay)))
	mux.HandleFunc("GET /balance", func(w http.ResponseWriter, _ *http.Request) {
		respond(w, http.StatusOK, map[string]int64{"balance": s.bank.balance()})
	})
	return mux, nil
}

func (s service) pay(w http.ResponseWriter, r *http.Request) {
	var order struct{ Amount int32 }
	if err := json.NewDecoder(r.Body).Decode(&order); err != nil || order.Amount <= 0 {
		http.Error(w, `send a positive whole amount, such as {"amount":100}`, http.StatusBadRequest)
		return
	}
	// The operation ID goes to the bank, so that reconcile can find the charge.
	payment, err := s.bank.charge(oncehttp.ClaimFrom(r.Context()).OperationID(), order.Amount)
	if err != nil {
		// A 5xx leaves the outcome unknown: the money may have moved.
		oncehttp.SetCause(r.Context(), err)
		http.Error(w, "the bank did not answer", http.StatusBadGateway)
		return
	}
	respond(w, http.StatusCreated, payment)
}

// reconcilers settle the payments that a crash or an error left unknown.
func (s service) reconcilers() map[string]onceward.Reconciler {
	return map[string]onceward.Reconciler{"payment": oncehttp.Reconciler(s.reconcile)}
}

func (s service) reconcile(_ context.Context, w http.ResponseWriter, rec *onceward.Record) (onceward.Verdict, error) {
	payment, found, err := s.bank.find(rec.OperationID)
	if err != nil {
		return onceward.Verdict{}, err // still unknown
	}
	if !found {
		return onceward.Verdict{State: onceward.StateRetryable, Reason: "the bank has no such charge"}, nil
	}
	respond(w, http.StatusCreated, payment)
	return onceward.Verdict{State: onceward.StateCompleted, Reason: "the bank has the charge"}, nil
}

func respond[T any](w http.ResponseWriter, status int, body T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body)
}
