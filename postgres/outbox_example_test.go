package postgres_test

import (
	"context"
	"log"
	"os"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/outbox"
	"github.com/onceward/onceward/postgres"
)

func ExampleSend() {
	ctx := context.Background()
	store, err := postgres.Connect(ctx, os.Getenv("DATABASE_URL"), postgres.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	// Every replica runs a relay.
	go func() {
		deliver := func(_ context.Context, d outbox.Delivery) error {
			log.Printf("%s: %s", d.ID, d.Body)
			return nil
		}
		if err := outbox.Relay(ctx, store, deliver, outbox.Options{}); err != nil {
			log.Fatal(err)
		}
	}()

	req := onceward.Request{Scope: "acme", Key: "pay-7", Fingerprint: onceward.FingerprintBytes([]byte("order 7"))}
	_, _, err = postgres.DoTx(ctx, store, req, func(ctx context.Context, tx pgx.Tx, _ *onceward.Claim) (string, error) {
		if _, err := tx.Exec(ctx, `UPDATE orders SET paid = true WHERE id = 7`); err != nil {
			return "", err
		}
		return postgres.Send(ctx, store, tx, outbox.Message{Topic: "order.paid", Key: "7", Body: []byte(`{"order":7}`)})
	})
	if err != nil {
		log.Print(err)
	}
}

func ExampleConnect_require() {
	store, err := postgres.Connect(context.Background(), os.Getenv("DATABASE_URL"), postgres.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	if err := store.Require(onceward.PostgresTransactions, onceward.Writes); err != nil {
		log.Print(err)
		return
	}
}
