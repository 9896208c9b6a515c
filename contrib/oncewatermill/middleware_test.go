package oncewatermill_test

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/oncewatermill"
	"github.com/onceward/onceward/oncequeue"
)

var (
	quiet      = slog.New(slog.DiscardHandler)
	errUnclear = errors.New("timed out")
)

// subscriber delivers what a test sends it, so that the test sees each Ack and Nack.
type subscriber struct {
	messages chan *message.Message
	ctx      context.Context
}

func (s *subscriber) Subscribe(ctx context.Context, _ string) (<-chan *message.Message, error) {
	s.ctx = ctx
	context.AfterFunc(ctx, func() { close(s.messages) })
	return s.messages, nil
}

func (*subscriber) Close() error { return nil }

func (s *subscriber) send(uuid string) *message.Message {
	msg := message.NewMessageWithContext(s.ctx, uuid, []byte("payload"))
	msg.Metadata.Set("trace", "t1")
	s.messages <- msg
	return msg
}

// publisher keeps what it gets, after as many failures as it is told.
type publisher struct {
	failures atomic.Int32

	mu        sync.Mutex
	published []*message.Message
}

func (p *publisher) Publish(_ string, msgs ...*message.Message) error {
	if p.failures.Add(-1) >= 0 {
		return errors.New("the broker is down")
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.published = append(p.published, msgs...)
	return msgs[0].Context().Err()
}

func (*publisher) Close() error { return nil }

func (p *publisher) messages() []*message.Message {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.published)
}

// shop has a router with Watermill's Recoverer, PoisonQueue and Retry, as a service would.
type shop struct {
	t                 *testing.T
	store             *onceward.Store
	router            *message.Router
	opts              oncequeue.Options
	dead, poison, out publisher
	work              message.NoPublishHandlerFunc
	runs              atomic.Int32
	// refusals counts the tries that met an unknown record.
	refusals atomic.Int32
}

func newShop(t *testing.T) *shop {
	t.Parallel()
	s := &shop{t: t, work: func(*message.Message) error { return nil }}
	dead := oncewatermill.DeadLetterTo(&s.dead, "dead")
	s.opts = oncequeue.Options{Scope: "shop", Kind: "charge", DeadLetter: dead, MaxDelay: 2 * time.Millisecond}
	var err error
	s.store, err = onceward.Open(filepath.Join(t.TempDir(), "once.db"), onceward.Options{
		Logger:   quiet,
		Resumers: map[string]onceward.Resumer{"charge": oncewatermill.Resumer(s.handle, dead)},
		Reconcilers: map[string]onceward.Reconciler{"charge": func(context.Context, *onceward.Record) (onceward.Verdict, error) {
			s.refusals.Add(1)
			return onceward.Verdict{}, nil
		}},
	})
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.store.Close() })

	s.router, err = message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	require.NoError(t, err)
	poison, err := middleware.PoisonQueue(&s.poison, "poison")
	require.NoError(t, err)
	s.router.AddMiddleware(poison, middleware.Retry{MaxRetries: 2, InitialInterval: time.Millisecond}.Middleware, middleware.Recoverer)
	return s
}

func (s *shop) handle(msg *message.Message) error {
	s.runs.Add(1)
	return s.work(msg)
}

func (s *shop) guard() *oncequeue.Guard {
	guard, err := oncequeue.New(s.store, s.opts)
	require.NoError(s.t, err)
	return guard
}

func (s *shop) add(name string, guard *oncequeue.Guard) *subscriber {
	sub := &subscriber{messages: make(chan *message.Message)}
	s.router.AddConsumerHandler(name, "orders", sub, s.handle).AddMiddleware(oncewatermill.Middleware(guard))
	return sub
}

func (s *shop) run() {
	go func() { assert.NoError(s.t, s.router.Run(context.Background())) }()
	<-s.router.Running()
	s.t.Cleanup(func() { assert.NoError(s.t, s.router.Close()) })
}

// start runs the router with one handler.
func (s *shop) start(work message.NoPublishHandlerFunc) *subscriber {
	s.work = work
	sub := s.add("charge", s.guard())
	s.run()
	return sub
}

