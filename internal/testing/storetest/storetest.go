// Package storetest is the one behaviour suite that every kind of store must pass.
//
// It does not assume that the clock stands still or that nothing happens in the
// background, so its retentions are hours long.
package storetest

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

// Env is an empty store under a test's control.
type Env interface {
	// Store returns the store, or after a crash the one that takes its place.
	Store() *onceward.Store
	// Advance moves store time, without ending the life of the store itself, and
	// returns after one round of background work.
	Advance(time.Duration)
	// Crash stops the store with no further write. The next one finds it dead.
	Crash()
}

// Open makes an Env, which ends with the test.
type Open func(t *testing.T, opts onceward.Options) Env

// Run runs the suite.
func Run(t *testing.T, open Open) {
	for _, group := range [][]behaviour{requests, claims, work, retention, recovery, reconcilers, operators, stopping, steps, resumers, lateRetries, history, audit} {
		for _, b := range group {
			t.Run(b.name, func(t *testing.T) {
				t.Parallel()
				s := &suite{Assertions: require.New(t), t: t, ctx: t.Context(), open: open}
				b.test(s)
				s.sound()
			})
		}
	}
}

type behaviour struct {
	name string
	test func(*suite)
}

const (
	scope = "acme"
	kind  = "payment"
	day   = 24 * time.Hour
	// patience is how long a test waits for what must happen, and poll how often it looks.
	patience = time.Minute
	poll     = 2 * time.Millisecond
)

var (
	errBoom  = errors.New("boom")
	response = onceward.Response{Status: 201, Header: map[string][]string{"Location": {"/orders/1"}}, Body: []byte("made")}
)

// ifShort picks a count for the run with -short, or for any other.
func ifShort(short, otherwise int) int {
	if testing.Short() {
		return short
	}
	return otherwise
}

// suite is what one behaviour is tested with.
type suite struct {
	*require.Assertions
	t    *testing.T
	ctx  context.Context
	open Open
	env  Env
	// runs counts the times that work under do has started.
	runs atomic.Int64
}

// start opens the store. A test that does not call it gets the default options.
func (s *suite) start(opts onceward.Options) {
	opts.Logger = slog.New(slog.DiscardHandler)
	s.env = s.open(s.t, opts)
}

func (s *suite) store() *onceward.Store {
	if s.env == nil {
		s.start(onceward.Options{})
	}
	return s.env.Store()
}

// sound checks the whole store, unless the behaviour has closed it.
func (s *suite) sound() {
	for damage, err := range s.store().Check(s.ctx, nil) {
		if !errors.Is(err, onceward.ErrClosed) {
			s.NoError(err)
			s.Fail("the store is damaged", "%v", damage)
		}
	}
}

func request(key string) onceward.Request {
	return onceward.Request{Scope: scope, Key: key, Kind: kind, Fingerprint: onceward.FingerprintBytes([]byte("pay 10"))}
}

func (s *suite) reserve(req onceward.Request) *onceward.Claim {
	s.t.Helper()
	claim, rec, err := s.store().Reserve(s.ctx, req)
	s.NoError(err)
	s.Nil(rec)
	s.NotNil(claim)
	return claim
}

// ask sends a request that must not get a claim.
func (s *suite) ask(req onceward.Request) (*onceward.Record, error) {
	s.t.Helper()
	claim, rec, err := s.store().Reserve(s.ctx, req)
	s.Nil(claim, "the work would have run")
	return rec, err
}

func (s *suite) refused(req onceward.Request, want error) *onceward.Record {
	s.t.Helper()
	rec, err := s.ask(req)
	s.ErrorIs(err, want)
	return rec
}

func (s *suite) replays(req onceward.Request, want onceward.Response) {
	s.t.Helper()
	rec, err := s.ask(req)
	s.NoError(err)
	s.Equal(onceward.StateCompleted, rec.State)
	s.Equal(want, rec.Response)
}

func (s *suite) get(key string) *onceward.Record {
	s.t.Helper()
	rec, err := s.store().Get(s.ctx, scope, key)
	s.NoError(err)
	return rec
}

func (s *suite) is(key string, want onceward.State) {
	s.t.Helper()
	s.Equal(want.String(), s.get(key).State.String())
}

func (s *suite) absent(key string) {
	s.t.Helper()
	_, err := s.store().Get(s.ctx, scope, key)
	s.ErrorIs(err, onceward.ErrNotFound)
}

func (s *suite) stats() onceward.Stats {
	s.t.Helper()
	stats, err := s.store().Stats(s.ctx)
	s.NoError(err)
	return stats
}

var states = []onceward.State{
	onceward.StateRunning, onceward.StateCompleted, onceward.StateFailed, onceward.StateRetryable, onceward.StateUnknown,
}

// put makes a record in a state, and returns the claim that made it.
func (s *suite) put(req onceward.Request, state onceward.State) *onceward.Claim {
	s.t.Helper()
	claim := s.reserve(req)
	switch state {
	case onceward.StateCompleted:
		s.NoError(claim.Complete(s.ctx, response))
	case onceward.StateFailed:
		s.NoError(claim.Fail(s.ctx, onceward.Response{Status: 402}, errBoom))
	case onceward.StateRetryable:
		s.NoError(claim.Release(s.ctx, errBoom))
	case onceward.StateUnknown:
		s.NoError(claim.Abandon(s.ctx, onceward.Response{}, errBoom))
	}
	return claim
}

func (s *suite) resolve(key string, state onceward.State) error {
	verdict := onceward.Verdict{State: state, Reason: "asked the bank"}
	if state == onceward.StateCompleted {
		verdict.Response = response
	}
	_, err := s.store().Resolve(s.ctx, onceward.Resolution{Scope: scope, Key: key, Verdict: verdict})
	return err
}

// result is what Do returned.
type result struct {
	value    string
	replayed bool
	err      error
}

func (s *suite) do(req onceward.Request, work func(context.Context, *onceward.Claim) error) (r result) {
	r.value, r.replayed, r.err = onceward.Do(s.ctx, s.store(), req, func(ctx context.Context, c *onceward.Claim) (string, error) {
		s.runs.Add(1)
		return "paid", work(ctx, c)
	})
	return r
}

func returning(err error) func(context.Context, *onceward.Claim) error {
	return func(context.Context, *onceward.Claim) error { return err }
}

// job is work under Do that ignores its context, and goes on until it is told to end.
type job struct {
	ctx    context.Context
	finish context.CancelFunc
	done   chan result
}

func (s *suite) begin(req onceward.Request) *job {
	s.t.Helper()
	s.store()
	finished, finish := context.WithCancel(s.ctx)
	j := &job{finish: finish, done: make(chan result, 1)}
	started := make(chan context.Context)
	go func() {
		j.done <- s.do(req, func(ctx context.Context, _ *onceward.Claim) error {
			started <- ctx
			<-finished.Done()
			return nil
		})
	}()
	select {
	case j.ctx = <-started:
	case r := <-j.done:
		s.FailNow("the work did not start", "%+v", r)
	}
	return j
}

func (j *job) end() result {
	j.finish()
	return <-j.done
}
