package storetest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/onceward/onceward"
)

func inSteps(key string) onceward.Request {
	req := request(key)
	req.InSteps = true
	return req
}

// effects counts how often each step's work has run, and with which IDs.
type effects struct {
	mu  sync.Mutex
	ids map[string][]string
}

// step runs a step whose value is its name, and whose work then returns err.
func (e *effects) step(ctx context.Context, c *onceward.Claim, name string, err error, opts ...onceward.StepOption) (string, error) {
	return onceward.Step(ctx, c, name, func(_ context.Context, id string) (string, error) {
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.ids == nil {
			e.ids = map[string][]string{}
		}
		e.ids[name] = append(e.ids[name], id)
		return name, err
	}, opts...)
}

// all returns work that takes the steps in turn. Those in failing end with that error.
func (e *effects) all(failing map[string]error, names ...string) func(context.Context, *onceward.Claim) error {
	return func(ctx context.Context, c *onceward.Claim) error {
		for _, name := range names {
			if _, err := e.step(ctx, c, name, failing[name]); err != nil {
				return err
			}
		}
		return nil
	}
}

func (e *effects) runs() map[string]int {
	e.mu.Lock()
	defer e.mu.Unlock()
	runs := map[string]int{}
	for name, ids := range e.ids {
		runs[name] = len(ids)
	}
	return runs
}

// crashIn crashes the store while a step is running.
func (s *suite) crashIn(c *onceward.Claim, name string, opts ...onceward.StepOption) {
	s.t.Helper()
	_, err := onceward.Step(s.ctx, c, name, func(context.Context, string) (string, error) {
		s.env.Crash()
		return name, nil
	}, opts...)
	s.ErrorIs(err, onceward.ErrOutcomeUnknown)
}

func (s *suite) resolveStep(key, step string, state onceward.State, body string) error {
	verdict := onceward.Verdict{State: state, Reason: "asked the bank"}
	if body != "" {
		verdict.Response.Body = []byte(body)
	}
	_, err := s.store().Resolve(s.ctx, onceward.Resolution{Scope: scope, Key: key, Step: step, Verdict: verdict})
	return err
}

// stepStates returns "name state" for each step of a record.
func (s *suite) stepStates(key string) (found []string) {
	for _, step := range s.get(key).Steps {
		found = append(found, step.Name+" "+step.State.String())
	}
	return found
}

