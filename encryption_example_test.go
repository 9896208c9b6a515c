package onceward_test

import (
	"context"
	"fmt"
	"log"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncekey"
)

func ExampleStore_Rekey() {
	ctx := context.Background()
	path, remove := exampleFile()
	defer remove()
	keyFile := path + ".keys" // in a real service, on another disk or in a systemd credential
	if _, err := oncekey.AddToFile(keyFile); err != nil {
		log.Fatal(err)
	}

	store, err := onceward.Open(path, onceward.Options{Keys: oncekey.File(keyFile)})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	// Later, while the service runs:
	if _, err := oncekey.AddToFile(keyFile); err != nil {
		log.Fatal(err)
	}
	done, err := store.Rekey(ctx, nil)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(len(done.Needed), "needed,", len(done.Retired), "retired")
	// Output: 1 needed, 1 retired
}
