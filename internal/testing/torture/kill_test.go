package torture

import (
	"bufio"
	"bytes"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// patience ends a child that hangs. No check comes near it.
const patience = 2 * time.Minute

// anyMoment is a kill that aims at no phase.
const anyMoment = "load"

// Kills are aimed at each phase in turn, and go on until each has really been hit.
func TestKillsRepeatNoEffectAndLoseNoOutcome(t *testing.T) {
	inShares(t, 12, kills, func(t *testing.T, m mode, enough int) {
		rng := random(t)
		targets := []string{anyMoment, phaseRecover, phaseSweep, phaseOpen, phaseBackup, phaseClose, phaseCompact, phaseStep, phaseResume, phaseRekey}
		if m == journaled {
			targets = append(targets, phaseCheckpoint)
		}
		hits := map[string]int{}
		hit := func(phase string) bool { return hits[phase] > enough/25 }
		var v *victim
		for n := 0; ; n++ {
			aims := targets
			if hits[anyMoment] >= enough {
				aims = slices.DeleteFunc(slices.Clone(targets), hit)
			}
			if len(aims) == 0 {
				break
			}
			require.Less(t, n, 2*enough+500, "no kill lands in %v", aims)
			aim := aims[n%len(aims)]
			if n%17 == 0 {
				if v != nil {
					require.NoError(t, os.RemoveAll(v.dir))
				}
				v, aim = &victim{t: t, rng: rng, mode: m, dir: newFolder(t), ledger: newLedger(m)}, phaseOpen // while the file is created
			}
			v.ledger.encryptAt(n/17, n%17, 6)
			if aim == phaseRekey && !v.ledger.keyring.encrypts() {
				aim = phaseCompact
			}
			if killed, phases := v.kill(aim); killed {
				hits[anyMoment]++
				v.ledger.countCrash("kills", phases)
				for _, phase := range phases {
					hits[phase]++
				}
			}
		}
	})
}

func newFolder(t *testing.T) string {
	dir := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(dir, backupFolder), 0o700))
	return dir
}

// A victim is a service that is killed and started again on the same files.
type victim struct {
	t      *testing.T
	rng    *rand.Rand
	mode   mode
	dir    string
	ledger *ledger
}

// kill runs the service until it is killed, audits a copy of what is left, and
// returns the phases that the kill fell in.
func (v *victim) kill(aim string) (killed bool, phases []string) {
	t, l := v.t, v.ledger
	p := plan{
		Dir: v.dir, Mode: v.mode, Seed: v.rng.Uint64(), Keys: len(l.keys), Keyring: l.keyring, Workers: 12, ChoreEvery: 8, Watch: true,
		LoggedExpiry: v.rng.IntN(3) == 0,
		// A phase takes from microseconds to many milliseconds, depending on the disk.
		Kill: &ambush{Phase: aim, After: 10 + v.rng.IntN(scale(80, 40)), Delay: time.Duration(math.Pow(10, 3.5+3.5*v.rng.Float64()))},
	}
	switch aim {
	case phaseOpen, phaseRecover:
		p.Kill.After = 0
	case phaseClose:
		p.Steps = p.Kill.After
	case phaseCheckpoint:
		p.Kill.Phase = anyMoment
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	var stderr bytes.Buffer
	cmd.Env, cmd.Stderr = append(p.environment(), "GOGC=1000"), &stderr // a life is too short to need collections
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	watchdog := time.AfterFunc(patience, func() { _ = cmd.Process.Kill() })

	clear(l.phases)
	for lines := bufio.NewScanner(stdout); lines.Scan(); {
		require.NoError(t, l.enter(lines.Bytes()), "%+v", p)
	}
	_ = cmd.Wait() // it was killed
	require.True(t, watchdog.Stop(), "the child hung")
	require.Empty(t, stderr.String())

	copied := memoryFolder(t)
	require.NoError(t, os.CopyFS(copied, os.DirFS(v.dir)))
	phases = l.phasesOf(copied)
	require.NoError(t, l.audit(copied, pick(v.rng, modes...)), "after a kill in %v", phases)
	require.NoError(t, os.RemoveAll(copied))
	return !cmd.ProcessState.Success(), phases
}
