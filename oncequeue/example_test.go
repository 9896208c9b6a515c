package oncequeue_test

import (
	"context"
	"fmt"
	"log"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncequeue"
)

func ExampleResumer() {
	var (
		charge oncequeue.Handler        // your handler
		dead   oncequeue.DeadLetterFunc // from your adapter's DeadLetterTo
	)
	store, err := onceward.Open("once.db", onceward.Options{
		Resumers: map[string]onceward.Resumer{"charge": oncequeue.Resumer(charge, dead)},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	guard, err := oncequeue.New(store, oncequeue.Options{Scope: "shop", Kind: "charge", DeadLetter: dead, KeepHeld: true})
	if err != nil {
		log.Print(err)
		return
	}
	out := guard.Handle(context.Background(), oncequeue.Delivery{Message: oncequeue.Message{ID: "order-7"}}, charge)
	fmt.Println(out.Action)
}
