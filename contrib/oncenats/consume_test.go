package oncenats_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/oncenats"
	"github.com/onceward/onceward/oncequeue"
)

func TestAMessageIsKnownByItsIDOrElseItsPlaceInTheStream(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.publish("", "same")
	s.publish("", "same")
	s.publish("order-7", "seven")
	s.publish("order-7", "seven") // after the server's own window
	_, err := s.js.PublishMsg(t.Context(), &nats.Msg{Subject: "orders", Header: nats.Header{"nats-msg-id": {"order-7"}}, Data: []byte("seven")})
	require.NoError(t, err)
	consumer := s.consumer(jetstream.ConsumerConfig{})
	first := s.consume(consumer, 1, s.record)
	s.await(consumer, drained)
	require.NoError(t, first.stop())
	assert.Equal(t, []string{"same", "same", "seven"}, s.bodies())

	// A new consumer gets the old messages, and a new stream has new ones at the old sequences.
	require.NoError(t, s.js.DeleteConsumer(t.Context(), "ORDERS", "charge"))
	consumer = s.consumer(jetstream.ConsumerConfig{})
	second := s.consume(consumer, 1, s.record)
	s.await(consumer, drained)
	assert.Len(t, s.bodies(), 3)
	require.NoError(t, s.js.DeleteStream(t.Context(), "ORDERS"))
	require.Error(t, second.wait())

	s.createOrders()
	s.publish("", "same")
	consumer = s.consumer(jetstream.ConsumerConfig{})
	s.consume(consumer, 1, s.record)
	s.await(consumer, drained)
	assert.Len(t, s.bodies(), 4)
	assert.Empty(t, s.letters())
}

func TestSlowWorkAndTheMessagesBehindItAreDeliveredOnce(t *testing.T) {
	t.Parallel()
	const ackWait = 900 * time.Millisecond
	s := newShop(t)
	for _, body := range []string{"slow", "slow", "quick"} {
		s.publish("", body)
	}
	consumer := s.consumer(jetstream.ConsumerConfig{AckWait: ackWait})
	started := make(chan struct{}, 3)
	s.consume(consumer, 2, func(_ context.Context, _ *onceward.Claim, m *oncequeue.Message) error {
		started <- struct{}{}
		if string(m.Body) == "slow" {
			time.Sleep(2 * ackWait)
		}
		return nil
	})
	<-started
	<-started
	info, err := consumer.Info(t.Context())
	require.NoError(t, err)
	assert.EqualValues(t, 1, info.NumPending, "a message that no worker is free for stays with the server")
	s.consume(consumer, 1, s.record) // it would get any redelivery
	assert.EqualValues(t, 3, s.await(consumer, drained).Delivered.Consumer)
}

func TestAReleasedMessageComesBackAfterItsDelay(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.opts.MinDelay, s.opts.MaxDelay = 200*time.Millisecond, time.Minute
	s.publish("order-7", "seven")
	consumer, tries := s.consumer(jetstream.ConsumerConfig{AckWait: time.Hour}), make(chan time.Time, 3)
	s.consume(consumer, 1, func(_ context.Context, claim *onceward.Claim, _ *oncequeue.Message) error {
		tries <- time.Now()
		if claim.Attempt() == 1 {
			return onceward.Retryable(errors.New("busy"))
		}
		return nil
	})
	s.await(consumer, drained)
	require.Len(t, tries, 2)
	first, second := <-tries, <-tries
	assert.GreaterOrEqual(t, second.Sub(first), s.opts.MinDelay)
}

// unclearAtFirst is a handler whose first attempt at the body "unclear" has an unknown outcome.
func (s *shop) unclearAtFirst(ctx context.Context, claim *onceward.Claim, m *oncequeue.Message) error {
	if string(m.Body) == "unclear" && claim.Attempt() == 1 {
		return errors.New("timed out")
	}
	return s.record(ctx, claim, m)
}

func TestAHeldMessageIsRedeliveredUntilItsVerdictAndOthersPassIt(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.publish("held", "unclear")
	s.publish("", "next")
	consumer := s.consumer(jetstream.ConsumerConfig{})
	s.consume(consumer, 1, s.unclearAtFirst)
	s.await(consumer, delivered(6))
	assert.Equal(t, []string{"next"}, s.bodies())

	s.resolve("held", onceward.StateRetryable)
	s.await(consumer, drained)
	assert.Equal(t, []string{"next", "unclear"}, s.bodies())
	assert.Empty(t, s.letters())
}

