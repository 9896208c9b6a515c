package onceward

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/onceward/onceward/driver"
)

// allowed returns the result of a transition that must not be refused.
func allowed(rec record, err error) record {
	if err != nil {
		panic(err)
	}
	return rec
}

func (r record) settled(state State) record {
	return allowed(r.settle(r.fence, outcome{state: state}, 1))
}

// model answers one question, "may the work start?", without the five states.
type model struct {
	now driver.Time
	// Work may start if the key is free. The key is forgotten at heldUntil.
	free, working, inDoubt, everInDoubt bool
	heldUntil                           driver.Time
	first                               Request
	attempts                            int
	pastNoReturn                        bool
	// progress means that some effect may have happened, and input that the work can be resumed without its client.
	progress, input bool
	// inSteps is the last attempt's declaration. steps has those that have ever started.
	inSteps bool
	steps   map[string]*modelStep
	// owner is the only fence that may write, or zero.
	owner uint64
	// judgedAs is the final verdict that the key has, or zero.
	judgedAs State
}

// modelStep answers "may the step start?".
type modelStep struct {
	working, inDoubt, done, repeatable bool
	attempt                            int
}

func (m *model) forget() {
	*m = model{now: m.now, free: true, heldUntil: driver.Never, steps: map[string]*modelStep{}}
}

func (m *model) anyStep(is func(*modelStep) bool) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(m.steps)), is)
}

func (m *model) stepInDoubt() bool { return m.anyStep(func(s *modelStep) bool { return s.inDoubt }) }

func (m *model) stepUnclear() bool {
	return m.anyStep(func(s *modelStep) bool { return s.inDoubt || s.working && !s.repeatable })
}

func (m *model) tookSteps() bool {
	return m.progress && len(m.steps) > 0 || m.anyStep(func(s *modelStep) bool { return s.working })
}

// endStep follows the word of a step's owner, or a verdict.
func (m *model) endStep(s *modelStep, state State) {
	s.working, s.inDoubt = false, state == StateUnknown && !s.repeatable
	s.done = state == StateCompleted || state == StateFailed
	m.progress = m.progress || state != StateRetryable
}

// recheck follows a change of a step, after which the operation may be free to resume.
func (m *model) recheck() {
	if m.inDoubt && !m.pastNoReturn && !m.stepInDoubt() {
		m.end(true)
	} else if m.inDoubt && m.tookSteps() {
		m.heldUntil = driver.Never
	}
}

func (m *model) known() bool { return m.attempts > 0 }

func (m *model) end(free bool, keep ...time.Duration) {
	m.free, m.working, m.inDoubt, m.heldUntil = free, false, false, m.now.Add(m.first.TTL)
	if free && (m.progress || m.input) {
		m.heldUntil = driver.Never
	}
	for _, d := range keep {
		m.heldUntil = max(m.heldUntil, m.now.Add(d))
	}
}

func (m *model) endAs(state State) {
	for _, s := range m.steps {
		if s.working {
			m.endStep(s, StateUnknown)
		}
	}
	switch {
	case state == StateUnknown && (m.pastNoReturn || m.stepInDoubt()):
		m.end(false, m.first.ReferenceTTL, m.first.UnknownTTL)
		if m.tookSteps() || m.input {
			m.heldUntil = driver.Never
		}
		m.inDoubt, m.everInDoubt = true, true
	case state == StateUnknown || state == StateRetryable:
		m.end(true)
	default:
		m.end(false, m.first.ReferenceTTL)
		m.owner, m.progress, m.input = 0, false, false
	}
}

