// Command rpc is one payment service behind each of three RPC libraries. The first answer is lost
// on its way to the client, which retries, and the card is charged once.
//
//	go run . grpc | connect | connectv2
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/contrib/oncerpc"
	"github.com/onceward/onceward/examples/rpc/paymentsv1"
)

// A library serves the payments on a listener, and makes a call to them.
type library struct {
	serve  func(net.Listener, *oncerpc.Guard, *payments) (stop func())
	charge func(ctx context.Context, addr string, req *paymentsv1.ChargeRequest) (*paymentsv1.Payment, error)
}

var libraries = map[string]library{
	"grpc":      {serveGRPC, chargeByGRPC},
	"connect":   {serveConnect, chargeByConnect},
	"connectv2": {serveConnectV2, chargeByConnectV2},
}

func main() {
	if len(os.Args) != 2 || libraries[os.Args[1]].serve == nil {
		log.Fatal("usage: rpc grpc | connect | connectv2")
	}
	if err := run(libraries[os.Args[1]], os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(lib library, out io.Writer) (err error) {
	dir, err := os.MkdirTemp("", "rpc")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	store, err := onceward.Open(filepath.Join(dir, "once.db"), onceward.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Close()) }()
	if err := admin.Serve(store); err != nil {
		return err
	}

	guard, err := oncerpc.NewGuard(store, oncerpc.Options{Scope: accountOf})
	if err != nil {
		return err
	}

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	network := &flakyListener{Listener: listener}
	stop := lib.serve(network, guard, &payments{out: out, afterCharge: network.cut})
	defer stop()

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	payment, err := lib.charge(ctx, listener.Addr().String(), &paymentsv1.ChargeRequest{Cents: 1999})
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "client: paid %d cents, as payment %s\n", payment.GetCents(), payment.GetId())
	return nil
}

// accountOf stands in for what an authenticating interceptor would put in the context.
func accountOf(context.Context, *oncerpc.Call) string { return "acme" }

// payments is the service, whichever library carries its calls.
type payments struct {
	out         io.Writer
	afterCharge func()
}

func (p *payments) charge(ctx context.Context, req *paymentsv1.ChargeRequest) (*paymentsv1.Payment, error) {
	id := oncerpc.ClaimFrom(ctx).OperationID() // also the key to give the bank
	fmt.Fprintf(p.out, "server: charging %d cents, as payment %s\n", req.GetCents(), id)
	p.afterCharge()
	return &paymentsv1.Payment{Id: id, Cents: req.GetCents()}, nil
}

// A flakyListener can break the connection that it accepted last.
type flakyListener struct {
	net.Listener
	mu   sync.Mutex
	last net.Conn
}

func (l *flakyListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.last = conn
	return conn, err
}

func (l *flakyListener) cut() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.last.Close()
}