func TestAKeptMessageIsAcknowledgedAndResumedAfterItsVerdict(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.open(onceward.Options{Resumers: map[string]onceward.Resumer{"charge": oncequeue.Resumer(s.unclearAtFirst, s.opts.DeadLetter)}})
	s.opts.KeepHeld = true
	s.publish("held", "unclear")
	consumer := s.consumer(jetstream.ConsumerConfig{})
	r := s.consume(consumer, 1, s.unclearAtFirst)
	assert.EqualValues(t, 1, s.await(consumer, drained).Delivered.Consumer)
	require.NoError(t, r.stop())
	assert.Empty(t, s.bodies())

	s.resolve("held", onceward.StateRetryable)
	s.eventually(func() bool { return len(s.bodies()) == 1 })
}

func TestDeadLettersAreStoredWholeBeforeTheirMessagesAreDropped(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	header := nats.Header{jetstream.MsgIDHeader: {"order 7"}, jetstream.ExpectedStreamHeader: {"ORDERS"}, "Trace": {"a", "b"}}
	_, err := s.js.PublishMsg(t.Context(), &nats.Msg{Subject: "orders", Header: header, Data: []byte("declined")})
	require.NoError(t, err)
	s.publish("order 7", "another under that ID")
	require.NoError(t, s.js.DeleteStream(t.Context(), "DEAD"))

	var runs atomic.Int32
	consumer := s.consumer(jetstream.ConsumerConfig{MaxAckPending: 1})
	s.consume(consumer, 1, func(context.Context, *onceward.Claim, *oncequeue.Message) error {
		runs.Add(1)
		return onceward.Final(errors.New("no\r\nForged: yes"))
	})
	assert.Zero(t, s.await(consumer, delivered(2)).AckFloor.Stream, "there is nowhere to put it")
	_, err = s.js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "DEAD", Subjects: []string{"dead"}})
	require.NoError(t, err)
	s.await(consumer, drained)

	letters := s.letters()
	require.Len(t, letters, 2)
	assert.Equal(t, "declined", string(letters[0].Data))
	assert.Equal(t, nats.Header{
		"Original-Nats-Msg-Id": {"order 7"}, "Original-Nats-Expected-Stream": {"ORDERS"}, "Trace": {"a", "b"},
		oncenats.ReasonHeader:  {`onceward: the work failed: no\r\nForged: yes`},
		oncenats.SubjectHeader: {"orders"}, oncenats.ScopeHeader: {scope}, oncenats.KeyHeader: {"order%207"},
	}, letters[0].Header)
	assert.Contains(t, letters[1].Header.Get(oncenats.ReasonHeader), "its body differs")
	assert.EqualValues(t, 1, runs.Load())
}

func TestAnOldBacklogRunsAndAnOldRedeliveryWaitsForAVerdict(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.opts.TTL = 100 * time.Millisecond
	s.publish("seen", "perhaps handled")
	s.publish("unseen", "backlog")
	consumer := s.consumer(jetstream.ConsumerConfig{})
	msg, err := consumer.Next()
	require.NoError(t, err)
	time.Sleep(3 * s.opts.TTL)
	require.NoError(t, msg.Nak())

	s.consume(consumer, 1, s.record)
	s.await(consumer, delivered(6))
	assert.Equal(t, []string{"backlog"}, s.bodies())
	// A verdict lasts no longer than this short retention, so it may take several.
	verdict := onceward.Resolution{Scope: scope, Key: "seen", Verdict: onceward.Verdict{State: onceward.StateRetryable, Reason: "looked"}}
	s.eventually(func() bool {
		_, _ = s.store.Resolve(t.Context(), verdict)
		return len(s.bodies()) == 2
	})
	s.await(consumer, drained)
	assert.Equal(t, []string{"backlog", "perhaps handled"}, s.bodies())
	assert.Empty(t, s.letters())
}

