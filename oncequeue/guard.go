package oncequeue

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/adapter"
	"github.com/onceward/onceward/internal/redact"
	"github.com/onceward/onceward/internal/uuid"
)

// Guard stands between a broker and one handler. It is safe for concurrent use.
type Guard struct {
	store *onceward.Store
	opts  Options
	log   *slog.Logger

	bindOnce sync.Once
	bound    string
}

// New returns a guard, or an [onceward.ErrInvalid] that says what to change.
func New(store *onceward.Store, opts Options) (*Guard, error) {
	if store == nil {
		return nil, invalid("the store is nil; open one first")
	}
	storeOpts := store.Options()
	if err := opts.prepare(&storeOpts); err != nil {
		return nil, err
	}
	return &Guard{store: store, opts: opts, log: storeOpts.Logger.With("kind", opts.Kind)}, nil
}

// Logger returns the store's logger, for an adapter to report its broker's failures to.
func (g *Guard) Logger() *slog.Logger { return g.log }

// Bind ties the guard to the subscription that an adapter names, and refuses any other. A second
// handler would take the first one's records for its own, and acknowledge what it never handled.
func (g *Guard) Bind(subscription string) error {
	g.bindOnce.Do(func() { g.bound = subscription })
	if subscription != g.bound {
		return invalid("%q and %q share a guard, so only one of them would get each message; give each a guard with its own Kind", g.bound, subscription)
	}
	return nil
}

// FirstSubscribed returns when the first subscription was made through which a guard with this Scope
// and Kind read a source, such as a stream. The first call stores its own created, for ever.
// Any other subscription delivers what may have been handled already: see Delivery.FirstDelivered.
func (g *Guard) FirstSubscribed(ctx context.Context, source string, created time.Time) (time.Time, error) {
	req := onceward.Request{
		Scope: onceward.JoinScope(g.opts.Scope, g.opts.Kind, "subscriptions"), Key: source, Kind: "subscription",
		Fingerprint: onceward.NoFingerprint, TTL: onceward.Forever, MarksNoReturn: true,
	}
	first, _, err := onceward.Do(ctx, g.store, req, func(context.Context, *onceward.Claim) (time.Time, error) { return created, nil })
	return first, err
}

// Handler does the work that a message asks for. Its error means what that of work under
// [onceward.Do] does, and a panic counts as an unmarked error. The message is its own copy.
type Handler func(ctx context.Context, claim *onceward.Claim, m *Message) error

// Producer is a [Handler] that returns messages for its caller to publish.
type Producer func(ctx context.Context, claim *onceward.Claim, m *Message) ([]Message, error)

// Delivery is one arrival of a message.
type Delivery struct {
	Message
	// Try counts the message's tries, this one included, if that is known. It sets the delay.
	Try int
	// FirstDelivered is set for what may be a redelivery, to a time that its first delivery cannot
	// have preceded. If that is longer ago than the retention and there is no record, the message
	// may have been handled and forgotten, so it is held for a verdict. Leave it zero for a first
	// delivery: a backlog is handled whatever its age.
	FirstDelivered time.Time
}

// Outcome is what to tell the broker about a delivery.
type Outcome struct {
	// Action is one of:
	//
	//   - Acknowledge: the store durably has the result, or under KeepHeld the message.
	//   - DeadLetter: Options.DeadLetter has the message, so have the broker drop it.
	//   - Redeliver or Hold: try again after Delay. No limit on deliveries may apply to Hold.
	Action onceward.Action
	Delay  time.Duration
	// Err is why the work is not done, or nil if it is.
	Err error
	// Released means that the handler ran, and failed in a way that lets it run again.
	// Any other Redeliver is a wait for the store, a duplicate or Options.DeadLetter.
	Released bool
	// Produced is what to publish before acknowledging, under [Guard.Produce].
	Produced []Message
}

// Handle runs the handler, unless the message's record answers for it.
//
// The handler's context has the values of ctx, and does not end with it: a consumer that is
// stopping would leave its work unknown. It ends at Options.Timeout and when the store closes.
func (g *Guard) Handle(ctx context.Context, d Delivery, handle Handler) Outcome {
	ctx = context.WithoutCancel(ctx)
	req := g.request(ctx, &d)
	if g.opts.KeepHeld {
		addInput(&req, &d.Message)
	}
	res := g.run(ctx, req, func(ctx context.Context, claim *onceward.Claim) ([]byte, error) {
		return nil, call(ctx, claim, d.Message, handle)
	})
	return g.conclude(ctx, &d, &req, res)
}

