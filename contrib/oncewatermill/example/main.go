// Command example sends itself one payment three times, and charges it once.
//
//	go run ./example
//
// Run it again, and nothing is charged. Watermill's GoChannel stands in for a broker.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/contrib/oncewatermill"
	"github.com/onceward/onceward/oncequeue"
)

func main() {
	db := flag.String("db", "once.db", "the store's `file`")
	flag.Parse()
	if err := run(context.Background(), *db); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, db string) error {
	store, err := onceward.Open(db, onceward.Options{})
	if err != nil {
		return err
	}
	defer store.Close()
	if err := admin.Serve(store); err != nil { // for: onceward list --db once.db
		return err
	}
	pubSub := gochannel.NewGoChannel(gochannel.Config{BlockPublishUntilSubscriberAck: true}, watermill.NopLogger{})
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	if err != nil {
		return err
	}

	guard, err := oncequeue.New(store, oncequeue.Options{
		Scope: "shop", Kind: "charge", DeadLetter: oncewatermill.DeadLetterTo(pubSub, "dead"),
	})
	if err != nil {
		return err
	}
	router.AddConsumerHandler("charge", "payments", pubSub, charge).AddMiddleware(oncewatermill.Middleware(guard))

	go func() {
		defer router.Close()
		<-router.Running()
		for range 3 {
			if err := pubSub.Publish("payments", message.NewMessage("order-7", []byte(`{"cents":1200}`))); err != nil {
				log.Print(err)
				return
			}
			fmt.Println("acknowledged")
		}
	}()
	return router.Run(ctx)
}

func charge(msg *message.Message) error {
	var payment struct{ Cents int }
	if err := json.Unmarshal(msg.Payload, &payment); err != nil {
		return onceward.Final(err) // a dead letter
	}
	claim := oncewatermill.ClaimFrom(msg.Context())
	fmt.Printf("charging %d cents for %q as %s\n", payment.Cents, msg.UUID, claim.OperationID())
	return nil
}
