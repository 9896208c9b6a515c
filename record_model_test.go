package onceward

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/onceward/onceward/driver"
)

// The model is one question, "may the work start?", answered without the five states.
// Moves are offered only where the store would make them.
func TestStateMachineStartsWorkOnlyWithLeave(t *testing.T) {
	spans := rapid.SampledFrom([]time.Duration{1, 2, 3, 7, Forever})
	rapid.Check(t, func(t *rapid.T) {
		var (
			rec record
			now driver.Time = 1
			// The model. Work may start if the key is free, or forgotten at heldUntil.
			free, working, doubted = true, false, false
			heldUntil              = driver.Never
			first                  Request
			marked                 bool
			attempts               int
			// owner is the only fence that may write, of all those given out.
			owner  uint64
			fences []uint64
		)
		// write numbers a record as Store.written does.
		write := func(next record) {
			next.revision = rec.revision + 1
			if next.fence == 0 {
				next.fence = next.revision
			}
			rec = next
		}
		end := func(mayRun bool, keep ...time.Duration) {
			free, working, heldUntil = mayRun, false, now.Add(first.TTL)
			for _, d := range keep {
				heldUntil = max(heldUntil, now.Add(d))
			}
		}
		settles := func(move func()) func(*rapid.T) {
			return func(*rapid.T) {
				if owner != 0 {
					move()
				}
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"request": func(t *rapid.T) {
				req := Request{
					Fingerprint: NoFingerprint, OperationID: rapid.StringMatching("[a-z]{8}").Draw(t, "operation"), Timeout: 1,
					TTL: spans.Draw(t, "ttl"), ReferenceTTL: spans.Draw(t, "reference"), UnknownTTL: spans.Draw(t, "unknown"),
					MarksNoReturn: rapid.Bool().Draw(t, "marks"),
				}
				if run, _ := rec.answer(&req); !run {
					return
				}
				if first.OperationID == "" {
					first, attempts = req, 0
				}
				attempts++
				write(rec.begin(&req, true, now))
				free, working, heldUntil, marked = false, true, driver.Never, !req.MarksNoReturn
				owner, fences = rec.fence, append(fences, rec.fence)
			},
			"mark": settles(func() {
				if working {
					write(rec.marked())
					marked = true
				}
			}),
			"complete": settles(func() {
				write(rec.complete(Response{Body: []byte("done")}, false, now))
				end(false, first.ReferenceTTL)
				owner = 0
			}),
			"fail": settles(func() {
				write(rec.fail(Response{}, false, "declined", now))
				end(false, first.ReferenceTTL)
				owner = 0
			}),
			"release": settles(func() {
				write(rec.release("released", now))
				end(true)
				owner = 0
			}),
			"discard": settles(func() {
				write(rec.discard(now))
				// An earlier attempt may have acted under the operation ID, whatever it answered.
				if end(true); !doubted && attempts == 1 {
					heldUntil = now
				}
				owner = 0
			}),
			"crash": settles(func() {
				if write(rec.interrupt(Response{}, false, "crash", now)); marked {
					end(false, first.ReferenceTTL, first.UnknownTTL)
					doubted = true
				} else {
					end(true)
				}
			}),
			"verdict": func(t *rapid.T) {
				if rec.state != StateUnknown {
					return
				}
				v := Verdict{State: rapid.SampledFrom([]State{StateRetryable, StateCompleted, StateFailed}).Draw(t, "verdict")}
				if write(rec.resolve(v, false, "operator", now)); v.State == StateRetryable {
					end(true)
				} else {
					end(false, first.ReferenceTTL)
					owner = 0
				}
			},
			"time": func(t *rapid.T) { now += driver.Time(rapid.IntRange(1, 4).Draw(t, "span")) },
			"": func(t *rapid.T) {
				if rec = rec.at(now); now >= heldUntil {
					free, doubted, heldUntil, first, owner = true, false, driver.Never, Request{}, 0
				}
				run, _ := rec.answer(&Request{Fingerprint: NoFingerprint})
				require.Equal(t, free, run, "whether the work may start")
				require.Equal(t, working, rec.state == StateRunning)
				require.Equal(t, first.OperationID, rec.operationID)
				for _, fence := range fences {
					require.Equal(t, fence == owner, rec.heldBy(fence), "whether fence %d may write", fence)
				}
				run, err := rec.answer(&Request{Fingerprint: FingerprintBytes([]byte("another"))})
				if run != (first.OperationID == "") || !run {
					require.ErrorIs(t, err, ErrMismatch)
				}
			},
		})
	})
}
