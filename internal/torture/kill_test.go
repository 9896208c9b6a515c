package torture

import (
	"bufio"
	"bytes"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// patience ends a child that hangs. No check comes near it.
const patience = 3 * time.Minute

// anyMoment is a kill that aims at no phase.
const anyMoment = ""

func TestKillsRepeatNoEffectAndLoseNoOutcome(t *testing.T) {
	inBothModes(t, func(t *testing.T, m mode) {
		rng := random(t)
		targets := []string{anyMoment, phaseOpen, phaseSweep, anyMoment, phaseClose}
		for range scale(1, 40) {
			v := &victim{t: t, rng: rng, mode: m, dir: newFolder(t), ledger: newLedger(), spans: map[string]time.Duration{}}
			v.kill(phaseOpen) // while the file is being created
			for i := range 3 * len(targets) {
				v.kill(targets[i%len(targets)])
			}
			require.NotZero(t, v.ledger.acknowledged)
			m.count("effects judged", v.ledger.effects)
			require.NoError(t, os.RemoveAll(v.dir))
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
	// spans is how long each phase last took, to aim kills inside it on any machine.
	spans map[string]time.Duration
	// interrupted means that the last kill left work running.
	interrupted bool
}

// kill starts the service, kills it in a phase if it can, and audits a copy of what is left.
func (v *victim) kill(target string) {
	t, l := v.t, v.ledger
	p := plan{Dir: v.dir, Mode: v.mode, Seed: v.rng.Uint64(), Keys: len(l.keys), Workers: 12, ChoreEvery: 12, Watch: true}
	if target == phaseClose {
		p.Steps = 30
	}
	cmd := exec.Command(os.Args[0])
	var stderr bytes.Buffer
	cmd.Env, cmd.Stderr = p.environment(), &stderr
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	kill := func() { _ = cmd.Process.Kill() }
	defer kill()
	watchdog := time.AfterFunc(patience, kill)

	clear(l.phases)
	began := map[string]time.Time{}
	// The kill waits for some effects, so that there is something to lose.
	armAt := l.effects + 1 + v.rng.IntN(40)
	armed := false
	for lines := bufio.NewScanner(stdout); lines.Scan(); {
		e, err := l.enter(lines.Bytes())
		require.NoError(t, err)
		switch e.Kind {
		case begin:
			began[e.Text] = time.Now()
		case end:
			v.spans[e.Text] = time.Since(began[e.Text])
		}
		ready := l.effects >= armAt || target == phaseOpen || target == phaseClose
		if !armed && ready && (target == anyMoment || e.Kind == begin && e.Text == target) {
			armed = true
			time.AfterFunc(time.Duration(v.rng.Int64N(int64(max(v.spans[target], time.Millisecond)))), kill)
		}
	}
	_ = cmd.Wait() // it was killed
	require.True(t, watchdog.Stop(), "the child hung")
	require.Empty(t, stderr.String())

	copied := t.TempDir()
	require.NoError(t, os.CopyFS(copied, os.DirFS(v.dir)))
	require.NoError(t, l.audit(copied, pick(v.rng, modes...)), "after a kill in %v", l.phases)
	require.NoError(t, os.RemoveAll(copied))

	if cmd.ProcessState.Success() {
		v.interrupted = false
		return
	}
	v.mode.count("kills", 1)
	for phase := range l.phases {
		if phase == phaseOpen && v.interrupted {
			phase = "open, recovering from a kill"
		}
		v.mode.count("kills during "+phase, 1)
	}
	if !l.phases[phaseOpen] {
		v.interrupted = !l.phases[phaseClose]
	}
}
