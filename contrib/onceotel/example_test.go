package onceotel_test

import (
	"log"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/onceotel"
)

func Example() {
	observer, err := onceotel.New(onceotel.Options{})
	if err != nil {
		log.Fatal(err)
	}
	store, err := onceward.Open("once.db", onceward.Options{Observer: observer})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	if err := observer.Watch(store); err != nil {
		log.Print(err)
	}
}