// Produce is [Guard.Handle] for work that returns messages. They are stored with its result,
// and every delivery gets them with the same IDs, so a failure to publish them loses none.
// One that has no ID is given one.
//
// If a completed record does not have them, the delivery is a dead letter. That follows a
// verdict that is not from [Completed] and whose body is not "[]", or messages that take more
// than the store's MaxResponseBytes.
func (g *Guard) Produce(ctx context.Context, d Delivery, produce Producer) Outcome {
	ctx = context.WithoutCancel(ctx)
	req := g.request(ctx, &d)
	var produced []Message
	res := g.run(ctx, req, func(ctx context.Context, claim *onceward.Claim) ([]byte, error) {
		err := call(ctx, claim, d.Message, func(ctx context.Context, claim *onceward.Claim, m *Message) (err error) {
			produced, err = produce(ctx, claim, m)
			return err
		})
		if err != nil {
			return nil, err
		}
		for i := range produced {
			if produced[i].ID == "" {
				produced[i].ID = claim.ChildID("message-" + strconv.Itoa(i))
			}
		}
		return encodeProduced(produced)
	})
	if res.action == onceward.Acknowledge && res.attempt == 0 {
		if produced, res.err = decodeProduced(res.stored); res.err != nil {
			res.action = onceward.DeadLetter
		}
	}
	out := g.conclude(ctx, &d, &req, res)
	if out.Action == onceward.Acknowledge {
		out.Produced = produced
	}
	return out
}

func (g *Guard) request(ctx context.Context, d *Delivery) onceward.Request {
	req := g.opts.request(g.opts.Key(ctx, &d.Message), g.opts.Fingerprint(&d.Message))
	req.Label = clip(g.opts.Label(&d.Message), onceward.MaxLabelBytes)
	// The store would refuse a time that is far ahead, and a broker's wrong clock is no fault of the message.
	if d.FirstDelivered.Before(time.Now()) {
		req.FirstSent = d.FirstDelivered
	}
	// A derived ID lets a reconciler find the effect of a record that has expired or was lost.
	// Providers hold these IDs across upgrades, so the rule must not change.
	req.OperationID = uuid.Child(onceward.JoinScope(req.Scope, req.Key), req.Fingerprint.String())
	return req
}

// result is what the store made of a request.
type result struct {
	action onceward.Action
	err    error
	// attempt is zero if the work was not started.
	attempt int
	// stored is the body of a replay.
	stored []byte
}

var (
	errNoKey      = invalid("the message has no ID, or a placeholder that others would share; have its publisher set one, or choose a key with Options.Key")
	errForgotten  = errors.New("the message is redelivered after the retention, so it may have been handled and its record expired")
	errOwnOutcome = errors.New("the handler settled its own claim, and the record is not completed")
)

// run starts the work if the store allows, and completes its record with the body that it returns.
func (g *Guard) run(ctx context.Context, req onceward.Request, work func(context.Context, *onceward.Claim) ([]byte, error)) result {
	if strings.TrimSpace(req.Key) == "" || adapter.IsPlaceholderKey(req.Key) {
		return result{action: onceward.DeadLetter, err: errNoKey}
	}
	var (
		started       *onceward.Claim
		settledByWork bool
	)
	rec, err := g.store.Run(ctx, req, func(ctx context.Context, claim *onceward.Claim) error {
		started = claim
		body, err := work(ctx, claim)
		settledByWork = claim.Settled()
		if err != nil || settledByWork {
			return err
		}
		return claim.Complete(ctx, onceward.Response{Body: body})
	})
	res := result{action: onceward.Triage(err), err: err, attempt: started.Attempt()}
	switch {
	case started == nil && errors.Is(err, onceward.ErrTooOld):
		return g.holdForgotten(ctx, req)
	case started == nil && res.action == onceward.Acknowledge:
		res.err, res.stored = nil, rec.Response.Body
	case started == nil:
	case !started.Settled():
		res.action = onceward.Hold // the outcome is not durable, so the record will be unknown
	case settledByWork && err == nil && !g.isCompleted(ctx, &req):
		res.action, res.err = onceward.Redeliver, errOwnOutcome
	}
	return res
}

