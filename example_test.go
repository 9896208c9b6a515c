package onceward_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/onceward/onceward"
)

// exampleFile returns a path in a new folder, and a function that removes the folder.
func exampleFile() (path string, remove func()) {
	folder, err := os.MkdirTemp("", "onceward")
	if err != nil {
		log.Fatal(err)
	}
	return filepath.Join(folder, "once.db"), func() { _ = os.RemoveAll(folder) }
}

func ExampleOpen() {
	path, remove := exampleFile()
	defer remove()
	ctx := context.Background()

	store, err := onceward.Open(path, onceward.Options{})
	if err != nil {
		log.Fatal(err)
	}
	req := onceward.Request{Scope: "acme", Key: "order-7", Fingerprint: onceward.NoFingerprint}
	if _, _, err := store.Reserve(ctx, req); err != nil {
		log.Fatal(err)
	}
	if err := store.Close(); err != nil { // with the work unsettled
		log.Fatal(err)
	}

	// Once deployed, a missing file is a missing volume, and not a fresh start.
	store, err = onceward.Open(path, onceward.Options{MustExist: true})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	_, rec, err := store.Reserve(ctx, req)
	fmt.Println(rec.State)
	fmt.Println(err)
	// Output:
	// unknown
	// onceward: the outcome is unknown; the key is held until a reconciler or 'onceward resolve' says whether its work happened
}

func ExampleDo() {
	path, remove := exampleFile()
	defer remove()
	store, err := onceward.Open(path, onceward.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	ctx := context.Background()

	type receipt struct{ Amount int }
	for _, amount := range []int{100, 100, 250} {
		req := onceward.Request{
			Scope: "acme", Key: "order-7", Kind: "charge",
			Fingerprint: onceward.FingerprintBytes(fmt.Append(nil, amount)),
		}
		r, replayed, err := onceward.Do(ctx, store, req, func(context.Context, *onceward.Claim) (receipt, error) {
			fmt.Println("charging", amount)
			return receipt{amount}, nil
		})
		fmt.Println(r.Amount, replayed, onceward.Triage(err))
	}
	// Output:
	// charging 100
	// 100 false acknowledge
	// 100 true acknowledge
	// 0 false dead-letter
}

func ExampleStore_Reserve() {
	path, remove := exampleFile()
	defer remove()
	store, err := onceward.Open(path, onceward.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	ctx := context.Background()

	req := onceward.Request{Scope: "acme", Key: "export-3", Fingerprint: onceward.NoFingerprint, Timeout: time.Minute}
	for range 2 {
		claim, rec, err := store.Reserve(ctx, req)
		switch {
		case err != nil:
			log.Fatal(err)
		case claim == nil:
			fmt.Printf("already done: %s\n", rec.Response.Body)
		default:
			fmt.Println("exporting")
			if err := claim.Complete(ctx, onceward.Response{Body: []byte("export-3.csv")}); err != nil {
				log.Fatal(err)
			}
		}
	}
	// Output:
	// exporting
	// already done: export-3.csv
}

func ExampleReconciler() {
	path, remove := exampleFile()
	defer remove()
	ctx := context.Background()
	charges := map[string]string{} // the provider's, by idempotency key

	lookUp := func(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
		if id, found := charges[rec.OperationID]; found {
			return onceward.Completed(id)
		}
		return onceward.Verdict{State: onceward.StateRetryable, Reason: "the provider has no such charge"}, nil
	}
	store, err := onceward.Open(path, onceward.Options{
		Reconcilers: map[string]onceward.Reconciler{"charge": lookUp},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	req := onceward.Request{Scope: "acme", Key: "order-7", Kind: "charge", Fingerprint: onceward.NoFingerprint}
	charge := func(_ context.Context, c *onceward.Claim) (string, error) {
		charges[c.OperationID()] = "ch_1"
		return "", errors.New("the provider's answer was lost")
	}
	_, _, err = onceward.Do(ctx, store, req, charge)
	fmt.Println(errors.Is(err, onceward.ErrOutcomeUnknown))
	fmt.Println(onceward.Do(ctx, store, req, charge))
	// Output:
	// true
	// ch_1 true <nil>
}
