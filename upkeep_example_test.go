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

	restored, err := onceward.Open(backupPath, onceward.Options{MustExist: true})
	if err != nil {
		log.Fatal(err)
	}
	defer restored.Close()
	fmt.Println("health:", restored.Health(ctx))
	// Output: health: <nil>
}
