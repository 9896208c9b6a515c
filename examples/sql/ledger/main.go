// Command ledger is the invoicing service of examples/ledger, with its books in an SQL database.
// Invoice numbers have no gaps, each order has one invoice, and each invoice is announced,
// wherever the service is killed.
//
// On one machine it keeps a store and an SQLite database in a directory:
//
//	export WEBHOOK_SECRET=$(openssl rand -base64 32)
//	go run ./ledger -data /tmp/ledger -webhook http://127.0.0.1:8081/invoices &
//	curl -i 127.0.0.1:8080/invoices -H 'Idempotency-Key: k1' --json '{"order":"7","customer":"acme","cents":1200}'
//	curl 127.0.0.1:8080/balances
//
// With -data postgres://..., any number of replicas share both in PostgreSQL. The command
// "receive" of examples/ledger takes the webhooks.
package main

import (
	"context"
	"database/sql"
	"errors"
	"flag"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/outbox"
)

var (
	data    = flag.String("data", "", "keep the data in this `directory`, or at this postgres:// URL")
	address = flag.String("listen", "127.0.0.1:8080", "serve on this `address`")
	webhook = flag.String("webhook", "", "announce invoices to this `URL`")
	lease   = flag.Duration("lease", 15*time.Second, "on PostgreSQL, take over from a replica that has been silent for this `duration`")

	listen = net.Listen
)

func main() {
	flag.Parse()
	if flag.NArg() != 0 || *data == "" {
		fmt.Fprintln(os.Stderr, "usage: ledger -data DIRECTORY|URL -webhook URL [flags]")
		flag.PrintDefaults()
		os.Exit(2)
	}
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "ledger:", err)
		os.Exit(1)
	}
}

func run() error {
	secret, err := outbox.ParseSecret(os.Getenv("WEBHOOK_SECRET"))
	if err != nil {
		return fmt.Errorf("WEBHOOK_SECRET: %w", err)
	}
	deliver, err := outbox.Webhook(*webhook, outbox.WebhookOptions{Secrets: []outbox.Secret{secret}})
	if err != nil {
		return fmt.Errorf("-webhook: %w", err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	store, db, err := open(ctx, *data)
	if err != nil {
		return err
	}
	defer db.Close()
	defer store.Close()
	db.SetMaxOpenConns(16)

	if err := migrate(ctx, db); err != nil {
		return err
	}
	routes, err := ledger{db}.routes(ctx, store)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return outbox.Relay(ctx, store, deliver, outbox.Options{}) })
	group.Go(func() error { return serve(ctx, routes) })
	return group.Wait()
}

func open(ctx context.Context, place string) (*onceward.Store, *sql.DB, error) {
	if strings.Contains(place, "://") {
		return openPostgres(ctx, place)
	}
	if err := os.MkdirAll(place, 0o700); err != nil {
		return nil, nil, err
	}
	return openFiles(place)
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
