// Command payments shows a payment being taken once, however often it is sent
// and wherever the service is killed. With no flags it runs a tour and ends.
// With -listen it only serves, and with -ui it shows the operator's console on
// made-up incidents. The part to copy is service.go.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
)

var (
	listen    = flag.String("listen", "", "only serve, on this `address`, such as 127.0.0.1:8080")
	ui        = flag.Bool("ui", false, "serve the console, on a temporary store that has something of everything")
	keep      = flag.String("dir", "", "with -listen, keep the data in this `directory` (default: a temporary one)")
	reconcile = flag.Bool("reconcile", true, "with -listen, look interrupted payments up at the bank")
	stall     = flag.Bool("stall", false, "with -listen, hang after charging, so that there is time for kill -9")
)

// What a serving process prints, and the tour waits for.
const (
	listeningOn = "listening on "
	consoleAt   = "open the console: "
	stalled     = "charged, and stalling before the response"
)

func main() {
	flag.Parse()
	if *ui {
		*listen, *reconcile = cmp.Or(*listen, "127.0.0.1:0"), false
	}
	if flag.NArg() > 0 || (*ui && (*keep != "" || *stall)) || (*listen == "" && flag.NFlag() > 0) {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "payments:", err)
		os.Exit(1)
	}
}

func run() (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	dir := *keep
	if dir == "" {
		if dir, err = os.MkdirTemp("", "payments"); err != nil {
			return err
		}
		defer os.RemoveAll(dir)
	}
	if *listen == "" {
		return runTour(ctx, dir)
	}
	return serve(ctx, dir)
}

func serve(ctx context.Context, dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	bank, err := openBank(filepath.Join(dir, "bank.jsonl"))
	if err != nil {
		return err
	}
	defer bank.file.Close()
	if *stall {
		bank.afterCharge = func() {
			fmt.Println(stalled)
			<-ctx.Done()
		}
	}

	svc := service{bank}
	var opts onceward.Options
	if *reconcile {
		opts.Reconcilers = svc.reconcilers()
	}
	if *ui { // its incidents are made up
		opts.Logger = slog.New(slog.DiscardHandler)
	}
	store, err := onceward.Open(filepath.Join(dir, "keys.db"), opts)
	if err != nil {
		return err
	}
	defer store.Close()
	if err := admin.Serve(store); err != nil { // for: onceward list --db DIR/keys.db
		return err
	}
	routes, err := svc.routes(store)
	if err == nil && *ui {
		routes, err = withConsole(routes, store)
	}
	if err != nil {
		return err
	}

	listener, err := net.Listen("tcp", *listen)
	if err != nil {
		return err
	}
	url := "http://" + listener.Addr().String()
	fmt.Println(listeningOn + url)
	fmt.Printf("send this twice: curl -i %s/payments -H 'Idempotency-Key: order-1' --json '{\"amount\":100}'\n", url)
	server := &http.Server{Handler: routes, ReadTimeout: 10 * time.Second}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	if *ui {
		d := &demo{ctx, store, bank, url}
		export := filepath.Join(dir, "export.jsonl")
		if err := d.fill(export); err != nil {
			return errors.Join(err, server.Close())
		}
		go d.trickle()
		fmt.Println("the bank's export, to upload under \"Many at once\":", export)
		fmt.Println(consoleAt + url + consolePath)
	}
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		drain, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		return errors.Join(server.Shutdown(drain), store.Shutdown(drain))
	}
}
