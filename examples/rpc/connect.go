package main

import (
	"context"
	"net"
	"net/http"

	"connectrpc.com/connect"

	"github.com/onceward/onceward/contrib/onceconnect"
	"github.com/onceward/onceward/contrib/oncerpc"
	"github.com/onceward/onceward/examples/rpc/paymentsv1"
	"github.com/onceward/onceward/examples/rpc/paymentsv1/paymentsv1connect"
)

type connectService struct {
	paymentsv1connect.UnimplementedPaymentsHandler
	*payments
}

func (s connectService) Charge(ctx context.Context, req *connect.Request[paymentsv1.ChargeRequest]) (*connect.Response[paymentsv1.Payment], error) {
	payment, err := s.charge(ctx, req.Msg)
	if err != nil {
		return nil, err
	}
	return connect.NewResponse(payment), nil
}

func serveConnect(listener net.Listener, guard *oncerpc.Guard, p *payments) (stop func()) {
	service := connectService{payments: p}
	mux := http.NewServeMux()
	mux.Handle(paymentsv1connect.NewPaymentsHandler(service, connect.WithInterceptors(onceconnect.ServerInterceptor(guard))))
	server := &http.Server{Handler: mux}
	go func() { _ = server.Serve(listener) }()
	return func() { _ = server.Shutdown(context.Background()) }
}

func chargeByConnect(ctx context.Context, addr string, req *paymentsv1.ChargeRequest) (*paymentsv1.Payment, error) {
	retries, err := onceconnect.ClientInterceptor(oncerpc.ClientOptions{})
	if err != nil {
		return nil, err
	}
	client := paymentsv1connect.NewPaymentsClient(http.DefaultClient, "http://"+addr, connect.WithInterceptors(retries))
	res, err := client.Charge(ctx, connect.NewRequest(req))
	if err != nil {
		return nil, err
	}
	return res.Msg, nil
}
