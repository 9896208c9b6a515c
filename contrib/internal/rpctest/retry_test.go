package rpctest

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	connectv1 "connectrpc.com/connect"
	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connectinprocess"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/oncegrpc"
	"github.com/onceward/onceward/contrib/oncerpc"
)

var quickRetries = &oncerpc.ClientOptions{MaxAttempts: 5, MinBackoff: time.Millisecond}

func (r *rig) awaitCalls(n int64) {
	require.Eventually(r.t, func() bool { return r.calls.Load() >= n }, time.Minute, time.Millisecond)
}

func TestTheHandlerOutlivesItsCallersHangUp(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		gate := newGate()
		r := start(t, p, config{handler: func(ctx context.Context, in *invocation) (*payment, error) {
			res, err := gate.pay(ctx, in)
			in.setHeader("x-late", "1")
			return res, err
		}})
		ctx, hangUp := context.WithCancel(t.Context())
		go func() {
			<-gate.entered
			hangUp()
		}()
		assert.Equal(t, code.Code_CANCELLED, r.client.call(ctx, chargeMethod, &charge{RequestId: "k", Cents: 100}, nil).code())
		go func() {
			r.awaitCalls(2)
			close(gate.opened)
		}()
		retry := r.charge("k")
		paid(t, retry, "payment-1")
		assert.Equal(t, "1", retry.header.Get("x-late"))
	})
}

// grpc-go ignores a hedgingPolicy, and Connect has none, so this sends what a hedging client would.
func TestHedgedCallsRunOnceAndAllGetTheAnswer(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		const hedges = 16
		gate := newGate()
		r := start(t, p, config{handler: gate.pay})
		var callers sync.WaitGroup
		for range hedges {
			callers.Go(func() { paid(t, r.charge("k"), "payment-1") })
		}
		r.awaitCalls(hedges)
		close(gate.opened)
		callers.Wait()
		assert.EqualValues(t, 1, r.runs.Load())
	})
}

func TestADuplicateIsRefusedWhenItsWaitIsOver(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		gate := newGate()
		r := start(t, p, config{handler: gate.pay, guard: oncerpc.Options{Wait: time.Millisecond}})
		var first sync.WaitGroup
		first.Go(func() { paid(t, r.charge("k"), "payment-1") })
		<-gate.entered
		refused(t, r.charge("k"), oncerpc.ReasonInProgress, code.Code_UNAVAILABLE)
		close(gate.opened)
		first.Wait()
	})
}

func TestADuplicatesWaitEndsBeforeItsDeadline(t *testing.T) {
	gate := newGate()
	r := start(t, anyPair(t), config{handler: gate.pay, guard: oncerpc.Options{Wait: time.Hour}})
	var first sync.WaitGroup
	first.Go(func() { paid(t, r.charge("k"), "payment-1") })
	<-gate.entered
	call := &oncerpc.Call{Method: chargeMethod, Message: &charge{RequestId: "k", Cents: 100}}
	reply := r.guard.Serve(nearDeadline{t.Context()}, call, nil)
	assert.Equal(t, oncerpc.ReasonInProgress, oncerpc.ReasonOf(reply.Status))
	close(gate.opened)
	first.Wait()
}

// nearDeadline never ends, so only the guard can end the wait.
type nearDeadline struct{ context.Context }

func (nearDeadline) Deadline() (time.Time, bool) { return time.Now().Add(10 * time.Millisecond), true }

func TestGRPCsOwnRetryPolicyWaitsOutWorkInProgress(t *testing.T) {
	gate := newGate()
	r := start(t, anyPair(t), config{handler: gate.pay, guard: oncerpc.Options{Wait: time.Millisecond}})
	var callers sync.WaitGroup
	callers.Go(func() { paid(t, r.charge("k"), "payment-1") })
	<-gate.entered
	stock := grpcGo{serviceConfig: oncegrpc.RetryConfig}.dial(t, r.addr, nil)
	callers.Go(func() {
		paid(t, stock.call(t.Context(), chargeMethod, &charge{RequestId: "k", Cents: 100}, nil), "payment-1")
	})
	r.awaitCalls(3) // the first, a refusal and its retry
	close(gate.opened)
	callers.Wait()
}

func TestALostAnswerIsRetriedUnderItsKey(t *testing.T) {
	test := func(t *testing.T, p pair, opts *oncerpc.ClientOptions) {
		var r *rig
		r = start(t, p, config{handler: func(ctx context.Context, in *invocation) (*payment, error) {
			r.cut()
			return pay(ctx, in)
		}})
		req := &charge{Cents: 100}
		got := p.client.dial(t, r.addr, opts).call(t.Context(), chargeMethod, req, nil)
		paid(t, got, "payment-1")
		assert.True(t, got.replayed())
		assert.Empty(t, req.GetRequestId())
	}
	t.Run("by the channel", func(t *testing.T) {
		t.Parallel()
		test(t, pair{grpcGo{}, grpcGo{serviceConfig: oncegrpc.RetryConfig}}, &oncerpc.ClientOptions{})
	})
	forEachPair(t, func(t *testing.T, p pair) { test(t, p, quickRetries) })
}

