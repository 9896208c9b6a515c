// Twosteps takes orders in two steps. The first section of docs/library.md shows how to
// kill it during the first, and finish the order from the console.
package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/oncehttp"
)

var address = "127.0.0.1:8080"

func main() {
	store, err := onceward.Open("orders.db", onceward.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	if err := admin.Serve(store); err != nil { // lets the console reach the store
		log.Fatal(err)
	}
	guard, err := oncehttp.Middleware(store, oncehttp.Options{
		Scope:   oncehttp.SharedScope, // a real service returns the caller's account
		Kind:    "order",
		InSteps: true, // every effect is inside a step
	})
	if err != nil {
		log.Fatal(err)
	}
	http.Handle("POST /orders", guard(http.HandlerFunc(placeOrder)))
	log.Print(http.ListenAndServe(address, nil))
}

func placeOrder(w http.ResponseWriter, r *http.Request) {
	ctx, claim := r.Context(), oncehttp.ClaimFrom(r.Context())
	charge, err := onceward.Step(ctx, claim, "charge", chargeCard)
	if err == nil {
		_, err = onceward.Step(ctx, claim, "receipt", sendReceipt)
	}
	if err != nil {
		http.Error(w, "try again", http.StatusServiceUnavailable)
		return
	}
	fmt.Fprintln(w, "paid by", charge)
}

func chargeCard(_ context.Context, stepID string) (string, error) {
	log.Println("the bank made charge ch_1 for", stepID)
	time.Sleep(30 * time.Second) // its answer is slow to arrive
	return "ch_1", nil
}

func sendReceipt(context.Context, string) (struct{}, error) {
	log.Println("sent the receipt")
	return struct{}{}, nil
}
