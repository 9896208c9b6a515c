package wal

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// volatile is a device that knows what a power cut would leave of it.
type volatile struct {
	seen, durable []byte
	// dirty has the blocks that were written since the last flush.
	dirty   []int
	flushes int
	// flushing is called before a flush takes effect, and may fail it.
	flushing func() error
	// room, if not zero, is the offset at which writes are refused.
	room int
}

func (v *volatile) WriteAt(b []byte, offset int64) (n int, err error) {
	at := int(offset)
	if v.room != 0 && at+len(b) > v.room {
		b, err = b[:max(v.room-at, 0)], syscall.ENOSPC
	}
	if len(b) == 0 {
		return 0, err
	}
	v.seen = append(v.seen, make([]byte, max(at+len(b)-len(v.seen), 0))...)
	for block := at / blockSize; block*blockSize < at+len(b); block++ {
		v.dirty = append(v.dirty, block)
	}
	return copy(v.seen[at:], b), err
}

func (v *volatile) Flush() error {
	if v.flushing != nil {
		if err := v.flushing(); err != nil {
			return err
		}
	}
	v.durable, v.dirty = append(v.durable[:0], v.seen...), nil
	v.flushes++
	return nil
}

func (v *volatile) Close() error { return nil }

// cut returns what is left if each sector of a dirty block is old, new or garbage.
func (v *volatile) cut(r *rand.Rand) []byte {
	const sector = 512
	image := slices.Clone(v.durable)
	if r.IntN(2) == 0 {
		image = append(image, make([]byte, len(v.seen)-len(image))...)
	}
	spared := r.IntN(4) == 0
	for _, block := range v.dirty {
		for at := block * blockSize; at < min((block+1)*blockSize, len(image)); at += sector {
			switch n := r.IntN(8); {
			case spared || n > 1:
				copy(image[at:at+sector], v.seen[at:])
			case n == 1:
				copy(image[at:], bytes.Repeat([]byte{byte(r.Uint32())}, sector))
			}
		}
	}
	return image
}

// trail is a log in memory, in which frame n has one row, with revision n.
type trail struct {
	*log
	disk         *volatile
	seq, applied uint64
	at           map[uint64]int
}

func newTrail(tb testing.TB) *trail {
	path := filepath.Join(tb.TempDir(), "log")
	l, err := createLog(path, func(d Device) Device { return d })
	require.NoError(tb, err)
	require.NoError(tb, l.device.Close())
	start, err := os.ReadFile(path)
	require.NoError(tb, err)
	disk := &volatile{seen: start, durable: slices.Clone(start)}
	l.device = disk
	return &trail{log: l, disk: disk, at: map[uint64]int{}}
}

func nthID(n uint64) driver.ID { return driver.ID{Scope: "s", Key: fmt.Sprint(n)} }

func (t *trail) add(data []byte) error {
	n := t.seq + 1
	row := driver.Row{ID: nthID(n), Revision: n, State: driver.Completed, Since: -5, Due: driver.Never, Data: data}
	size, err := t.append(&frame{seq: n, head: layout.Head{Revision: n}, changes: []*layout.Change{{Row: row}}}, t.applied)
	if err == nil {
		t.seq, t.at[n] = n, int(t.end-size)
	}
	return err
}

func (t *trail) fill(tb testing.TB, frames, size int) *trail {
	for range frames {
		require.NoError(tb, t.add(bytes.Repeat([]byte{'x'}, size)))
	}
	return t
}

func (t *trail) binding() layout.Binding {
	return layout.Binding{ID: t.id, Needed: true, Applied: t.applied}
}

func (t *trail) replay(image []byte) (*Recovery, error) {
	return replayOf(image, t.binding(), t.applied)
}

func replayOf(image []byte, b layout.Binding, revision uint64) (*Recovery, error) {
	r := newRecovery(b, layout.Head{Revision: revision})
	return r, r.read("log", bytes.NewReader(image), int64(len(image)))
}