func (s *shop) resolve(verdict onceward.Verdict) {
	verdict.Reason = "looked"
	s.eventually(func() bool {
		_, err := s.store.Resolve(s.t.Context(), onceward.Resolution{Scope: "shop/charge", Key: "order-7", Verdict: verdict})
		return err == nil
	})
}

func (s *shop) eventually(condition func() bool) {
	s.t.Helper()
	require.Eventually(s.t, condition, 20*time.Second, 2*time.Millisecond)
}

// acked waits for a message's Ack or Nack.
func acked(t *testing.T, msg *message.Message) bool {
	t.Helper()
	select {
	case <-msg.Acked():
		return true
	case <-msg.Nacked():
		return false
	case <-time.After(20 * time.Second):
		require.FailNow(t, "the message got neither an Ack nor a Nack")
		return false
	}
}

func pending(msg *message.Message) bool {
	select {
	case <-msg.Acked():
	case <-msg.Nacked():
	default:
		return true
	}
	return false
}

// atFirst returns a handler whose first attempt is fail, and whose later ones succeed.
func atFirst(fail message.NoPublishHandlerFunc) message.NoPublishHandlerFunc {
	return func(msg *message.Message) error {
		if oncewatermill.ClaimFrom(msg.Context()).Attempt() == 1 {
			return fail(msg)
		}
		return nil
	}
}

func unclear(*message.Message) error { return errUnclear }

func TestDuplicatesWaitForTheOneThatRuns(t *testing.T) {
	s, release := newShop(t), make(chan struct{})
	sub := s.start(func(*message.Message) error {
		<-release
		return nil
	})
	var msgs []*message.Message
	for range 64 {
		msgs = append(msgs, sub.send("order-7"))
	}
	s.eventually(func() bool { return s.runs.Load() > 0 })
	assert.False(t, slices.ContainsFunc(msgs, func(msg *message.Message) bool { return !pending(msg) }))
	close(release)
	for _, msg := range msgs {
		assert.True(t, acked(t, msg))
	}
	assert.EqualValues(t, 1, s.runs.Load())
	assert.Empty(t, s.poison.messages())
}

func TestAHeldMessageCostsNoDeliveryAndIsNotPoisoned(t *testing.T) {
	for name, fail := range map[string]message.NoPublishHandlerFunc{
		"an error": unclear,
		"a panic":  func(*message.Message) error { panic("oops") },
		"an early Ack": func(msg *message.Message) error {
			msg.Ack()
			return errUnclear
		},
		"a Nack": func(msg *message.Message) error {
			msg.Nack()
			return nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t)
			msg := s.start(atFirst(fail)).send("order-7")
			s.eventually(func() bool { return s.refusals.Load() > 10 || !pending(msg) })
			require.True(t, pending(msg))
			assert.EqualValues(t, 1, s.runs.Load())

			s.resolve(onceward.Verdict{State: onceward.StateRetryable})
			assert.True(t, acked(t, msg))
			assert.EqualValues(t, 2, s.runs.Load())
			assert.Empty(t, s.poison.messages())
		})
	}
}

func TestClosingFinishesRunningWorkAndGivesAHeldMessageBack(t *testing.T) {
	s, release := newShop(t), make(chan struct{})
	sub := s.start(func(msg *message.Message) error {
		if msg.UUID == "held" {
			return errUnclear
		}
		<-release
		return msg.Context().Err()
	})
	held, running := sub.send("held"), sub.send("running")
	s.eventually(func() bool { return s.runs.Load() == 2 })
	go s.router.Close()
	assert.False(t, acked(t, held))
	close(release)
	assert.True(t, acked(t, running))
	assert.Empty(t, s.poison.messages())
}

func TestAnOuterTimeoutLimitsTheWorkAndCostsAHeldMessageNoDelivery(t *testing.T) {
	s := newShop(t)
	s.router.AddMiddleware(middleware.Timeout(200 * time.Millisecond))
	msg := s.start(func(msg *message.Message) error {
		<-msg.Context().Done()
		return msg.Context().Err()
	}).send("order-7")
	s.eventually(func() bool { return s.refusals.Load() > 10 || !pending(msg) })
	require.True(t, pending(msg))
	s.resolve(onceward.Verdict{State: onceward.StateCompleted})
	assert.True(t, acked(t, msg))
	assert.Empty(t, s.poison.messages())
}

