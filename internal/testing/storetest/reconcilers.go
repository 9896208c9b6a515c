package storetest

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/onceward/onceward"
)

const quiet = time.Hour

var (
	happened     = onceward.Verdict{State: onceward.StateCompleted, Response: response, Reason: "found it"}
	didNotHappen = onceward.Verdict{State: onceward.StateRetryable}
)

// reconciling starts a store with one reconciler, for the usual kind of work.
func (s *suite) reconciling(opts onceward.Options, r onceward.Reconciler) {
	opts.QuietPeriod, opts.Reconcilers = quiet, map[string]onceward.Reconciler{kind: r}
	s.start(opts)
}

// stalled is a reconciler that ignores its context, and whose calls wait for its gate.
type stalled struct {
	calls  atomic.Int64
	called chan struct{}
	open   context.CancelFunc
}

// stall leaves key unknown and past its quiet period, with a reconciler that has
// not been asked since. The claim is its late owner's.
func (s *suite) stall(opts onceward.Options, key string, verdict onceward.Verdict) (*stalled, *onceward.Claim) {
	var ready atomic.Bool
	gate, open := context.WithCancel(s.ctx)
	r := &stalled{called: make(chan struct{}), open: open}
	s.reconciling(opts, func(context.Context, *onceward.Record) (onceward.Verdict, error) {
		if !ready.Load() {
			return onceward.Verdict{}, nil
		}
		if r.calls.Add(1) == 1 {
			close(r.called)
		}
		<-gate.Done()
		return verdict, nil
	})
	claim := s.put(request(key), onceward.StateUnknown)
	s.env.Advance(2 * quiet)
	ready.Store(true)
	return r, claim
}

// race lets settle get in between a reconciler's look-up and its verdict that
// the work did not happen.
func (s *suite) race(settle func(late *onceward.Claim) error) {
	r, late := s.stall(onceward.Options{ReconcileTimeout: patience}, "k", didNotHappen)
	retry := make(chan error)
	go func() {
		_, err := s.store().Run(s.ctx, request("k"), func(context.Context, *onceward.Claim) error {
			s.runs.Add(1)
			return nil
		})
		retry <- err
	}()
	<-r.called
	s.NoError(settle(late))
	r.open()
	s.NoError(<-retry)
	s.replays(request("k"), response)
	s.Zero(s.runs.Load())
}

