package torture

import (
	"cmp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

// A sabotaged store trips the first rule that it meets, so each is tried here by itself.
func TestTheJudgeRefusesEachBreachOfThePromise(t *testing.T) {
	const key = "do-1"
	first, second := run{"op", 1}, run{"op", 2}
	did := func(kind eventKind, r run) event { return event{Kind: kind, Key: key, Run: r} }
	ended := func(r run, state onceward.State) event { return event{Kind: outcome, Key: key, Run: r, State: state} }
	stored := func(r run, state onceward.State) onceward.Record {
		return onceward.Record{OperationID: r.Operation, Attempt: r.Attempt, State: state}
	}
	const completed, retryable, unknown = onceward.StateCompleted, onceward.StateRetryable, onceward.StateUnknown
	inStep := func(e event) event {
		e.Step = stepPlain
		return e
	}
	withStep := func(state onceward.State, r run, stepState onceward.State) onceward.Record {
		rec := stored(r, state)
		rec.Steps = []onceward.StepRecord{{Name: stepPlain, ID: r.Operation, Attempt: r.Attempt, State: stepState}}
		return rec
	}
	for _, c := range []struct {
		says   string
		log    []event
		record onceward.Record
	}{
		{says: "ran twice", log: []event{did(effect, first), did(permit, first), did(effect, first)}},
		{says: "no verdict in between", log: []event{did(effect, first), did(effect, second)}},
		{says: "was acknowledged as completed", log: []event{ended(first, completed), did(effect, second)}},
		{says: "two outcomes", log: []event{ended(first, completed), ended(first, onceward.StateFailed)}},
		{says: "a replaced owner wrote", log: []event{did(effect, second), ended(first, completed)}},
		{says: "it would run again", log: []event{did(effect, first)}},
		{"it would run again", []event{did(effect, first)}, stored(first, retryable)},
		{"stuck as running", []event{did(effect, first)}, stored(first, onceward.StateRunning)},
		{"lost outcome", []event{ended(first, completed)}, stored(first, unknown)},
		{"lost outcome", []event{ended(first, retryable)}, stored(first, unknown)},
		{"lost note", []event{did(noted, first)}, stored(first, unknown)},
		{"wrong response", []event{ended(first, completed)}, stored(first, completed)},

		{says: "no verdict in between", log: []event{inStep(did(effect, first)), inStep(did(effect, second))}},
		{says: "under another ID", log: []event{inStep(did(effect, first)), inStep(did(permit, first)), inStep(did(effect, run{"other", 2}))}},
		{says: "was acknowledged as completed", log: []event{inStep(ended(first, completed)), inStep(did(effect, second))}},
		{"it would run again", []event{inStep(did(effect, first))}, stored(first, retryable)},
		{"it would run again", []event{inStep(did(effect, first))}, withStep(retryable, first, retryable)},
		{"its record is retryable", []event{inStep(did(effect, first))}, withStep(retryable, first, unknown)},
		{"stuck as running", []event{inStep(did(effect, first))}, withStep(unknown, first, onceward.StateRunning)},
		{"lost outcome", []event{inStep(ended(first, completed))}, withStep(unknown, first, unknown)},
		{"wrong value", []event{inStep(ended(first, completed))}, withStep(retryable, first, completed)},
	} {
		l := newLedger(plain)
		var err error
		for _, e := range c.log {
			require.NoError(t, err, c.says)
			err = l.judge(e)
		}
		require.ErrorContains(t, cmp.Or(err, l.auditKey(key, &c.record), sound(&c.record, false)), c.says)
	}
}