func TestAMessageWhoseContextHasAlreadyEndedIsHandled(t *testing.T) {
	s := newShop(t)
	s.work = func(msg *message.Message) error { return msg.Context().Err() }
	ctx, cancel := context.WithTimeout(t.Context(), -time.Second)
	defer cancel()
	msg := message.NewMessageWithContext(ctx, "order-7", nil)
	guarded := oncewatermill.Middleware(s.guard())(func(msg *message.Message) ([]*message.Message, error) { return nil, s.handle(msg) })
	_, err := guarded(msg)
	require.NoError(t, err)
	assert.True(t, pending(msg), "the Ack is its caller's")
	assert.EqualValues(t, 1, s.runs.Load())
}

func TestAClosedStoreCostsNoDelivery(t *testing.T) {
	s := newShop(t)
	sub := s.start(unclear)
	require.NoError(t, s.store.Close())
	msg := sub.send("order-7")
	assert.Never(t, func() bool { return !pending(msg) }, 100*time.Millisecond, 10*time.Millisecond)
	require.NoError(t, s.router.Close())
	assert.False(t, acked(t, msg))
	assert.Empty(t, s.poison.messages())
}

func TestRetryAndPoisonQueueApplyToRetryableErrors(t *testing.T) {
	s := newShop(t)
	msg := s.start(func(*message.Message) error { return onceward.Retryable(errors.New("busy")) }).send("order-7")
	assert.True(t, acked(t, msg))
	assert.EqualValues(t, 3, s.runs.Load())
	assert.Len(t, s.poison.messages(), 1)
}

func TestADeadLetterIsPublishedBeforeItsMessageIsAcknowledged(t *testing.T) {
	s := newShop(t)
	s.dead.failures.Store(5)
	sub := s.start(func(*message.Message) error { return onceward.Final(errors.New("declined")) })
	assert.True(t, acked(t, sub.send("order-7")))
	assert.True(t, acked(t, sub.send("")))
	assert.True(t, acked(t, sub.send("")))
	assert.EqualValues(t, 1, s.runs.Load())
	assert.Empty(t, s.poison.messages())

	letters := s.dead.messages()
	require.Len(t, letters, 3)
	assert.Equal(t, "order-7", letters[0].UUID)
	assert.EqualValues(t, "payload", letters[0].Payload)
	assert.Equal(t, message.Metadata{
		"trace": "t1", oncewatermill.ScopeKey: "shop/charge",
		middleware.ReasonForPoisonedKey: "onceward: the work failed: declined", middleware.PoisonedTopicKey: "orders",
	}, letters[0].Metadata)
	assert.Contains(t, letters[2].Metadata.Get(oncewatermill.ReasonKey), "has no ID")
	err := s.opts.DeadLetter(t.Context(), oncequeue.Letter{Message: oncequeue.Message{Subject: "dead"}})
	assert.ErrorContains(t, err, "reads its own dead letters")
}

func TestAKeyOfYourOwnOutlastsNewUUIDs(t *testing.T) {
	s := newShop(t)
	s.opts.Key = func(_ context.Context, m *oncequeue.Message) string { return m.Header["trace"][0] }
	sub := s.start(s.work)
	for _, uuid := range []string{"", watermill.NewUUID(), watermill.NewUUID()} {
		assert.True(t, acked(t, sub.send(uuid)))
	}
	assert.EqualValues(t, 1, s.runs.Load())
}

func TestAKeptMessageIsAcknowledgedAndResumedAfterItsVerdict(t *testing.T) {
	s, resumed := newShop(t), make(chan *message.Message, 1)
	s.opts.KeepHeld = true
	msg := s.start(func(msg *message.Message) error {
		if oncewatermill.ClaimFrom(msg.Context()).Attempt() == 1 {
			return errUnclear
		}
		resumed <- msg
		return nil
	}).send("order-7")
	require.True(t, acked(t, msg))
	s.resolve(onceward.Verdict{State: onceward.StateRetryable})
	s.eventually(func() bool { return len(resumed) == 1 })
	assert.True(t, msg.Equals(<-resumed))
}

