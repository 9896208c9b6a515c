package rpctest

import (
	"context"
	"net"
	"testing"

	connectv1 "connectrpc.com/connect"
	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connectinprocess"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	grpcmd "google.golang.org/grpc/metadata"

	"github.com/onceward/onceward/contrib/onceconnect"
	"github.com/onceward/onceward/contrib/onceconnectv2"
	"github.com/onceward/onceward/contrib/oncegrpc"
	"github.com/onceward/onceward/contrib/oncerpc"
)

const handwritten = "/not.Linked/Charge"

func listen(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	return listener
}

func TestHealthChecksNeedNoKey(t *testing.T) {
	r, listener := start(t, anyPair(t), config{guard: oncerpc.Options{RequireKey: true}}), listen(t)
	server := grpc.NewServer(oncegrpc.ServerOptions(r.guard)...)
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	conn := grpcGo{}.dial(t, listener.Addr().String(), nil).(grpcClient).conn
	_, err := grpc_health_v1.NewHealthClient(conn).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
	assert.NoError(t, err)
}

func TestAMethodWithoutASchemaReplaysByItsReplysType(t *testing.T) {
	r, listener := start(t, anyPair(t), config{}), listen(t)
	serveHTTP(t, listener, connectv1.NewUnaryHandlerSimple(handwritten, func(ctx context.Context, req *charge) (*payment, error) {
		return r.invoke(ctx, &invocation{req: req})
	}, connectv1.WithInterceptors(onceconnect.ServerInterceptor(r.guard))))
	c := grpcGo{}.dial(t, listener.Addr().String(), nil)
	for range 2 {
		paid(t, c.call(t.Context(), handwritten, &charge{RequestId: "k"}, nil), "payment-1")
	}
}

func TestConnectV2RefusesAKeyForAMethodWithoutASchema(t *testing.T) {
	r, spec := start(t, anyPair(t), config{}), connect.Spec{Procedure: handwritten}
	server := connect.NewServer(onceconnectv2.ServerInterceptor(r.guard))
	server.Register(connect.Method{Spec: spec, Handler: func(_ context.Context, _ connect.Spec, stream connect.ServerStream) error {
		if err := stream.Receive(&charge{}); err != nil {
			return err
		}
		return stream.Send(&payment{})
	}})
	c := connect.NewClient(connectinprocess.New(server))
	require.NoError(t, c.CallUnary(t.Context(), spec, &charge{}, &payment{}))
	err := c.CallUnary(t.Context(), spec, &charge{RequestId: "k"}, &payment{})
	refused(t, connectV2Answer(nil, err), oncerpc.ReasonKeyUnsupported, code.Code_UNIMPLEMENTED)
}

func TestAKeyForARequestThatIsNotProtobufIsRefused(t *testing.T) {
	r := start(t, anyPair(t), config{})
	ctx := grpcmd.NewIncomingContext(t.Context(), grpcmd.MD(keyed("k")))
	_, err := oncegrpc.UnaryServerInterceptor(r.guard)(ctx, "text", &grpc.UnaryServerInfo{FullMethod: handwritten}, nil)
	assert.Equal(t, oncerpc.ReasonKeyUnsupported, oncegrpc.ReasonOf(err))
}
