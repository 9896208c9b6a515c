package oncetest_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncetest"
)

// A shop counts the effects of an order's steps, by name.
type shop struct {
	*oncetest.Harness
	t    *testing.T
	work func(ctx context.Context, c *onceward.Claim, s *shop) error

	mu      sync.Mutex
	effects map[string]int
}

func newShop(t *testing.T, work func(context.Context, *onceward.Claim, *shop) error) *shop {
	s := &shop{t: t, work: work, effects: map[string]int{}}
	s.Harness = oncetest.New(t, onceward.Options{
		Reconcilers: map[string]onceward.Reconciler{"order/*": s.lookUp},
		Resumers:    map[string]onceward.Resumer{"order": onceward.Resume(s.fulfil)},
	})
	return s
}

func (s *shop) fulfil(ctx context.Context, c *onceward.Claim, _ []byte) (string, error) {
	return "done", s.work(ctx, c, s)
}

func (s *shop) order() (replayed bool, err error) {
	req := onceward.Request{Scope: "acme", Key: "order-7", Kind: "order", Fingerprint: onceward.NoFingerprint, InSteps: true, Input: []byte("tea")}
	_, replayed, err = onceward.Do(s.t.Context(), s.Store(), req, func(ctx context.Context, c *onceward.Claim) (string, error) {
		return s.fulfil(ctx, c, nil)
	})
	return replayed, err
}

func (s *shop) act(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.effects[name]++
}

// step takes a step whose value has a size.
func (s *shop) step(ctx context.Context, c *onceward.Claim, name string, size int) error {
	_, err := onceward.Step(ctx, c, name, func(context.Context, string) (string, error) {
		s.act(name)
		return strings.Repeat("x", size), nil
	})
	return err
}

func (s *shop) lookUp(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.effects[rec.Step.Name] == 0 {
		return onceward.Verdict{State: onceward.StateRetryable}, nil
	}
	return onceward.Completed("found")
}

func reserve(_ context.Context, tx *onceward.Tx) (uint64, error) { return tx.Data().NextSequence() }

func (s *shop) reserved() (n uint64) {
	require.NoError(s.t, s.Store().View(s.t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		n = tx.Data().Sequence()
		return nil
	}))
	return n
}

// left describes what the store and the world hold.
func (s *shop) left() string {
	rec, err := s.Store().Get(s.t.Context(), "acme", "order-7")
	require.NoError(s.t, err)
	parts := []string{rec.State.String()}
	for _, step := range rec.Steps {
		parts = append(parts, fmt.Sprint(step.Name, " ", step.State))
	}
	return fmt.Sprintf("%s; %d reserved, %d charged, %d noted", strings.Join(parts, ", "), s.reserved(), s.effects["charge"], len(rec.Notes))
}

func reserveAndCharge(ctx context.Context, c *onceward.Claim, s *shop) error {
	if _, err := onceward.StepTx(ctx, c, "reserve", reserve); err != nil {
		return err
	}
	if err := c.Note(ctx, "stock", "reserved"); err != nil {
		return err
	}
	_, err := onceward.Step(ctx, c, "charge", func(ctx context.Context, _ string) (string, error) {
		if err := c.Note(ctx, "provider", "acme pay"); err != nil {
			return "", err
		}
		s.act("charge")
		return "paid", nil
	})
	return err
}

