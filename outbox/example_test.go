package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/outbox"
)

func ExampleRelay() {
	folder, err := os.MkdirTemp("", "outbox")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(folder)
	store, err := onceward.Open(filepath.Join(folder, "once.db"), onceward.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	ctx, stop := context.WithCancel(context.Background())
	defer stop()

	for _, status := range []string{"paid", "shipped"} {
		err := store.Update(ctx, func(_ context.Context, tx *onceward.Tx) error {
			if err := tx.Data().Put([]byte("order-7"), []byte(status)); err != nil {
				return err
			}
			_, err := outbox.Send(tx, outbox.Message{Topic: "orders", Key: "order-7", Body: []byte(status)})
			return err
		})
		if err != nil {
			log.Fatal(err)
		}
	}

	deliver := func(_ context.Context, d outbox.Delivery) error {
		fmt.Printf("%s is %s, attempt %d\n", d.Key, d.Body, d.Attempt)
		if string(d.Body) == "shipped" {
			stop()
		} else if d.Attempt == 1 {
			return errors.New("the receiver is down")
		}
		return nil
	}
	if err := outbox.Relay(ctx, store, deliver, outbox.Options{MinDelay: time.Millisecond}); err != nil {
		log.Fatal(err)
	}
	// Output:
	// order-7 is paid, attempt 1
	// order-7 is paid, attempt 2
	// order-7 is shipped, attempt 1
}