// Every event is offered in every state, under every fence that was ever given out. The model
// says whether it must be taken, and one that is refused must leave the record as it was.
func TestStateMachineStartsWorkOnlyWithLeave(t *testing.T) {
	spans := rapid.SampledFrom([]time.Duration{1, 2, 3, 7, Forever})
	names := rapid.SampledFrom([]string{"reserve", "charge"})
	rapid.Check(t, func(t *rapid.T) {
		var (
			rec    record
			m      = model{now: 1}
			fences = []uint64{1 << 60}
		)
		m.forget()
		// offer numbers an accepted record as a write does, and reports whether it was accepted.
		offer := func(t *rapid.T, wanted bool, next record, err error) bool {
			require.Equal(t, wanted, err == nil, "whether the event is taken: %v", err)
			if err != nil {
				require.Equal(t, rec, next)
				return false
			}
			next.revision = rec.revision + 1
			if next.fence == 0 {
				next.fence = next.revision
			}
			rec = next
			return true
		}
		fence := func(t *rapid.T) uint64 {
			latest := fences[len(fences)-1]
			return rapid.OneOf(rapid.Just(latest), rapid.SampledFrom(fences)).Draw(t, "fence")
		}
		t.Repeat(map[string]func(*rapid.T){
			"begin": func(t *rapid.T) {
				req := Request{
					Fingerprint: NoFingerprint, OperationID: rapid.StringMatching("[a-z]{8}").Draw(t, "operation"), Timeout: 1,
					TTL: spans.Draw(t, "ttl"), ReferenceTTL: spans.Draw(t, "reference"), UnknownTTL: spans.Draw(t, "unknown"),
					MarksNoReturn: rapid.Bool().Draw(t, "marks"), InSteps: rapid.IntRange(0, 3).Draw(t, "in steps") < 3,
					Input: rapid.SampledFrom([][]byte{nil, nil, nil, []byte("order")}).Draw(t, "input"),
				}
				next, err := rec.begin(&req, true, m.now)
				if !offer(t, m.free && (req.InSteps || !m.tookSteps()), next, err) {
					return
				}
				if !m.known() {
					m.first = req
				}
				m.attempts++
				m.free, m.working, m.heldUntil, m.pastNoReturn = false, true, driver.Never, !req.MarksNoReturn && !req.InSteps
				m.inSteps, m.input = req.InSteps, m.input || req.Input != nil
				m.owner, fences = rec.fence, append(fences, rec.fence)
			},
			"settle": func(t *rapid.T) {
				f, state := fence(t), State(rapid.IntRange(0, int(StateUnknown)).Draw(t, "state"))
				next, err := rec.settle(f, outcome{state: state, response: Response{Body: []byte("done")}}, m.now)
				switch {
				case !offer(t, f == m.owner && state != StateRunning && (state == StateUnknown || !m.stepUnclear()), next, err):
				case state == 0 && m.attempts == 1 && !m.everInDoubt && !m.tookSteps():
					m.forget()
				case state == 0 || state == StateRetryable:
					m.endAs(StateRetryable)
					m.owner = 0
				default:
					m.endAs(state)
				}
			},
			"note": func(t *rapid.T) {
				f := fence(t)
				next, err := rec.note(f, "step", "charged")
				if offer(t, f == m.owner, next, err) {
					m.progress = true
					if m.free || m.inDoubt && m.tookSteps() {
						m.heldUntil = driver.Never
					}
				}
			},
			"start a step": func(t *rapid.T) {
				f, begun := fence(t), step{name: names.Draw(t, "name"), repeatable: rapid.Bool().Draw(t, "repeatable")}
				was := m.steps[begun.name]
				may := was == nil || !was.working && !was.inDoubt && !was.done
				next, err := rec.startStep(f, begun, m.now)
				if offer(t, f == m.owner && m.working && m.inSteps && may && !m.stepInDoubt(), next, err) {
					m.steps[begun.name] = &modelStep{working: true, repeatable: begun.repeatable, attempt: m.attempts}
				}
			},
			"end a step": func(t *rapid.T) {
				f, name, state := fence(t), names.Draw(t, "name"), State(rapid.IntRange(0, int(StateUnknown)).Draw(t, "state"))
				s := m.steps[name]
				lateDoubt := !m.working && state == StateUnknown
				wanted := f == m.owner && s != nil && s.attempt == m.attempts && !s.done && state > StateRunning && (!lateDoubt || !s.repeatable)
				if next, err := rec.endStep(f, name, outcome{state: state}, m.now); offer(t, wanted, next, err) {
					m.endStep(s, state)
					if lateDoubt {
						m.endAs(StateUnknown)
					}
					m.recheck()
					if m.free && m.progress {
						m.heldUntil = driver.Never
					}
				}
			},
			"resolve a step": func(t *rapid.T) {
				name, v := names.Draw(t, "name"), Verdict{State: State(rapid.IntRange(0, int(StateUnknown)).Draw(t, "verdict"))}
				s := cmp.Or(m.steps[name], &modelStep{})
				final := v.State == StateCompleted || v.State == StateFailed
				mayHaveRun := m.inSteps && m.pastNoReturn && !s.done
				wanted := m.inDoubt && (s.inDoubt && (final || v.State == StateRetryable) || mayHaveRun && final)
				if next, err := rec.resolveStep(name, &v, 0, "operator", m.now); offer(t, wanted, next, err) {
					m.steps[name] = s
					m.endStep(s, v.State)
					m.recheck()
				}
			},
			"resume": func(t *rapid.T) {
				revision := rapid.SampledFrom([]uint64{rec.revision, rec.revision + 1}).Draw(t, "revision")
				_, err := rec.begin(&Request{Fingerprint: NoFingerprint, InSteps: true, resumes: max(revision, 1)}, false, m.now)
				require.Equal(t, revision == rec.revision && m.free && (m.progress || m.input), err == nil)
			},
			"extend": func(t *rapid.T) {
				f := fence(t)
				next, err := rec.extend(f, 5, m.now)
				offer(t, f == m.owner && m.working, next, err)
			},
			"pass the point of no return": func(t *rapid.T) {
				f := fence(t)
				if next, err := rec.passNoReturn(f); offer(t, f == m.owner && m.working, next, err) {
					m.pastNoReturn, m.progress = true, true
				}
			},
			"interrupt": func(t *rapid.T) {
				if next, err := rec.interrupt("crash", m.now); offer(t, m.working, next, err) {
					m.endAs(StateUnknown)
				}
			},
			"doubt": func(t *rapid.T) {
				if next, err := rec.doubt("restored", m.now); offer(t, m.known() && (m.free || m.working || m.inDoubt), next, err) {
					if !m.working {
						m.owner = 0
					}
					m.pastNoReturn = true
					m.endAs(StateUnknown)
				}
			},
			"resolve": func(t *rapid.T) {
				v := Verdict{State: State(rapid.IntRange(0, int(StateUnknown)).Draw(t, "verdict"))}
				v.MayHaveHappened = rapid.Bool().Draw(t, "may have happened")
				revision := rapid.SampledFrom([]uint64{0, rec.revision, rec.revision + 1}).Draw(t, "revision")
				closes := (v.State == StateCompleted || v.State == StateFailed) && (m.inDoubt || m.free && (m.progress || m.input))
				releases := v.State == StateRetryable && m.inDoubt && !m.stepInDoubt()
				next, err := rec.resolve(&v, revision, "operator", false, m.now)
				if offer(t, (closes || releases) && revision <= rec.revision, next, err) {
					m.progress = m.progress || v.MayHaveHappened
					m.endAs(v.State)
					if v.State != StateRetryable {
						m.judgedAs = v.State
					}
				}
			},
			"amend": func(t *rapid.T) {
				v := Verdict{State: rapid.SampledFrom([]State{rec.state, StateCompleted, StateFailed, StateRetryable}).Draw(t, "verdict")}
				v.Response.Body = []byte("corrected")
				revision := rapid.SampledFrom([]uint64{0, rec.revision, rec.revision + 1}).Draw(t, "revision")
				behind, before := driver.Time(rapid.IntRange(0, 2).Draw(t, "clock behind")), rec
				next, err := rec.amend(&v, revision, "operator", false, m.now-behind)
				if offer(t, m.judgedAs != 0 && v.State == m.judgedAs && revision <= rec.revision, next, err) {
					require.Equal(t, before.state, rec.state)
					require.Equal(t, v.Response, rec.response)
					require.GreaterOrEqual(t, rec.expires(), m.heldUntil)
					m.heldUntil = rec.expires()
				}
			},
			"purge": func(t *rapid.T) {
				if next, err := rec.purge(); offer(t, m.known() && !m.working, next, err) {
					m.forget()
				}
			},
			"set aside": func(t *rapid.T) {
				req := Request{DerivedKey: rapid.Bool().Draw(t, "derived")}
				retained := m.now < rec.since.Add(max(m.first.TTL, m.first.ReferenceTTL))
				_, err := rec.setAside(&req, m.now)
				require.Equal(t, req.DerivedKey && (m.inDoubt || m.free && (m.progress || m.input)) && !retained, err == nil)
			},
			"time": func(t *rapid.T) { m.now += driver.Time(rapid.IntRange(1, 4).Draw(t, "span")) },
			"": func(t *rapid.T) {
				rec = rec.at(m.now)
				if m.now >= m.heldUntil {
					m.forget()
				}
				_, err := rec.begin(&Request{Fingerprint: NoFingerprint, InSteps: true}, false, m.now)
				require.Equal(t, m.free, err == nil, "whether the work may start")
				require.Equal(t, m.working, rec.state == StateRunning)
				require.Equal(t, m.first.OperationID, rec.operationID)
				_, err = rec.begin(&Request{Fingerprint: FingerprintBytes([]byte("another"))}, false, m.now)
				require.Equal(t, m.known(), errors.Is(err, ErrMismatch))
			},
		})
	})
}

