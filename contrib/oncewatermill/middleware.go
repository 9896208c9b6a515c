// Package oncewatermill is Watermill middleware that handles each message once.
//
// A message's ID is its UUID. If publishers leave that empty, or a subscriber makes up a new one
// for each delivery, choose a key with oncequeue.Options.Key.
//
// The Kafka and AMQP subscribers leave the UUID empty for a message that Watermill did not publish.
// Those and the SQS subscriber wait for each Ack, so they wait with a message that needs a verdict.
// SQS also redelivers such a message by its own timer and counts those deliveries, so give its
// queue a dead-letter queue or use KeepHeld. These statements come from the subscribers' source;
// the tests use a queue in files.
//
// Of the middleware outside the guard, Retry and PoisonQueue see only errors that let the handler
// run again, and Recoverer sees no panic. Timeout limits each run, but a message that has waited
// past it makes the router's Close take its whole CloseTimeout. Do not use InstantAck, which loses
// messages in a crash, or Deduplicator, which drops the redelivery of a message that failed.
//
// Messages that a handler returns can be published twice, under the same UUIDs. A verdict of
// completed has to supply them: a reconciler uses [Completed], and an operator gives the body [] if
// there are none.
package oncewatermill

import (
	"context"
	"errors"
	"fmt"
	"path"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncequeue"
)

// Middleware guards one handler. Add it to that handler and not to the router, and add it
// last: middleware inside it, such as Retry, could repeat an effect unseen. It panics when the
// router starts if it finds Watermill's own middleware there, or is given a second handler.
//
// The message is acknowledged once the outcome is durable, or once it is stored as a dead letter.
// Messages that the handler returns are stored, and returned again for a redelivery. An error that
// lets the handler run again, as one from [onceward.Retryable] does, is returned after a delay,
// for Retry, PoisonQueue or a Nack.
//
// Any other message waits in the middleware and is tried again from there: one that is held, whose
// duplicate is running, or that the store refuses. A Nack would count towards the broker's limit
// on deliveries, and an error could send it to a poison queue. It gets its Nack when its context is
// cancelled, and not when that passes a deadline.
//
// The handler gets a copy of the message, whose context has the claim ([ClaimFrom]) and outlives
// the router's Close. An Ack of that copy does nothing, and a Nack counts as an unmarked error.
func Middleware(guard *oncequeue.Guard) message.HandlerMiddleware {
	if guard == nil {
		panic(invalid("the guard is nil; make one with oncequeue.New"))
	}
	m := &middleware{guard: guard}
	return func(next message.HandlerFunc) message.HandlerFunc {
		if m.used.Swap(true) {
			panic(invalid("one oncewatermill.Middleware was given a second handler, and only one of them would get each " +
				"message; add it to a handler and not to the router, and give each handler a guard with its own Kind"))
		}
		if err := checkInnermost(next); err != nil {
			panic(err)
		}
		return func(msg *message.Message) ([]*message.Message, error) { return m.handle(msg, next) }
	}
}

type middleware struct {
	guard *oncequeue.Guard
	// used is set once the middleware has its handler.
	used           atomic.Bool
	reportEarlyAck sync.Once
}

// checkInnermost refuses any of Watermill's middleware as the handler. Even a harmless one
// hides what comes after it. Inlining renames a closure, so the file that it is in is what tells.
func checkInnermost(next message.HandlerFunc) error {
	pc := reflect.ValueOf(next).Pointer()
	file, _ := runtime.FuncForPC(pc).FileLine(pc)
	if strings.Contains(file, "watermill") && strings.HasSuffix(path.Dir(file), "/message/router/middleware") {
		return invalid("Watermill's middleware from %s was added after oncewatermill.Middleware, where it could repeat "+
			"an effect or hide an error; add oncewatermill.Middleware last", path.Base(file))
	}
	return nil
}

func (m *middleware) handle(msg *message.Message, next message.HandlerFunc) ([]*message.Message, error) {
	ctx := msg.Context()
	if err := m.guard.Bind(message.HandlerNameFromCtx(ctx)); err != nil {
		m.guard.Logger().Error("onceward: a handler gets no messages", "error", err.Error())
		awaitEnd(ctx)
		return giveBack(msg)
	}
	if isClosed(msg.Acked()) {
		m.reportEarlyAck.Do(func() {
			m.guard.Logger().Error("onceward: messages are acknowledged before they are handled, so a crash would lose them; remove InstantAck")
		})
	}

	sleep := sleeper(ctx)
	next = withTimeLimitOf(ctx, next)
	d := oncequeue.Delivery{Message: fromWatermill(msg, message.SubscribeTopicFromCtx(ctx))}
	for d.Try = 1; ; d.Try++ {
		out, produced := m.try(ctx, d, next)
		switch {
		case out.Action == onceward.Acknowledge, out.Action == onceward.DeadLetter:
			return produced, nil
		case out.Released:
			sleep(out.Delay)
			return nil, out.Err
		case errors.Is(out.Err, onceward.ErrClosed):
			awaitEnd(ctx)
			return giveBack(msg)
		case sleep(out.Delay):
		case errors.Is(ctx.Err(), context.DeadlineExceeded):
			// That was Timeout, which hides the subscriber's end from here on. A Nack at each
			// timeout would soon use up the message's deliveries.
			sleep = sleeper(context.WithoutCancel(ctx))
		default:
			return giveBack(msg)
		}
	}
}

