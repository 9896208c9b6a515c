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

func TestATransactionUnderANilClaimIsRefused(t *testing.T) {
	_, err := onceward.CompleteTx(t.Context(), nil, func(context.Context, *onceward.Tx) (int, error) { return 1, nil })
	require.ErrorIs(t, err, onceward.ErrInvalid)
}
