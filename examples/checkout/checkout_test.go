package main

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncetest"
)

// effects are what orders have done to the world.
type effects struct{ reserved, charges, receipts int }

func effectsOf(t *testing.T, store *onceward.Store, p provider) (e effects) {
	require.NoError(t, store.View(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		left, err := stockOf(tx, "teapot")
		e.reserved = openingStock["teapot"] - left
		return err
	}))
	count := func(list string) int {
		lines, err := p.read(list)
		require.NoError(t, err)
		return strings.Count(lines, "\n")
	}
	e.charges, e.receipts = count("charges"), count("receipts")
	return e
}

func TestAnOrderHasEachEffectOnceWhereverItCrashes(t *testing.T) {
	t.Parallel()
	teapot := order{Item: "teapot", Cents: 1200, Email: "buyer@example.com"}
	oncetest.EachCrash(t, func(t *testing.T, point oncetest.CrashPoint) {
		s := shop{provider{t.TempDir()}}
		h := oncetest.New(t, s.options())

		h.CrashAt(point)
		_, _ = s.checkout(t.Context(), h.Store(), "order-7", teapot)
		h.Recover() // restarts, and lets the reconciler and the resumer work

		require.Equal(t, effects{reserved: 1, charges: 1, receipts: 1}, effectsOf(t, h.Store(), s.provider))
	})
}

func TestAnOrderThatFailsLeavesNoEffectWhereverItCrashes(t *testing.T) {
	for says, o := range map[string]order{"declined": {Item: "teapot", Cents: 999_999}, "out of stock": {Item: "samovar", Cents: 1200}} {
		t.Run(says, func(t *testing.T) {
			t.Parallel()
			oncetest.EachCrash(t, func(t *testing.T, point oncetest.CrashPoint) {
				s := shop{provider{t.TempDir()}}
				h := oncetest.New(t, s.options())

				h.CrashAt(point)
				_, _ = s.checkout(t.Context(), h.Store(), "order-7", o)
				h.Recover()
				assert.Zero(t, effectsOf(t, h.Store(), s.provider))

				_, err := s.checkout(t.Context(), h.Store(), "order-7", o)
				var failed *onceward.FailedError
				require.ErrorAs(t, err, &failed)
				assert.Contains(t, failed.Message, says)
			})
		})
	}
}
