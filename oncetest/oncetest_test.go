package oncetest_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncetest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// bank counts the charges under each operation ID.
type bank map[string]int

func (b bank) charge(ctx context.Context, store *onceward.Store) (string, error) {
	req := onceward.Request{Scope: "acme", Key: "order-7", Kind: "charge", Fingerprint: onceward.NoFingerprint, OperationID: "op"}
	receipt, _, err := onceward.Do(ctx, store, req, func(ctx context.Context, c *onceward.Claim) (string, error) {
		b[c.OperationID()]++
		return "paid", c.Note(ctx, "step", "charged")
	})
	return receipt, err
}

func (b bank) lookUp(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
	if b[rec.OperationID] == 0 {
		return onceward.Verdict{State: onceward.StateRetryable}, nil
	}
	return onceward.Completed("paid")
}

func TestACrashAfterTheChargeIsReconciled(t *testing.T) {
	bank := bank{}
	h := oncetest.New(t, onceward.Options{Reconcilers: map[string]onceward.Reconciler{"charge": bank.lookUp}})

	h.CrashAfterWork()
	_, _ = bank.charge(t.Context(), h.Store()) // charges, and dies before recording it

	receipt, err := bank.charge(t.Context(), h.Store()) // the retry, after a restart
	require.NoError(t, err)
	require.Equal(t, "paid", receipt)
	require.Equal(t, 1, bank["op"])
}

func TestACrashAfterWorkKeepsItsNotesAndLosesItsOutcome(t *testing.T) {
	h := oncetest.New(t, onceward.Options{})
	h.CrashAfterWork()
	_, _ = bank{}.charge(t.Context(), h.Store())

	rec, err := h.Store().Get(t.Context(), "acme", "order-7")
	require.NoError(t, err)
	require.Equal(t, onceward.StateUnknown, rec.State)
	require.Equal(t, "charged", rec.Notes["step"])
}

func TestACrashBeforeWorkIsUnknownUntilTheQuietPeriodEnds(t *testing.T) {
	bank := bank{}
	h := oncetest.New(t, onceward.Options{Reconcilers: map[string]onceward.Reconciler{"charge": bank.lookUp}})

	h.CrashBeforeWork()
	_, err := bank.charge(t.Context(), h.Store())
	require.ErrorIs(t, err, onceward.ErrUnavailable)

	h.Advance(5*time.Minute + 30*time.Second - 1)
	_, err = bank.charge(t.Context(), h.Store())
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	require.Empty(t, bank)

	h.Advance(1)
	_, err = bank.charge(t.Context(), h.Store())
	require.NoError(t, err)
	require.Equal(t, 1, bank["op"])
}

func TestWorkCanCrashItsOwnStore(t *testing.T) {
	h := oncetest.New(t, onceward.Options{})
	req := onceward.Request{Scope: "acme", Key: "k", Fingerprint: onceward.NoFingerprint}
	_, err := h.Store().Run(t.Context(), req, func(ctx context.Context, c *onceward.Claim) error {
		h.Crash()
		_, _, err := h.Store().Reserve(t.Context(), req)
		require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
		return c.Complete(ctx, onceward.Response{})
	})
	require.ErrorIs(t, err, onceward.ErrNotRecorded)
}

// observed lets a test see the failures of another.
type observed struct {
	testing.TB
	failure string
}

func (o *observed) Error(args ...any) { o.failure += fmt.Sprintln(args...) }

func (o *observed) Run(name string, test func(*observed)) bool {
	return o.TB.(*testing.T).Run(name, func(t *testing.T) {
		inner := &observed{TB: t}
		t.Cleanup(func() { o.failure += inner.failure })
		test(inner)
	})
}

func (o *observed) Fatalf(format string, args ...any) {
	o.failure += fmt.Sprintf(format, args...)
	o.SkipNow()
}

func TestAClockThatWouldGoBackOrOverflowFailsTheTest(t *testing.T) {
	for _, d := range []time.Duration{-1, onceward.Forever} {
		var inner observed
		t.Run(d.String(), func(t *testing.T) {
			inner.TB = t
			oncetest.New(&inner, onceward.Options{}).Advance(d)
		})
		require.Contains(t, inner.failure, "only moves forward")
	}
}

func TestACrashThatNeverHappensFailsTheTest(t *testing.T) {
	var inner observed
	t.Run("inner", func(t *testing.T) {
		inner.TB = t
		oncetest.New(&inner, onceward.Options{}).CrashAfterWork()
	})
	require.Contains(t, inner.failure, "no work reached it")
}
