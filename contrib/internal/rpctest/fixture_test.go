package rpctest

import (
	"context"
	"log/slog"
	"net"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/oncerpc"
	"github.com/onceward/onceward/examples/rpc/paymentsv1"
)

type (
	charge   = paymentsv1.ChargeRequest
	ref      = paymentsv1.PaymentRef
	payment  = paymentsv1.Payment
	metadata = oncerpc.Metadata
)

const (
	chargeMethod = paymentsv1.Payments_Charge_FullMethodName
	refundMethod = paymentsv1.Payments_Refund_FullMethodName
	getMethod    = paymentsv1.Payments_GetPayment_FullMethodName
	streamMethod = paymentsv1.Payments_ChargeAll_FullMethodName
)

// A library is one of the three behind a common face. Its servers run the rig's handler for
// every method, behind an interceptor that sets the trailer x-call and recovers from panics.
type library interface {
	serve(t *testing.T, listener net.Listener, r *rig)
	// dial gives the client Onceward's interceptor, unless opts is nil.
	dial(t *testing.T, addr string, opts *oncerpc.ClientOptions) client
}

type client interface {
	call(ctx context.Context, method string, req proto.Message, md metadata) answer
	stream(ctx context.Context, req *charge, md metadata) answer
}

type answer struct {
	payment         *payment
	status          *status.Status
	reason          oncerpc.Reason
	header, trailer metadata
}

func (a answer) code() code.Code { return code.Code(a.status.GetCode()) }

func (a answer) replayed() bool { return a.header.Get(oncerpc.ReplayedMetadata) == "true" }

// An invocation is one run of a handler.
type invocation struct {
	req proto.Message
	// run counts from 1.
	run                   int64
	setHeader, setTrailer func(name string, values ...string)
	// fail returns the library's error for a status.
	fail func(*status.Status) error
}

type handler func(context.Context, *invocation) (*payment, error)

func pay(_ context.Context, in *invocation) (*payment, error) {
	return &payment{Id: "payment-" + strconv.FormatInt(in.run, 10)}, nil
}

// failFirst makes a handler that answers its first run with a status, and then pays.
func failFirst(st *status.Status) handler {
	return func(ctx context.Context, in *invocation) (*payment, error) {
		if in.run == 1 {
			return nil, in.fail(st)
		}
		return pay(ctx, in)
	}
}

func newStatus(c code.Code, details ...proto.Message) *status.Status {
	st := &status.Status{Code: int32(c), Message: "the bank says 100% no: é"}
	for _, detail := range details {
		packed, _ := anypb.New(detail)
		st.Details = append(st.Details, packed)
	}
	return st
}

// A pair is a server's library and a client's.
type pair struct{ server, client library }

var pairs = map[string]pair{
	"grpc":                   {grpcGo{}, grpcGo{}},
	"connect":                {connectV1{}, connectV1{}},
	"connectv2 in JSON":      {connectV2{}, connectV2{json: true}},
	"grpc to connect":        {connectV1{}, grpcGo{}},
	"connectv2 to grpc":      {grpcGo{}, connectV2{grpc: true}},
	"grpc-web to connect v2": {connectV2{}, connectV1{web: true}},
}

// forEachPair is for what depends on the library.
func forEachPair(t *testing.T, test func(*testing.T, pair)) {
	t.Parallel()
	for name, p := range pairs {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, p)
		})
	}
}

// anyPair is for what does not.
func anyPair(t *testing.T) pair {
	t.Parallel()
	return pairs["grpc"]
}

type config struct {
	handler handler
	store   onceward.Options
	guard   oncerpc.Options
	// opened, if set, is used in place of a new store.
	opened *onceward.Store
	// twice installs the guard's interceptor twice.
	twice bool
}

// A rig is a guarded server on loopback, and a client with no interceptor.
type rig struct {
	config
	t      *testing.T
	path   string
	store  *onceward.Store
	guard  *oncerpc.Guard
	addr   string
	client client

	// calls counts what arrives at the server, and runs what reaches its handler.
	calls, runs atomic.Int64

	mu    sync.Mutex
	conns []net.Conn
}

func start(t *testing.T, p pair, c config) *rig {
	r := &rig{config: c, t: t, path: filepath.Join(t.TempDir(), "once.db")}
	if c.handler == nil {
		r.handler = pay
	}
	if c.guard.Scope == nil {
		c.guard.Scope = oncerpc.SharedScope
	}
	c.store.Logger = slog.New(slog.DiscardHandler)

	var err error
	r.store = c.opened
	if r.store == nil {
		r.store, err = onceward.Open(r.path, c.store)
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, r.store.Close()) })
	}
	r.guard, err = oncerpc.NewGuard(r.store, c.guard)
	require.NoError(t, err)
	r.addr = r.listen(p.server)
	r.client = p.client.dial(t, r.addr, nil)
	return r
}

func (r *rig) listen(server library) (addr string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(r.t, err)
	server.serve(r.t, trackingListener{listener, r}, r)
	return listener.Addr().String()
}

type trackingListener struct {
	net.Listener
	rig *rig
}

func (l trackingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.rig.mu.Lock()
		defer l.rig.mu.Unlock()
		l.rig.conns = append(l.rig.conns, conn)
	}
	return conn, err
}

// cut breaks every connection.
func (r *rig) cut() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, conn := range r.conns {
		conn.Close()
	}
}

func (r *rig) invoke(ctx context.Context, in *invocation) (*payment, error) {
	in.run = r.runs.Add(1)
	return r.handler(ctx, in)
}

// arrived returns the value of the trailer x-call.
func (r *rig) arrived() string { return strconv.FormatInt(r.calls.Add(1), 10) }

// charge sends one request, with its key in its field.
func (r *rig) charge(key string) answer {
	return r.send(chargeMethod, &charge{RequestId: key, Cents: 100}, nil)
}

func (r *rig) send(method string, req proto.Message, md metadata) answer {
	return r.client.call(r.t.Context(), method, req, md)
}

func keyed(key ...string) metadata { return metadata{oncerpc.KeyMetadata: key} }

func (r *rig) record(key string) *onceward.Record {
	rec, err := r.store.Get(r.t.Context(), "shared", key)
	require.NoError(r.t, err)
	return rec
}

func (r *rig) resolve(key string, v onceward.Verdict) {
	v.Reason = "seen at the bank"
	_, err := r.store.Resolve(r.t.Context(), onceward.Resolution{Scope: "shared", Key: key, Verdict: v})
	require.NoError(r.t, err)
}

// A gate holds a handler in the middle of its work.
type gate struct{ entered, opened chan struct{} }

func newGate() gate { return gate{make(chan struct{}, 100), make(chan struct{})} }

func (g gate) pay(ctx context.Context, in *invocation) (*payment, error) {
	g.entered <- struct{}{}
	select {
	case <-g.opened:
		return pay(ctx, in)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func refused(t *testing.T, got answer, reason oncerpc.Reason, c code.Code) {
	t.Helper()
	assert.Equal(t, reason, got.reason, "%v", got.status)
	assert.Equal(t, c, got.code())
}

func paid(t *testing.T, got answer, id string) {
	t.Helper()
	assert.Nil(t, got.status)
	assert.Equal(t, id, got.payment.GetId())
}

// custom returns the names that tests set, except the one that differs for each call.
func custom(md metadata) metadata {
	kept := metadata{}
	for name, values := range md {
		if strings.HasPrefix(name, "x-") && name != "x-call" {
			kept[name] = values
		}
	}
	return kept
}