func TestAConsumerThatIsMadeAnewDoesNotRepeatWhatWasForgotten(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.opts.TTL = 100 * time.Millisecond
	s.publish("old", "handled")
	consumer := s.consumer(jetstream.ConsumerConfig{})
	first := s.consume(consumer, 1, s.record)
	s.await(consumer, drained)
	require.NoError(t, first.stop())
	require.NoError(t, s.js.DeleteConsumer(t.Context(), "ORDERS", "charge"))
	time.Sleep(1100 * time.Millisecond) // two that are made within a second count as one

	consumer = s.consumer(jetstream.ConsumerConfig{})
	s.publish("new", "backlog")
	time.Sleep(3 * s.opts.TTL)
	s.consume(consumer, 1, s.record)
	s.eventually(func() bool { return slices.Contains(s.bodies(), "backlog") })
	require.Equal(t, []string{"handled", "backlog"}, s.bodies())
	rec, err := s.store.Get(t.Context(), scope, "old")
	require.NoError(t, err)
	assert.Equal(t, onceward.StateUnknown, rec.State)
}

func TestARestartOfTheServerDoesNotMakeItsConsumerANewOne(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.opts.TTL = 100 * time.Millisecond
	s.publish("", "first")
	s.publish("", "backlog")
	consumer := s.consumer(jetstream.ConsumerConfig{})
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	require.NoError(t, oncenats.Consume(ctx, s.guard(), stopsAtPull{consumer, stop}, 1, s.record))
	s.server.Restart()
	time.Sleep(3 * s.opts.TTL)

	s.await(consumer, delivered(1))
	s.consume(consumer, 1, s.record)
	s.await(consumer, drained)
	assert.Equal(t, []string{"first", "backlog"}, s.bodies())
}

func TestAMessageThatTheStoreRefusesIsNotGivenBack(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	var refusals atomic.Int32
	s.open(onceward.Options{MaxRunning: 1, Observer: observer(func(e onceward.Event) {
		if e.Type == onceward.EventUnavailable {
			refusals.Add(1)
		}
	})})
	consumer := s.consumer(jetstream.ConsumerConfig{})
	s.consume(consumer, 1, s.record)
	s.await(consumer, func(info *jetstream.ConsumerInfo) bool { return info.NumWaiting > 0 })
	other, _, err := s.store.Reserve(t.Context(), onceward.Request{Scope: "other", Key: "k", Fingerprint: onceward.NoFingerprint})
	require.NoError(t, err)
	s.publish("", "waits")
	s.eventually(func() bool { return refusals.Load() >= 3 })
	require.NoError(t, other.Discard(t.Context()))
	assert.EqualValues(t, 1, s.await(consumer, drained).Delivered.Consumer)
	assert.Equal(t, []string{"waits"}, s.bodies())
}

func TestStoppingLetsRunningWorkFinish(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.publish("order-7", "seven")
	s.publish("order-8", "eight")
	consumer, started, stopped := s.consumer(jetstream.ConsumerConfig{}), make(chan struct{}), make(chan struct{})
	r := s.consume(consumer, 1, func(ctx context.Context, _ *onceward.Claim, _ *oncequeue.Message) error {
		close(started)
		<-stopped
		return ctx.Err()
	})
	<-started
	r.cancel()
	close(stopped)
	require.NoError(t, r.wait())
	info, err := consumer.Info(t.Context())
	require.NoError(t, err)
	assert.EqualValues(t, 1, info.AckFloor.Stream)
	assert.EqualValues(t, 1, info.NumPending)
}

// stopsAtPull tells Consume to stop just as it asks for a message.
type stopsAtPull struct {
	jetstream.Consumer
	stop context.CancelFunc
}

func (c stopsAtPull) Next(opts ...jetstream.FetchOpt) (jetstream.Msg, error) {
	c.stop()
	return c.Consumer.Next(opts...)
}

func TestAMessageThatIsOnItsWayAtTheStopIsHandled(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.publish("", "late")
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	require.NoError(t, oncenats.Consume(ctx, s.guard(), stopsAtPull{s.consumer(jetstream.ConsumerConfig{}), stop}, 1, s.record))
	assert.Equal(t, []string{"late"}, s.bodies())
}

func TestConsumingOutlastsARestartOfTheServer(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.publish("", "before")
	consumer := s.consumer(jetstream.ConsumerConfig{AckWait: 300 * time.Millisecond, MaxRequestExpires: 300 * time.Millisecond})
	started, restarted := make(chan struct{}, 2), make(chan struct{})
	r := s.consume(consumer, 2, func(ctx context.Context, claim *onceward.Claim, m *oncequeue.Message) error {
		started <- struct{}{}
		<-restarted
		return s.record(ctx, claim, m)
	})
	<-started
	s.server.Restart()
	close(restarted)
	s.publish("after", "after")
	s.await(consumer, drained)
	require.NoError(t, r.stop())
	assert.ElementsMatch(t, []string{"before", "after"}, s.bodies())
}