var steps = []behaviour{
	{"a step needs the declaration, and a name of its own", func(s *suite) {
		var e effects
		_, err := e.step(s.ctx, s.reserve(request("plain")), "charge", nil)
		s.ErrorIs(err, onceward.ErrInvalid)
		c := s.reserve(inSteps("k"))
		for _, name := range []string{"", "*", strings.Repeat("n", 256)} {
			_, err = e.step(s.ctx, c, name, nil)
			s.ErrorIs(err, onceward.ErrInvalid)
		}
		_, err = e.step(s.ctx, c, "charge", onceward.Retryable(errBoom))
		s.ErrorIs(err, errBoom)
		_, err = e.step(s.ctx, c, "charge", nil)
		s.ErrorIs(err, onceward.ErrInvalid)
		s.Equal(map[string]int{"charge": 1}, e.runs())
	}},

	{"a later attempt passes over finished steps, in any order, and repeats a retryable one under its ID", func(s *suite) {
		var e effects
		r := s.do(inSteps("k"), e.all(map[string]error{"charge": onceward.Retryable(errBoom)}, "reserve", "dropped", "charge"))
		s.Equal(onceward.Redeliver, onceward.Triage(r.err))
		s.Equal([]string{"reserve completed", "dropped completed", "charge retryable"}, s.stepStates("k"))

		r = s.do(inSteps("k"), func(ctx context.Context, c *onceward.Claim) error {
			s.NoError(e.all(nil, "added", "charge")(ctx, c))
			v, err := e.step(ctx, c, "reserve", errBoom)
			s.Equal("reserve", v)
			return err
		})
		s.NoError(r.err)
		s.Equal(map[string]int{"reserve": 1, "dropped": 1, "charge": 2, "added": 1}, e.runs())
		rec := s.get("k")
		s.Equal([]string{rec.ChildID("charge"), rec.ChildID("charge")}, e.ids["charge"])
		s.Len(rec.Steps, 4)
		s.Empty(rec.Steps[0].Value, "a final record keeps no values")
	}},

	{"a plain error or a crash between steps needs no verdict", func(s *suite) {
		var e effects
		r := s.do(inSteps("k"), func(ctx context.Context, c *onceward.Claim) error {
			return errors.Join(e.all(nil, "reserve")(ctx, c), errBoom)
		})
		s.NotErrorIs(r.err, onceward.ErrOutcomeUnknown)
		s.NoError(e.all(nil, "reserve", "charge")(s.ctx, s.reserve(inSteps("k"))))
		s.env.Crash()
		s.NoError(s.do(inSteps("k"), e.all(nil, "reserve", "charge", "receipt")).err)
		s.Equal(map[string]int{"reserve": 1, "charge": 1, "receipt": 1}, e.runs())
	}},

	{"a final step gives every attempt the same error, and fails the operation that returns it", func(s *suite) {
		var (
			e        effects
			messages []string
		)
		compensating := func(undo error) func(context.Context, *onceward.Claim) error {
			return func(ctx context.Context, c *onceward.Claim) error {
				_, declined := e.step(ctx, c, "charge", onceward.Final(errBoom))
				failed, ok := errors.AsType[*onceward.FailedError](declined)
				s.True(ok)
				messages = append(messages, failed.Message)
				if _, err := e.step(ctx, c, "undo", undo); err != nil {
					return err
				}
				return declined
			}
		}
		s.Equal(onceward.Redeliver, onceward.Triage(s.do(inSteps("k"), compensating(onceward.Retryable(errBoom))).err))
		s.Equal(onceward.DeadLetter, onceward.Triage(s.do(inSteps("k"), compensating(nil)).err))
		s.Equal([]string{"boom", "boom"}, messages)
		s.Equal(map[string]int{"charge": 1, "undo": 2}, e.runs())
		s.Equal(`step "charge": boom`, s.get("k").Error)
	}},

	{"an unclear step holds its operation, whatever the work does next", func(s *suite) {
		endings := map[string]error{"success": nil, "retryable": onceward.Retryable(errBoom), "final": onceward.Final(errBoom), "plain": errBoom}
		for key, ending := range endings {
			var e effects
			r := s.do(inSteps(key), func(ctx context.Context, c *onceward.Claim) error {
				_, err := e.step(ctx, c, "charge", errBoom)
				s.ErrorIs(err, errBoom)
				_, err = e.step(ctx, c, "undo", nil)
				s.ErrorIs(err, onceward.ErrOutcomeUnknown)
				return ending
			})
			s.ErrorIs(r.err, onceward.ErrOutcomeUnknown, key)
			s.Equal(onceward.Hold, onceward.Triage(r.err), key)
			s.refused(inSteps(key), onceward.ErrOutcomeUnknown)
			s.Equal(map[string]int{"charge": 1}, e.runs())
		}
	}},

	{"a step that panics, or is still running, keeps its operation from completing or being discarded", func(s *suite) {
		c := s.reserve(inSteps("panic"))
		s.Panics(func() {
			_, _ = onceward.Step(s.ctx, c, "charge", func(context.Context, string) (int, error) { panic("boom") })
		})
		s.ErrorIs(c.Discard(s.ctx), onceward.ErrOutcomeUnknown)
		s.is("panic", onceward.StateUnknown)

		c = s.reserve(inSteps("running"))
		_, err := onceward.Step(s.ctx, c, "charge", func(context.Context, string) (int, error) {
			s.ErrorIs(c.Complete(s.ctx, response), onceward.ErrOutcomeUnknown)
			s.is("running", onceward.StateUnknown)
			return 7, nil
		})
		s.NoError(err, "its owner knows, though late")
		s.is("running", onceward.StateRetryable)
		s.Equal([]string{"charge completed"}, s.stepStates("running"))
	}},

	{"a crash in a step waits for that step's verdict", func(s *suite) {
		var e effects
		c := s.reserve(inSteps("k"))
		s.NoError(e.all(nil, "reserve")(s.ctx, c))
		s.crashIn(c, "charge")
		s.refused(inSteps("k"), onceward.ErrOutcomeUnknown)
		s.ErrorIs(s.resolve("k", onceward.StateRetryable), onceward.ErrInvalid)
		s.ErrorIs(s.resolveStep("k", "reserve", onceward.StateRetryable, ""), onceward.ErrChanged)
		s.ErrorIs(s.resolveStep("k", "chrage", onceward.StateCompleted, ""), onceward.ErrChanged)
		s.ErrorIs(s.resolveStep("k", "charge", onceward.StateCompleted, "7"), onceward.ErrInvalid)
		s.NoError(s.resolveStep("k", "charge", onceward.StateCompleted, `"found"`))

		v, err := e.step(s.ctx, s.reserve(inSteps("k")), "charge", nil)
		s.NoError(err)
		s.Equal("found", v)
		s.Equal(map[string]int{"reserve": 1}, e.runs())
	}},

	{"a repeatable step runs again without a verdict", func(s *suite) {
		var e effects
		s.crashIn(s.reserve(inSteps("k")), "receipt", onceward.Repeatable)
		s.True(s.get("k").Unfinished)
		for _, ending := range []error{errBoom, nil} {
			r := s.do(inSteps("k"), func(ctx context.Context, c *onceward.Claim) error {
				_, err := e.step(ctx, c, "receipt", ending, onceward.Repeatable)
				return err
			})
			s.ErrorIs(r.err, ending)
			s.NotErrorIs(r.err, onceward.ErrOutcomeUnknown)
		}
		s.Equal(map[string]int{"receipt": 2}, e.runs())
	}},

	{"concurrent steps are each judged by their own reconciler", func(s *suite) {
		s.start(onceward.Options{Reconcilers: map[string]onceward.Reconciler{
			kind: func(context.Context, *onceward.Record) (onceward.Verdict, error) {
				s.t.Error("the kind's reconciler was asked about a step")
				return onceward.Verdict{}, nil
			},
			kind + "/charge": func(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
				return onceward.Completed(rec.Step.ID)
			},
			kind + "/*": onceward.Rerun,
		}})
		var e effects
		r := s.do(inSteps("k"), func(ctx context.Context, c *onceward.Claim) error {
			var started, done sync.WaitGroup
			started.Add(2)
			for _, name := range []string{"charge", "ship"} {
				done.Go(func() {
					_, _ = onceward.Step(ctx, c, name, func(context.Context, string) (string, error) {
						started.Done()
						started.Wait()
						return "", errBoom
					})
				})
			}
			done.Wait()
			return nil
		})
		s.ErrorIs(r.err, onceward.ErrOutcomeUnknown)

		c := s.reserve(inSteps("k"))
		v, err := e.step(s.ctx, c, "charge", nil)
		s.NoError(err)
		s.Equal(c.ChildID("charge"), v)
		s.NoError(e.all(nil, "ship")(s.ctx, c))
		s.Equal(map[string]int{"ship": 1}, e.runs())
	}},

	{"a step's reconciler waits out the quiet period before it lets the step run again", func(s *suite) {
		s.start(onceward.Options{QuietPeriod: time.Hour, Reconcilers: map[string]onceward.Reconciler{
			kind + "/charge": func(context.Context, *onceward.Record) (onceward.Verdict, error) {
				return onceward.Verdict{State: onceward.StateRetryable}, nil
			},
		}})
		s.do(inSteps("k"), new(effects).all(map[string]error{"charge": errBoom}, "charge"))
		s.refused(inSteps("k"), onceward.ErrOutcomeUnknown)
		s.env.Advance(2 * time.Hour)
		s.reserve(inSteps("k"))
	}},

	{"an owner that has been replaced starts no step", func(s *suite) {
		var e effects
		late := s.lapsed(inSteps("k"))
		s.reserve(inSteps("k"))
		_, err := e.step(s.ctx, late, "charge", nil)
		s.ErrorIs(err, onceward.ErrClaimLost)
		s.Empty(e.runs())
	}},

	{"work without steps cannot take over an operation that has some", func(s *suite) {
		c := s.reserve(inSteps("k"))
		s.NoError(new(effects).all(nil, "charge")(s.ctx, c))
		s.NoError(c.Discard(s.ctx))
		s.refused(request("k"), onceward.ErrUnavailable)
		s.Equal(2, s.reserve(inSteps("k")).Attempt())
	}},

	{"an operation that has made progress never expires", func(s *suite) {
		s.start(onceward.Options{UnknownTTL: day, Reconcilers: map[string]onceward.Reconciler{"safe": onceward.Rerun}})
		progress := map[string]func(*onceward.Claim) error{
			"step": func(c *onceward.Claim) error { return new(effects).all(nil, "charge")(s.ctx, c) },
			"note": func(c *onceward.Claim) error { return c.Note(s.ctx, "charge", "ch_1") },
			"mark": func(c *onceward.Claim) error { return c.MarkNoReturn(s.ctx) },
			"none": func(*onceward.Claim) error { return nil },
		}
		for key, makeProgress := range progress {
			c := s.reserve(inSteps(key))
			s.NoError(makeProgress(c))
			s.NoError(c.Release(s.ctx, errBoom))
		}
		rerun := request("rerun")
		rerun.Kind = "safe"
		s.put(rerun, onceward.StateUnknown)
		_, err := s.store().Reconcile(s.ctx)
		s.NoError(err)
		s.do(inSteps("unknown"), new(effects).all(map[string]error{"charge": errBoom}, "charge"))
		s.put(keptFor("kept", onceward.Forever), onceward.StateRetryable)

		s.env.Advance(400 * day)
		s.env.Crash()
		s.absent("none")
		s.is("unknown", onceward.StateUnknown)
		s.ElementsMatch([]string{"step", "note", "mark", "rerun"}, s.list(onceward.Filter{Unfinished: true}))
		stats := s.stats()
		s.EqualValues(4, stats.Unfinished)
		s.Greater(stats.OldestUnfinished, 399*day)
		s.Zero(s.get("step").ExpiresAt)

		s.ErrorIs(s.resolve("step", onceward.StateRetryable), onceward.ErrChanged)
		s.ErrorIs(s.resolve("kept", onceward.StateFailed), onceward.ErrChanged)
		s.NoError(s.resolve("step", onceward.StateFailed))
		s.env.Advance(2 * day)
		s.absent("step")
	}},

	{"large steps and input survive a crash outside their record, and go when it ends", func(s *suite) {
		req := inSteps("k")
		req.Input = []byte(strings.Repeat("i", 20<<10))
		runs := 0
		take := func(c *onceward.Claim, count int) {
			for i := range count {
				want := strings.Repeat(fmt.Sprint(i), 5<<10)
				got, err := onceward.Step(s.ctx, c, fmt.Sprint("step", i), func(context.Context, string) (string, error) {
					runs++
					return want, nil
				})
				s.NoError(err)
				s.Equal(want, got)
			}
		}
		take(s.reserve(req), 6)
		s.env.Crash()
		s.env.Advance(2 * day)
		rec := s.get("k")
		s.Equal(req.Input, rec.Input)
		s.Len(rec.Steps, 6)
		s.Equal([]string{"k"}, s.list(onceward.Filter{}))
		s.Zero(s.stats().Completed)

		c := s.reserve(req)
		take(c, 8)
		s.NoError(c.Complete(s.ctx, response))
		s.Equal(8, runs)
		s.Len(s.get("k").Steps, 8)
		s.Empty(s.get("k").Input)
		_, err := s.store().Sweep(s.ctx)
		s.NoError(err)
		s.EqualValues(1, s.stats().Completed)
	}},

	{"a step's value that is over the limit is not kept, and the step does not run again", func(s *suite) {
		s.start(onceward.Options{MaxResponseBytes: 10})
		var e effects
		c := s.reserve(inSteps("k"))
		s.NoError(e.all(nil, "first", "second")(s.ctx, c))
		s.NoError(c.Release(s.ctx, nil))
		s.ErrorIs(e.all(nil, "first", "second")(s.ctx, s.reserve(inSteps("k"))), onceward.ErrResponseGone)
		s.Equal(map[string]int{"first": 1, "second": 1}, e.runs())
	}},
}

