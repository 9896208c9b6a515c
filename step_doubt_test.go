package onceward_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/rig"
)

// hookedFile lets a test stand between a store and its file's writes, and counts the reads.
type hookedFile struct {
	*rig.File
	// around, if set, is given each swap, and the function that applies it.
	around func(swap *driver.Swap, apply func())
	reads  int
}

func (h *hookedFile) Swap(ctx context.Context, swaps ...*driver.Swap) {
	for _, swap := range swaps {
		apply := func() { h.File.Swap(ctx, swap) }
		if h.around == nil {
			apply()
		} else {
			h.around(swap, apply)
		}
	}
}

func (h *hookedFile) Get(ctx context.Context, id driver.ID) (driver.Row, error) {
	h.reads++
	return h.File.Get(ctx, id)
}

func openHooked(t *testing.T, opts onceward.Options) (*onceward.Store, *hookedFile) {
	h := &hookedFile{}
	s, _, err := rig.Open(tempPath(t), quietly(opts), filestore.Options{}, func(f *rig.File) driver.Driver {
		h.File = f
		return h
	})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s, h
}

func stateOfKey(t *testing.T, s *onceward.Store, key string) string {
	t.Helper()
	rec, err := s.Get(t.Context(), "acme", key)
	require.NoError(t, err)
	return rec.State.String()
}

func stepEnding(err error) func(context.Context, string) (string, error) {
	return func(context.Context, string) (string, error) { return "done", err }
}

func TestAStepsRetryableSpeaksForThatStepAlone(t *testing.T) {
	t.Parallel()
	s := openStore(t, onceward.Options{})
	notSent := func(ctx context.Context, c *onceward.Claim) (string, error) {
		v, err := onceward.Step(ctx, c, "receipt", stepEnding(onceward.Retryable(errors.New("not sent"))))
		require.Equal(t, onceward.StateRetryable, onceward.StateOf(err))
		return v, err
	}
	for key, test := range map[string]struct {
		work func(context.Context, *onceward.Claim) (string, error)
		want string
	}{
		"by itself": {notSent, "retryable"},
		"inside another step": {func(ctx context.Context, c *onceward.Claim) (string, error) {
			return onceward.Step(ctx, c, "charge", func(ctx context.Context, _ string) (string, error) { return notSent(ctx, c) })
		}, "unknown"},
		"inside a step that agrees": {func(ctx context.Context, c *onceward.Claim) (string, error) {
			return onceward.Step(ctx, c, "charge", func(ctx context.Context, _ string) (string, error) {
				v, err := notSent(ctx, c)
				return v, onceward.Retryable(err)
			})
		}, "retryable"},
		"after a point of no return": {func(ctx context.Context, c *onceward.Claim) (string, error) {
			require.NoError(t, c.MarkNoReturn(ctx))
			return notSent(ctx, c)
		}, "unknown"},
	} {
		_, _, err := onceward.Do(t.Context(), s, orderInSteps(key), test.work)
		require.Error(t, err)
		require.Equal(t, test.want, stateOfKey(t, s, key), key)
	}
}

func TestWorkCannotActOnAStepWhoseOutcomeWasNotRecorded(t *testing.T) {
	t.Parallel()
	for want, lands := range map[string]bool{"unknown": false, "retryable": true} {
		s, file := openHooked(t, onceward.Options{})
		_, _, err := onceward.Do(t.Context(), s, orderInSteps("k"), func(ctx context.Context, c *onceward.Claim) (string, error) {
			_, err := onceward.Step(ctx, c, "charge", func(context.Context, string) (string, error) {
				file.around = func(swap *driver.Swap, apply func()) {
					if lands {
						apply()
					}
					file.around, swap.Err = nil, driver.ErrInDoubt
				}
				return "ch_1", nil
			})
			require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
			_, err = onceward.Step(ctx, c, "give the stock back", stepEnding(nil))
			require.ErrorIs(t, err, onceward.ErrOutcomeUnknown, want)
			require.Equal(t, "charge", c.Progress().UnclearStep)
			return "", onceward.Final(errors.New("not paid"))
		})
		require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
		require.Equal(t, want, stateOfKey(t, s, "k"))
	}
}

// unanswered is a transaction whose commit happens, and is not acknowledged.
type unanswered struct{ driver.Driver }

func (u unanswered) Commit(ctx context.Context, swap *driver.Swap) {
	u.Swap(ctx, swap)
	swap.Err = driver.ErrInDoubt
}

func TestAnOperationDoesNotFailOverAStepThatMayHaveCommitted(t *testing.T) {
	t.Parallel()
	s, ctx := openStore(t, onceward.Options{}), t.Context()
	c := claimOn(t, s, orderInSteps("k"))
	_, err := onceward.StepIn(ctx, c, "book", func(_ context.Context, d driver.Driver, _ string) (int, driver.Transaction, error) {
		return 1, unanswered{d}, nil
	})
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	require.ErrorIs(t, c.Fail(ctx, onceward.Response{}, err), onceward.ErrOutcomeUnknown)
	require.Equal(t, "retryable", stateOfKey(t, s, "k"))
}

func TestAStepThatTimesOutAfterItsVerdictNeedsAnother(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s, _ := openHooked(t, onceward.Options{})
		req := orderInSteps("k")
		req.Timeout = time.Second
		_, err := onceward.Step(t.Context(), claimOn(t, s, req), "charge", func(ctx context.Context, _ string) (string, error) {
			time.Sleep(time.Minute) // its process is paused, and makes the call afterwards
			_, err := s.Resolve(ctx, onceward.Resolution{
				Scope: "acme", Key: "k", Step: "charge", Verdict: onceward.Verdict{State: onceward.StateRetryable, Reason: "not there"},
			})
			require.NoError(t, err)
			return "", errors.New("timeout")
		})
		require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
		require.Equal(t, "unknown", stateOfKey(t, s, "k"))
	})
}

func TestAVerdictDoesNotCompleteAStepWithAValueThatNoAttemptCouldUse(t *testing.T) {
	t.Parallel()
	ctx, happened := t.Context(), onceward.Verdict{State: onceward.StateCompleted, Reason: "the bank has it"}
	s := openStore(t, onceward.Options{Reconcilers: map[string]onceward.Reconciler{
		"order/*": func(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
			if rec.Key == "wrong type" {
				return onceward.Completed(7)
			}
			return happened, nil
		},
	}})
	for _, key := range []string{"no value", "wrong type"} {
		c := claimOn(t, s, orderInSteps(key))
		_, err := onceward.Step(ctx, c, "charge", stepEnding(errors.New("timeout")))
		require.NoError(t, c.Abandon(ctx, onceward.Response{}, err))
		_, err = s.Resolve(ctx, onceward.Resolution{Scope: "acme", Key: key, Step: "charge", Verdict: happened})
		require.ErrorIs(t, err, onceward.ErrInvalid)
		_, _, err = s.Reserve(ctx, orderInSteps(key))
		require.ErrorIs(t, err, onceward.ErrOutcomeUnknown, key)
	}

	c := claimOn(t, s, orderInSteps("needs none"))
	_, err := onceward.Step(ctx, c, "mail", func(context.Context, string) (struct{}, error) { return struct{}{}, errors.New("timeout") })
	require.NoError(t, c.Abandon(ctx, onceward.Response{}, err))
	claimOn(t, s, orderInSteps("needs none"))
}
