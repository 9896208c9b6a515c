package oncequeue_test

import (
	"context"
	"encoding/hex"
	"errors"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncequeue"
	"github.com/onceward/onceward/oncetest"
)

const scope = "shop/charge"

var errUnclear = errors.New("timed out")

// shop is a consumer whose handler, dead letters and resumer a test can change.
type shop struct {
	*oncetest.Harness
	t    *testing.T
	opts oncequeue.Options

	work      oncequeue.Handler
	runs      int
	letters   []oncequeue.Letter
	letterErr error
}

func newShop(t *testing.T, storeOpts onceward.Options) *shop {
	t.Parallel()
	s := &shop{t: t}
	s.returns(nil)
	s.opts = oncequeue.Options{Scope: "shop", Kind: "charge", DeadLetter: s.deadLetter}
	storeOpts.Resumers = map[string]onceward.Resumer{"charge": oncequeue.Resumer(s.handle, s.deadLetter)}
	s.Harness = oncetest.New(t, storeOpts)
	return s
}

func (s *shop) returns(err error) {
	s.work = func(context.Context, *onceward.Claim, *oncequeue.Message) error { return err }
}

func (s *shop) handle(ctx context.Context, claim *onceward.Claim, m *oncequeue.Message) error {
	s.runs++
	return s.work(ctx, claim, m)
}

func (s *shop) deadLetter(_ context.Context, letter oncequeue.Letter) error {
	if s.letterErr == nil {
		s.letters = append(s.letters, letter)
	}
	return s.letterErr
}

func (s *shop) guard() *oncequeue.Guard {
	guard, err := oncequeue.New(s.Store(), s.opts)
	require.NoError(s.t, err)
	return guard
}

func (s *shop) deliver(d oncequeue.Delivery) oncequeue.Outcome {
	return s.guard().Handle(s.t.Context(), d, s.handle)
}

func (s *shop) expect(action onceward.Action, d oncequeue.Delivery) oncequeue.Outcome {
	s.t.Helper()
	out := s.deliver(d)
	require.Equal(s.t, action, out.Action, "%v", out.Err)
	return out
}

func (s *shop) record() *onceward.Record {
	s.t.Helper()
	rec, err := s.Store().Get(s.t.Context(), scope, "order-7")
	require.NoError(s.t, err)
	return rec
}

func (s *shop) resolve(step string, v onceward.Verdict) {
	s.t.Helper()
	v.Reason = "looked"
	_, err := s.Store().Resolve(s.t.Context(), onceward.Resolution{Scope: scope, Key: "order-7", Step: step, Verdict: v})
	require.NoError(s.t, err)
}

var didNotHappen = onceward.Verdict{State: onceward.StateRetryable}

func order(body string) oncequeue.Delivery {
	header := map[string][]string{"Trace": {"a", "\xff"}}
	return oncequeue.Delivery{Message: oncequeue.Message{ID: "order-7", Subject: "orders", Header: header, Body: []byte(body)}}
}

func TestTheHandlersErrorDecidesEachDelivery(t *testing.T) {
	for name, c := range map[string]struct {
		err           error
		action        onceward.Action
		runs, letters int
	}{
		"success":   {nil, onceward.Acknowledge, 1, 0},
		"retryable": {onceward.Retryable(errUnclear), onceward.Redeliver, 2, 0},
		"final":     {onceward.Final(errUnclear), onceward.DeadLetter, 1, 2},
		"unmarked":  {errUnclear, onceward.Hold, 1, 0},
		"inner":     {onceward.ErrTooOld, onceward.Hold, 1, 0},
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, onceward.Options{})
			s.returns(c.err)
			for range 2 {
				assert.Equal(t, c.action == onceward.Redeliver, s.expect(c.action, order("seven")).Released)
			}
			assert.Equal(t, c.runs, s.runs)
			assert.Len(t, s.letters, c.letters)
			assert.Empty(t, s.record().Input, "the message is stored only under KeepHeld")
		})
	}
}

func TestAPanicIsHeld(t *testing.T) {
	s := newShop(t, onceward.Options{})
	s.work = func(context.Context, *onceward.Claim, *oncequeue.Message) error {
		panic(onceward.Retryable(errUnclear))
	}
	s.expect(onceward.Hold, order("seven"))
	assert.Contains(t, s.record().Error, "guard_test.go")
	assert.Equal(t, "orders", s.record().Label)
}

func TestAnOutcomeThatIsNotDurableIsNotAcknowledged(t *testing.T) {
	for name, err := range map[string]error{"success": nil, "final": onceward.Final(errUnclear)} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, onceward.Options{})
			s.returns(err)
			s.CrashAfterWork()
			s.expect(onceward.Hold, order("seven"))
			assert.Equal(t, onceward.StateUnknown, s.record().State)
			assert.Empty(t, s.letters)
		})
	}
}

