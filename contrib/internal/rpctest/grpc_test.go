package rpctest

import (
	"context"
	"encoding/base64"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	grpcmd "google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/onceward/onceward/contrib/oncegrpc"
	"github.com/onceward/onceward/contrib/oncerpc"
	"github.com/onceward/onceward/examples/rpc/paymentsv1"
)

type grpcGo struct {
	// serviceConfig, if set, is the client's.
	serviceConfig string
}

func (grpcGo) serve(t *testing.T, listener net.Listener, r *rig) {
	outer := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (_ any, err error) {
		defer func() {
			if recover() != nil {
				err = status.Error(codes.Internal, "panic")
			}
		}()
		_ = grpc.SetTrailer(ctx, grpcmd.Pairs("x-call", r.arrived()))
		return next(ctx, req)
	}
	opts := oncegrpc.ServerOptions(r.guard, grpc.ChainUnaryInterceptor(outer))
	if r.twice {
		opts = oncegrpc.ServerOptions(r.guard, opts...)
	}
	server := grpc.NewServer(opts...)
	paymentsv1.RegisterPaymentsServer(server, grpcService{rig: r})
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
}

type grpcService struct {
	paymentsv1.UnimplementedPaymentsServer
	rig *rig
}

func (s grpcService) handle(ctx context.Context, req proto.Message) (*payment, error) {
	setter := func(set func(context.Context, grpcmd.MD) error) func(string, ...string) {
		return func(name string, values ...string) {
			for _, value := range values {
				if strings.HasSuffix(name, "-bin") {
					decoded, _ := base64.RawStdEncoding.DecodeString(value)
					value = string(decoded)
				}
				assert.NoError(s.rig.t, set(ctx, grpcmd.Pairs(name, value)))
			}
		}
	}
	return s.rig.invoke(ctx, &invocation{req: req, setHeader: setter(grpc.SetHeader), setTrailer: setter(grpc.SetTrailer), fail: status.ErrorProto})
}

func (s grpcService) Charge(ctx context.Context, req *charge) (*payment, error) {
	return s.handle(ctx, req)
}
func (s grpcService) Refund(ctx context.Context, req *ref) (*payment, error) {
	return s.handle(ctx, req)
}
func (s grpcService) GetPayment(ctx context.Context, req *ref) (*payment, error) {
	return s.handle(ctx, req)
}

func (s grpcService) ChargeAll(stream grpc.ClientStreamingServer[charge, payment]) error {
	req, err := stream.Recv()
	if err != nil {
		return err
	}
	res, err := s.handle(stream.Context(), req)
	if err != nil {
		return err
	}
	return stream.SendAndClose(res)
}

func (g grpcGo) dial(t *testing.T, addr string, opts *oncerpc.ClientOptions) client {
	dialOpts := []grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(1 << 30)),
	}
	if g.serviceConfig != "" {
		dialOpts = append(dialOpts, grpc.WithDefaultServiceConfig(g.serviceConfig))
	}
	if opts != nil {
		keys, err := oncegrpc.UnaryClientInterceptor(*opts)
		require.NoError(t, err)
		dialOpts = append(dialOpts, grpc.WithChainUnaryInterceptor(keys))
	}
	conn, err := grpc.NewClient(addr, dialOpts...)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return grpcClient{conn}
}

type grpcClient struct{ conn *grpc.ClientConn }

func (c grpcClient) call(ctx context.Context, method string, req proto.Message, md metadata) answer {
	var header, trailer grpcmd.MD
	res := &payment{}
	err := c.conn.Invoke(grpcmd.NewOutgoingContext(ctx, grpcmd.MD(md)), method, req, res, grpc.Header(&header), grpc.Trailer(&trailer))
	return answer{res, status.Convert(err).Proto(), oncegrpc.ReasonOf(err), encoded(header), encoded(trailer)}
}

func encoded(md grpcmd.MD) metadata {
	wire := metadata{}
	for name, values := range md {
		for _, value := range values {
			if strings.HasSuffix(name, "-bin") {
				value = base64.RawStdEncoding.EncodeToString([]byte(value))
			}
			wire.Append(name, value)
		}
	}
	return wire
}

func (c grpcClient) stream(ctx context.Context, req *charge, md metadata) answer {
	var res *payment
	stream, err := paymentsv1.NewPaymentsClient(c.conn).ChargeAll(grpcmd.NewOutgoingContext(ctx, grpcmd.MD(md)))
	if err == nil {
		_ = stream.Send(req) // the next call has the error
		res, err = stream.CloseAndRecv()
	}
	return answer{payment: res, status: status.Convert(err).Proto(), reason: oncegrpc.ReasonOf(err)}
}
