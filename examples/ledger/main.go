// Command ledger is an invoicing service, and a receiver of its webhooks. Invoice
// numbers have no gaps and each order has one invoice, wherever either is killed.
//
//	export WEBHOOK_SECRET=$(openssl rand -base64 32)
//	go run ./examples/ledger -dir /tmp/ledger -listen 127.0.0.1:8081 receive &
//	go run ./examples/ledger -dir /tmp/ledger -webhook http://127.0.0.1:8081/invoices serve &
//	curl -i 127.0.0.1:8080/invoices -H 'Idempotency-Key: k1' --json '{"order":"7","customer":"acme","cents":1200}'
//	curl 127.0.0.1:8080/balances
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/outbox"
)

var (
	dir     = flag.String("dir", "", "keep the data in this `directory`")
	address = flag.String("listen", "127.0.0.1:8080", "serve on this `address`")
	webhook = flag.String("webhook", "", "for serve, announce invoices to this `URL`")

	listen = net.Listen
)

func main() {
	flag.Parse()
	role := flag.Arg(0)
	if flag.NArg() != 1 || *dir == "" || role != "serve" && role != "receive" {
		fmt.Fprintln(os.Stderr, "usage: ledger -dir DIRECTORY [flags] serve|receive")
		flag.PrintDefaults()
		os.Exit(2)
	}
	if err := run(role); err != nil {
		fmt.Fprintln(os.Stderr, "ledger:", err)
		os.Exit(1)
	}
}

func run(role string) error {
	secret, err := outbox.ParseSecret(os.Getenv("WEBHOOK_SECRET"))
	if err != nil {
		return fmt.Errorf("WEBHOOK_SECRET: %w", err)
	}
	if err := os.MkdirAll(*dir, 0o700); err != nil {
		return err
	}
	store, err := onceward.Open(filepath.Join(*dir, role+".db"), onceward.Options{})
	if err != nil {
		return err
	}
	defer store.Close()
	if err := admin.Serve(store); err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if role == "receive" {
		routes, err := receiver(store, secret, filepath.Join(*dir, "mailed.jsonl"))
		if err != nil {
			return err
		}
		return serve(ctx, routes)
	}

	routes, err := ledger{store}.routes()
	if err != nil {
		return err
	}
	deliver, err := outbox.Webhook(*webhook, outbox.WebhookOptions{Secrets: []outbox.Secret{secret}})
	if err != nil {
		return fmt.Errorf("-webhook: %w", err)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return outbox.Relay(ctx, store, deliver, outbox.Options{}) })
	group.Go(func() error { return serve(ctx, routes) })
	return group.Wait()
}

// serve answers requests until ctx ends, and then lets those under way finish.
func serve(ctx context.Context, routes http.Handler) error {
	listener, err := listen("tcp", *address)
	if err != nil {
		return err
	}
	fmt.Println("listening on", listener.Addr())
	server := &http.Server{Handler: routes, ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second}
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	if err := server.Serve(listener); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return server.Shutdown(context.WithoutCancel(ctx))
}