func withInput(key string) onceward.Request {
	req := inSteps(key)
	req.Input = []byte("order 7")
	return req
}

// advanceUntil moves time on past any backoff, but not under running work, until a record is as wanted.
func (s *suite) advanceUntil(key string, wanted func(*onceward.Record) bool) {
	s.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(poll) {
		rec := s.get(key)
		if wanted(rec) {
			return
		}
		s.True(time.Now().Before(deadline), "the record stays %v, at attempt %d", rec.State, rec.Attempt)
		if rec.State != onceward.StateRunning {
			s.env.Advance(11 * time.Minute)
		}
	}
}

var resumers = []behaviour{
	{"a resumer finishes an abandoned operation, and the late retry gets its result", func(s *suite) {
		var e effects
		s.start(onceward.Options{
			Reconcilers: map[string]onceward.Reconciler{kind + "/charge": func(context.Context, *onceward.Record) (onceward.Verdict, error) {
				return onceward.Completed("charge")
			}},
			Resumers: map[string]onceward.Resumer{kind: onceward.Resume(func(ctx context.Context, c *onceward.Claim, input []byte) (string, error) {
				return string(input), e.all(nil, "reserve", "charge", "receipt")(ctx, c)
			})},
		})
		s.put(inSteps("no input"), onceward.StateRetryable)
		c := s.reserve(withInput("k"))
		s.NoError(e.all(nil, "reserve")(s.ctx, c))
		s.crashIn(c, "charge")
		s.advanceUntil("k", func(rec *onceward.Record) bool { return rec.State == onceward.StateCompleted })
		s.Equal(2, s.get("k").Attempt)

		s.Equal(result{value: "order 7", replayed: true}, s.do(withInput("k"), returning(errBoom)))
		s.Equal(map[string]int{"reserve": 1, "receipt": 1}, e.runs())
		s.is("no input", onceward.StateRetryable)
	}},

	{"a resumer that fails or panics is called again, with backoff", func(s *suite) {
		s.start(onceward.Options{Resumers: map[string]onceward.Resumer{
			kind: func(_ context.Context, c *onceward.Claim, _ []byte) (onceward.Response, error) {
				if c.Attempt()%2 == 0 {
					panic("boom")
				}
				return onceward.Response{}, errBoom
			},
		}})
		s.put(withInput("k"), onceward.StateRetryable)
		s.advanceUntil("k", func(rec *onceward.Record) bool { return rec.State == onceward.StateRetryable && rec.Attempt > 10 })
		attempts := s.get("k").Attempt
		s.env.Advance(5 * time.Minute)
		s.Equal(attempts, s.get("k").Attempt)
	}},
}
