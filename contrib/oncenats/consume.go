// Package oncenats handles each message of a NATS JetStream consumer once.
//
// A message's ID is its Nats-Msg-Id header. Without one it is the stream, the sequence and the
// time at which the message was stored, since a stream that is made anew reuses its sequences.
//
// [Consume] refuses a consumer that has any of these, and returns within ten seconds of a change
// that gives it one:
//
//   - MaxDeliver, which would drop a message that waits for a verdict. To give up on a message,
//     return onceward.Final once the claim's Attempt is high enough.
//   - An AckPolicy other than AckExplicitPolicy, as an ordered consumer has.
//   - No Durable name, an InactiveThreshold or MemoryStorage, which would forget what was
//     acknowledged.
//   - HeadersOnly, PriorityGroups, or a MaxWaiting below the number of workers, of which there may
//     be 10,000.
//
// For strict order, set MaxAckPending to 1. A message that waits for a verdict counts towards
// MaxAckPending, so 1,000 of them stop a default consumer, and the stream's MaxAge can remove it.
// KeepHeld prevents both.
//
// A backlog runs whatever its age. But a redelivery that has no record, and is older than the
// retention or than a restore, may have been handled and forgotten, so it waits for a verdict. A
// record in the scope Scope/Kind/subscriptions remembers the first consumer of each stream, and for
// any other consumer, the messages that are older than it count as redeliveries. So start a
// replacement where the old consumer stopped, with DeliverByStartSequencePolicy.
package oncenats

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncequeue"
)

const (
	// maxWorkers is far above the 512 pulls that a consumer lets wait by default.
	maxWorkers = 10_000
	// pullWait is how long one pull waits for a message. A pull that a server's restart has
	// lost is not noticed until then.
	pullWait = 5 * time.Second
	// pullGrace is how long a pull goes on after Consume is told to stop. A message that is on
	// its way would otherwise come back as a redelivery, which is held if it is old.
	pullGrace = 250 * time.Millisecond
	// errorPause is the wait after a pull that failed.
	errorPause = time.Second
	// maxCheckInterval is the longest time between two looks at the consumer's configuration.
	maxCheckInterval = 10 * time.Second
	// createdDrift is how far a restart of the server may move the time at which a consumer was made.
	createdDrift = time.Second
)

// Consume passes the consumer's messages to the handler, as many at once as there are workers.
// When ctx ends it takes no more, waits for the handlers that are running, and returns nil.
//
// It extends each message's AckWait while the handler runs, and acknowledges the message once the
// outcome is durable. A message that is to be tried again, or is held, is given back with a delay.
// A dead letter is terminated once it is stored.
//
// A consumer whose configuration could lose or repeat a message is refused with an
// [onceward.ErrInvalid], also if it is changed later. Consume waits out a server or a store that
// is unavailable. It returns an error if the consumer is deleted, or the connection or the store is closed.
func Consume(ctx context.Context, guard *oncequeue.Guard, consumer jetstream.Consumer, workers int, handle oncequeue.Handler) error {
	switch {
	case guard == nil || consumer == nil || handle == nil:
		return invalid("Consume needs a guard, a consumer and a handler, and one of them is nil")
	case workers < 1 || workers > maxWorkers:
		return invalid("%d workers were asked for; give from 1 to %d", workers, maxWorkers)
	}
	s := &subscription{guard: guard, consumer: consumer, workers: workers, handle: handle}
	if err := s.refresh(ctx); err != nil {
		return err
	}
	info := s.info.Load()
	if err := guard.Bind(info.Stream + "/" + info.Name); err != nil {
		return err
	}
	if err := s.findFirstConsumer(ctx); err != nil {
		return err
	}

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var (
		wg      sync.WaitGroup
		once    sync.Once
		failure error
	)
	start := func(task func(context.Context) error) {
		wg.Go(func() {
			if err := task(ctx); err != nil {
				once.Do(func() { failure = err })
			}
			stop()
		})
	}
	start(s.watch)
	for range workers {
		start(s.work)
	}
	wg.Wait()
	return failure
}

// subscription is one call of Consume.
type subscription struct {
	guard    *oncequeue.Guard
	consumer jetstream.Consumer
	workers  int
	handle   oncequeue.Handler
	// info is the last that passed checkConsumer.
	info atomic.Pointer[jetstream.ConsumerInfo]
	// firstCreated is when the first consumer was made that the guard read this stream through.
	firstCreated time.Time
}

// findFirstConsumer sets firstCreated. It waits for a store that is unavailable, until ctx ends.
func (s *subscription) findFirstConsumer(ctx context.Context) error {
	info := s.info.Load()
	for {
		first, err := s.guard.FirstSubscribed(ctx, info.Stream, info.Created)
		switch {
		case errors.Is(err, onceward.ErrClosed):
			return err
		case onceward.Triage(err) != onceward.Redeliver:
			s.firstCreated = first // if the record is damaged this is zero, and no consumer is the first
			return nil
		case errors.Is(err, onceward.ErrUnavailable) && ctx.Err() == nil:
			s.guard.Logger().Warn("onceward: consuming waits for the store", "error", err.Error())
		}
		if !sleep(ctx, errorPause) {
			return nil
		}
	}
}

// mayHaveBeenHandled reports whether this consumer, or one before it, can have delivered a message already.
func (s *subscription) mayHaveBeenHandled(meta *jetstream.MsgMetadata) bool {
	created := s.info.Load().Created
	isFirst := created.Sub(s.firstCreated).Abs() < createdDrift
	return meta.NumDelivered > 1 || !isFirst && meta.Timestamp.Before(created)
}