// spinPause is the wait before a Nack where the message's context gives no end to wait for.
// Without it a subscriber that redelivers at once would spin.
const spinPause = time.Second

// sleeper returns a function that reports whether d passed before ctx ended. A message can arrive
// with a context that has ended: GoChannel can pass on that of a publisher which has returned.
func sleeper(ctx context.Context) func(d time.Duration) bool {
	if ctx.Err() != nil {
		return func(d time.Duration) bool {
			time.Sleep(min(d, spinPause))
			return false
		}
	}
	return func(d time.Duration) bool {
		select {
		case <-time.After(d):
			return true
		case <-ctx.Done():
			return false
		}
	}
}

// awaitEnd keeps a message that this process can never handle until its subscriber stops.
func awaitEnd(ctx context.Context) {
	if ctx.Done() == nil || ctx.Err() != nil {
		time.Sleep(spinPause)
		return
	}
	<-ctx.Done()
}

// giveBack leaves a message with the broker. It returns no error, which PoisonQueue would take
// for a reason to give the message up. After the Nack, the router's Ack does nothing.
func giveBack(msg *message.Message) ([]*message.Message, error) {
	msg.Nack()
	return nil, nil
}

// noPublisher is the name of the publisher that Router.AddConsumerHandler gives a handler.
const noPublisher = "message.disabledPublisher"

// try passes a delivery to the guard once, and returns the messages to publish.
func (m *middleware) try(ctx context.Context, d oncequeue.Delivery, next message.HandlerFunc) (oncequeue.Outcome, []*message.Message) {
	if message.PublisherNameFromCtx(ctx) == noPublisher {
		return m.guard.Handle(ctx, d, consumerHandler(next)), nil
	}
	var returned []*message.Message
	out := m.guard.Produce(ctx, d, func(ctx context.Context, claim *onceward.Claim, in *oncequeue.Message) (produced []oncequeue.Message, err error) {
		if returned, err = call(ctx, claim, in, next); err != nil {
			return nil, err
		}
		return fromWatermillAll(returned), nil
	})
	produced := make([]*message.Message, len(out.Produced))
	for i := range produced {
		// What the handler returned may have the context of its work, which has ended.
		values := ctx
		if i < len(returned) {
			values = returned[i].Context()
		}
		produced[i] = toWatermill(context.WithoutCancel(values), &out.Produced[i])
	}
	return out, produced
}

// withTimeLimitOf gives each call of next as long as ctx has left now, as under the Timeout
// middleware. The deadline itself would cut short a try that follows a wait.
func withTimeLimitOf(ctx context.Context, next message.HandlerFunc) message.HandlerFunc {
	deadline, ok := ctx.Deadline()
	limit := time.Until(deadline)
	if !ok || limit <= 0 {
		return next
	}
	return func(msg *message.Message) ([]*message.Message, error) {
		ctx, cancel := context.WithTimeout(msg.Context(), limit)
		defer cancel()
		msg.SetContext(ctx)
		return next(msg)
	}
}

func consumerHandler(next message.HandlerFunc) oncequeue.Handler {
	return func(ctx context.Context, claim *onceward.Claim, in *oncequeue.Message) error {
		_, err := call(ctx, claim, in, next)
		return err
	}
}

var errNacked = errors.New("the handler called Nack, which does not say whether it had its effect; return onceward.Retryable if it had none")

// call runs next on a message that no subscriber listens to, so that it cannot acknowledge early.
func call(ctx context.Context, claim *onceward.Claim, in *oncequeue.Message, next message.HandlerFunc) ([]*message.Message, error) {
	msg := toWatermill(context.WithValue(ctx, claimKey{}, claim), in)
	produced, err := next(msg)
	if err == nil && isClosed(msg.Nacked()) {
		return nil, errNacked
	}
	return produced, err
}

type claimKey struct{}

// ClaimFrom returns the claim in the context of a guarded handler's message, and otherwise nil.
func ClaimFrom(ctx context.Context) *onceward.Claim {
	claim, _ := ctx.Value(claimKey{}).(*onceward.Claim)
	return claim
}

// Resumer is [oncequeue.Resumer] for a handler of Router.AddConsumerHandler. No router calls the
// handler then, so no middleware runs and its context has none of the router's values.
func Resumer(handle message.NoPublishHandlerFunc, deadLetter oncequeue.DeadLetterFunc) onceward.Resumer {
	if handle == nil {
		return nil
	}
	next := func(msg *message.Message) ([]*message.Message, error) { return nil, handle(msg) }
	return oncequeue.Resumer(consumerHandler(next), deadLetter)
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", onceward.ErrInvalid, fmt.Sprintf(format, args...))
}