func TestAPowerCutLosesNoAcknowledgedFrame(t *testing.T) {
	t.Parallel()
	r := rand.New(rand.NewPCG(1, 2))
	l := newTrail(t)
	torn, whole := 0, 0
	l.disk.flushing = func() error {
		for range 3 {
			got, err := l.replay(l.disk.cut(r))
			require.NoError(t, err)
			require.Contains(t, []uint64{l.seq, l.seq + 1}, got.Head.Revision)
			require.Len(t, got.active.changes, int(got.Head.Revision-l.applied), "a frame of an earlier lap was replayed")
			if got.Torn {
				torn++
			} else if got.Head.Revision > l.seq {
				whole++
			}
		}
		return nil
	}
	for range 250 {
		l.fill(t, 1, 1<<r.IntN(18))
		if r.IntN(8) == 0 {
			l.applied += r.Uint64N(l.seq - l.applied + 1)
		}
	}
	assert.Positive(t, torn)
	assert.Positive(t, whole)
}

func TestSpaceIsReusedAndAFrameCostsOneFlush(t *testing.T) {
	t.Parallel()
	l := newTrail(t).fill(t, 64, 100)
	size, flushes := len(l.disk.seen), l.disk.flushes
	for range 20 {
		l.applied = l.seq
		l.fill(t, 20, 100)
	}
	assert.Len(t, l.disk.seen, size)
	assert.Equal(t, flushes+400, l.disk.flushes)
}

func TestALogKeepsToItsLimit(t *testing.T) {
	t.Parallel()
	_, err := newTrail(t).place(256<<20, 0)
	require.ErrorIs(t, err, ErrNoPlace)
}

func TestDamageIsAnErrorUnlessItIsInTheLastFrame(t *testing.T) {
	t.Parallel()
	l := newTrail(t).fill(t, 3, 5000)
	for seq := uint64(1); seq <= 3; seq++ {
		for _, offset := range []int{0, 20, 30, headerSize - 1, headerSize, 4500, 2*blockSize - 9, 2*blockSize - 1} {
			image := slices.Clone(l.disk.seen)
			image[l.at[seq]+offset] ^= 1
			got, err := l.replay(image)
			if seq < 3 {
				require.ErrorIs(t, err, driver.ErrDamaged, "frame %d, byte %d", seq, offset)
				require.ErrorContains(t, err, fmt.Sprintf("has lost frame %d of 3", seq))
				continue
			}
			require.NoError(t, err)
			assert.EqualValues(t, 2, got.Head.Revision)
		}
	}
}

func TestAStoredResponseCannotPassForAFrame(t *testing.T) {
	t.Parallel()
	other := newTrail(t).fill(t, 3, 100)
	l := newTrail(t).fill(t, 1, 100)
	image := slices.Clone(l.disk.seen)
	copy(image[other.at[2]:], other.disk.seen[other.at[2]:])
	got, err := l.replay(image)
	require.NoError(t, err)
	assert.EqualValues(t, 1, got.Head.Revision)
}

func TestALogThatDoesNotFitItsFileIsRefused(t *testing.T) {
	t.Parallel()
	l := newTrail(t).fill(t, 40, 100)
	newer := slices.Clone(l.disk.seen)
	seal(append(bigEndian.AppendUint32(newer[:len(magic)], version+1), l.id[:]...))
	for name, c := range map[string]struct {
		image    []byte
		binding  layout.Binding
		revision uint64
		want     error
		says     string
	}{
		"another file's":     {l.disk.seen, layout.Binding{ID: layout.LogID{1}, Needed: true}, 0, driver.ErrForeignFile, "put back the journal"},
		"beside a backup":    {l.disk.seen, layout.Binding{}, 0, driver.ErrForeignFile, "if you restored a backup"},
		"no journal at all":  {[]byte("notes"), layout.Binding{}, 0, driver.ErrForeignFile, "is no journal"},
		"emptied":            {nil, l.binding(), 0, driver.ErrDamaged, "no sound header"},
		"cut between frames": {l.disk.seen[:l.at[30]], l.binding(), 0, driver.ErrDamaged, "truncated"},
		"an older copy":      {l.disk.seen, layout.Binding{ID: l.id, Needed: true, Applied: 50}, 50, driver.ErrDamaged, "older than the file"},
		"behind a step":      {l.disk.seen, layout.Binding{ID: l.id, Needed: true, Applying: 41}, 0, driver.ErrDamaged, "older than the file"},
		"other revisions":    {l.disk.seen, l.binding(), 7, driver.ErrDamaged, "does not follow"},
		"a newer format":     {newer, l.binding(), 0, driver.ErrNewerFile, "upgrade"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := replayOf(c.image, c.binding, c.revision)
			require.ErrorIs(t, err, c.want)
			assert.ErrorContains(t, err, c.says)
		})
	}
}