func TestAHandlerThatSettlesItsOwnClaimIsAcknowledgedOnlyIfItCompleted(t *testing.T) {
	s := newShop(t, onceward.Options{})
	s.work = func(ctx context.Context, claim *onceward.Claim, _ *oncequeue.Message) error {
		if claim.Attempt() == 1 {
			return claim.Release(ctx, nil)
		}
		return claim.Complete(ctx, onceward.Response{})
	}
	s.expect(onceward.Redeliver, order("seven"))
	s.expect(onceward.Acknowledge, order("seven"))
}

func TestTheSubjectAndTheBodyTellADuplicateFromAnotherMessage(t *testing.T) {
	s := newShop(t, onceward.Options{})
	s.expect(onceward.Acknowledge, order(`{"a":1,"n":9007199254740992}`))
	duplicate := order(`{"n":9007199254740992, "a":1}`)
	duplicate.Header = nil
	s.expect(onceward.Acknowledge, duplicate)
	s.expect(onceward.DeadLetter, order(`{"a":1,"n":9007199254740993}`))
	duplicate.Subject = "refunds"
	s.expect(onceward.DeadLetter, duplicate)
	assert.Equal(t, 1, s.runs)

	for _, names := range [][2]string{{"shop", "mail"}, {"a/b", "c"}, {"a", "b/c"}} {
		s.opts.Scope, s.opts.Kind = names[0], names[1]
		s.expect(onceward.Acknowledge, duplicate)
	}
	assert.Equal(t, 4, s.runs)
}

func TestAMessageWithNoUsableKeyIsADeadLetter(t *testing.T) {
	s := newShop(t, onceward.Options{})
	d := order("seven")
	d.ID = strings.Repeat("x", onceward.MaxKeyBytes+1)
	s.expect(onceward.DeadLetter, d)
	d.ID = ""
	s.expect(onceward.DeadLetter, d)
	assert.Contains(t, s.letters[1].Reason, "Options.Key")
	// Of the messages that shared such a key and a body, all but one would be dropped.
	for _, d.ID = range []string{" ", "undefined", "order-None", "00000000-0000-0000-0000-000000000000"} {
		s.expect(onceward.DeadLetter, d)
	}

	s.opts.Key = func(_ context.Context, m *oncequeue.Message) string { return m.Header["Trace"][0] }
	s.opts.Label = func(*oncequeue.Message) string { return "x" + strings.Repeat("é", onceward.MaxLabelBytes) }
	s.expect(onceward.Acknowledge, d)
	s.expect(onceward.Acknowledge, d)
	assert.Equal(t, 1, s.runs)
}

func TestAMessageIsGivenUpOnlyOnceItsLetterIsStored(t *testing.T) {
	s := newShop(t, onceward.Options{})
	s.work = func(_ context.Context, _ *onceward.Claim, m *oncequeue.Message) error {
		m.Body[0], m.Header["Trace"][0] = 'X', "X"
		return onceward.Final(errors.New("\"é\"\r\n" + strings.Repeat("x", 4000)))
	}
	s.letterErr = errors.New("the broker is down")
	d := order("seven")
	assert.False(t, s.expect(onceward.Redeliver, d).Released)
	s.letterErr = nil
	s.expect(onceward.DeadLetter, d)
	assert.Equal(t, 1, s.runs)
	assert.Equal(t, order("seven").Message, s.letters[0].Message)
	assert.Regexp(t, `^onceward: the work failed: "\\u00e9"\\r\\nx{1,512}$`, s.letters[0].Reason)
}

func TestDelaysDoubleUpToTheLongest(t *testing.T) {
	s := newShop(t, onceward.Options{})
	s.returns(errUnclear)
	d := order("seven")
	for try, want := range map[int]time.Duration{0: time.Second, 1: time.Second, 3: 4 * time.Second, 7: time.Minute, math.MaxInt: time.Minute} {
		d.Try = try
		assert.Equal(t, want, s.deliver(d).Delay, try)
	}
	d.Try, s.opts.MaxDelay = 1000, onceward.Forever
	assert.Equal(t, onceward.Forever, s.deliver(d).Delay)
}

func TestAMessageIsRememberedForAsLongAsABrokerUsuallyKeepsIt(t *testing.T) {
	const day = 24 * time.Hour
	for storeTTL, want := range map[time.Duration]time.Duration{0: 14 * day, 30 * day: 30 * day} {
		t.Run(want.String(), func(t *testing.T) {
			s := newShop(t, onceward.Options{TTL: storeTTL})
			s.expect(onceward.Acknowledge, order("seven"))
			s.Advance(want - time.Hour)
			s.expect(onceward.Acknowledge, order("seven")) // the topic is rewound
			assert.Equal(t, 1, s.runs)
		})
	}
}

