package storetest

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"time"

	"github.com/onceward/onceward"
)

// twice runs work that returns v, and then retries it.
func twice[T any](s *suite, key string, v T) (first, again T) {
	s.t.Helper()
	work := func(context.Context, *onceward.Claim) (T, error) { return v, nil }
	first, replayed, err := onceward.Do(s.ctx, s.store(), request(key), work)
	s.NoError(err)
	s.False(replayed)
	again, replayed, err = onceward.Do(s.ctx, s.store(), request(key), work)
	s.NoError(err)
	s.True(replayed)
	return first, again
}

func replaysAsIs[T any](s *suite, v T) {
	s.t.Helper()
	first, again := twice(s, fmt.Sprintf("%#v", v), v)
	s.Equal(v, first)
	s.Equal(v, again)
}

var work = []behaviour{
	{"an empty result is replayed like any other", func(s *suite) {
		replaysAsIs(s, 0)
		replaysAsIs(s, false)
		replaysAsIs(s, "")
		replaysAsIs(s, struct{}{})
		replaysAsIs(s, (*int)(nil))
		replaysAsIs(s, []string(nil))
		replaysAsIs(s, []string{})
	}},

	{"a replayed value equals the first", func(s *suite) {
		type receipt struct {
			Amount int64
			At     time.Time
		}
		made := receipt{math.MaxInt64, time.Date(2026, 3, 1, 23, 30, 0, 1, time.FixedZone("", -8*3600))}
		first, again := twice(s, "k", made)
		s.Equal(first, again)
		s.Equal(made.Amount, again.Amount)
		s.Equal(made.At.Format(time.RFC3339Nano), again.At.Format(time.RFC3339Nano))
	}},

	{"a type that would lose data is refused before the work runs", func(s *suite) {
		type money struct{ cents int }
		_, _, err := onceward.Do(s.ctx, s.store(), request("k"), func(context.Context, *onceward.Claim) (money, error) {
			s.Fail("the work ran")
			return money{cents: 1}, nil
		})
		s.ErrorIs(err, onceward.ErrInvalid)
		s.absent("k")
	}},

	{"a value that cannot be stored or decoded still means that it ran", func(s *suite) {
		infinite := func(context.Context, *onceward.Claim) (float64, error) { return math.Inf(1), nil }
		v, _, err := onceward.Do(s.ctx, s.store(), request("infinite"), infinite)
		s.NoError(err)
		s.True(math.IsInf(v, 1))

		s.NoError(s.do(request("text"), returning(nil)).err)
		for _, key := range []string{"infinite", "text"} {
			_, _, err = onceward.Do(s.ctx, s.store(), request(key), infinite)
			s.ErrorIs(err, onceward.ErrResponseGone)
			s.Equal(onceward.Acknowledge, onceward.Triage(err))
		}
	}},

	{"work that changes its own input, under another name, is still replayed", func(s *suite) {
		input := []byte("pay 10")
		req := request("k")
		req.Fingerprint = onceward.FingerprintBytes(input)
		s.NoError(s.do(req, func(context.Context, *onceward.Claim) error {
			copy(input, "pay 99")
			return nil
		}).err)
		s.env.Crash()
		s.Equal(result{value: "paid", replayed: true}, s.do(request("k"), returning(errBoom)))
	}},

	{"a retryable error releases the key", func(s *suite) {
		err := s.do(request("k"), returning(fmt.Errorf("charging: %w", onceward.Retryable(errBoom)))).err
		s.ErrorIs(err, errBoom)
		s.Equal(onceward.Redeliver, onceward.Triage(err))
		s.Equal(result{value: "paid"}, s.do(request("k"), returning(nil)))
		s.Equal(2, s.get("k").Attempt)
	}},

	{"a final error is the same for the first caller and every retry", func(s *suite) {
		for range 2 {
			err := s.do(request("k"), returning(onceward.Final(errBoom))).err
			failed, _ := errors.AsType[*onceward.FailedError](err)
			s.Equal(&onceward.FailedError{Message: "boom"}, failed)
			s.Equal(onceward.DeadLetter, onceward.Triage(err))
		}
		s.EqualValues(1, s.runs.Load())
	}},

	{"any other error leaves the outcome unknown", func(s *suite) {
		for key, cause := range map[string]error{
			"plain":                  errBoom,
			"only partly retryable":  errors.Join(onceward.Retryable(errors.New("email")), errBoom),
			"marked in opposite way": errors.Join(onceward.Retryable(errBoom), onceward.Final(errBoom)),
		} {
			err := s.do(request(key), returning(cause)).err
			s.ErrorIs(err, errBoom)
			s.ErrorIs(err, onceward.ErrOutcomeUnknown)
			s.Equal(onceward.Hold, onceward.Triage(err))
			s.Contains(s.refused(request(key), onceward.ErrOutcomeUnknown).Error, "boom")
		}
	}},

	{"a panic or Goexit leaves the outcome unknown, and the panic goes on", func(s *suite) {
		s.PanicsWithValue("oops", func() {
			s.do(request("panic"), func(context.Context, *onceward.Claim) error { panic("oops") })
		})
		s.Contains(s.refused(request("panic"), onceward.ErrOutcomeUnknown).Error, "oops")

		exited := make(chan struct{})
		go func() {
			defer close(exited)
			s.do(request("exit"), func(context.Context, *onceward.Claim) error {
				runtime.Goexit()
				return nil
			})
		}()
		<-exited
		s.refused(request("exit"), onceward.ErrOutcomeUnknown)
	}},

	{"an inner operation's mark does not settle the outer one", func(s *suite) {
		for key, mark := range map[string]func(error) error{"retryable": onceward.Retryable, "final": onceward.Final} {
			err := s.do(request(key), func(context.Context, *onceward.Claim) error {
				return s.do(request("inner "+key), returning(mark(errBoom))).err
			}).err
			s.Equal(onceward.Hold, onceward.Triage(err))
			s.is(key, onceward.StateUnknown)
		}
	}},

	{"a mark that ends the context does not settle the work that it interrupts", func(s *suite) {
		for key, mark := range map[string]func(error) error{"retryable": onceward.Retryable, "final": onceward.Final} {
			ctx, cancel := context.WithCancelCause(s.ctx)
			_, err := s.store().Run(ctx, request(key), func(ctx context.Context, _ *onceward.Claim) error {
				cancel(fmt.Errorf("a sibling: %w", mark(errBoom)))
				return fmt.Errorf("charging: %w", context.Cause(ctx)) // as net/http does
			})
			cancel(nil)
			s.Equal(onceward.Hold, onceward.Triage(err))
			s.is(key, onceward.StateUnknown)
		}

		ctx, cancel := context.WithCancelCause(s.ctx)
		defer cancel(nil)
		_, err := s.store().Run(ctx, request("own"), func(ctx context.Context, _ *onceward.Claim) error {
			cancel(onceward.Final(errBoom))
			return onceward.Retryable(context.Cause(ctx))
		})
		s.Equal(onceward.Redeliver, onceward.Triage(err), "the work's own mark still counts")
		s.is("own", onceward.StateRetryable)
	}},

	{"a failure is retryable before the point of no return, and unknown after it", func(s *suite) {
		req := request("k")
		req.MarksNoReturn = true
		s.Equal(onceward.Redeliver, onceward.Triage(s.do(req, returning(errBoom)).err))
		s.is("k", onceward.StateRetryable)

		err := s.do(req, func(ctx context.Context, c *onceward.Claim) error {
			s.NoError(c.MarkNoReturn(ctx))
			return errBoom
		}).err
		s.Equal(onceward.Hold, onceward.Triage(err))
		s.refused(req, onceward.ErrOutcomeUnknown)
	}},

	{"work past its time limit is overdue, and is never reconciled or run beside itself", func(s *suite) {
		s.start(onceward.Options{Reconcilers: map[string]onceward.Reconciler{"": onceward.Rerun}})
		slow := s.begin(request("k"))
		s.env.Advance(time.Hour)
		<-slow.ctx.Done()
		s.ErrorIs(slow.ctx.Err(), context.DeadlineExceeded)
		s.ErrorIs(context.Cause(slow.ctx), context.DeadlineExceeded)

		s.True(s.refused(request("k"), onceward.ErrInProgress).Overdue)
		s.Equal([]string{"k"}, s.list(onceward.Filter{Overdue: true}))
		s.EqualValues(1, s.stats().Overdue)
		s.ErrorIs(s.resolve("k", onceward.StateRetryable), onceward.ErrInProgress)
		s.Equal(result{value: "paid"}, slow.end())
		s.is("k", onceward.StateCompleted)
	}},

	{"work does not start under a context that has ended", func(s *suite) {
		ctx, cancel := context.WithCancel(s.ctx)
		cancel()
		_, err := s.store().Run(ctx, request("k"), func(context.Context, *onceward.Claim) error {
			s.Fail("the work ran")
			return nil
		})
		s.ErrorIs(err, context.Canceled)
		s.absent("k")
	}},
}