var reconcilers = []behaviour{
	{"a retry gets what the reconciler of its kind finds", func(s *suite) {
		s.start(onceward.Options{Reconcilers: map[string]onceward.Reconciler{
			"charge": func(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
				return onceward.Completed(rec.OperationID + " " + rec.Notes["charge"])
			},
			"refund": func(context.Context, *onceward.Record) (onceward.Verdict, error) {
				return onceward.Verdict{State: onceward.StateFailed, Reason: "declined"}, nil
			},
		}})
		of := func(kind string) onceward.Request {
			req := request(kind)
			req.Kind = kind
			return req
		}
		charge := s.reserve(of("charge"))
		s.NoError(charge.Note(s.ctx, "charge", "ch_1"))
		s.reserve(of("refund"))
		s.reserve(of("email"))
		s.env.Crash()

		s.Equal(result{value: charge.OperationID() + " ch_1", replayed: true}, s.do(of("charge"), returning(nil)))
		s.Equal("reconciler", s.get("charge").ResolvedBy)
		s.Equal(&onceward.FailedError{Message: "declined"}, s.do(of("refund"), returning(nil)).err)
		s.ErrorIs(s.do(of("email"), returning(nil)).err, onceward.ErrOutcomeUnknown)
		s.Zero(s.runs.Load())
	}},

	{"it did not happen counts only after the quiet period", func(s *suite) {
		s.reconciling(onceward.Options{}, func(context.Context, *onceward.Record) (onceward.Verdict, error) { return didNotHappen, nil })
		s.put(request("k"), onceward.StateUnknown)
		s.env.Advance(quiet / 2)
		s.refused(request("k"), onceward.ErrOutcomeUnknown)
		s.env.Advance(quiet / 2)
		s.Eventually(func() bool { return s.get("k").State == onceward.StateRetryable }, patience, poll)
		s.Equal(2, s.reserve(request("k")).Attempt())
	}},

	{"by default the quiet period outlasts the attempt's time limit", func(s *suite) {
		s.start(onceward.Options{Reconcilers: map[string]onceward.Reconciler{
			kind: func(context.Context, *onceward.Record) (onceward.Verdict, error) { return didNotHappen, nil },
		}})
		slow := request("slow")
		slow.Timeout = 3 * time.Hour
		s.reserve(request("usual"))
		s.reserve(slow)
		s.env.Crash()
		s.refused(slow, onceward.ErrOutcomeUnknown)
		s.env.Advance(4 * time.Minute)
		s.refused(request("usual"), onceward.ErrOutcomeUnknown)
		s.env.Advance(2 * time.Hour)
		s.Equal(2, s.reserve(request("usual")).Attempt())
		s.refused(slow, onceward.ErrOutcomeUnknown)
		s.env.Advance(time.Hour)
		s.Equal(2, s.reserve(slow).Attempt())
	}},

	{"a certain verdict applies at once", func(s *suite) {
		s.reconciling(onceward.Options{}, func(context.Context, *onceward.Record) (onceward.Verdict, error) {
			return onceward.Verdict{State: onceward.StateRetryable, Certain: true}, nil
		})
		s.put(request("k"), onceward.StateUnknown)
		s.Equal(2, s.reserve(request("k")).Attempt())
	}},

	{"a record with no kind is judged only for a retry that adopts it", func(s *suite) {
		s.reconciling(onceward.Options{}, onceward.Rerun)
		kindless := request("k")
		kindless.Kind = ""
		s.put(kindless, onceward.StateUnknown)
		s.env.Advance(2 * quiet)
		s.refused(request("k"), onceward.ErrMismatch)

		retry := request("k")
		retry.AdoptsKindless = true
		other := retry
		other.Fingerprint, other.IgnoreMismatch = onceward.FingerprintBytes(nil), true
		s.refused(other, onceward.ErrOutcomeUnknown)
		s.Equal(2, s.reserve(retry).Attempt())
		s.Equal(kind, s.get("k").Kind)
	}},

	{"Rerun does not wait", func(s *suite) {
		s.reconciling(onceward.Options{}, onceward.Rerun)
		first := s.reserve(request("k"))
		s.env.Crash()
		s.Equal(first.OperationID(), s.reserve(request("k")).OperationID())
	}},

	{"a reconciler that fails, panics, exits or cannot tell causes no second run", func(s *suite) {
		s.reconciling(onceward.Options{}, func(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
			switch rec.Key {
			case "fails":
				return didNotHappen, errBoom
			case "panics":
				panic("oops")
			case "exits":
				runtime.Goexit()
			case "says running":
				return onceward.Verdict{State: onceward.StateRunning}, nil
			}
			return onceward.Verdict{}, nil
		})
		for _, key := range []string{"fails", "panics", "exits", "says running", "cannot tell"} {
			s.put(request(key), onceward.StateUnknown)
			s.env.Advance(2 * quiet)
			s.refused(request(key), onceward.ErrOutcomeUnknown)
		}
		s.NotZero(s.stats().ReconcileErrors)
	}},

	{"a reconciler that hangs is not called again, and holds nobody up", func(s *suite) {
		r, _ := s.stall(onceward.Options{ReconcileTimeout: 300 * time.Millisecond}, "k", happened)
		s.Eventually(func() bool {
			s.refused(request("k"), onceward.ErrOutcomeUnknown)
			return r.calls.Load() > 0
		}, patience, poll)
		s.env.Advance(day)
		s.refused(request("k"), onceward.ErrOutcomeUnknown)
		s.put(request("other"), onceward.StateCompleted)
		s.EqualValues(1, r.calls.Load())
	}},

	{"retries share one call of the reconciler", func(s *suite) {
		r, _ := s.stall(onceward.Options{ReconcileTimeout: patience}, "k", happened)
		var retries sync.WaitGroup
		for range 20 {
			retries.Go(func() {
				_, rec, err := s.store().Reserve(s.ctx, request("k"))
				if assert.NoError(s.t, err) {
					assert.Equal(s.t, response, rec.Response)
				}
			})
		}
		<-r.called
		r.open()
		retries.Wait()
		s.EqualValues(1, r.calls.Load())
	}},

	{"a reconciler that races with a late owner causes no second run", func(s *suite) {
		s.race(func(late *onceward.Claim) error { return late.Complete(s.ctx, response) })
	}},

	{"a reconciler that races with an operator causes no second run", func(s *suite) {
		s.race(func(*onceward.Claim) error { return s.resolve("k", onceward.StateCompleted) })
	}},

	{"Reconcile asks now, and counts", func(s *suite) {
		var ready atomic.Bool
		s.reconciling(onceward.Options{}, func(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
			if ready.Load() && rec.Key == "found" {
				return happened, nil
			}
			return onceward.Verdict{}, nil
		})
		other := request("other")
		other.Kind = "other"
		for _, req := range []onceward.Request{request("found"), request("lost"), other} {
			s.put(req, onceward.StateUnknown)
		}
		s.env.Advance(quiet + time.Minute)
		ready.Store(true)
		counts, err := s.store().Reconcile(s.ctx)
		s.NoError(err)
		s.Equal(onceward.Reconciled{Resolved: 1, Unresolved: 1, Skipped: 1}, counts)
	}},
}