func TestARedeliveryThatMayHaveBeenForgottenWaitsForAVerdict(t *testing.T) {
	s := newShop(t, onceward.Options{})
	s.opts.InSteps, s.opts.KeepHeld, s.opts.TTL = true, true, 24*time.Hour
	d := order("seven")
	s.expect(onceward.Acknowledge, d)
	operationID := s.record().OperationID
	s.Advance(48 * time.Hour)

	d.FirstDelivered = time.Now().Add(-48 * time.Hour)
	s.expect(onceward.Hold, d)
	s.expect(onceward.Hold, d)
	assert.Equal(t, 1, s.runs)
	assert.Equal(t, operationID, s.record().OperationID, "a reconciler can find the first effect")
	s.resolve("", didNotHappen)
	s.expect(onceward.Acknowledge, d)
	assert.Equal(t, 2, s.runs)
	assert.Empty(t, s.letters)
}

func TestABrokersClockThatIsAheadMakesNoDeadLetter(t *testing.T) {
	s := newShop(t, onceward.Options{})
	d := order("seven")
	d.FirstDelivered = time.Now().AddDate(1, 0, 0)
	s.expect(onceward.Acknowledge, d)
}

func TestAKeptMessageResumesFromItsUnclearStep(t *testing.T) {
	s := newShop(t, onceward.Options{UnknownTTL: time.Hour})
	s.opts.InSteps, s.opts.KeepHeld = true, true
	var steps []string
	s.work = func(ctx context.Context, claim *onceward.Claim, m *oncequeue.Message) error {
		assert.Equal(t, order("seven").Message, *m)
		for _, name := range []string{"reserve", "charge"} {
			_, err := onceward.Step(ctx, claim, name, func(context.Context, string) (bool, error) {
				steps = append(steps, name)
				if len(steps) == 2 {
					return false, errUnclear
				}
				return true, nil
			})
			if err != nil {
				return err
			}
		}
		return nil
	}
	require.ErrorIs(t, s.expect(onceward.Acknowledge, order("seven")).Err, errUnclear)
	s.Crash()
	s.Advance(30 * 24 * time.Hour)
	kept, err := oncequeue.KeptMessage(s.record())
	require.NoError(t, err)
	assert.Equal(t, order("seven").Message, *kept)

	s.resolve("charge", didNotHappen)
	s.advanceUntil(onceward.StateCompleted)
	assert.Equal(t, []string{"reserve", "charge", "charge"}, steps)
}

func (s *shop) advanceUntil(state onceward.State) {
	s.t.Helper()
	for i := 0; i < 10 && s.record().State != state; i++ {
		s.Advance(time.Hour)
	}
	require.Equal(s.t, state, s.record().State)
}

func TestAHeldMessageThatItsRecordDoesNotKeepStaysWithTheBroker(t *testing.T) {
	t.Run("too large", func(t *testing.T) {
		s := newShop(t, onceward.Options{})
		s.opts.KeepHeld = true
		s.returns(errUnclear)
		s.expect(onceward.Hold, order(strings.Repeat("x", onceward.MaxInputBytes)))
	})
	t.Run("held before the option was set", func(t *testing.T) {
		s := newShop(t, onceward.Options{})
		s.returns(errUnclear)
		s.expect(onceward.Hold, order("seven"))
		s.opts.KeepHeld = true
		s.expect(onceward.Hold, order("seven"))
	})
	t.Run("to be published", func(t *testing.T) {
		s := newShop(t, onceward.Options{})
		s.opts.KeepHeld = true
		assert.Equal(t, onceward.Hold, s.produce(errUnclear).Action)
	})
}

func TestAKeptMessageThatFailsForGoodBecomesADeadLetter(t *testing.T) {
	s := newShop(t, onceward.Options{UnknownTTL: time.Hour})
	s.opts.KeepHeld = true
	s.returns(errUnclear)
	s.expect(onceward.Acknowledge, order("seven"))
	s.Advance(72 * time.Hour)

	s.returns(onceward.Final(errors.New("declined")))
	s.letterErr = errors.New("the broker is down")
	s.resolve("", didNotHappen)
	for range 4 {
		s.Advance(48 * time.Hour)
	}
	assert.Greater(t, s.record().Attempt, 2)
	s.letterErr = nil
	s.advanceUntil(onceward.StateFailed)
	assert.Equal(t, 2, s.runs)
	assert.Equal(t, []oncequeue.Letter{{Message: order("seven").Message, Scope: scope, Key: "order-7", Reason: "declined"}}, s.letters)
}

