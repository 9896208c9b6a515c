package torture

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"time"

	"github.com/onceward/onceward"
)

// A step's name says how it is taken.
const (
	stepTx         = "transactional"
	stepPlain      = "plain"
	stepLarge      = "large" // its value moves to the archive when the next step starts
	stepLeft       = "left"
	stepRight      = "right"
	stepRepeatable = "repeatable"
)

// largeBytes is more than a record holds before it is archived.
const largeBytes = 9 << 10

// stagesOf returns the steps of a key's operation. Those of one stage run concurrently.
func stagesOf(key string) [][]string {
	return [][][]string{
		{{stepTx}, {stepPlain}, {stepRepeatable}},
		{{stepLarge}, {stepLeft, stepRight}},
		{{stepRepeatable}, {stepLarge}, {stepTx}},
		{{stepPlain, stepTx}, {stepLeft, stepRepeatable}},
	}[dice(key, "stages")%4]
}

// dice is the same in every process for the same parts.
func dice(parts ...any) uint64 { return hash(fmt.Sprintln(parts...)) * 0x9e3779b97f4a7c15 >> 32 }

// abandonedPrefix begins the keys whose client gives up after the first stage, and never retries.
const abandonedPrefix = classSteps + "-abandoned"

// inputOf begins with the key. It is nil for a key that has no resumer, and large for some that have.
func inputOf(key string) []byte {
	switch roll := dice(key, "input") % 5; {
	case classOf(key) != classSteps, roll == 0 && !strings.HasPrefix(key, abandonedPrefix):
		return nil
	case roll == 1:
		return []byte(key + " " + strings.Repeat("i", largeBytes))
	}
	return []byte(key + " i")
}

// stepValue is the only value that a run of a step may have.
func (r run) stepValue(key, step string) string {
	head := fmt.Sprintf("%s %d %s %s;", r.Operation, r.Attempt, key, step)
	if step == stepLarge {
		return strings.Repeat(head, largeBytes/len(head)+1)
	}
	return head
}

// inSteps is a client's call.
func (s *service) inSteps(req onceward.Request) error {
	var claim *onceward.Claim
	v, replayed, err := onceward.Do(context.Background(), s.store, req, func(ctx context.Context, c *onceward.Claim) (string, error) {
		claim = c
		return s.takeSteps(ctx, c, req.Key)
	})
	failure, failed := errors.AsType[*onceward.FailedError](err)
	switch {
	case claim != nil:
		if state := claim.Progress().State; claim.Settled() && state != onceward.StateUnknown {
			acknowledge(req.Key, runOf(claim), state)
		}
	case failed:
		acknowledge(req.Key, runIn(failure.Message), onceward.StateFailed)
	case replayed:
		acknowledgeValue(req.Key, v)
	}
	return err
}

// resume is the resumer.
func (s *service) resume(ctx context.Context, c *onceward.Claim, input []byte) (string, error) {
	key, _, _ := strings.Cut(string(input), " ")
	if string(input) != string(inputOf(key)) || len(input) == 0 {
		say(event{Kind: wrong, Key: key, Text: fmt.Sprintf("lost input: a resumer was given %.80q", input)})
	}
	s.begin(phaseResume)
	defer say(event{Kind: end, Text: phaseResume})
	v, err := s.takeSteps(ctx, c, key)
	if _, failed := errors.AsType[*finalError](err); !failed {
		s.expect(key, err, onceward.ErrOutcomeUnknown, errUnclear)
	}
	return v, err
}

// resumeSome abandons an operation, waits out its backoff, and does the store's background work.
func (s *service) resumeSome(ctx context.Context) {
	key := fmt.Sprint(abandonedPrefix, s.keys.Add(1))
	s.request(rand.New(rand.NewPCG(s.Seed, 0)), key)
	s.skipped.Add(int64(4 * time.Second))
	s.file.Tick()
	rec, err := s.store.Get(ctx, scopeOf(key), key)
	if s.expect(key, err, onceward.ErrNotFound); err == nil {
		s.acknowledgeRecord(rec)
	}
}

// A finalError is that of an operation whose step has failed for good.
type finalError struct{ run }

func (e *finalError) Error() string { return e.failure() }

