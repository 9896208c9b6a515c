package torture

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/onceward/onceward"
)

var errUnclear = errors.New("the provider did not answer")

// errorFor returns the error with which work ends in a state.
func errorFor(ending onceward.State, failure string) error {
	switch ending {
	case onceward.StateCompleted:
		return nil
	case onceward.StateFailed:
		return onceward.Final(errors.New(failure))
	case onceward.StateRetryable:
		return onceward.Retryable(errUnclear)
	}
	return errUnclear
}

// request is one call by the service, with an ending chosen beforehand.
func (s *service) request(rng *rand.Rand, key string) {
	req := requestFor(key)
	if rng.IntN(4) == 0 {
		req.Wait = 2 * time.Millisecond
	}
	ending := pick(rng, onceward.StateCompleted, onceward.StateCompleted, onceward.StateCompleted, onceward.StateCompleted,
		onceward.StateFailed, onceward.StateRetryable, onceward.StateUnknown)
	var err error
	switch classOf(key) {
	case classLeased:
		err = s.byHand(rng, req, ending)
	case classTx:
		err = s.inTransaction(req, ending)
	case classSteps:
		err = s.inSteps(req)
	default:
		err = s.underDo(rng, req, ending)
	}
	if _, failed := errors.AsType[*onceward.FailedError](err); !failed {
		s.expect(key, err, onceward.ErrInProgress, onceward.ErrOutcomeUnknown, errUnclear)
	}
}

// act has the effect, and leaves others some time to get in its way.
func (s *service) act(rng *rand.Rand, key string, c *onceward.Claim) {
	r := runOf(c)
	say(event{Kind: effect, Key: key, Run: r})
	if rng.IntN(6) == 0 && c.Note(context.Background(), noteName, r.failure()) == nil {
		say(event{Kind: noted, Key: key, Run: r})
	}
	if s.Workers > 1 && rng.IntN(4) == 0 {
		time.Sleep(time.Duration(rng.Int64N(int64(4 * time.Millisecond))))
	}
}

func (s *service) underDo(rng *rand.Rand, req onceward.Request, ending onceward.State) error {
	var claim *onceward.Claim
	v, replayed, err := onceward.Do(context.Background(), s.store, req, func(ctx context.Context, c *onceward.Claim) (string, error) {
		if req.MarksNoReturn {
			if rng.IntN(4) == 0 {
				return "", errUnclear
			}
			if err := c.MarkNoReturn(ctx); err != nil {
				return "", err
			}
		}
		claim = c
		s.act(rng, req.Key, c)
		allow(req.Key, runOf(c), ending)
		return runOf(c).value(req.Key), errorFor(ending, runOf(c).failure())
	})
	failure, failed := errors.AsType[*onceward.FailedError](err)
	switch {
	case claim != nil:
		// A store that fails after the work still gives the result, but promises nothing.
		if claim.Settled() && ending != onceward.StateUnknown {
			acknowledge(req.Key, runOf(claim), ending)
		}
	case failed:
		acknowledge(req.Key, runIn(failure.Message), onceward.StateFailed)
	case replayed:
		acknowledgeValue(req.Key, v)
	}
	return err
}

// inTransaction commits an effect with its record, in one step or after a reservation.
// Work that is rolled back has had no effect, so the file itself is the log.
func (s *service) inTransaction(req onceward.Request, ending onceward.State) error {
	ctx := context.Background()
	write := func(tx *onceward.Tx) error {
		if tx.Data().Get([]byte(req.Key)) != nil {
			say(event{Kind: wrong, Key: req.Key, Text: "duplicated effect: its transaction has committed before"})
		}
		if err := tx.Data().Put([]byte(req.Key), []byte(tx.OperationID())); err != nil || ending == onceward.StateCompleted {
			return err
		}
		return errUnclear
	}
	// Which way is fixed by the key, since work under DoTx is not told its attempt.
	if hash(req.Key)%2 == 0 {
		v, _, err := onceward.DoTx(ctx, s.store, req, func(_ context.Context, tx *onceward.Tx) (string, error) {
			return run{tx.OperationID(), 1}.value(req.Key), write(tx)
		})
		if err == nil {
			acknowledgeValue(req.Key, v)
		}
		return err
	}
	v, _, err := onceward.Do(ctx, s.store, req, func(ctx context.Context, c *onceward.Claim) (string, error) {
		return onceward.CompleteTx(ctx, c, func(_ context.Context, tx *onceward.Tx) (string, error) {
			return runOf(c).value(req.Key), write(tx)
		})
	})
	if err == nil {
		acknowledgeValue(req.Key, v)
	}
	return err
}

func acknowledgeValue(key, v string) {
	if v != runIn(v).value(key) {
		say(event{Kind: wrong, Key: key, Text: v[:min(len(v), 200)]})
	}
	acknowledge(key, runIn(v), onceward.StateCompleted)
}

func (s *service) byHand(rng *rand.Rand, req onceward.Request, ending onceward.State) error {
	ctx := context.Background()
	c, rec, err := s.store.Reserve(ctx, req)
	if c == nil {
		if rec != nil {
			s.acknowledgeRecord(rec)
		}
		return err
	}
	r := runOf(c)
	s.act(rng, req.Key, c)
	allow(req.Key, r, ending)
	switch {
	case ending == onceward.StateCompleted:
		err = c.Complete(ctx, onceward.Response{Body: r.body(req.Key)})
	case ending == onceward.StateFailed:
		err = c.Fail(ctx, onceward.Response{}, errors.New(r.failure()))
	case ending == onceward.StateUnknown:
		err = c.Abandon(ctx, onceward.Response{}, errUnclear)
	case rng.IntN(2) == 0:
		err = c.Release(ctx, nil)
	default:
		err = c.Discard(ctx)
	}
	if err == nil && ending != onceward.StateUnknown {
		acknowledge(req.Key, r, ending)
	}
	if errors.Is(err, onceward.ErrClaimLost) {
		return nil
	}
	return err
}