func (s *shop) produce(err error, messages ...oncequeue.Message) oncequeue.Outcome {
	return s.guard().Produce(s.t.Context(), order("seven"), func(context.Context, *onceward.Claim, *oncequeue.Message) ([]oncequeue.Message, error) {
		s.runs++
		return messages, err
	})
}

func TestEveryDeliveryGetsTheSameProducedMessages(t *testing.T) {
	s := newShop(t, onceward.Options{})
	first := s.produce(nil, order("\x00\xff").Message, oncequeue.Message{}, oncequeue.Message{})
	require.Len(t, first.Produced, 3)
	assert.NotEqual(t, first.Produced[1].ID, first.Produced[2].ID)
	s.Crash()
	assert.Equal(t, first, s.produce(nil))
	assert.Equal(t, 1, s.runs)
}

func TestProducedMessagesThatTheRecordLacksLeaveADeadLetter(t *testing.T) {
	receipt := oncequeue.Message{ID: "receipt", Body: []byte(strings.Repeat("x", 200))}
	t.Run("too large", func(t *testing.T) {
		s := newShop(t, onceward.Options{MaxResponseBytes: 100})
		assert.Len(t, s.produce(nil, receipt).Produced, 1)
		assert.Equal(t, onceward.DeadLetter, s.produce(nil).Action)
		assert.Contains(t, s.letters[0].Reason, "may never have been published")
	})

	withReceipt, err := oncequeue.Completed(receipt)
	require.NoError(t, err)
	_, err = oncequeue.Completed(oncequeue.Message{})
	require.ErrorIs(t, err, onceward.ErrInvalid)
	for name, c := range map[string]struct {
		body     string
		action   onceward.Action
		produced []oncequeue.Message
	}{
		"no body":      {"", onceward.DeadLetter, nil},
		"another body": {`"ch_1"`, onceward.DeadLetter, nil},
		"none":         {"[]\r\n", onceward.Acknowledge, nil},
		"Completed":    {string(withReceipt.Response.Body), onceward.Acknowledge, []oncequeue.Message{receipt}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, onceward.Options{})
			s.produce(errUnclear)
			s.resolve("", onceward.Verdict{State: onceward.StateCompleted, Response: onceward.Response{Body: []byte(c.body)}})
			out := s.produce(nil)
			assert.Equal(t, c.action, out.Action)
			assert.Equal(t, c.produced, out.Produced)
		})
	}
}

func TestOptionsThatCouldLoseMessagesAreRefused(t *testing.T) {
	s := newShop(t, onceward.Options{})
	for advice, change := range map[string]func(*oncequeue.Options){
		"Scope is empty":     func(o *oncequeue.Options) { o.Scope = "" },
		"Kind is empty":      func(o *oncequeue.Options) { o.Kind = "" },
		"Kind has 300 bytes": func(o *oncequeue.Options) { o.Kind = strings.Repeat("x", 300) },
		"DeadLetter is nil":  func(o *oncequeue.Options) { o.DeadLetter = nil },
		"TTL is negative":    func(o *oncequeue.Options) { o.TTL = -1 },
		"the shorter first":  func(o *oncequeue.Options) { o.MinDelay, o.MaxDelay = 2, 1 },
		"positive delays":    func(o *oncequeue.Options) { o.MaxDelay = -1 },
		`Resumers["mail"]`:   func(o *oncequeue.Options) { o.Kind, o.KeepHeld = "mail", true },
	} {
		opts := s.opts
		change(&opts)
		_, err := oncequeue.New(s.Store(), opts)
		require.ErrorIs(t, err, onceward.ErrInvalid, advice)
		assert.ErrorContains(t, err, advice)
	}
}

// These are in users' records and at their providers, so a change would break an upgrade.
func TestWhatIsStoredDoesNotDrift(t *testing.T) {
	s := newShop(t, onceward.Options{})
	s.opts.KeepHeld = true
	s.returns(errUnclear)
	s.deliver(order("seven"))
	rec := s.record()
	assert.Equal(t, "e47731cc7a6ef90fc35ab3e787f0738621d0920247b0cea804657a5c6a8a8b2d", rec.Fingerprint.String())
	assert.Equal(t, "ef960b1e-fbe3-8689-89af-c74b3fb7a889", rec.OperationID)
	assert.Equal(t, "83a76d65737361676584a26964a76f726465722d37a77375626a656374a66f7264657273a668656164657281a5547261636592"+
		"a161a1ffa4626f6479c405736576656ea573636f7065ab73686f702f636861726765a36b6579a76f726465722d37", hex.EncodeToString(rec.Input))
}
