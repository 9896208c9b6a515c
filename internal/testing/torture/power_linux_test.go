package torture

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// endsFlush is true of the steps before which the most is at stake.
func (s step) endsFlush() bool { return s.ends && s.flushes() }

// moments picks n steps before which the power could go. It favours the ends of
// flushes, and most of all those that follow a start, a fault or a change of name.
func (m *machine) moments(steps []step, n int) map[int]int {
	var lots []int
	keen := 6
	for i, s := range steps {
		switch {
		case s.injected, s.name == "linkat", s.name == "renameat", s.name == "renameat2":
			keen = 6
			lots = append(lots, i, i, i, i)
		case s.endsFlush() && keen > 0:
			keen--
			lots = append(lots, slices.Repeat([]int{i}, 48)...)
		case s.endsFlush():
			lots = append(lots, slices.Repeat([]int{i}, 16)...)
		case s.logs() && s.ends:
			lots = append(lots, i)
		}
	}
	picked := map[int]int{}
	for range n {
		picked[pick(m.rng, lots...)]++
	}
	return picked
}

// replayWithCuts replays steps, and audits n power cuts on the way.
func (m *machine) replayWithCuts(steps []step, n int) {
	moments := m.moments(steps, n)
	for i, s := range steps {
		for range moments[i] {
			m.auditPowerCut(m.disk.randomFate(m.rng))
		}
		m.replay(s)
	}
}

// One caller goes through every phase, until the power has gone in each.
func TestPowerCutsInEveryPhase(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode mode) {
		m := newMachine(t, random(t), mode)
		want := []string{phaseOpen, phaseRecover, phaseSweep, phaseBackup, phaseCompact, phaseStep, phaseResume, phaseRekey}
		if mode == journaled {
			want = append(want, phaseClose, phaseCheckpoint)
		}
		wanted := func(phase string) bool { return m.cutIn[phase] < scale(3, 30) && slices.Contains(want, phase) }
		for life := 0; slices.ContainsFunc(want, wanted); life++ {
			require.Less(t, life, 200, "the cuts reached only %v", m.cutIn)
			if life > 0 && !wanted(phaseCompact) {
				m.ledger.encrypt()
			}
			for _, s := range m.live(plan{Workers: 1, Steps: 32, ChoreEvery: 8, LoggedExpiry: life%2 == 1}) {
				// Ending just after an effect leaves the next life something to recover.
				if s.logs() && s.ends && life%3 != 2 && m.rng.IntN(12) == 0 && bytes.Contains(s.bytes(1), []byte(effect)) {
					break
				}
				if s.endsFlush() && (slices.ContainsFunc(slices.Collect(maps.Keys(m.ledger.phases)), wanted) || wanted(phaseCheckpoint) && m.rng.IntN(8) == 0) {
					m.auditPowerCut(m.disk.randomFate(m.rng))
				}
				m.replay(s)
			}
		}
		m.retire()
	})
}

func TestPowerCutsRepeatNoEffectAndLoseNoOutcome(t *testing.T) {
	inShares(t, 1, powerCuts, func(t *testing.T, mode mode, enough int) {
		// To trace a life costs as much as some dozens of audits.
		rng, perLife := random(t), scale(15, min(max(enough/10, 15), 150))
		for n, audited := 0, 0; audited < enough; n++ {
			m := newMachine(t, rng, mode)
			for life := range scale(3, 6) {
				m.ledger.encryptAt(n+slices.Index(modes, mode), life, 1)
				steps := m.live(plan{Workers: 6, Steps: 80, ChoreEvery: 10, Watch: true, LoggedExpiry: life%3 == 2})
				if life%3 == 1 {
					m.replayWithCuts(steps, perLife)
					m.verifyReplay()
					m.auditPowerCut(nothingLands)
					continue
				}
				for cut := range m.moments(steps, 1) {
					m.replayWithCuts(steps[:cut+1], perLife*cut/len(steps))
					m.story = append(m.story, fmt.Sprintf("killed at step %d of %d", cut, len(steps)))
				}
				if rng.IntN(2) == 0 {
					m.cutPower(m.disk.randomFate(rng))
				}
			}
			require.NotZero(t, m.ledger.acknowledged)
			audited += m.cuts
			m.retire()
		}
	})
}

// Slow flushes give the watchers every chance to report what a power cut then takes.
func TestNothingIsReplayedBeforeItsFlushEnds(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode mode) {
		m := newMachine(t, random(t), mode)
		audited := 0
		for _, s := range m.live(plan{Workers: 1, Steps: scale(12, 60), Watch: true}, "fdatasync,fsync:delay_enter=5ms") {
			if s.endsFlush() && m.ledger.acknowledged > audited {
				audited = m.ledger.acknowledged
				m.auditPowerCut(nothingLands)
			}
			m.replay(s)
		}
		require.NotZero(t, audited)
		m.retire()
	})
}

// Creation, backup and compaction each give a file its name.
func TestNamesAreDurableAfterTheirDataAndBeforeTheirUse(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode mode) {
		m := newMachine(t, random(t), mode)
		naming := func(ch *change) bool { return ch.file == nil }
		for _, s := range m.live(plan{Workers: 1, Steps: scale(9, 40), ChoreEvery: 2}) {
			named := s.ends && (s.name == "linkat" || s.name == "renameat" || s.name == "renameat2")
			if s.endsFlush() && slices.ContainsFunc(m.disk.pending, naming) {
				m.auditPowerCut(dataLands)
			}
			if m.replay(s); named {
				m.auditPowerCut(namesLand)
			}
		}
		m.verifyReplay()
		m.auditPowerCut(nothingLands)
		m.retire()
	})
}

// The next process sees a commit whose flush never ended, or failed, and must not
// build on it until it is on the disk.
func TestPowerCutSoonAfterAnUnfinishedFlush(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode mode) {
		rng := random(t)
		for i := range scale(4, 48) {
			m := newMachine(t, rng, mode)
			steps := m.live(plan{Workers: 1, Steps: 6 + i/4})
			// Two commits end with the last four flushes of the load.
			var flushes []int
			for at, s := range steps {
				if s.logs() && string(s.bytes(1)) == `{"Kind":"begin","Text":"close"}`+"\n" {
					break
				} else if s.endsFlush() {
					flushes = append(flushes, at)
				}
			}
			cut := flushes[len(flushes)-1-i%2]
			for _, s := range steps[:cut] {
				m.replay(s)
			}
			if i%4 >= 2 {
				steps[cut].result = -1
				m.replay(steps[cut])
				m.story = append(m.story, "the last flush failed")
			}

			before, left := m.disk.calls, 4
			for _, s := range m.live(plan{Workers: 1, Steps: 3}) {
				if s.endsFlush() && left > 0 {
					left--
					m.auditPowerCut(landsAfter(before))
				}
				m.replay(s)
			}
			m.auditPowerCut(nothingLands)
			m.retire()
		}
	})
}
