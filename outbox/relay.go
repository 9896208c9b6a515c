package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/lifecycle"
)

// Options configures [Relay]. The zero value keeps trying a message for about three days.
type Options struct {
	// Concurrency bounds the deliveries under way, and so the messages in memory.
	// Default: 16. With too few, a receiver that hangs holds up the others.
	Concurrency int
	// Timeout ends a delivery's context. Default: 30 seconds. One that is too short
	// repeats deliveries that would have succeeded.
	Timeout time.Duration
	// MinDelay is the delay after a first failure. It doubles with each further one, up
	// to MaxDelay, and up to half of it is taken off at random. Defaults: 1 second and 1 hour.
	MinDelay, MaxDelay time.Duration
	// MaxAttempts is how many failures park a message. Default: 100. Where nobody would
	// come to retry it, use [math.MaxInt].
	MaxAttempts int
}

// storeRetryDelay is how long the relay waits after the store has failed it.
const storeRetryDelay = time.Second

func (o *Options) prepare() error {
	if o.Concurrency < 0 || o.Timeout < 0 || o.MinDelay < 0 || o.MaxDelay < 0 || o.MaxAttempts < 0 {
		return invalid("an option is negative in %+v; leave it zero for the default", *o)
	}
	o.Concurrency, o.Timeout, o.MaxAttempts = cmp.Or(o.Concurrency, 16), cmp.Or(o.Timeout, 30*time.Second), cmp.Or(o.MaxAttempts, 100)
	o.MaxDelay = cmp.Or(o.MaxDelay, max(time.Hour, o.MinDelay))
	o.MinDelay = cmp.Or(o.MinDelay, min(time.Second, o.MaxDelay))
	if o.MinDelay > o.MaxDelay {
		return invalid("MinDelay (%v) is longer than MaxDelay (%v)", o.MinDelay, o.MaxDelay)
	}
	return nil
}

// delay returns how long to wait after an attempt has failed with err.
func (o *Options) delay(attempt int, err error) time.Duration {
	d := o.MaxDelay
	if doublings := attempt - 1; o.MinDelay <= o.MaxDelay>>doublings {
		d = o.MinDelay << doublings
	}
	d -= rand.N(d/2 + 1)
	if asked, ok := errors.AsType[*retryAfterError](err); ok {
		d = max(d, min(asked.atLeast, o.MaxDelay))
	}
	return d
}

// Relay delivers the store's messages, each at least once, until ctx ends or the store
// closes, and then returns nil once its deliveries have returned. It sleeps until a commit
// or a delay's end gives it work. A store has one Relay at a time, and an error means
// that it could not start.
//
// On PostgreSQL every replica may run one. They share the work, and deliver the messages of one
// topic and key on one replica at a time. A replica that loses its lease cancels its deliveries,
// and the others repeat them once it has lapsed. An idle relay asks the database four times a second.
//
// A message that keeps failing is parked. It holds up the later messages of its own
// topic and key, and no others, until [Retry] or [Drop].
//
// [onceward.Store.Shutdown] waits for the deliveries under way, and no more are begun.
// The end of ctx, or [onceward.Store.Close], cancels them.
func Relay(ctx context.Context, store *onceward.Store, deliver Deliver, opts Options) error {
	if deliver == nil {
		return invalid("deliver is nil; give a function, or one from Webhook")
	}
	if err := opts.prepare(); err != nil {
		return err
	}
	box, err := store.Outbox(ctx)
	if err != nil {
		return err
	}
	changed, err := box.Attach()
	if err != nil {
		return err
	}
	defer box.Detach()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(store.Context(), cancel)()

	r := relay{Options: opts, hold: store.Hold, box: box, deliver: deliver, returned: make(chan attempt), busy: map[uint64]lane{}, lanes: map[lane]bool{}}
	r.tracer, _ = store.Options().Observer.(onceward.Tracer)
	for ctx.Err() == nil {
		var due <-chan time.Time
		if wait := r.pass(ctx); wait > 0 {
			due = time.After(wait)
		}
		select {
		case a := <-r.returned:
			r.collect(a)
		case <-changed:
		case <-due:
		case <-ctx.Done():
		}
	}
	for r.record(ctx); r.running > 0; r.record(ctx) {
		r.collect(<-r.returned)
	}
	return nil
}

type lane struct{ topic, key string }

