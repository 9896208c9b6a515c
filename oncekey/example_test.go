package oncekey_test

import (
	"context"
	"log"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncekey"
)

func ExampleFile() {
	store, err := onceward.Open("once.db", onceward.Options{Keys: oncekey.File("/etc/onceward/once.key")})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
}

// The service keeps its secrets wrapped, and only the KMS or the TPM can unwrap them.
func ExampleFunc() {
	var (
		wrapped func() [][]byte                               // from your configuration, the newest last
		unwrap  func(context.Context, []byte) ([]byte, error) // such as a KMS's Decrypt
	)
	fromKMS := oncekey.Func(func(ctx context.Context) (keys []oncekey.Key, _ error) {
		for _, blob := range wrapped() {
			secret, err := unwrap(ctx, blob)
			if err != nil {
				return nil, err
			}
			key, err := oncekey.New(secret)
			if err != nil {
				return nil, err
			}
			keys = append(keys, key)
		}
		return keys, nil
	})
	store, err := onceward.Open("once.db", onceward.Options{Keys: fromKMS})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
}
