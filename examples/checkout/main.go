// Command checkout reserves stock, charges a card and sends a receipt, each once wherever it
// is killed. The part to copy is checkout.go, and checkout_test.go shows how to test it.
//
// It places the orders that it is given, and ends when no order is left unfinished.
//
//	go run ./examples/checkout -dir /tmp/shop -crash after-charge order-7
//	go run ./examples/checkout -dir /tmp/shop          # finishes the order without its client
//	go run ./examples/checkout -dir /tmp/shop order-7  # a late retry gets that result
//	cat /tmp/shop/charges /tmp/shop/receipts
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
)

var crashPoints = []string{"before-charge", "after-charge", "before-receipt", "after-receipt"}

var (
	dir   = flag.String("dir", "", "the `directory` for the store and the provider's files")
	cents = flag.Int("cents", 1200, "the price; a card is declined over 100000")
	crash = flag.String("crash", "", "be killed at this `point`: "+strings.Join(crashPoints, ", "))
	quiet = flag.Duration("quiet", 2*time.Second, "how long a call that was cut short may take to land at the provider")
)

// open is a variable so that a test can kill the program in more places.
var open = onceward.Open

const poll = 100 * time.Millisecond

func main() {
	flag.Parse()
	isFlag := func(arg string) bool { return strings.HasPrefix(arg, "-") }
	if *dir == "" || *crash != "" && !slices.Contains(crashPoints, *crash) || slices.ContainsFunc(flag.Args(), isFlag) {
		fmt.Fprintln(os.Stderr, "usage: checkout -dir DIRECTORY [flags] [ORDER_ID...]")
		flag.PrintDefaults()
		os.Exit(2)
	}
	if err := run(context.Background(), flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "checkout:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, ids []string) error {
	if err := os.MkdirAll(*dir, 0o700); err != nil {
		return err
	}
	s := shop{provider{*dir}}
	opts := s.options()
	opts.QuietPeriod = *quiet // a real provider needs minutes, which is the default
	store, err := open(filepath.Join(*dir, "shop.db"), opts)
	if err != nil {
		return err
	}
	defer store.Close()
	if err := admin.Serve(store); err != nil { // for: onceward inspect --db DIR/shop.db order-7
		return err
	}
	for _, id := range ids {
		chargeID, err := place(ctx, s, store, id)
		if err != nil {
			return fmt.Errorf("%q: %w", id, err)
		}
		fmt.Printf("%q is paid by %s\n", id, chargeID)
	}
	return awaitResumer(ctx, store)
}

// place stands for a client, which tries until it has an answer.
func place(ctx context.Context, s shop, store *onceward.Store, id string) (chargeID string, err error) {
	for {
		chargeID, err = s.checkout(ctx, store, id, order{Item: "teapot", Cents: *cents, Email: "buyer@example.com"})
		if action := onceward.Triage(err); action == onceward.Acknowledge || action == onceward.DeadLetter {
			return chargeID, err
		}
		time.Sleep(poll)
	}
}

// awaitResumer keeps the program alive while there is work in the background. A service just keeps running.
func awaitResumer(ctx context.Context, store *onceward.Store) error {
	for {
		stats, err := store.Stats(ctx)
		if err != nil || stats.Running+stats.Unknown+stats.Retryable == 0 {
			return err
		}
		time.Sleep(poll)
	}
}

// crashPoint kills the process, if it is the point that was asked for.
func crashPoint(name string) {
	if *crash != name {
		return
	}
	self, err := os.FindProcess(os.Getpid())
	if err == nil {
		err = self.Kill()
	}
	if err != nil {
		panic(err)
	}
	time.Sleep(time.Hour) // nothing more happens while the signal is on its way
}
