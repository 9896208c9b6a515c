// Command example charges each payment in a JetStream stream once.
//
//	nats-server -js -a 127.0.0.1 &
//	go run ./example
//
// It sends itself a payment and a garbled message, and consumes until it is interrupted.
// Run it again, and the payment is sent again and not charged.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/contrib/oncenats"
	"github.com/onceward/onceward/oncequeue"
)

func main() {
	server := flag.String("server", nats.DefaultURL, "the `URL` of a NATS server with JetStream")
	db := flag.String("db", "once.db", "the store's `file`")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := run(ctx, *server, *db); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, server, db string) error {
	store, err := onceward.Open(db, onceward.Options{})
	if err != nil {
		return err
	}
	defer store.Close()
	if err := admin.Serve(store); err != nil { // for: onceward list --db once.db
		return err
	}
	conn, err := nats.Connect(server)
	if err != nil {
		return fmt.Errorf("connecting to %s: %w", server, err)
	}
	defer conn.Close()
	js, err := jetstream.New(conn)
	if err != nil {
		return err
	}
	consumer, err := setUp(ctx, js)
	if err != nil {
		return err
	}

	dead, err := oncenats.DeadLetterTo(ctx, js, "dead.payments")
	if err != nil {
		return err
	}
	guard, err := oncequeue.New(store, oncequeue.Options{Scope: "shop", Kind: "charge", DeadLetter: dead})
	if err != nil {
		return err
	}
	return oncenats.Consume(ctx, guard, consumer, 8, charge) // with 8 workers, until ctx ends
}

func charge(_ context.Context, claim *onceward.Claim, m *oncequeue.Message) error {
	var payment struct{ Cents int }
	if err := json.Unmarshal(m.Body, &payment); err != nil {
		return onceward.Final(err) // a dead letter
	}
	fmt.Printf("charging %d cents for %q as %s\n", payment.Cents, m.ID, claim.OperationID())
	return nil
}

// setUp makes the streams and the consumer, and sends the messages.
func setUp(ctx context.Context, js jetstream.JetStream) (jetstream.Consumer, error) {
	for _, config := range []jetstream.StreamConfig{
		// The server drops duplicates too, for two minutes by default. The shortest window lets them through.
		{Name: "PAYMENTS", Subjects: []string{"payments"}, Duplicates: 100 * time.Millisecond},
		{Name: "DEAD", Subjects: []string{"dead.>"}},
	} {
		if _, err := js.CreateOrUpdateStream(ctx, config); err != nil {
			return nil, err
		}
	}
	for id, body := range map[string]string{"order-7": `{"cents":1200}`, "order-8": `{"cents":`} {
		if _, err := js.Publish(ctx, "payments", []byte(body), jetstream.WithMsgID(id)); err != nil {
			return nil, err
		}
	}
	return js.CreateOrUpdateConsumer(ctx, "PAYMENTS", jetstream.ConsumerConfig{Durable: "charge"})
}
