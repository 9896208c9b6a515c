package onceward_test

import (
	"context"
	"errors"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/rig"
)

// siblingErrors are what an errgroup might end a consumer's context with.
var siblingErrors = []error{
	onceward.ErrResponseGone, onceward.ErrInvalid, &onceward.FailedError{}, onceward.Final(errors.New("declined")),
}

// afterSwap calls a function once each write is durable.
type afterSwap struct {
	*rig.File
	then func()
}

func (b afterSwap) Swap(ctx context.Context, swaps ...*driver.Swap) {
	b.File.Swap(ctx, swaps...)
	b.then()
}

func TestWorkThatIsCancelledAsItIsReservedIsRedeliveredWhateverTheCause(t *testing.T) {
	for _, cause := range siblingErrors {
		ctx, cancel := context.WithCancelCause(t.Context())
		s, _, err := rig.Open(tempPath(t), onceward.Options{Logger: slog.New(slog.DiscardHandler)}, filestore.Options{},
			func(b *rig.File) driver.Driver { return afterSwap{b, func() { cancel(cause) }} })
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, s.Close()) })

		_, err = s.Run(ctx, benchRequest("k"), func(context.Context, *onceward.Claim) error {
			t.Error("the work ran")
			return nil
		})
		require.ErrorIs(t, err, context.Canceled)
		require.Equal(t, onceward.Redeliver, onceward.Triage(err), "%v", cause)
		_, err = s.Get(t.Context(), "acme", "k")
		require.ErrorIs(t, err, onceward.ErrNotFound)
	}
}

func TestATransactionThatIsCancelledIsRedeliveredWhateverTheCause(t *testing.T) {
	s := openStore(t, onceward.Options{})
	for _, cause := range siblingErrors {
		ctx, cancel := context.WithCancelCause(t.Context())
		_, _, err := onceward.DoTx(ctx, s, benchRequest("k"), func(ctx context.Context, _ *onceward.Tx) (int, error) {
			cancel(cause)
			return 0, context.Cause(ctx)
		})
		cancel(nil)
		require.Equal(t, onceward.Redeliver, onceward.Triage(err), "%v", cause)
		_, err = s.Get(t.Context(), "acme", "k")
		require.ErrorIs(t, err, onceward.ErrNotFound)
	}
}
