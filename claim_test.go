package onceward_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func TestALeaseEndsOnTimeThoughNobodyHasLooked(t *testing.T) {
	d := newDevice(t, today, nil)
	req := benchRequest("k")
	req.Timeout, req.MarksNoReturn = time.Minute, true
	claim, _, err := d.store.Reserve(t.Context(), req)
	require.NoError(t, err)

	d.uptime.Add(int64(time.Minute)) // with no tick
	require.ErrorIs(t, claim.MarkNoReturn(t.Context()), onceward.ErrClaimLost)
	require.ErrorIs(t, claim.Extend(t.Context(), time.Hour), onceward.ErrClaimLost)
}

func TestALateOwnerSettlesOnceItsStepHasAVerdict(t *testing.T) {
	s, req := openStore(t, onceward.Options{}), benchRequest("k")
	req.InSteps = true
	claim, _, err := s.Reserve(t.Context(), req)
	require.NoError(t, err)
	_, err = onceward.Step(t.Context(), claim, "charge", func(context.Context, string) (int, error) { return 0, context.DeadlineExceeded })
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	require.ErrorIs(t, claim.Complete(t.Context(), onceward.Response{}), onceward.ErrOutcomeUnknown)

	verdict := onceward.Verdict{State: onceward.StateCompleted, Response: onceward.Response{Body: []byte("7")}, Reason: "the bank has it"}
	_, err = s.Resolve(t.Context(), onceward.Resolution{Scope: req.Scope, Key: req.Key, Step: "charge", Verdict: verdict})
	require.NoError(t, err)
	require.NoError(t, claim.Complete(t.Context(), onceward.Response{}))
	require.Equal(t, onceward.StateCompleted, claim.Progress().State)
}

func TestATransactionUnderANilClaimIsRefused(t *testing.T) {
	_, err := onceward.CompleteTx(t.Context(), nil, func(context.Context, *onceward.Tx) (int, error) { return 1, nil })
	require.ErrorIs(t, err, onceward.ErrInvalid)
}
