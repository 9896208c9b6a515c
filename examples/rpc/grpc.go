package main

import (
	"context"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/onceward/onceward/contrib/oncegrpc"
	"github.com/onceward/onceward/contrib/oncerpc"
	"github.com/onceward/onceward/examples/rpc/paymentsv1"
)

type grpcService struct {
	paymentsv1.UnimplementedPaymentsServer
	*payments
}

func (s grpcService) Charge(ctx context.Context, req *paymentsv1.ChargeRequest) (*paymentsv1.Payment, error) {
	return s.charge(ctx, req)
}

func serveGRPC(listener net.Listener, guard *oncerpc.Guard, p *payments) (stop func()) {
	server := grpc.NewServer(oncegrpc.ServerOptions(guard)...)
	paymentsv1.RegisterPaymentsServer(server, grpcService{payments: p})
	go func() { _ = server.Serve(listener) }()
	return server.GracefulStop
}

func chargeByGRPC(ctx context.Context, addr string, req *paymentsv1.ChargeRequest) (*paymentsv1.Payment, error) {
	plaintext := grpc.WithTransportCredentials(insecure.NewCredentials())

	keys, err := oncegrpc.UnaryClientInterceptor(oncerpc.ClientOptions{})
	if err != nil {
		return nil, err
	}
	conn, err := grpc.NewClient(addr, plaintext,
		grpc.WithChainUnaryInterceptor(keys), grpc.WithDefaultServiceConfig(oncegrpc.RetryConfig))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return paymentsv1.NewPaymentsClient(conn).Charge(ctx, req)
}