func TestConsumingEndsWithTheStoreOrTheConnection(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	consumer := s.consumer(jetstream.ConsumerConfig{AckWait: 200 * time.Millisecond, MaxRequestExpires: 200 * time.Millisecond})
	r := s.consume(consumer, 2, s.record)
	require.NoError(t, s.store.Close())
	s.publish("", "left")
	require.ErrorIs(t, r.wait(), onceward.ErrClosed)

	s.open(onceward.Options{})
	r = s.consume(consumer, 2, s.record)
	s.await(consumer, drained)
	assert.Equal(t, []string{"left"}, s.bodies())
	s.js.Conn().Close()
	require.ErrorIs(t, r.wait(), nats.ErrConnectionClosed)
}

func TestUnsafeConfigurationsAreRefused(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	s.publish("", "untouched")
	for advice, config := range map[string]jetstream.ConsumerConfig{
		"use AckExplicitPolicy":    {Durable: "a", AckPolicy: jetstream.AckAllPolicy},
		"set MaxDeliver to -1":     {Durable: "b", MaxDeliver: 1000},
		"set Durable":              {},
		"no InactiveThreshold":     {Durable: "c", InactiveThreshold: time.Hour},
		"do not set MemoryStorage": {Durable: "d", MemoryStorage: true},
		"do not set HeadersOnly":   {Durable: "e", HeadersOnly: true},
		"raise MaxWaiting":         {Durable: "f", MaxWaiting: 1},
	} {
		consumer, err := s.js.CreateConsumer(t.Context(), "ORDERS", config)
		require.NoError(t, err, advice)
		err = s.consume(consumer, 2, s.record).wait()
		require.ErrorIs(t, err, onceward.ErrInvalid, advice)
		assert.ErrorContains(t, err, advice)
	}
	ordered, err := s.js.OrderedConsumer(t.Context(), "ORDERS", jetstream.OrderedConsumerConfig{})
	require.NoError(t, err)
	require.Error(t, s.consume(ordered, 1, s.record).wait())
	consumer, guard := s.consumer(jetstream.ConsumerConfig{}), s.guard()
	require.ErrorIs(t, s.consume(consumer, 0, s.record).wait(), onceward.ErrInvalid)
	require.NoError(t, guard.Bind("ORDERS/another"))
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	require.ErrorContains(t, oncenats.Consume(ctx, guard, consumer, 1, s.record), "share a guard")
	assert.Empty(t, s.bodies())

	for advice, config := range map[string]jetstream.StreamConfig{
		"LimitsPolicy": {Name: "interest", Retention: jetstream.InterestPolicy},
		"FileStorage":  {Name: "memory", Storage: jetstream.MemoryStorage},
		"NoAck":        {Name: "silent", NoAck: true},
	} {
		_, err := s.js.CreateStream(t.Context(), config)
		require.NoError(t, err)
		_, err = oncenats.DeadLetterTo(t.Context(), s.js, config.Name)
		assert.ErrorContains(t, err, advice)
	}
	for _, subject := range []string{"", "nowhere", "*"} {
		_, err = oncenats.DeadLetterTo(t.Context(), s.js, subject)
		require.ErrorIs(t, err, onceward.ErrInvalid, subject)
	}
	err = s.opts.DeadLetter(t.Context(), oncequeue.Letter{Message: oncequeue.Message{Subject: "dead"}})
	assert.ErrorContains(t, err, "reads its own dead letters")
}

func TestAConsumerThatBecomesUnsafeIsLeft(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	config := jetstream.ConsumerConfig{AckWait: 100 * time.Millisecond}
	consumer := s.consumer(config)
	r := s.consume(consumer, 1, s.record)
	s.await(consumer, func(info *jetstream.ConsumerInfo) bool { return info.NumWaiting > 0 })
	config.InactiveThreshold = time.Hour
	s.consumer(config)
	assert.ErrorContains(t, r.wait(), "InactiveThreshold")
}
