// Package journal puts a log in front of a slower backend, the base. A write is
// acknowledged after one flush of the log, served from an overlay in memory, and
// moved into the base by a checkpoint in the background. The invariants:
//
//  1. One sequencer orders all writes. Under it a group is checked against the
//     overlay and the base, given revisions, written as a frame and flushed. Only
//     then does it enter the overlay, so whatever can be read is durable.
//  2. A row is what the overlay says, or else what the base says. A change leaves
//     the overlay only once it is durable in the base.
//  3. A frame shares no block with another, is begun only after the one before it
//     was flushed, and is overwritten only after the base has recorded it as applied.
//     So only the last frame can be torn: any other that is missing is damage.
//  4. Frame numbers only rise, and nothing is added to a log after a crash. So a
//     frame left from earlier use of the same space is never replayed.
//  5. A checkpoint is a run of small commits, each of which can be done again. The
//     first records which frames are being applied, and the last that they were.
//     In between, the base is wrong only about rows that those frames change, and
//     a replay starts the same checkpoint again, though it postpones no key.
//  6. Any other write of rows to the base holds the sequencer, and commits with or
//     after the whole overlay. So no frame is replayed over a later write.
//  7. The log is durable under its name before the base says that it needs it, and
//     is removed only after the base says that it does not. That name goes with the
//     base's own: once the base is moved away, what lies there is left alone.
//  8. After a failed flush of either file, every write is refused until the next
//     Open. Lack of room leaves no trace, and writes work again once there is some.
//  9. A frame is written only once the base holds room for it. Otherwise the log is
//     retired, which gives its space back, and the base decides which writes still fit.
//  10. The overlay is at most two generations of bounded size. While one is being
//     moved, the other may fill only as fast as that goes.
//
// Locks are taken in this order: sequencer, applying, mu.
package journal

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
	"time"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/commit"
	"github.com/onceward/onceward/internal/recent"
	"github.com/onceward/onceward/internal/storage"
)

// Base is the backend that a journal stands in front of.
type Base interface {
	storage.Backend
	Mark() clock.Mark
	// Head is as of the last durable commit.
	Head() Head
	// Failed returns an error once a flush has failed.
	Failed() error
	// Named returns an error if the base no longer lies beside the log's path.
	Named() error
	// Admits returns an error if work that starts now could not be protected by the base.
	Admits() error
	// Hold makes sure that the base has room for so many bytes of rows, and after them
	// for the outcomes of so many running rows. It returns boltfile.ErrFull if not.
	Hold(bytes, largestRow, running int64) error
	// Recent is told of each write to the overlay, and the base tells it of its own.
	// A checkpoint changes no row for a reader, and so tells it nothing.
	Recent() *recent.Cache
	// Locate returns the version of a row. Damage is an error, never an absent row.
	Locate(id storage.ID) (Version, error)
	// Apply and Bind each make one durable commit.
	Apply(*Step) error
	Bind(Binding) error

	// Order compares rows as a scan of the set does, and After returns the
	// Query.After that goes on from a row. A page's Next goes on from its last row.
	Order(storage.Set) func(a, b *storage.Row) int
	After(storage.Set, *storage.Row) []byte
	// Backlog is Census.Backlog, less the rows that are hidden.
	Backlog(hidden func(storage.ID) bool) (int64, error)
}

// Options says what to do with a log.
type Options struct {
	Path string
	// ReadOnly serves the replay from memory.
	ReadOnly bool
	// Log starts a new log once the replay is in the base. Without it, writes go
	// straight to the base.
	Log bool
	// Limits is Default if it is zero.
	Limits Limits
	Logger *slog.Logger
}

// Journal is a storage.Backend.
type Journal struct {
	base   Base
	recent *recent.Cache
	opts   Options
	limits Limits
	queue  commit.Queue[[]*storage.Swap]

	sequencer turn
	// These belong to the holder of sequencer.
	bound    Binding // its positions are not kept up
	attachAt time.Time
	group    group
	// log is nil while writes go straight to the base. Only that holder uses it to write.
	log          atomic.Pointer[log]
	writingSince atomic.Pointer[time.Time]

	applying turn // held for the length of a checkpoint
	wake     chan struct{}
	stop     context.CancelFunc
	loop     sync.WaitGroup

	mu sync.RWMutex
	overlay
	head    Head
	applied uint64
	// epoch rises at the start and at the end of each checkpoint.
	epoch uint64
	// hurried counts those who wait for the overlay to be empty.
	hurried int
	// stall is why the last checkpoint did not finish.
	stall error
	// failure is why writes are refused for good.
	failure error
	closed  bool
	// moved is signalled when a writer that is held back should look again.
	moved sync.Cond
}

// turn is a lock that can be waited for under a context.
type turn chan struct{}