func (s *shop) startProducer(produce message.HandlerFunc) *subscriber {
	sub := &subscriber{messages: make(chan *message.Message)}
	s.router.AddHandler("charge", "orders", sub, "receipts", &s.out, produce).AddMiddleware(oncewatermill.Middleware(s.guard()))
	s.run()
	return sub
}

type contextKey struct{}

func TestReturnedMessagesOutlastAFailureToPublishThem(t *testing.T) {
	s := newShop(t)
	sub := s.startProducer(func(msg *message.Message) ([]*message.Message, error) {
		s.runs.Add(1)
		receipt := message.NewMessageWithContext(context.WithValue(msg.Context(), contextKey{}, "mine"), watermill.NewUUID(), []byte{0, 255})
		receipt.Metadata.Set("binary", "\xff")
		return []*message.Message{receipt, message.NewMessage("", nil)}, nil
	})
	s.out.failures.Store(1)
	assert.False(t, acked(t, sub.send("order-7")))
	assert.True(t, acked(t, sub.send("order-7")))
	assert.EqualValues(t, 1, s.runs.Load())
	assert.True(t, acked(t, sub.send("order-8")))
	assert.True(t, acked(t, sub.send("order-8")))

	out := s.out.messages()
	require.Len(t, out, 6)
	assert.EqualValues(t, []byte{0, 255}, out[0].Payload)
	assert.Equal(t, "mine", out[2].Context().Value(contextKey{}))
	assert.NotEmpty(t, out[3].UUID)
	assert.True(t, out[2].Equals(out[4]) && out[3].Equals(out[5]), "a replay equals the first")
}

func TestAVerdictSuppliesTheMessagesOfAHeldHandler(t *testing.T) {
	s := newShop(t)
	s.opts.KeepHeld = true // it does not apply: only a delivery can publish
	msg := s.startProducer(func(*message.Message) ([]*message.Message, error) { return nil, errUnclear }).send("order-7")
	receipt := message.NewMessage("receipt-7", []byte("paid"))
	verdict, err := oncewatermill.Completed(receipt)
	require.NoError(t, err)
	s.resolve(verdict)
	require.True(t, acked(t, msg))
	require.Len(t, s.out.messages(), 1)
	assert.True(t, receipt.Equals(s.out.messages()[0]))
}

func TestEachHandlerOfATopicGetsTheMessageOnce(t *testing.T) {
	s := newShop(t)
	guard := s.guard()
	charge, sharing := s.add("charge", guard), s.add("shares its guard", guard)
	s.opts.Kind = "mail"
	mail := s.add("mail", s.guard())
	s.run()
	for _, sub := range []*subscriber{charge, mail, charge, mail} {
		assert.True(t, acked(t, sub.send("order-7")))
	}
	assert.EqualValues(t, 2, s.runs.Load())

	msg := sharing.send("order-7")
	assert.Never(t, func() bool { return !pending(msg) }, 100*time.Millisecond, 10*time.Millisecond)
	require.NoError(t, s.router.Close())
	assert.False(t, acked(t, msg))
}

func TestMiddlewareInTheWrongPlaceIsRefusedAtTheStart(t *testing.T) {
	s := newShop(t)
	refusal := func(guard message.HandlerMiddleware, next message.HandlerFunc) (err error) {
		defer func() { err, _ = recover().(error) }()
		guard(next)
		return nil
	}
	poison, err := middleware.PoisonQueue(&s.poison, "poison")
	require.NoError(t, err)
	handle := message.PassthroughHandler
	for file, next := range map[string]message.HandlerFunc{
		"retry.go":     middleware.Retry{}.Middleware(handle),
		"poison.go":    poison(handle),
		"recoverer.go": middleware.Recoverer(middleware.Duplicator(handle)),
	} {
		assert.ErrorContains(t, refusal(oncewatermill.Middleware(s.guard()), next), file)
	}

	guard := oncewatermill.Middleware(s.guard())
	require.NoError(t, refusal(guard, handle))
	assert.ErrorContains(t, refusal(guard, handle), "not to the router")
}
