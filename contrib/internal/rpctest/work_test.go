package rpctest

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/code"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/oncerpc"
	"github.com/onceward/onceward/oncetest"
)

func chargeIs(method oncerpc.MethodOptions) oncerpc.Options {
	return oncerpc.Options{Methods: map[string]oncerpc.MethodOptions{chargeMethod: method}}
}

// book commits a payment under its run's name, unless failure rolls that back.
func (r *rig) book(ctx context.Context, in *invocation, failure error) (*payment, error) {
	return oncerpc.Commit(ctx, r.store, func(ctx context.Context, tx *onceward.Tx) (*payment, error) {
		res, _ := pay(ctx, in)
		if err := tx.Data().Put([]byte(res.GetId()), []byte("booked")); err != nil {
			return nil, err
		}
		return res, failure
	})
}

func (r *rig) booked(id string) (found bool) {
	require.NoError(r.t, r.store.View(r.t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		found = tx.Data().Get([]byte(id)) != nil
		return nil
	}))
	return found
}

func TestCommitStoresTheWritesWithTheReply(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		var r *rig
		r = start(t, p, config{guard: chargeIs(oncerpc.MethodOptions{Transactional: true}), handler: func(ctx context.Context, in *invocation) (*payment, error) {
			in.setHeader("x-set", "1")
			switch in.run {
			case 1:
				return r.book(ctx, in, in.fail(newStatus(code.Code_INTERNAL)))
			case 2: // it hides the rollback
				_, _ = r.book(ctx, in, errors.New("no"))
				return pay(ctx, in)
			case 4: // it fails after the commit
				_, _ = r.book(ctx, in, nil)
				return nil, errors.New("too late")
			}
			return r.book(ctx, in, nil)
		}})
		assert.Equal(t, code.Code_INTERNAL, r.charge("k").code())
		refused(t, r.charge("k"), oncerpc.ReasonStoreUnavailable, code.Code_UNAVAILABLE)
		for _, want := range [][2]string{{"k", "payment-3"}, {"k", "payment-3"}, {"late", "payment-4"}, {"late", "payment-4"}, {"", "payment-5"}} {
			got := r.charge(want[0])
			paid(t, got, want[1])
			assert.Equal(t, []string{"1"}, got.header["x-set"])
			assert.True(t, r.booked(want[1]))
		}
		assert.False(t, r.booked("payment-1") || r.booked("payment-2"))
	})
}

func TestAfterACrashTheCallIsHeldAndItsCallerHasTheTrueReply(t *testing.T) {
	p, h := anyPair(t), oncetest.New(t, onceward.Options{})
	r := start(t, p, config{opened: h.Store(), handler: func(ctx context.Context, in *invocation) (*payment, error) {
		h.Crash()
		return pay(ctx, in)
	}})
	paid(t, r.charge("k"), "payment-1")
	refused(t, start(t, p, config{opened: h.Store()}).charge("k"), oncerpc.ReasonOutcomeUnknown, code.Code_UNKNOWN)
}

func TestACommitThatFailedIsNeverReportedAsASuccess(t *testing.T) {
	p, h := anyPair(t), oncetest.New(t, onceward.Options{})
	opts := chargeIs(oncerpc.MethodOptions{MarksNoReturn: true})
	var r *rig
	r = start(t, p, config{opened: h.Store(), guard: opts, handler: func(ctx context.Context, in *invocation) (*payment, error) {
		h.Crash()
		_, err := r.book(ctx, in, nil)
		assert.Error(t, err)
		return pay(ctx, in)
	}})
	refused(t, r.charge("k"), oncerpc.ReasonStoreUnavailable, code.Code_UNAVAILABLE)
	paid(t, start(t, p, config{opened: h.Store(), guard: opts}).charge("k"), "payment-1")
}

func TestAHandlerMayCompleteItsOwnClaim(t *testing.T) {
	r := start(t, anyPair(t), config{handler: func(ctx context.Context, in *invocation) (*payment, error) {
		return onceward.CompleteTx(ctx, oncerpc.ClaimFrom(ctx), func(ctx context.Context, _ *onceward.Tx) (*payment, error) { return pay(ctx, in) })
	}})
	paid(t, r.charge("k"), "payment-1")
	paid(t, r.charge("k"), "payment-1")
}

func TestARetryResumesAfterTheFinishedSteps(t *testing.T) {
	var charges atomic.Int64
	r := start(t, anyPair(t), config{guard: chargeIs(oncerpc.MethodOptions{InSteps: true}), handler: func(ctx context.Context, in *invocation) (*payment, error) {
		res, err := onceward.Step(ctx, oncerpc.ClaimFrom(ctx), "charge", func(ctx context.Context, _ string) (*payment, error) {
			charges.Add(1)
			return pay(ctx, in)
		})
		if in.run == 1 {
			return nil, in.fail(newStatus(code.Code_INTERNAL))
		}
		return res, err
	}})
	assert.Equal(t, code.Code_INTERNAL, r.charge("k").code())
	paid(t, r.charge("k"), "payment-1")
	assert.EqualValues(t, 1, charges.Load())
}

func TestAnUnclearStepHoldsTheCallWhateverItsHandlerSays(t *testing.T) {
	r := start(t, anyPair(t), config{guard: chargeIs(oncerpc.MethodOptions{InSteps: true}), handler: func(ctx context.Context, in *invocation) (*payment, error) {
		res, err := onceward.Step(ctx, oncerpc.ClaimFrom(ctx), "charge", func(context.Context, string) (*payment, error) {
			return nil, errors.New("the bank hung up")
		})
		if err != nil {
			return nil, in.fail(newStatus(code.Code_FAILED_PRECONDITION))
		}
		return res, nil
	}})
	refused(t, r.charge("k"), oncerpc.ReasonOutcomeUnknown, code.Code_UNKNOWN)
	refused(t, r.charge("k"), oncerpc.ReasonOutcomeUnknown, code.Code_UNKNOWN)

	verdict := onceward.Verdict{State: onceward.StateCompleted, Reason: "seen", Response: onceward.Response{Body: []byte(`{"id": "found"}`)}}
	_, err := r.store.Resolve(t.Context(), onceward.Resolution{Scope: "shared", Key: "k", Step: "charge", Verdict: verdict})
	require.NoError(t, err)
	paid(t, r.charge("k"), "found")
}

func TestAResumerFinishesACallWithoutItsClient(t *testing.T) {
	finish := func(ctx context.Context, req *charge) (*payment, error) {
		return onceward.Step(ctx, oncerpc.ClaimFrom(ctx), "charge", func(context.Context, string) (*payment, error) {
			return &payment{Id: "resumed", Cents: req.GetCents()}, nil
		})
	}
	r := start(t, anyPair(t), config{
		handler: failFirst(newStatus(code.Code_INTERNAL)),
		guard:   chargeIs(oncerpc.MethodOptions{InSteps: true, KeepRequest: true}),
		store:   onceward.Options{Resumers: map[string]onceward.Resumer{chargeMethod: oncerpc.Resumer(finish)}},
	})
	r.charge("k")
	require.Eventually(t, func() bool { return r.state("k") == onceward.StateCompleted }, time.Minute, 10*time.Millisecond)
	late := r.charge("k")
	paid(t, late, "resumed")
	assert.EqualValues(t, 100, late.payment.GetCents())
}
