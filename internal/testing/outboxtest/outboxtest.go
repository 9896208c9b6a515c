// Package outboxtest is the one behaviour suite that every driver's outbox must pass.
// It runs in real time, and no test depends on how long anything takes.
package outboxtest

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/outbox"
)

// Send is the way to send a message in a transaction that is under way.
type Send func(outbox.Message) (id string, err error)

// Env is an empty store's place, which ends with the test.
type Env struct {
	// Open opens the store. The one before has been closed.
	Open func() *onceward.Store
	// Transact runs fn in a transaction, which commits unless fn fails.
	Transact func(s *onceward.Store, fn func(Send) error) error
}

// Run runs the suite.
func Run(t *testing.T, newEnv func(*testing.T) Env) {
	for _, b := range behaviours {
		t.Run(b.name, func(t *testing.T) {
			t.Parallel()
			s := &suite{Assertions: require.New(t), t: t, ctx: t.Context(), env: newEnv(t)}
			s.open()
			b.test(s)
			for damage, err := range s.store.Check(s.ctx, nil) {
				s.NoError(err)
				s.Fail("the store is damaged", "%v", damage)
			}
		})
	}
}

const (
	// patience is how long a test waits for what must happen, and poll how often it looks.
	patience = time.Minute
	poll     = 2 * time.Millisecond
	// markTopic is that of the messages by which a test knows that the relay has looked for work.
	markTopic = "mark"
)

var errDown = errors.New("the receiver is down")

type suite struct {
	*require.Assertions
	t     *testing.T
	ctx   context.Context
	env   Env
	store *onceward.Store

	mu       sync.Mutex
	attempts []string
}

func (s *suite) open() {
	store := s.env.Open()
	s.store = store
	s.t.Cleanup(func() { assert.NoError(s.t, store.Shutdown(context.Background())) })
}

// send commits messages together. A body's first letter is its key.
func (s *suite) send(bodies ...string) (ids []string) {
	s.NoError(s.env.Transact(s.store, func(send Send) error {
		for _, body := range bodies {
			id, err := send(outbox.Message{Topic: "t", Key: body[:1], Body: []byte(body)})
			if err != nil {
				return err
			}
			ids = append(ids, id)
		}
		return nil
	}))
	return ids
}

// relay runs until stop, which waits for it.
func (s *suite) relay(opts outbox.Options, deliver outbox.Deliver) (stop func()) {
	ctx, cancel := context.WithCancel(s.ctx)
	var running sync.WaitGroup
	store := s.store
	running.Go(func() {
		assert.NoError(s.t, outbox.Relay(ctx, store, func(ctx context.Context, d outbox.Delivery) error {
			if d.Topic == markTopic {
				return nil
			}
			s.mu.Lock()
			s.attempts = append(s.attempts, string(d.Body))
			s.mu.Unlock()
			return deliver(ctx, d)
		}, opts))
	})
	stop = func() {
		cancel()
		running.Wait()
	}
	s.t.Cleanup(stop)
	return stop
}

func accept(context.Context, outbox.Delivery) error { return nil }

// answerWith returns a receiver that waits for each of its answers.
func answerWith(answers <-chan error) outbox.Deliver {
	return func(ctx context.Context, _ outbox.Delivery) error {
		select {
		case err := <-answers:
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *suite) await(what string, done func() bool) {
	s.t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(poll) {
		s.True(time.Now().Before(deadline), "still waiting for %s", what)
	}
}

// tried waits for n attempts, and then for the relay to have looked for more. It returns the
// bodies attempted since it was last called.
func (s *suite) tried(n int) []string {
	s.t.Helper()
	s.await("the attempts", func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return len(s.attempts) >= n
	})
	s.NoError(s.env.Transact(s.store, func(send Send) error {
		_, err := send(outbox.Message{Topic: markTopic})
		return err
	}))
	s.await("the relay", func() bool { return len(s.pending(outbox.Filter{Topic: markTopic})) == 0 })
	s.mu.Lock()
	defer s.mu.Unlock()
	bodies := slices.Clone(s.attempts)
	s.attempts = nil
	return bodies
}

func (s *suite) pending(f outbox.Filter) (all []outbox.Pending) {
	for p, err := range outbox.List(s.ctx, s.store, f) {
		s.NoError(err)
		all = append(all, p)
	}
	return all
}

func (s *suite) stats() onceward.Stats {
	stats, err := s.store.Stats(s.ctx)
	s.NoError(err)
	return stats
}

func (s *suite) drained() {
	s.await("an empty outbox", func() bool { return len(s.pending(outbox.Filter{})) == 0 })
}