func TestTheClientRetriesOnlyWhatMayPass(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		soon, never := &errdetails.RetryInfo{}, &errdetails.RetryInfo{RetryDelay: durationpb.New(time.Hour)}
		busy := func(_ context.Context, in *invocation) (*payment, error) {
			return nil, onceward.Retryable(in.fail(newStatus(code.Code_UNAVAILABLE)))
		}
		var current handler
		var mu sync.Mutex
		r := start(t, p, config{handler: func(ctx context.Context, in *invocation) (*payment, error) {
			mu.Lock()
			defer mu.Unlock()
			return current(ctx, in)
		}})
		c := p.client.dial(t, r.addr, quickRetries)
		for name, tc := range map[string]struct {
			handler     handler
			calls, runs int64
			want        code.Code
		}{
			"a rate limit":              {failFirst(newStatus(code.Code_RESOURCE_EXHAUSTED, soon)), 2, 2, code.Code_OK},
			"a delay past the deadline": {failFirst(newStatus(code.Code_RESOURCE_EXHAUSTED, never)), 1, 1, code.Code_RESOURCE_EXHAUSTED},
			"a failure":                 {failFirst(newStatus(code.Code_INTERNAL)), 1, 1, code.Code_INTERNAL},
			"an unclear outage":         {failFirst(newStatus(code.Code_UNAVAILABLE)), 2, 1, code.Code_UNKNOWN},
			"a lasting one":             {busy, 5, 5, code.Code_UNAVAILABLE},
		} {
			mu.Lock()
			current = tc.handler
			mu.Unlock()
			r.calls.Store(0)
			r.runs.Store(0)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			got := c.call(ctx, chargeMethod, &charge{}, nil)
			cancel()
			assert.Equal(t, []any{tc.want, tc.calls, tc.runs}, []any{got.code(), r.calls.Load(), r.runs.Load()}, name)
		}
	})
}

func TestEachCallGetsItsOwnKeyUnlessItBringsOne(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		r := start(t, p, config{guard: oncerpc.Options{RequireKey: true}})
		c, req, md := p.client.dial(t, r.addr, quickRetries), &charge{}, metadata{}
		paid(t, c.call(t.Context(), chargeMethod, req, md), "payment-1")
		paid(t, c.call(t.Context(), chargeMethod, req, md), "payment-2")
		assert.Empty(t, md)

		op := oncerpc.NewOperation()
		paid(t, c.call(oncerpc.WithOperation(t.Context(), op), chargeMethod, req, nil), "payment-3")
		paid(t, c.call(t.Context(), chargeMethod, &charge{RequestId: op.Key}, nil), "payment-3")
		paid(t, c.call(t.Context(), chargeMethod, req, keyed(op.Key)), "payment-3")

		saved := oncerpc.Operation{Key: "last week's", FirstSent: time.Now().AddDate(0, 0, -7)}
		late := c.call(oncerpc.WithOperation(t.Context(), saved), chargeMethod, req, nil)
		refused(t, late, oncerpc.ReasonRequestTooOld, code.Code_FAILED_PRECONDITION)
	})
}

func TestAConnectRequestOrContextCanServeTwoPayments(t *testing.T) {
	r := start(t, anyPair(t), config{guard: oncerpc.Options{RequireKey: true}})
	v1, req := connectV1{}.dial(t, r.listen(connectV1{}), quickRetries).(connectClient), connectv1.NewRequest(&charge{})
	paid(t, connectAnswer(v1.Charge(t.Context(), req)), "payment-1")
	paid(t, connectAnswer(v1.Charge(t.Context(), req)), "payment-2")

	v2 := connectV2{}.dial(t, r.listen(connectV2{}), quickRetries).(connectV2Client)
	ctx, info := connect.NewClientContext(t.Context())
	paid(t, connectV2Answer(v2.Charge(ctx, &charge{})), "payment-3")
	paid(t, connectV2Answer(v2.Charge(ctx, &charge{})), "payment-4")
	assert.Zero(t, info.RequestHeader().Len())
}

func TestACallWithinOneProcessInheritsNeitherClaimNorKey(t *testing.T) {
	var keyless, keying connectV2Client
	r := start(t, anyPair(t), config{handler: func(ctx context.Context, in *invocation) (*payment, error) {
		if inner, ok := in.req.(*ref); ok {
			assert.Equal(t, inner.GetId() == "keyed", oncerpc.ClaimFrom(ctx) != nil)
			return pay(ctx, in)
		}
		paid(t, keyless.call(ctx, refundMethod, &ref{}, nil), "payment-2")
		return keying.Refund(ctx, &ref{Id: "keyed"})
	}})
	transport := connectinprocess.New(connectV2{}.newServer(r))
	keyless, keying = newConnectV2Client(t, transport, nil), newConnectV2Client(t, transport, quickRetries)
	paid(t, keying.call(oncerpc.WithOperation(t.Context(), oncerpc.NewOperation()), chargeMethod, &charge{}, nil), "payment-3")
}

func TestConnectV2DoesNotPinAnotherServersError(t *testing.T) {
	t.Parallel()
	r := start(t, pair{connectV2{}, connectV2{}}, config{handler: func(context.Context, *invocation) (*payment, error) {
		return nil, connect.NewError(connect.CodeNotFound, "downstream").WithRemote()
	}})
	first := r.charge("k")
	assert.Equal(t, code.Code_INTERNAL, first.code())
	assert.False(t, strings.Contains(first.status.GetMessage(), "downstream"))
	assert.Equal(t, onceward.StateUnknown, r.state("k"))
}
