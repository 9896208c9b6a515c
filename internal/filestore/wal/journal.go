// Package wal is the journal: a write-ahead log beside the bbolt file. The committer appends a
// group of changes with one flush. They are then served from an overlay in memory, until a
// checkpoint in the background moves them into the file. The invariants:
//
//  1. A group enters the overlay only after its frame is flushed, so whatever can be read is durable.
//  2. A row is what the overlay says, or else what the file says. A change leaves the overlay
//     only once it is durable in the file.
//  3. A frame shares no block with another, is begun only after the one before it was flushed,
//     and is overwritten only after the file has recorded it as applied. So only the last frame
//     can be torn: any other that is missing is damage.
//  4. Frame numbers only rise, so a frame left from earlier use of the same space is never
//     replayed. The one number that is given again is that of a frame which is not whole.
//  5. A checkpoint is a run of small commits, each of which can be done again. The first
//     records which frames are being applied, and the last that they were. In between, the file
//     is wrong only about rows that those frames change, and recovery starts the same
//     checkpoint again, though without the pending index.
//  6. The log is durable under its name before the file says that it needs it, and is removed
//     only after the file says that it does not. Once the file is moved away, what lies at the
//     log's name is left alone.
//  7. After a failed flush of either file, every write is refused until the next Open. Lack
//     of room leaves no trace, and writes work again once there is some.
//  8. The overlay is at most two generations of bounded size. While one is being moved, the
//     other may fill only as fast as that goes.
//
// Only the holder of the committer's lock calls Start, Continue, Append, Retire and Close. The
// locks here come after that one, in this order: applying, mu.
package wal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/ctxmutex"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/layout"
)

const (
	// MaxFrameBytes bounds the rows in a frame, unless it holds one larger row.
	MaxFrameBytes = 1 << 20
	// MaxRowBytes is the largest row that goes through the log. It is above the store's
	// default limit on a response.
	MaxRowBytes = 12 << 20
	// FirstSize is the size of a new log.
	FirstSize = firstLength
)

// File is the bbolt file as its journal sees it.
type File interface {
	Get(ctx context.Context, id driver.ID) (driver.Row, error)
	Scan(ctx context.Context, q driver.Query) (driver.Page, error)
	// Backlog counts the rows that are due, apart from those that hidden picks.
	Backlog(now driver.Time, hidden func(driver.ID) bool) (int64, error)
	// Apply and Bind each make one durable commit.
	Apply(*layout.Step) error
	Bind(layout.Binding) error
	// Failed returns an error once a flush has failed.
	Failed() error
	// Named returns an error if the file no longer lies beside the log's path.
	Named() error
}

// Options says where a log is and how it behaves.
type Options struct {
	Path   string
	Logger *slog.Logger
	// Limits is DefaultLimits if it is zero.
	Limits Limits
	// WrapDevice, if set, stands between the journal and each log that it starts. Tests inject faults there.
	WrapDevice func(Device) Device
}

// Journal is safe for concurrent use, as the package comment says. Without a log it has an
// overlay all the same, which is empty or holds what was recovered.
type Journal struct {
	file   File
	opts   Options
	limits Limits

	// binding is the log that the file needs. Its frame numbers are not kept up.
	binding layout.Binding
	// retired means that there is no log on the disk.
	retired bool
	// leftBehind is why Retire could not remove a log, or nil.
	leftBehind atomic.Pointer[error]
	log        atomic.Pointer[log]

	applying ctxmutex.Mutex // held for the length of a checkpoint
	wake     chan struct{}
	// wanted asks for a checkpoint, however little the overlay holds.
	wanted atomic.Bool
	// stop ends the checkpoints in the background. It is nil until Resume.
	stop context.CancelFunc
	loop sync.WaitGroup

	mu sync.RWMutex
	overlay
	applied uint64
	// epoch rises at the start and at the end of each checkpoint.
	epoch uint64
	// hurried counts those who wait for the overlay to be empty.
	hurried int
	// stall is why the last checkpoint did not finish.
	stall error
	// failure is why writes are refused for good.
	failure error
	// moved is signalled when a writer that is held back should look again.
	moved sync.Cond
}

// New returns a journal that serves what was recovered, which may be nil. It touches no file until Resume.
func New(file File, r *Recovery, opts Options) *Journal {
	if r == nil {
		r = newRecovery(layout.Binding{}, layout.Head{})
	}
	if r.Torn {
		opts.Logger.Warn("onceward: the journal's last write is not whole, as after a power cut, and was dropped", "path", opts.Path)
	}
	if opts.WrapDevice == nil {
		opts.WrapDevice = func(d Device) Device { return d }
	}
	j := &Journal{
		file: file, opts: opts, limits: cmp.Or(opts.Limits, DefaultLimits()),
		applying: ctxmutex.New(), wake: make(chan struct{}, 1),
		binding: r.binding, overlay: r.overlay, applied: r.binding.Applied,
	}
	j.moved.L = j.mu.RLocker()
	return j
}

// Resume makes what New was given durable, and starts the checkpoints in the background.
func (j *Journal) Resume(r *Recovery) error {
	if err := r.secure(j.opts.Path); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	j.stop = stop
	j.loop.Go(func() { j.run(ctx) })
	return nil
}

// Start begins a new log. The old one must have been retired.
func (j *Journal) Start() error {
	if err := j.file.Named(); err != nil {
		return err
	}
	j.retired = false
	l, err := createLog(j.opts.Path, j.opts.WrapDevice)
	if err != nil {
		return fmt.Errorf("creating the journal: %w", err)
	}
	binding := layout.Binding{ID: l.id, Needed: true}
	if err := j.file.Bind(binding); err != nil {
		return errors.Join(err, l.device.Close()) // the file may need it all the same
	}
	j.binding = binding
	j.log.Store(l)
	j.mu.Lock()
	defer j.mu.Unlock()
	j.active, j.applied = newGeneration(0, 0), 0
	return nil
}