// relay belongs to the goroutine that called Relay.
type relay struct {
	Options
	box     driver.Outbox
	hold    func() (release func(), err error)
	deliver Deliver
	// tracer may be nil.
	tracer   onceward.Tracer
	returned chan attempt

	// A message's lane is busy from the delivery's start until its result is durable, even
	// if the message is dropped meanwhile. So no repeat of it comes after the next one.
	busy  map[uint64]lane
	lanes map[lane]bool
	// running counts the deliveries that have not returned.
	running int
	// releases end the holds on the store of the deliveries that have returned.
	releases []func()
	// results are yet to be recorded. While they cannot be, nothing more is delivered, so
	// a full disk stops the relay and does not make it repeat itself.
	results []driver.DeliveryResult
	// damaged are results that damage keeps from being recorded. They stop only their own lanes.
	damaged []driver.DeliveryResult
}

// attempt is a delivery that has returned.
type attempt struct {
	driver.DeliveryResult
	// cancelled means that the relay was stopped or lost its lease, which is not the message's failure.
	cancelled bool
	release   func()
}

// pass does what can be done now, and returns how soon there may be more without
// anything else happening, or zero.
func (r *relay) pass(ctx context.Context) time.Duration {
	if !r.record(ctx) {
		return storeRetryDelay
	}
	free := r.Concurrency - r.running
	if free == 0 {
		return 0
	}
	if release, err := r.hold(); err == nil {
		release()
	} else {
		free = 0 // the store is stopping, so Due only leaves the idle lanes to other replicas
	}
	due, next, err := r.box.Due(ctx, free, func(topic, key string) bool { return r.lanes[lane{topic, key}] })
	if err != nil {
		return storeRetryDelay
	}
	for _, m := range due {
		release, err := r.hold()
		if err != nil {
			return storeRetryDelay
		}
		r.busy[m.Number], r.lanes[lane{m.Topic, m.Key}] = lane{m.Topic, m.Key}, true
		r.running++
		go r.try(ctx, m, release)
	}
	return next
}

func (r *relay) try(ctx context.Context, m driver.Message, release func()) {
	d := Delivery{Message: Message{Topic: m.Topic, Key: m.Key, Body: m.Body}, ID: m.ID, Attempt: m.Attempts + 1}
	if m.Held != nil {
		var cancel context.CancelFunc
		ctx, cancel = lifecycle.EndWith(ctx, m.Held)
		defer cancel()
	}
	err := errors.New("the delivery called runtime.Goexit")
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("the delivery panicked: %v", p)
		}
		a := attempt{DeliveryResult: driver.DeliveryResult{Number: m.Number, ID: m.ID, Attempts: m.Attempts, Err: err}, release: release}
		if err != nil {
			a.cancelled = ctx.Err() != nil
			a.Park = d.Attempt >= r.MaxAttempts || onceward.StateOf(err) == onceward.StateFailed
			a.Delay = r.delay(d.Attempt, err)
		}
		r.returned <- a
	}()
	limited, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	if r.tracer != nil {
		span := onceward.Span{Type: onceward.SpanDelivery, Kind: m.Topic, Key: m.Key, OperationID: m.ID, Attempt: d.Attempt, Trace: m.Trace}
		var end func(onceward.State, error)
		limited, end = r.tracer.Start(limited, span)
		defer func() { end(0, err) }()
	}
	err = r.deliver(limited, d)
}

// collect takes a, and every other delivery that has returned, so that they share a commit.
func (r *relay) collect(a attempt) {
	for {
		r.running--
		r.releases = append(r.releases, a.release)
		if a.cancelled {
			r.leave(a.Number)
		} else {
			r.results = append(r.results, a.DeliveryResult)
		}
		select {
		case a = <-r.returned:
		default:
			return
		}
	}
}

// record stores the results, and reports whether the store takes writes.
func (r *relay) record(ctx context.Context) bool {
	// A result gets one try before the file may close. If that fails, the next relay repeats the delivery.
	defer func() {
		for _, release := range r.releases {
			release()
		}
		r.releases = r.releases[:0]
	}()
	ctx = context.WithoutCancel(ctx)
	if err := r.store(ctx, r.results); errors.Is(err, onceward.ErrDamaged) {
		r.damaged = append(r.damaged, r.results...)
	} else if err != nil {
		return false
	}
	r.results = r.results[:0]
	// One at a time, so that damage holds up only its own lane, and only until it is repaired.
	r.damaged = slices.DeleteFunc(r.damaged, func(result driver.DeliveryResult) bool { return r.store(ctx, []driver.DeliveryResult{result}) == nil })
	return true
}

func (r *relay) store(ctx context.Context, results []driver.DeliveryResult) error {
	if len(results) == 0 {
		return nil
	}
	if err := r.box.Record(ctx, results); err != nil {
		return err
	}
	for _, result := range results {
		r.leave(result.Number)
	}
	return nil
}

// leave ends the busy spell of a message's lane.
func (r *relay) leave(number uint64) {
	delete(r.lanes, r.busy[number])
	delete(r.busy, number)
}
