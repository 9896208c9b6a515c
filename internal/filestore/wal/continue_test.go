package wal

import (
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// crashed is a log on the disk, beside a file that takes no step of a checkpoint.
type crashed struct {
	*testing.T
	path    string
	binding layout.Binding
}

func crash(t *testing.T, image []byte, b layout.Binding) crashed {
	path := filepath.Join(t.TempDir(), "log")
	require.NoError(t, os.WriteFile(path, image, 0o600))
	return crashed{t, path, b}
}

func (c crashed) recover() *Recovery {
	r, err := Recover(c.path, c.binding, layout.Head{Revision: c.binding.Applied})
	require.NoError(c, err)
	return r
}

func (c crashed) resume(limits Limits) (j *Journal, continued bool) {
	base, r := sink{let: make(chan struct{})}, c.recover()
	j = New(base, r, Options{Path: c.path, Limits: limits, Logger: slog.New(slog.DiscardHandler)})
	c.Cleanup(func() {
		close(base.let)
		j.Abandon()
	})
	require.NoError(c, j.Resume(r))
	return j, j.Continue(r)
}

// appendNext adds the frame that a trail would.
func appendNext(j *Journal, size int) error {
	n := j.lastFrame() + 1
	row := driver.Row{ID: nthID(n), Revision: n, State: driver.Completed, Data: make([]byte, size)}
	j.Pace()
	return j.Append([]*layout.Change{{Row: row}}, nil, layout.Head{Revision: n})
}

var shortSteps = Limits{Memory: 1 << 30, Logged: 1 << 30, StepBytes: 1 << 20, StepKeys: 8}

func TestALogThatGoesOnAfterACrashOverwritesNothingThatTheFileLacks(t *testing.T) {
	t.Parallel()
	for name, harm := range map[string]func(l *trail, image []byte){
		"its last frame torn": func(l *trail, image []byte) { image[l.at[l.seq]+headerSize]++ },
		// Once it has been copied, the first is wiped out below.
		"its last frame never flushed": func(*trail, []byte) {},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := newTrail(t).fill(t, 12, 20_000)
			l.applied = 9
			l.fill(t, 4, 20_000) // these go round, so that free segments lie between those in use
			image := slices.Clone(l.disk.seen)
			harm(l, image)
			c := crash(t, image, l.binding())
			last := c.recover().Head.Revision

			for life := range 3 {
				j, continued := c.resume(shortSteps)
				require.True(t, continued)
				if life == 0 && last == l.seq {
					_, err := j.log.Load().device.WriteAt(zeros[:blockSize], int64(l.at[last]))
					require.NoError(t, err)
				}
				for range 8 {
					require.NoError(t, appendNext(j, 30_000))
					last++
				}
				r := c.recover()
				require.Equal(t, last, r.Head.Revision)
				require.Len(t, r.active.changes, int(last-l.applied))
				require.False(t, r.Torn)
			}
		})
	}
}

func TestOnlyALargeLogOfThisVersionGoesOn(t *testing.T) {
	t.Parallel()
	l := newTrail(t).fill(t, 3, 100)
	_, continued := crash(t, l.disk.seen, l.binding()).resume(DefaultLimits())
	assert.False(t, continued, "it is quickly moved")

	seal(append(bigEndian.AppendUint32(l.disk.seen[:len(magic)], 1), l.id[:]...))
	_, continued = crash(t, l.disk.seen, l.binding()).resume(shortSteps)
	assert.False(t, continued, "version 1 cannot hold edits")
}

func TestTheFirstWriteAfterACrashDoesNotWaitForTheCheckpoint(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		l := newTrail(t).fill(t, 30, 100)
		binding, limits := l.binding(), shortSteps
		binding.Applying, limits.Logged = 18, 20*blockSize
		j, continued := crash(t, l.disk.seen, binding).resume(limits)
		require.True(t, continued)
		j.mu.RLock()
		defer j.mu.RUnlock()
		assert.False(t, j.ahead())
	})
}

func TestATornFrameThatComesBackIsNotTakenForItsSuccessor(t *testing.T) {
	t.Parallel()
	l := newTrail(t).fill(t, 3, 100)
	flipped := l.at[3] + headerSize
	l.disk.seen[flipped] ^= 1
	c := crash(t, l.disk.seen, l.binding())
	j, continued := c.resume(shortSteps)
	require.True(t, continued)
	require.NoError(t, appendNext(j, 200))

	image, err := os.ReadFile(c.path)
	require.NoError(t, err)
	image[flipped] ^= 1
	_, err = l.replay(image)
	require.ErrorIs(t, err, driver.ErrDamaged)
	assert.ErrorContains(t, err, "two frames with the number 3")
}