func (g *Guard) isCompleted(ctx context.Context, req *onceward.Request) bool {
	rec, err := g.store.Get(ctx, req.Scope, req.Key)
	return err == nil && rec.State == onceward.StateCompleted
}

// holdForgotten makes an unknown record for a message that may have had one before. To run
// it could repeat its effect, and to give it up could lose one that was never handled.
func (g *Guard) holdForgotten(ctx context.Context, req onceward.Request) result {
	// Under InSteps the error would leave the record retryable. Without InSteps a resumer
	// could not run the steps, so the record gets no input either.
	req.FirstSent, req.InSteps, req.Input = time.Time{}, false, nil
	_, err := g.store.Run(ctx, req, func(context.Context, *onceward.Claim) error { return errForgotten })
	if onceward.Triage(err) == onceward.Hold {
		return result{action: onceward.Hold, err: err}
	}
	// The store failed, or a duplicate has just made a record. The next delivery will see which.
	return result{action: onceward.Redeliver, err: errors.Join(errForgotten, err)}
}

// conclude does what must come before the broker is told.
func (g *Guard) conclude(ctx context.Context, d *Delivery, req *onceward.Request, res result) Outcome {
	out := Outcome{Action: res.action, Err: res.err, Released: res.action == onceward.Redeliver && res.attempt > 0}
	// disclosable is the part of out.Err that no handler has written, if it has one.
	var disclosable error
	if res.attempt == 0 && (errors.Is(res.err, onceward.ErrUnavailable) || errors.Is(res.err, onceward.ErrMismatch) || errors.Is(res.err, onceward.ErrInvalid)) {
		disclosable = res.err
	}
	report := func(level slog.Level, text string) {
		subject, why := redact.Clip(d.Subject), redact.Error(out.Err)
		if g.store.Options().Keys != nil { // the record has them, as its label and its error
			subject, why = redact.Withheld, redact.Withheld
			if disclosable != nil {
				why = redact.Error(disclosable)
			}
		}
		g.log.Log(ctx, level, text, "scope", req.Scope, "key", redact.Clip(req.Key), "subject", subject, "error", why)
	}
	switch {
	case res.action == onceward.Acknowledge:
		return out
	case res.action == onceward.DeadLetter:
		letter := Letter{Message: d.Message, Scope: req.Scope, Key: req.Key, Reason: redact.Error(res.err)}
		err := sendLetter(ctx, g.opts.DeadLetter, letter)
		if err == nil {
			report(slog.LevelWarn, "onceward: a message is a dead letter")
			return out
		}
		out.Action, out.Err = onceward.Redeliver, fmt.Errorf("%w; it is a dead letter because: %w", err, res.err)
		disclosable = err
		report(slog.LevelError, "onceward: a dead letter could not be stored, so its message stays with the broker")
	case res.action == onceward.Hold && req.Input != nil && g.isKept(ctx, req):
		out.Action = onceward.Acknowledge
		report(slog.LevelWarn, "onceward: a message waits for a verdict in its record")
		return out
	case res.action == onceward.Hold:
		report(slog.LevelWarn, "onceward: a message waits for a verdict, and stays with the broker")
	case !errors.Is(res.err, onceward.ErrInProgress):
		report(slog.LevelWarn, "onceward: a message will be tried again")
	}
	out.Delay = g.opts.delay(max(d.Try, res.attempt))
	return out
}

// deadLetterTimeout is the deadline of one call of a DeadLetterFunc.
const deadLetterTimeout = 30 * time.Second

func sendLetter(ctx context.Context, deadLetter DeadLetterFunc, letter Letter) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), deadLetterTimeout)
	defer cancel()
	letter.Message, letter.Reason = letter.clone(), printable(letter.Reason)
	if err := deadLetter(ctx, letter); err != nil {
		return fmt.Errorf("storing a dead letter: %w", err)
	}
	return nil
}

// call runs the handler on a copy of the message, unless it has already failed for good.
func call(ctx context.Context, claim *onceward.Claim, m Message, handle Handler) (err error) {
	if reason, failed := claim.Notes()[noteDeadLetter]; failed {
		return onceward.Final(errors.New(reason))
	}
	// A panic that went on could reach middleware that gives the message up, or end the
	// process with other work under way.
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("the handler panicked: %v\n%s", p, debug.Stack())
		}
	}()
	return handle(ctx, claim, new(m.clone()))
}
