package oncenats_test

import (
	"context"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/oncenats"
	"github.com/onceward/onceward/contrib/oncenats/internal/natstest"
	"github.com/onceward/onceward/oncequeue"
)

const scope = "shop/charge"

var quiet = slog.New(slog.DiscardHandler)

// shop has a server of its own, with the streams ORDERS and DEAD.
type shop struct {
	t      *testing.T
	server *natstest.Server
	js     jetstream.JetStream
	store  *onceward.Store
	opts   oncequeue.Options

	mu      sync.Mutex
	handled []string
}

func newShop(t *testing.T) *shop {
	s := &shop{t: t, server: natstest.Start(t)}
	s.js = s.server.Connect()
	s.createOrders()
	_, err := s.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "DEAD", Subjects: []string{"dead"}})
	require.NoError(t, err)
	dead, err := oncenats.DeadLetterTo(t.Context(), s.js, "dead")
	require.NoError(t, err)
	s.opts = oncequeue.Options{Scope: "shop", Kind: "charge", DeadLetter: dead, MinDelay: 10 * time.Millisecond, MaxDelay: 40 * time.Millisecond}
	return s
}

func (s *shop) createOrders() {
	_, err := s.js.CreateStream(s.t.Context(), jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{"orders"}, Duplicates: 100 * time.Millisecond})
	require.NoError(s.t, err)
}

func (s *shop) open(opts onceward.Options) {
	opts.Logger = quiet
	store, err := onceward.Open(filepath.Join(s.t.TempDir(), "once.db"), opts)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = store.Close() })
	s.store = store
}

func (s *shop) guard() *oncequeue.Guard {
	if s.store == nil {
		s.open(onceward.Options{})
	}
	guard, err := oncequeue.New(s.store, s.opts)
	require.NoError(s.t, err)
	return guard
}

func (s *shop) consumer(config jetstream.ConsumerConfig) jetstream.Consumer {
	config.Durable = "charge"
	consumer, err := s.js.CreateOrUpdateConsumer(s.t.Context(), "ORDERS", config)
	require.NoError(s.t, err)
	return consumer
}

// publish sends a message until the server takes it for no duplicate. The ID may be empty.
func (s *shop) publish(id, body string) {
	s.eventually(func() bool {
		ack, err := s.js.Publish(s.t.Context(), "orders", []byte(body), jetstream.WithMsgID(id))
		return err == nil && !ack.Duplicate
	})
}

// record is a handler that succeeds, and lists the bodies that it got.
func (s *shop) record(_ context.Context, _ *onceward.Claim, m *oncequeue.Message) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.handled = append(s.handled, string(m.Body))
	return nil
}

func (s *shop) bodies() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.handled)
}

// running is a call of Consume.
type running struct {
	cancel context.CancelFunc
	wait   func() error
}

func (r running) stop() error {
	r.cancel()
	return r.wait()
}

func (s *shop) consume(consumer jetstream.Consumer, workers int, handle oncequeue.Handler) running {
	// A call that should have ended by itself then returns nil, and its test fails.
	ctx, cancel := context.WithTimeout(s.t.Context(), time.Minute)
	guard, done := s.guard(), make(chan error, 1)
	go func() { done <- oncenats.Consume(ctx, guard, consumer, workers, handle) }()
	r := running{cancel, sync.OnceValue(func() error { return <-done })}
	s.t.Cleanup(func() { _ = r.stop() })
	return r
}

func (s *shop) eventually(condition func() bool) {
	s.t.Helper()
	require.Eventually(s.t, condition, 30*time.Second, 10*time.Millisecond)
}

// await waits for the consumer's state to meet a condition, and returns it.
func (s *shop) await(consumer jetstream.Consumer, condition func(*jetstream.ConsumerInfo) bool) (info *jetstream.ConsumerInfo) {
	s.t.Helper()
	s.eventually(func() bool {
		var err error
		info, err = consumer.Info(s.t.Context())
		return err == nil && condition(info)
	})
	return info
}

func drained(info *jetstream.ConsumerInfo) bool {
	return info.NumPending == 0 && info.NumAckPending == 0
}

func delivered(times uint64) func(*jetstream.ConsumerInfo) bool {
	return func(info *jetstream.ConsumerInfo) bool { return info.Delivered.Consumer >= times }
}

func (s *shop) letters() (letters []*jetstream.RawStreamMsg) {
	stream, err := s.js.Stream(s.t.Context(), "DEAD")
	require.NoError(s.t, err)
	for seq := range stream.CachedInfo().State.Msgs {
		letter, err := stream.GetMsg(s.t.Context(), seq+1)
		require.NoError(s.t, err)
		letters = append(letters, letter)
	}
	return letters
}

// resolve waits for a record to be unknown, and gives it a verdict.
func (s *shop) resolve(key string, state onceward.State) {
	s.t.Helper()
	s.eventually(func() bool {
		_, err := s.store.Resolve(s.t.Context(), onceward.Resolution{Scope: scope, Key: key, Verdict: onceward.Verdict{State: state, Reason: "looked"}})
		return err == nil
	})
}

type observer func(onceward.Event)

func (o observer) Observe(_ context.Context, e onceward.Event) { o(e) }
