package onceward_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/onceward/onceward"
)

func ExampleDoTx() {
	path, remove := exampleFile()
	defer remove()
	store, err := onceward.Open(path, onceward.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	ctx := context.Background()

	invoice := func(key, order string) {
		req := onceward.Request{Scope: "acme", Key: key, Fingerprint: onceward.FingerprintBytes([]byte(order))}
		number, replayed, err := onceward.DoTx(ctx, store, req, func(_ context.Context, tx *onceward.Tx) (string, error) {
			n, err := tx.Data().NextSequence() // an error below gives the number back
			if err != nil {
				return "", err
			}
			number := fmt.Sprintf("INV-%d", n)
			perOrder := onceward.Constraint{Scope: "acme", Name: "invoice-per-order", Fields: []string{order}}
			if err := tx.Take(perOrder, number); err != nil {
				return "", err
			}
			return number, tx.Data().Put([]byte(number), []byte(order))
		})
		if conflict, ok := errors.AsType[*onceward.ConflictError](err); ok {
			fmt.Println(order, "already has", conflict.Holder)
			return
		}
		fmt.Println(number, replayed, err)
	}
	invoice("key-1", "order-7")
	invoice("key-1", "order-7") // a retry
	invoice("key-2", "order-7") // another request for the same order
	invoice("key-3", "order-8")
	// Output:
	// INV-1 false <nil>
	// INV-1 true <nil>
	// order-7 already has INV-1
	// INV-2 false <nil>
}