func TestEachCrashLeavesWhatItsNameSays(t *testing.T) {
	t.Parallel()
	var seen []string
	oncetest.EachCrash(t, func(t *testing.T, point oncetest.CrashPoint) {
		s := newShop(t, reserveAndCharge)
		s.CrashAt(point)
		_, _ = s.order()
		seen = append(seen, fmt.Sprint(point, ": ", s.left()))

		s.Recover()
		replayed, err := s.order()
		require.NoError(t, err)
		assert.True(t, replayed)
		assert.EqualValues(t, 1, s.reserved())
		assert.Equal(t, 1, s.effects["charge"])
	})
	assert.Equal(t, []string{
		"nowhere: completed, reserve completed, charge completed; 1 reserved, 1 charged, 2 noted",
		"before the work: retryable; 0 reserved, 0 charged, 0 noted",
		"before reserve: retryable; 0 reserved, 0 charged, 0 noted",
		"in reserve, before its commit: retryable; 0 reserved, 0 charged, 0 noted",
		"after reserve: retryable, reserve completed; 1 reserved, 0 charged, 0 noted",
		"before a note or mark: retryable, reserve completed; 1 reserved, 0 charged, 0 noted",
		"after a note or mark: retryable, reserve completed; 1 reserved, 0 charged, 1 noted",
		"before charge: retryable, reserve completed; 1 reserved, 0 charged, 1 noted",
		"in charge, before its effect: unknown, reserve completed, charge unknown; 1 reserved, 0 charged, 1 noted",
		"in charge, before note 1: unknown, reserve completed, charge unknown; 1 reserved, 0 charged, 1 noted",
		"in charge, after note 1: unknown, reserve completed, charge unknown; 1 reserved, 0 charged, 2 noted",
		"in charge, after its effect: unknown, reserve completed, charge unknown; 1 reserved, 1 charged, 2 noted",
		"after charge: retryable, reserve completed, charge completed; 1 reserved, 1 charged, 2 noted",
		"after the work: retryable, reserve completed, charge completed; 1 reserved, 1 charged, 2 noted",
		"after the outcome: completed, reserve completed, charge completed; 1 reserved, 1 charged, 2 noted",
	}, seen)
}

func TestAResumerCrashesAtEachPointToo(t *testing.T) {
	t.Parallel()
	attempts := map[string]int{}
	oncetest.EachCrash(t, func(t *testing.T, point oncetest.CrashPoint) {
		s := newShop(t, func(ctx context.Context, c *onceward.Claim, s *shop) error { return s.step(ctx, c, "charge", 1) })
		s.CrashAt(point)
		s.CrashBeforeWork()
		_, _ = s.order()
		s.Recover()

		rec, err := s.Store().Get(t.Context(), "acme", "order-7")
		require.NoError(t, err)
		assert.Equal(t, onceward.StateCompleted, rec.State)
		assert.Equal(t, 1, s.effects["charge"])
		attempts[point.String()] = rec.Attempt
	})
	assert.Equal(t, map[string]int{
		"nowhere": 2, "before the work": 2, "before the work (2)": 3, "before charge": 3, "in charge, before its effect": 3,
		"in charge, after its effect": 3, "after charge": 3, "after the work": 3, "after the outcome": 2,
	}, attempts)
}

// Large values move out of the record, in the course of whichever step writes next.
func TestConcurrentStepsWithLargeValuesHaveTheSamePointsInEveryRun(t *testing.T) {
	t.Parallel()
	runs := 0
	oncetest.EachCrash(t, func(t *testing.T, point oncetest.CrashPoint) {
		runs++
		s := newShop(t, func(ctx context.Context, c *onceward.Claim, s *shop) error {
			packed := make(chan error)
			go func() { packed <- s.step(ctx, c, "pack", 20_000) }()
			err := s.step(ctx, c, "label", 20_000)
			if err := errors.Join(err, <-packed); err != nil {
				return err
			}
			return s.step(ctx, c, "ship", 1)
		})
		s.CrashAt(point)
		_, _ = s.order()
		s.Recover()
		assert.Equal(t, map[string]int{"pack": 1, "label": 1, "ship": 1}, s.effects)
	})
	assert.Equal(t, 1+3+3*4, runs)
}

func TestEachCrashShowsAnEffectOutsideAnyStep(t *testing.T) {
	t.Parallel()
	var repeatedAt []string
	oncetest.EachCrash(t, func(t *testing.T, point oncetest.CrashPoint) {
		s := newShop(t, func(ctx context.Context, c *onceward.Claim, s *shop) error {
			_, err := onceward.StepTx(ctx, c, "reserve", reserve)
			if err == nil {
				s.act("email")
			}
			return err
		})
		s.CrashAt(point)
		_, _ = s.order()
		s.Recover()
		if s.effects["email"] > 1 {
			repeatedAt = append(repeatedAt, point.String())
		}
	})
	assert.Equal(t, []string{"after the work"}, repeatedAt)
}

