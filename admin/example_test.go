package admin_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
)

func ExampleServe() {
	folder, err := os.MkdirTemp("", "admin")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(folder)
	path := filepath.Join(folder, "once.db")
	ctx := context.Background()

	// The service, with a charge that may have landed.
	store, err := onceward.Open(path, onceward.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	if err := admin.Serve(store); err != nil {
		log.Fatal(err)
	}
	req := onceward.Request{Scope: "acme", Key: "order-7", Fingerprint: onceward.NoFingerprint}
	_, _, err = onceward.Do(ctx, store, req, func(context.Context, *onceward.Claim) (string, error) {
		return "", errors.New("the bank did not answer")
	})
	fmt.Println(onceward.Triage(err))

	// Another process, doing what "onceward list --state unknown" does.
	client, err := admin.Dial(ctx, path)
	if err != nil {
		log.Fatal(err)
	}
	for rec, err := range client.List(ctx, onceward.Filter{State: onceward.StateUnknown}) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%s: %s\n", rec.Key, rec.Error)
	}
	// Output:
	// hold
	// order-7: the bank did not answer
}