// refresh reads and checks the consumer's configuration.
func (s *subscription) refresh(ctx context.Context) error {
	info, err := s.consumer.Info(ctx)
	if err != nil {
		return fmt.Errorf("reading the consumer's configuration: %w", err)
	}
	if err := checkConsumer(info, s.workers); err != nil {
		return err
	}
	s.info.Store(info)
	return nil
}

// watch returns an error when the consumer has gone or has become unsafe.
func (s *subscription) watch(ctx context.Context) error {
	for sleep(ctx, min(s.ackWait(), maxCheckInterval)) {
		if err := s.refresh(ctx); isPermanent(err) {
			return err
		}
	}
	return nil
}

// ackWait returns the shortest time for which the server waits for word of a delivery.
func (s *subscription) ackWait() time.Duration {
	config := &s.info.Load().Config
	return max(slices.Min(append([]time.Duration{config.AckWait}, config.BackOff...)), time.Millisecond)
}

// isPermanent reports whether an error from the client will not pass by waiting.
func isPermanent(err error) bool {
	return slices.ContainsFunc([]error{
		onceward.ErrInvalid, nats.ErrConnectionClosed, nats.ErrConnectionDraining, jetstream.ErrBadRequest,
		jetstream.ErrConsumerDeleted, jetstream.ErrConsumerNotFound, jetstream.ErrStreamNotFound,
	}, func(target error) bool { return errors.Is(err, target) })
}

// work is one worker. It pulls a message only when it is free to handle it. In the client's
// buffer a message's AckWait would pass with nobody to extend it.
func (s *subscription) work(ctx context.Context) error {
	for ctx.Err() == nil {
		msg, err := s.pull(ctx)
		switch {
		case err == nil:
			if err := s.deliver(ctx, msg); err != nil {
				return err
			}
		case ctx.Err() != nil, errors.Is(err, nats.ErrTimeout), errors.Is(err, context.DeadlineExceeded):
		case isPermanent(err):
			return fmt.Errorf("pulling a message: %w", err)
		default:
			s.guard.Logger().Warn("onceward: pulling from NATS failed, and will be tried again", "error", err.Error())
			sleep(ctx, errorPause)
		}
	}
	return nil
}

func (s *subscription) pull(ctx context.Context) (jetstream.Msg, error) {
	wait := pullWait
	if limit := s.info.Load().Config.MaxRequestExpires; limit > 0 {
		wait = min(wait, limit)
	}
	pullCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), wait)
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(pullGrace, cancel) })()
	return s.consumer.Next(jetstream.FetchContext(pullCtx))
}

// deliver handles one message and answers the server. It returns an error only if consuming must stop.
func (s *subscription) deliver(ctx context.Context, msg jetstream.Msg) error {
	meta, err := msg.Metadata()
	if err != nil {
		return fmt.Errorf("reading a message's metadata: %w", err)
	}
	out := s.outcome(ctx, msg, s.newDelivery(msg, meta))
	switch out.Action {
	case onceward.Acknowledge:
		err = msg.DoubleAck(context.WithoutCancel(ctx))
	case onceward.DeadLetter:
		err = msg.Term() // a server before 2.10.4 ignores TermWithReason
	default:
		err = msg.NakWithDelay(out.Delay)
	}
	if err != nil {
		s.guard.Logger().Warn("onceward: NATS may not have the answer to a message, and would then deliver it again",
			"stream", meta.Stream, "sequence", meta.Sequence.Stream, "error", err.Error())
	}
	if storeRefused(&out) && errors.Is(out.Err, onceward.ErrClosed) {
		return out.Err
	}
	return nil
}

// outcome keeps the message while the store refuses it. To give it back would only bring the
// next, and so make redeliveries of a whole backlog that was never handled.
func (s *subscription) outcome(ctx context.Context, msg jetstream.Msg, d oncequeue.Delivery) oncequeue.Outcome {
	defer s.extend(msg)()
	for {
		out := s.guard.Handle(ctx, d, s.handle)
		if !storeRefused(&out) || errors.Is(out.Err, onceward.ErrClosed) || !sleep(ctx, out.Delay) {
			return out
		}
		d.Try++
	}
}

func storeRefused(out *oncequeue.Outcome) bool {
	return out.Action == onceward.Redeliver && !out.Released && errors.Is(out.Err, onceward.ErrUnavailable)
}

// extend keeps the server waiting for msg until stop is called. No extension follows stop: it
// would replace the delay of a message that has been given back.
func (s *subscription) extend(msg jetstream.Msg) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() {
		for sleep(ctx, s.ackWait()/3) {
			_ = msg.InProgress() // if it is lost, the redelivery finds the work running
		}
	})
	return func() {
		cancel()
		wg.Wait()
	}
}

func (s *subscription) newDelivery(msg jetstream.Msg, meta *jetstream.MsgMetadata) oncequeue.Delivery {
	d := oncequeue.Delivery{
		Message: oncequeue.Message{ID: messageID(msg.Headers(), meta), Subject: msg.Subject(), Header: msg.Headers(), Body: msg.Data()},
		Try:     int(min(meta.NumDelivered, math.MaxInt16)),
	}
	if s.mayHaveBeenHandled(meta) {
		d.FirstDelivered = meta.Timestamp
	}
	return d
}

// messageID is part of the stored format. Headers keep their letter case in NATS, and a publisher
// that writes "nats-msg-id" means the same.
func messageID(header nats.Header, meta *jetstream.MsgMetadata) string {
	if id := header.Get(jetstream.MsgIDHeader); id != "" {
		return id
	}
	for _, name := range slices.Sorted(maps.Keys(header)) {
		if id := header.Get(name); id != "" && strings.EqualFold(name, jetstream.MsgIDHeader) {
			return id
		}
	}
	return fmt.Sprintf("%s:%d:%d", meta.Stream, meta.Sequence.Stream, meta.Timestamp.UnixNano())
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