func TestACheckpointGoesOnInABaseThatWasRepairedHalfway(t *testing.T) {
	t.Parallel()
	l := newTrail(t).fill(t, 5, 100)
	got, err := replayOf(l.disk.seen, layout.Binding{ID: l.id, Needed: true, Applying: 3}, 2)
	require.NoError(t, err)
	assert.Len(t, got.frozen.changes, 3)
	assert.EqualValues(t, 5, got.Head.Revision)
}

func TestAFrameThatFindsNoRoomLeavesNoTrace(t *testing.T) {
	t.Parallel()
	for name, size := range map[string]int{"while it is written": 3 * blockSize, "while the log grows": 3 * segmentSize} {
		t.Run(name, func(t *testing.T) {
			l := newTrail(t).fill(t, 2, 100)
			l.disk.room = l.at[2] + 2*blockSize
			require.ErrorIs(t, l.add(make([]byte, size)), ErrNoPlace)
			got, err := l.replay(l.disk.seen)
			require.NoError(t, err)
			assert.EqualValues(t, 2, got.Head.Revision)

			l.disk.room = 0
			got, err = l.fill(t, 2, 2*segmentSize).replay(l.disk.seen)
			require.NoError(t, err)
			assert.EqualValues(t, 4, got.Head.Revision)
		})
	}
}

func TestAnUnflushedLastFrameIsWrittenAgainBeforeItIsUsed(t *testing.T) {
	t.Parallel()
	l := newTrail(t).fill(t, 3, 100)
	path := filepath.Join(t.TempDir(), "log")
	require.NoError(t, os.WriteFile(path, l.disk.seen, 0o600))
	r, err := Recover(path, l.binding(), layout.Head{})
	require.NoError(t, err)
	require.NoError(t, r.secure(path))

	image, err := os.ReadFile(path)
	require.NoError(t, err)
	clear(image[l.at[3]:][:blockSize]) // the page that the kernel never wrote
	got, err := l.replay(image)
	require.NoError(t, err)
	assert.EqualValues(t, 3, got.Head.Revision)
}

// FuzzRead lays bytes over a sound log, and also gives them valid checksums as a next
// frame, which is how they get as far as the parser.
func FuzzRead(f *testing.F) {
	l := newTrail(f).fill(f, 3, 100)
	next := frame{head: layout.Head{Revision: 4}, changes: []*layout.Change{{Row: driver.Row{ID: nthID(4), State: driver.Running, Revision: 4}}}}
	f.Add(uint32(l.at[2]), next.encode(nil)[headerSize:])
	f.Add(uint32(blockSize), lengthBlock(1 << 62)[:12])
	f.Add(uint32(l.at[3]+headerSize), bytes.Repeat([]byte{0xff}, 30))
	f.Fuzz(func(t *testing.T, at uint32, data []byte) {
		overlaid := slices.Clone(l.disk.seen)
		copy(overlaid[int(at%uint32(len(overlaid))):], data)
		if got, err := l.replay(overlaid); err == nil {
			require.Len(t, got.active.changes, int(got.Head.Revision))
			for n := range got.Head.Revision {
				require.Equal(t, bytes.Repeat([]byte{'x'}, 100), got.find(nthID(n+1)).Data)
			}
		}

		h := header{at: int64(len(l.disk.seen)), seq: 4, length: int64(len(data))}
		extended := slices.Concat(l.disk.seen, finish(append(make([]byte, headerSize), data...), l.id, h))
		if got, err := l.replay(extended); err == nil {
			require.GreaterOrEqual(t, got.Head.Revision, uint64(3))
			require.NotEmpty(t, DefaultLimits().plan(got.active, false))
		} else {
			require.ErrorIs(t, err, driver.ErrDamaged)
		}
	})
}

func TestAFrameThatIsKnownToBeDurableIsNotWrittenAgain(t *testing.T) {
	t.Parallel()
	l := newTrail(t).fill(t, 3, 100)
	path := filepath.Join(t.TempDir(), "log")
	require.NoError(t, os.WriteFile(path, l.disk.seen, 0o600))
	r, err := Recover(path, l.binding(), layout.Head{})
	require.NoError(t, err)
	require.NoError(t, r.Require(path, 3))
	require.NoError(t, r.secure(path))

	image, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(l.disk.seen, image), "a power cut could tear it")
}
