package onceward_test

import (
	"context"
	"fmt"
	"log"

	"github.com/onceward/onceward"
)

func ExampleStore_Backup() {
	ctx := context.Background()
	path, remove := exampleFile()
	defer remove()
	store, err := onceward.Open(path, onceward.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	for damage, err := range store.Check(ctx, nil) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(damage)
	}
	backupPath := path + ".backup"
	if err := store.Backup(ctx, backupPath, nil); err != nil {
		log.Fatal(err)
	}
	if err := store.Close(); err != nil {
		log.Fatal(err)
	}

	restored, err := onceward.Restore(ctx, backupPath, path, onceward.RestoreOptions{})
	if err != nil {
		log.Fatal(err)
	}
	log.Printf("work from %v to %v is forgotten", restored.Gap.Since, restored.Until)
	fmt.Println("was a backup:", restored.Gap.Backup)
	// Output: was a backup: true
}