func (t turn) take(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case t <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (t turn) wait()    { t <- struct{}{} }
func (t turn) release() { <-t }

// Open takes over base, and moves the replay into it. On a full disk it opens all
// the same, and does that once there is room. After an error, base is still open.
func Open(base Base, r *Replay, opts Options) (*Journal, error) {
	j := &Journal{
		base: base, recent: base.Recent(), opts: opts, limits: cmp.Or(opts.Limits, Default),
		sequencer: make(turn, 1), applying: make(turn, 1), wake: make(chan struct{}, 1),
		bound: r.binding, overlay: r.overlay, head: r.Head, applied: r.binding.Applied,
		group: group{latest: map[storage.ID]*Change{}},
	}
	j.moved.L = j.mu.RLocker()
	j.queue.Flush, j.queue.MaxWeight = j.flush, maxGroupBytes
	if r.Torn {
		opts.Logger.Warn("onceward: the journal's last write is not whole, as after a power cut, and was dropped", "path", opts.Path)
	}
	ctx, stop := context.WithCancel(context.Background())
	j.stop = stop
	if opts.ReadOnly {
		j.failure = storage.ErrReadOnly
		return j, nil
	}
	if err := r.secure(opts.Path); err != nil {
		return nil, err
	}
	if err := j.renew(); err != nil && !errors.Is(err, boltfile.ErrFull) {
		return nil, err
	}
	j.loop.Go(func() { j.run(ctx) })
	return j, nil
}

// renew retires the old log, and starts a new one if one is wanted. The caller
// holds sequencer, and there is no log to write to.
func (j *Journal) renew() error {
	if err := j.retire(); err != nil || !j.opts.Log {
		return err
	}
	if err := j.base.Named(); err != nil {
		return err
	}
	j.mu.RLock()
	running := j.head.Rows[storage.Running]
	j.mu.RUnlock()
	if err := j.base.Hold(spareForLog, 0, running); err != nil {
		return err
	}
	l, err := createLog(j.opts.Path)
	if err != nil {
		return fmt.Errorf("creating the journal: %w", err)
	}
	bound := Binding{ID: l.id, Needed: true}
	if err := j.base.Bind(bound); err != nil {
		return errors.Join(err, l.device.Close()) // the base may need it all the same
	}
	j.bound = bound
	j.log.Store(l)
	j.mu.Lock()
	defer j.mu.Unlock()
	j.active, j.applied = newGeneration(0, 0), 0
	return nil
}

func (j *Journal) closeLog() error {
	if l := j.log.Swap(nil); l != nil {
		return l.device.Close()
	}
	return nil
}

// retire makes the base self-contained, and removes the log. The caller holds sequencer.
func (j *Journal) retire() error {
	if err := j.checkpoint(context.Background()); err != nil {
		return err
	}
	if j.bound.Needed {
		if err := j.base.Bind(Binding{ID: j.bound.ID}); err != nil {
			return err
		}
		j.bound.Needed = false
	}
	if j.base.Named() != nil {
		return nil //nolint:nilerr // another store may have its log there now
	}
	for _, path := range []string{j.opts.Path, j.opts.Path + draftSuffix} {
		// In a folder that cannot be written, even what is not there cannot be removed.
		if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err := os.Remove(path); err != nil {
			return err
		}
		// It must not come back beside a file that was replaced since.
		if err := boltfile.SyncFolder(path); err != nil {
			return err
		}
	}
	return nil
}

// Now returns the base's time.
func (j *Journal) Now() storage.Time { return j.base.Now() }

// Epoch returns the base's epoch.
func (j *Journal) Epoch() time.Time { return j.base.Epoch() }

// Revision returns the last revision that was given out.
func (j *Journal) Revision() uint64 {
	j.mu.RLock()
	defer j.mu.RUnlock()
	return j.head.Revision
}

// Pending returns about how many bytes the overlay will add to the base.
func (j *Journal) Pending() int64 {
	j.mu.RLock()
	defer j.mu.RUnlock()
	if j.frozen == nil {
		return j.active.stored
	}
	return j.active.stored + j.frozen.stored
}

// refusal returns why no write is taken until the next Open, if that is so.
func (j *Journal) refusal() error {
	j.mu.RLock()
	defer j.mu.RUnlock()
	if j.failure != nil {
		return j.failure
	}
	return j.base.Failed()
}

func (j *Journal) refuse(err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.failure = err
	j.moved.Broadcast()
}

// stuckAfter is how long one write may take before Health reports it.
const stuckAfter = 30 * time.Second

// Displaced returns an error if the next Open would not find the log. A name that cannot
// be looked up, as after a change of user, is no proof of that.
func (j *Journal) Displaced() error {
	l := j.log.Load()
	if l == nil {
		return nil
	}
	info, err := os.Stat(j.opts.Path)
	gone := errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(info, l.info)
	if !gone || j.log.Load() != l { // it may have been retired meanwhile
		return nil
	}
	return fmt.Errorf("the journal %q was replaced or removed; shut down cleanly, which loses nothing, and start again", j.opts.Path)
}

// Health also returns an error if what is written would not be found by the next Open.
func (j *Journal) Health(ctx context.Context) error {
	if err := j.refusal(); err != nil {
		return err
	}
	if since := j.writingSince.Load(); since != nil && time.Since(*since) > stuckAfter {
		return fmt.Errorf("one write has taken %s so far", time.Since(*since).Round(time.Second))
	}
	if err := j.Displaced(); err != nil {
		return err
	}
	if err := j.unstall(ctx); err != nil {
		return err
	}
	return j.base.Health(ctx)
}

// Close leaves the base self-contained, or says why it could not.
func (j *Journal) Close() error {
	j.stop()
	j.loop.Wait()
	j.sequencer.wait()
	defer j.sequencer.release()
	if errors.Is(j.refusal(), storage.ErrClosed) {
		return nil
	}
	err := j.closeLog()
	if !j.opts.ReadOnly {
		if left := j.retire(); left != nil {
			err = errors.Join(err, fmt.Errorf("the journal %q must stay with its file, and the next Open replays it: %w", j.opts.Path, left))
		}
	}
	j.refuse(storage.ErrClosed)
	j.mu.Lock()
	j.closed = true
	j.mu.Unlock()
	return errors.Join(err, j.base.Close())
}
