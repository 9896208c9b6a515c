// Command consumer takes payments from a queue, and charges each once at a provider,
// whichever side of that call it crashes on. The part to copy is consumer.go.
//
// Its queue is a folder with a file for each message, and it ends when that is empty. On NATS
// JetStream or Watermill, contrib/oncenats or contrib/oncewatermill takes the place of folder.go.
//
//	mkdir -p /tmp/shop/queue && echo '{"cents":1200}' > /tmp/shop/queue/order-7
//	go run ./examples/consumer -dir /tmp/shop -crash after-call
//	go run ./examples/consumer -dir /tmp/shop
//	cat /tmp/shop/charges
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/oncequeue"
)

var (
	dir   = flag.String("dir", "", "the `directory` that has the folder queue")
	crash = flag.String("crash", "", "die at this `point`: before-call, after-call, after-note or before-ack")
	busy  = flag.Int("busy", 0, "have the provider turn this many calls away")
	quiet = flag.Duration("quiet", 2*time.Second, "how long a call that was cut short may take to land at the provider")
)

func main() {
	flag.Parse()
	if *dir == "" || flag.NArg() > 0 || !slices.Contains([]string{"", "before-call", "after-call", "after-note", "before-ack"}, *crash) {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, "consumer:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	p := provider{file: filepath.Join(*dir, "charges"), busy: func() bool { *busy--; return *busy >= 0 }}
	store, err := onceward.Open(filepath.Join(*dir, "keys.db"), onceward.Options{
		Reconcilers: map[string]onceward.Reconciler{"charge": p.reconcile},
		QuietPeriod: *quiet,
	})
	if err != nil {
		return err
	}
	defer store.Close()
	if err := admin.Serve(store); err != nil { // for: onceward list --db DIR/keys.db
		return err
	}
	queue := folder(*dir)
	guard, err := oncequeue.New(store, oncequeue.Options{Scope: "payments", Kind: "charge", DeadLetter: queue.deadLetter, MaxDelay: *quiet / 4})
	if err != nil {
		return err
	}
	return queue.consume(ctx, guard, consumer{p}.handle)
}

// crashPoint ends the process with no tidying, as a kill would.
func crashPoint(name string) {
	if *crash == name {
		fmt.Println("crashing", name)
		os.Exit(137)
	}
}
