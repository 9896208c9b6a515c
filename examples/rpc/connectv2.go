package main

import (
	"context"
	"net"
	"net/http"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"

	"github.com/onceward/onceward/contrib/onceconnectv2"
	"github.com/onceward/onceward/contrib/oncerpc"
	"github.com/onceward/onceward/examples/rpc/paymentsv1"
	"github.com/onceward/onceward/examples/rpc/paymentsv1/paymentsv1connectv2"
)

type connectV2Service struct {
	paymentsv1connectv2.UnimplementedPaymentsHandler
	*payments
}

func (s connectV2Service) Charge(ctx context.Context, req *paymentsv1.ChargeRequest) (*paymentsv1.Payment, error) {
	return s.charge(ctx, req)
}

func serveConnectV2(listener net.Listener, guard *oncerpc.Guard, p *payments) (stop func()) {
	methods := connect.NewServer(onceconnectv2.ServerInterceptor(guard))
	paymentsv1connectv2.RegisterPaymentsHandler(methods, connectV2Service{payments: p})
	mux := http.NewServeMux()
	connecthttp.Mount(mux, methods)
	server := &http.Server{Handler: mux}
	go func() { _ = server.Serve(listener) }()
	return func() { _ = server.Shutdown(context.Background()) }
}

func chargeByConnectV2(ctx context.Context, addr string, req *paymentsv1.ChargeRequest) (*paymentsv1.Payment, error) {
	retries, err := onceconnectv2.ClientInterceptor(oncerpc.ClientOptions{})
	if err != nil {
		return nil, err
	}
	client := connect.NewClient(connecthttp.NewTransport(http.DefaultClient, "http://"+addr), retries)
	return paymentsv1connectv2.NewPaymentsClient(client).Charge(ctx, req)
}
