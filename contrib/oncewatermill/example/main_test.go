package main

import (
	"context"
	"log"
	"os"
	"path/filepath"
)

// The operation ID is derived from the message, and providers hold it across upgrades.
func Example() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	for range 2 {
		if err := run(context.Background(), filepath.Join(dir, "once.db")); err != nil {
			log.Print(err)
		}
	}
	// Output:
	// charging 1200 cents for "order-7" as bc19edb5-88ac-8539-8b8a-f19b3295c4ad
	// acknowledged
	// acknowledged
	// acknowledged
	// acknowledged
	// acknowledged
	// acknowledged
}
