package onceward

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// lives calls each with every history of up to three attempts that goes on from past.
func lives(req *Request, past []record, each func([]record)) {
	each(past)
	var next []record
	switch r := past[len(past)-1]; {
	case r.absent(), r.state == StateRetryable && r.attempt < 3:
		next = append(next, allowed(r.begin(req, false, 1)))
	case r.state == StateUnknown:
		for _, state := range []State{StateCompleted, StateFailed, StateRetryable} {
			next = append(next, allowed(r.resolve(&Verdict{State: state}, 0, "operator", false, 1)))
		}
	case r.state == StateRunning:
		for _, state := range []State{StateCompleted, StateFailed, StateRetryable, StateUnknown} {
			next = append(next, r.settled(state))
		}
		if r.beforeNoReturn {
			next = append(next, allowed(r.passNoReturn(r.fence)))
		}
	}
	for _, r := range next {
		lives(req, append(past, r), each)
	}
}

// A backup of a live store can hold any moment of a record's life, and may be copied
// before the store itself or after it.
func TestCopiesOfTwoMomentsOfOneOperationAgreeInEitherOrder(t *testing.T) {
	asSource := func(r record) *record {
		if r.state == StateRunning {
			r = allowed(r.interrupt(causeRestart, 1))
		}
		return &r
	}
	for _, marks := range []bool{false, true} {
		lives(&Request{Fingerprint: NoFingerprint, MarksNoReturn: marks}, []record{{}}, func(life []record) {
			later := asSource(life[len(life)-1])
			for _, r := range life[1:] {
				earlier := asSource(r)
				forwards, backwards := CopyReplaced, CopyPresent
				switch {
				case earlier.state == later.state && earlier.attempt == later.attempt:
					forwards = CopyPresent
				case earlier.everUnknown && !later.everUnknown && later.state == StateRetryable:
					// This looks the same as two stores that each ran the work, and only a verdict may free it.
					forwards, backwards = CopyConflict, CopyConflict
				}
				got, _ := judgeCopy(later, earlier)
				assert.Equal(t, forwards, got, "%v %d onto %v %d", later.state, later.attempt, earlier.state, earlier.attempt)
				got, _ = judgeCopy(earlier, later)
				assert.Equal(t, backwards, got, "%v %d onto %v %d", earlier.state, earlier.attempt, later.state, later.attempt)
			}
		})
	}
}

func TestARerunAfterAnUpgradeReplacesItsEarlierCopy(t *testing.T) {
	req := Request{Fingerprint: FingerprintForm("i[][b]=1&i[][a]=2")}
	earlier := allowed(record{}.begin(&req, false, 1)).settled(StateRetryable)
	later := allowed(earlier.begin(&req, false, 2)).settled(StateCompleted)
	earlier.fingerprint = req.Fingerprint.Former()
	later.fingerprint, _ = parseStoredFingerprint(req.Fingerprint.appendStored(nil))
	got, why := judgeCopy(&later, &earlier)
	assert.Equal(t, CopyReplaced, got, why)
}

func TestACopiedRecordIsNotAgedByDowntimeThatDoesNotCount(t *testing.T) {
	rec := allowed(record{}.begin(&Request{Fingerprint: NoFingerprint, TTL: time.Hour}, false, 1)).settled(StateCompleted)
	rec.downtime.Uncounted = 365 * 24 * time.Hour
	moved := rec.moved(0)
	assert.Zero(t, moved.downtime)
	assert.Equal(t, rec.due(), moved.due())
}
