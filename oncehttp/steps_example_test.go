package oncehttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

func ExampleResumer() {
	checkout := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, claim := r.Context(), oncehttp.ClaimFrom(r.Context())
		charge, err := onceward.Step(ctx, claim, "charge", chargeCard)
		if err == nil {
			_, err = onceward.Step(ctx, claim, "receipt", sendReceipt)
		}
		switch _, declined := errors.AsType[*onceward.FailedError](err); {
		case declined:
			w.WriteHeader(http.StatusPaymentRequired) // final
		case err != nil:
			oncehttp.SetCause(ctx, err)
			w.WriteHeader(http.StatusServiceUnavailable) // the next attempt resumes
		default:
			_, _ = io.WriteString(w, charge)
		}
	})

	opts := oncehttp.Options{
		Scope: accountOf, Kind: "order", InSteps: true,
		Input: func(_ *http.Request, body []byte) []byte { return body },
	}
	resumer, err := oncehttp.Resumer(opts, checkout)
	if err != nil {
		log.Fatal(err)
	}
	storeOptions := onceward.Options{Resumers: map[string]onceward.Resumer{"order": resumer}}

	store, remove := temporaryStore(storeOptions)
	defer remove()
	guard, err := oncehttp.Middleware(store, opts)
	if err != nil {
		log.Fatal(err)
	}
	show(guard(checkout), "/orders", "Idempotency-Key")
	show(guard(checkout), "/orders", "Idempotency-Key")
	// Output:
	// charging the card
	// 503
	// sending the receipt
	// 200 charge 1
}

func chargeCard(context.Context, string) (string, error) {
	fmt.Println("charging the card")
	return "charge 1", nil
}

// sendReceipt finds the mail server down in an operation's first attempt.
func sendReceipt(ctx context.Context, _ string) (struct{}, error) {
	if oncehttp.ClaimFrom(ctx).Attempt() == 1 {
		return struct{}{}, onceward.Retryable(errors.New("the mail server refused the connection"))
	}
	fmt.Println("sending the receipt")
	return struct{}{}, nil
}
