// Quickstart charges an order once, however often it is run.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/onceward/onceward"
)

func main() {
	store, err := onceward.Open("once.db", onceward.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	req := onceward.Request{
		Scope:       "acme",    // whose key it is
		Key:         "order-7", // the same on every retry
		Kind:        "charge",  // what sort of work it is
		Fingerprint: onceward.FingerprintBytes([]byte("pay 100")),
	}
	receipt, replayed, err := onceward.Do(context.Background(), store, req,
		func(_ context.Context, c *onceward.Claim) (string, error) {
			fmt.Println("charging the card") // only the first run gets here
			return "receipt " + c.OperationID(), nil
		})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(receipt, "replayed:", replayed)
}