// takeSteps is the work of a client and of a resumer. Now and then it stops between two stages.
func (s *service) takeSteps(ctx context.Context, c *onceward.Claim, key string) (string, error) {
	for i, stage := range stagesOf(key) {
		abandons := strings.HasPrefix(key, abandonedPrefix) && c.Attempt() == 1
		if i > 0 && (abandons || dice(key, c.Attempt(), i)%6 == 0) {
			return "", errUnclear
		}
		errs := make([]error, len(stage))
		var steps sync.WaitGroup
		for i, name := range stage {
			take := func() { errs[i] = s.takeStep(ctx, c, key, name) }
			if s.Workers > 1 {
				steps.Go(take)
			} else {
				take() // a lone worker keeps to its thread
			}
		}
		steps.Wait()
		for _, err := range errs {
			if _, failed := errors.AsType[*onceward.FailedError](err); failed {
				return "", onceward.Final(&finalError{runOf(c)})
			}
		}
		if err := errors.Join(errs...); err != nil {
			return "", err
		}
	}
	return runOf(c).value(key), nil
}

// takeStep logs a step's effect, and the outcome that this attempt or an earlier one has stored.
func (s *service) takeStep(ctx context.Context, c *onceward.Claim, key, name string) error {
	ending := onceward.StateCompleted
	if roll := dice(key, name, c.Attempt()) % 20; roll < 4 {
		ending = []onceward.State{onceward.StateUnknown, onceward.StateUnknown, onceward.StateRetryable, onceward.StateFailed}[roll]
	}
	var opts []onceward.StepOption
	if name == stepRepeatable {
		opts = append(opts, onceward.Repeatable)
	}
	var (
		v     string
		err   error
		began bool
	)
	if name == stepTx {
		// Work that is rolled back has had no effect, so the file itself is the log.
		v, err = onceward.StepTx(ctx, c, name, func(_ context.Context, tx *onceward.Tx) (string, error) {
			if tx.Data().Get([]byte(key)) != nil {
				say(event{Kind: wrong, Key: key, Text: "duplicated effect: its transactional step has committed before"})
			}
			if err := tx.Data().Put([]byte(key), []byte(tx.OperationID())); err != nil {
				return "", err
			}
			r := run{tx.OperationID(), c.Attempt()}
			return r.stepValue(key, name), errorFor(ending, r.failure())
		})
	} else {
		v, err = onceward.Step(ctx, c, name, func(_ context.Context, stepID string) (string, error) {
			r := run{stepID, c.Attempt()}
			// A step that is safe to repeat must still not run once it has finished.
			if name == stepRepeatable {
				say(event{Kind: permit, Key: key, Step: name, Run: r})
			}
			say(event{Kind: effect, Key: key, Step: name, Run: r})
			began = true
			s.begin(phaseStep)
			if ending == onceward.StateRetryable {
				say(event{Kind: permit, Key: key, Step: name, Run: r})
			}
			return r.stepValue(key, name), errorFor(ending, r.failure())
		}, opts...)
	}
	if began {
		say(event{Kind: end, Text: phaseStep})
	}

	failure, failed := errors.AsType[*onceward.FailedError](err)
	switch {
	case failed:
		say(event{Kind: outcome, Key: key, Step: name, Run: runIn(failure.Message), State: onceward.StateFailed})
	case err != nil:
	case v != runIn(v).stepValue(key, name):
		say(event{Kind: wrong, Key: key, Text: fmt.Sprintf("wrong value: the step %s gave %.200q", name, v)})
	default:
		say(event{Kind: outcome, Key: key, Step: name, Run: runIn(v), State: onceward.StateCompleted})
	}
	return err
}

// verdictOnStep is verdictOn for a step.
func verdictOnStep(key string, step onceward.StepRecord) onceward.Verdict {
	r := run{step.ID, step.Attempt}
	v := onceward.Verdict{State: onceward.StateRetryable, Reason: r.failure()}
	switch dice(key, step.Name, r.Attempt, "verdict") % 5 {
	case 0, 1:
		v.State, v.Response.Body = onceward.StateCompleted, []byte(`"`+r.stepValue(key, step.Name)+`"`)
	case 2:
		v.State = onceward.StateFailed
	default:
		say(event{Kind: permit, Key: key, Step: step.Name, Run: r})
	}
	return v
}
