package torture

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// fallible are the calls that change the disk. Plain write is left out, because the
// Go runtime dies if its own fail; the tests of a full disk reach those.
var fallible = []string{"pwrite64", "fdatasync", "fsync", "ftruncate", "fallocate", "linkat", "renameat", "renameat2", "unlinkat"}

// faultsIn returns a fault for each step of a life that could fail, by call.
// strace counts each thread's calls by themselves.
func faultsIn(steps []step) (faults [][]string) {
	for _, name := range fallible {
		byThread, most := map[string]int{}, 0
		for _, s := range steps {
			if s.ends && s.name == name {
				byThread[s.thread]++
				most = max(most, byThread[s.thread])
			}
		}
		var some []string
		for n := 1; n <= most; n++ {
			some = append(some, fmt.Sprintf("%s:error=EIO:when=%d", name, n), fmt.Sprintf("%s:error=ENOSPC:when=%d", name, n))
		}
		if most > 0 {
			faults = append(faults, some)
		}
	}
	return faults
}

// suffer runs a life with faults, and audits a restart and some power cuts after them.
func (m *machine) suffer(p plan, faults ...string) (injected int) {
	if strings.Contains(strings.Join(faults, " "), "ENOSPC") {
		m.ledger.wasFull = true
	}
	p.Faulty, p.WasFull = true, m.ledger.wasFull
	steps := m.live(p, faults...)
	first := len(steps) - 1
	for i, s := range steps {
		if s.ends && s.injected {
			first = min(first, i)
			injected++
			m.mode.count("injected I/O errors in "+s.name, 1)
		}
	}
	for _, s := range steps[:first] {
		m.replay(s)
	}
	if injected > 0 {
		m.replayWithCuts(steps[first:], 2)
	} else {
		m.replay(steps[first])
	}
	m.verifyReplay()
	m.auditRestart()
	m.auditPowerCut(nothingLands)
	m.mode.count("injected I/O errors", injected)
	return injected
}

// One caller creates a store, uses it, does every chore and closes it. The long run
// fails each of its steps in turn, and the quick one a sample of each call.
func TestAFailureAtAnyStepLosesNothing(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode mode) {
		rng := random(t)
		p := plan{Seed: rng.Uint64(), Workers: 1, Steps: 10, ChoreEvery: 2}
		injected := 0
		for _, faults := range faultsIn(newMachine(t, rng, mode).live(p)) {
			if !long { // two of a call that is made often, and one of any other
				faults = []string{pick(rng, faults...), pick(rng, faults...)}[:min(1+len(faults)/40, 2)]
			}
			for _, fault := range slices.Compact(faults) {
				m := newMachine(t, rng, mode)
				injected += m.suffer(p, fault)
				m.retire()
			}
		}
		require.NotZero(t, injected)
	})
}

func TestFailuresUnderLoadLoseNothing(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode mode) {
		rng := random(t)
		injected := 0
		for range scale(1, 20) {
			m := newMachine(t, rng, mode)
			for life := range scale(2, 4) {
				injected += m.suffer(plan{Workers: 6, Steps: 50, ChoreEvery: 8, Watch: true, LoggedExpiry: life%2 == 1},
					fmt.Sprintf("fdatasync:error=EIO:when=%d+%d", 3+rng.IntN(12), 10+rng.IntN(30)),
					fmt.Sprintf("pwrite64:error=%s:when=%d+%d", pick(rng, "EIO", "ENOSPC", "ENOSPC"), 4+rng.IntN(30), 15+rng.IntN(60)))
				if rng.IntN(2) == 0 {
					m.cutPower(m.disk.randomFate(rng))
				}
			}
			m.retire()
		}
		require.NotZero(t, injected)
	})
}