func TestARecordReadsAsJSONAndComesBack(t *testing.T) {
	want := Record{State: StateUnknown, Fingerprint: FingerprintBytes([]byte("pay 10"))}
	text, err := json.Marshal(want)
	require.NoError(t, err)
	require.Contains(t, string(text), `"State":"unknown"`)
	var got Record
	require.NoError(t, json.Unmarshal(text, &got))
	require.Equal(t, want, got)

	require.NoError(t, got.State.UnmarshalText([]byte(" Failed\r\n")))
	require.Equal(t, StateFailed, got.State)
	require.ErrorIs(t, got.State.UnmarshalText([]byte("done")), ErrInvalid)
}

func TestTheStepsOfALostRecordCanBeGivenBack(t *testing.T) {
	rec := lostRecord(driver.ID{}, time.Hour, 1)
	rec = allowed(rec.resolveStep("charge", &Verdict{State: StateCompleted}, 0, "operator", 2))
	rec = allowed(rec.resolve(&Verdict{State: StateRetryable}, 0, "operator", false, 3))
	rec = allowed(rec.begin(&Request{Fingerprint: NoFingerprint, InSteps: true}, false, 4))
	_, err := rec.startStep(rec.fence, step{name: "charge"}, 5)
	require.ErrorIs(t, err, errWrongState)
}