// Continue goes on with the log that Resume was given, if moving it into the file would take
// long, and reports whether it does. A checkpoint moves it in the background.
func (j *Journal) Continue(r *Recovery) bool {
	if j.small() || r.version != version {
		return false
	}
	l, err := r.reopenLog(j.opts.Path, j.opts.WrapDevice)
	if err != nil {
		return false // it can still be retired
	}
	j.log.Store(l)
	j.mu.Lock()
	j.active.recovered = j.limits.sizeLoad(j.active)
	j.mu.Unlock()
	j.WantCheckpoint()
	return true
}

// Logging reports whether there is a log to append to.
func (j *Journal) Logging() bool { return j.log.Load() != nil }

// Append makes changes and edits durable, and then visible. head is what follows from them. After
// ErrNoPlace nothing was written, and after any other error the journal has failed.
func (j *Journal) Append(changes []*layout.Change, edits []*layout.Edit, head layout.Head) error {
	j.mu.RLock()
	f := frame{seq: j.active.seq + 1, head: head, changes: changes, edits: edits}
	applied := j.applied
	j.mu.RUnlock()

	size, err := j.log.Load().append(&f, applied)
	if errors.Is(err, ErrNoPlace) {
		return err
	}
	if err != nil {
		err = fmt.Errorf("%w: the journal: %w", boltfile.ErrFailed, err)
		j.fail(err)
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.add(&f, size)
	if j.limits.load(j.active) >= startAt {
		j.wakeCheckpointer()
	}
	return nil
}

// Retire moves the overlay into the file, which then needs no log, and removes the log.
func (j *Journal) Retire(ctx context.Context) error {
	if j.retired || j.stop == nil { // before Resume, the log is not this journal's to remove
		return nil
	}
	if err := j.Checkpoint(ctx); err != nil {
		return err
	}
	if err := j.closeLog(); err != nil {
		return err
	}
	if j.binding.Needed {
		if err := j.file.Bind(layout.Binding{ID: j.binding.ID}); err != nil {
			return err
		}
		j.binding.Needed = false
	}
	if j.file.Named() != nil {
		return nil //nolint:nilerr // another store may have its log there now
	}
	j.leftBehind.Store(nil)
	for _, path := range []string{j.opts.Path, j.opts.Path + draftSuffix} {
		// In a folder that cannot be written, even what is not there cannot be removed.
		if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
			continue
		}
		err := os.Remove(path)
		if Forbidden(err) {
			j.leftBehind.Store(&err)
			continue // the file knows that it has applied this log
		}
		if err != nil {
			return err
		}
		// It must not come back beside a file that was replaced since.
		if err := boltfile.SyncFolder(path); err != nil {
			return err
		}
	}
	j.retired = true
	return nil
}

// LeftBehind returns an error if a retired log is still on the disk, because removing it was forbidden.
func (j *Journal) LeftBehind() error {
	if cause := j.leftBehind.Load(); cause != nil {
		return fmt.Errorf("%w; make the folder writable, and open the store again", *cause)
	}
	return nil
}

func (j *Journal) closeLog() error {
	if l := j.log.Swap(nil); l != nil {
		return l.device.Close()
	}
	return nil
}

// Pending returns about how many bytes the overlay has yet to add to the file.
func (j *Journal) Pending() int64 {
	j.mu.RLock()
	defer j.mu.RUnlock()
	bytes := j.active.stored
	if g := j.frozen; g != nil {
		// The steps that add rows come before those that index them, so this errs on the high side.
		steps := int64(max(len(g.steps), 1))
		bytes += g.stored * (steps - int64(g.done)) / steps
	}
	return bytes
}

// Failed returns why no write is taken until the next Open, or nil.
func (j *Journal) Failed() error {
	j.mu.RLock()
	defer j.mu.RUnlock()
	if j.failure != nil {
		return j.failure
	}
	return j.file.Failed()
}

func (j *Journal) fail(err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.failure = err
	j.moved.Broadcast()
}

// Displaced returns an error if the next Open would not find the log. A name that cannot
// be looked up, as after a change of user, is no proof of that.
func (j *Journal) Displaced() error {
	l := j.log.Load()
	if l == nil || boltfile.SurelyNames(j.opts.Path, l.info) {
		return nil
	}
	info, err := os.Stat(j.opts.Path)
	gone := errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(info, l.info)
	if !gone || j.log.Load() != l { // it may have been retired meanwhile
		return nil
	}
	return fmt.Errorf("the journal %q was replaced or removed; shut down cleanly, which loses nothing, and start again", j.opts.Path)
}

// Close leaves the file in no need of a log, or says why it could not.
func (j *Journal) Close() error {
	j.stopCheckpointer()
	defer j.Abandon()
	if err := j.Retire(context.Background()); err != nil {
		return fmt.Errorf("the journal %q must stay with its file, and the next Open replays it: %w", j.opts.Path, err)
	}
	return nil
}

// Abandon is Close that leaves the log as it is.
func (j *Journal) Abandon() {
	j.stopCheckpointer()
	_ = j.closeLog() // every frame is flushed
	j.fail(driver.ErrClosed)
}

func (j *Journal) stopCheckpointer() {
	if j.stop != nil {
		j.stop()
		j.loop.Wait()
	}
}