func TestWorkUnderDoTxCrashesAroundItsCommit(t *testing.T) {
	t.Parallel()
	committed := map[string]uint64{}
	oncetest.EachCrash(t, func(t *testing.T, point oncetest.CrashPoint) {
		s := newShop(t, nil)
		s.CrashAt(point)
		_, _, _ = onceward.DoTx(t.Context(), s.Store(), onceward.Request{Scope: "acme", Key: "k", Fingerprint: onceward.NoFingerprint}, reserve)
		committed[point.String()] = s.reserved()
	})
	assert.Equal(t, map[string]uint64{
		"nowhere": 1, "before the transaction": 0, "in the transaction, before its commit": 0, "after the transaction": 1,
	}, committed)
}

func TestACrashAfterWorkFollowsATransactionalStep(t *testing.T) {
	s := newShop(t, func(ctx context.Context, c *onceward.Claim, _ *shop) error {
		_, err := onceward.StepTx(ctx, c, "reserve", reserve)
		return err
	})
	s.CrashAfterWork()
	_, _ = s.order()
	assert.Equal(t, "retryable, reserve completed; 1 reserved, 0 charged, 0 noted", s.left())
}

func TestWorkThatNeedsAnOperatorFailsRecover(t *testing.T) {
	for says, opts := range map[string]onceward.Options{
		`no verdict from a reconciler for "order/charge"`: {},
		"its resumer has not finished it": {
			Reconcilers: map[string]onceward.Reconciler{"order/charge": onceward.Rerun},
			Resumers: map[string]onceward.Resumer{"order": func(context.Context, *onceward.Claim, []byte) (onceward.Response, error) {
				return onceward.Response{}, errors.New("the warehouse is closed")
			}},
		},
	} {
		var inner observed
		t.Run("inner", func(t *testing.T) {
			inner.TB = t
			s := &shop{Harness: oncetest.New(&inner, opts), t: t, work: func(ctx context.Context, c *onceward.Claim, _ *shop) error {
				_, err := onceward.Step(ctx, c, "charge", func(context.Context, string) (int, error) { return 0, errors.New("timed out") })
				return err
			}}
			_, _ = s.order()
			s.Recover()
		})
		assert.Contains(t, inner.failure, says)
	}
}

func TestATestThatIgnoresItsPointFails(t *testing.T) {
	inner := &observed{TB: t}
	oncetest.EachCrash(inner, func(*observed, oncetest.CrashPoint) {})
	assert.Contains(t, inner.failure, "no work ran after CrashAt")
}

func TestAPointThatALaterRunMissesFailsTheTest(t *testing.T) {
	inner, runs := &observed{TB: t}, 0
	oncetest.EachCrash(inner, func(inner *observed, point oncetest.CrashPoint) {
		runs++
		s := &shop{Harness: oncetest.New(inner, onceward.Options{}), t: t, work: func(ctx context.Context, c *onceward.Claim, _ *shop) error {
			_, err := onceward.StepTx(ctx, c, fmt.Sprint("step-", runs), reserve)
			return err
		}}
		s.CrashAt(point)
		_, _ = s.order()
	})
	assert.Contains(t, inner.failure, "no work reached it: after step-1")
}

// spans is a tracer that lists what it is told.
type spans struct{ told []string }

func (s *spans) Observe(_ context.Context, e onceward.Event) { s.told = append(s.told, e.Trace) }

func (*spans) Trace(context.Context) string { return "trace" }

func (s *spans) Start(ctx context.Context, span onceward.Span) (context.Context, func(onceward.State, error)) {
	return ctx, func(state onceward.State, _ error) { s.told = append(s.told, span.Step+" "+state.String()) }
}

func TestATestsOwnTracerIsStillTold(t *testing.T) {
	var tracer spans
	s := &shop{Harness: oncetest.New(t, onceward.Options{Observer: &tracer}), t: t, work: reserveAndCharge, effects: map[string]int{}}
	_, err := s.order()
	require.NoError(t, err)
	assert.Equal(t, []string{"trace", "reserve completed", "charge completed", "trace", " completed"}, tracer.told)
}
