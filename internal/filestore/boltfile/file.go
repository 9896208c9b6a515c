// Package boltfile is a bbolt file without bbolt's traps. It knows nothing of
// records. On top of bbolt it holds to this:
//
//   - A file is created whole or not at all, and is checked before it is written.
//   - View shows only what is durable. bbolt alone shows a commit to readers
//     before its last flush has ended.
//   - After a failed flush nobody knows what the disk holds, so every later write
//     is refused until the file is opened again. A full disk leaves the last
//     commit standing, and writes work again once there is room.
//   - Room is held ahead of use, and a commit can be made to leave some to others.
//   - What a commit costs does not depend on how many pages are free.
//   - A file that was overwritten while it was open is neither read nor written again.
//   - A damaged page gives an error, where bbolt would panic or fault. Open looks
//     for the damage that bbolt would not survive, or would spread.
//   - Compact and Replace put a new file in the old one's place, and one of the two is
//     locked throughout.
package boltfile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/onceward/onceward/driver"
)

var (
	// ErrFailed means that a commit may or may not be on the disk.
	ErrFailed = errors.New("a write to the disk failed, so the store takes no more until it is opened again")
)

// stuckAfter is how long one write may take before Health reports it.
const stuckAfter = 30 * time.Second

// File is safe for concurrent use.
type File struct {
	// path is the name that was given, and target where its symbolic links lead.
	path, target string
	readOnly     bool
	// wreck is why the file is open for salvage alone, or nil.
	wreck error
	// current changes only while writer is held.
	current atomic.Pointer[volume]
	naming  sync.Mutex // held to change current

	writer       chan struct{} // held for the length of a write
	writingSince atomic.Pointer[time.Time]

	// promised is what Hold was last asked for. switching means that Compact has read it.
	promised  atomic.Int64
	switching atomic.Bool
	pacer     atomic.Pointer[pacer]

	// Resident is told of the values that are read and written.
	Resident ResidentSet

	mu      sync.Mutex
	flushed sync.Cond // signalled when durable or failure changes
	failure error
}

// Path returns the file's absolute name, with no symbolic link in it.
func (f *File) Path() string { return f.target }

// Peek runs fn in a read transaction that may not be durable yet. Before
// anything newer than the last flush is reported, fn must call AwaitDurable.
func (f *File) Peek(fn func(*bbolt.Tx) error) error {
	if f.wreck != nil {
		return f.wreck
	}
	for {
		v := f.current.Load()
		// A volume that closed before fn could start was replaced, if it is not current.
		if began, err := v.transact(false, fn); began || v == f.current.Load() {
			return err
		}
	}
}

// View runs fn in a read transaction that is durable. A panic in fn is taken for damage.
func (f *File) View(fn func(*bbolt.Tx) error) error {
	return f.Peek(func(tx *bbolt.Tx) error {
		if err := f.AwaitDurable(tx); err != nil {
			return err
		}
		return fn(tx)
	})
}

// AwaitDurable waits for the flush of the commit that a read transaction sees.
func (f *File) AwaitDurable(tx *bbolt.Tx) error {
	// All of a volume that has been replaced is durable.
	v, id := f.current.Load(), int64(tx.ID())
	if tx.DB() != v.db || id <= v.durable.Load() {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for id > v.durable.Load() {
		if f.failure != nil {
			return f.failure
		}
		f.flushed.Wait()
	}
	return nil
}

// Update runs fn in a write transaction, and commits it unless fn fails. Once
// that is durable it calls done, before the next writer starts. ctx bounds only
// the wait for other writers. A panic in fn is taken for damage.
func (f *File) Update(ctx context.Context, fn func(*bbolt.Tx) error, done func()) error {
	if f.wreck != nil {
		return f.wreck
	}
	if err := f.pacer.Load().wait(ctx); err != nil {
		return err
	}
	v, err := f.beginWrite(ctx)
	if err != nil {
		return err
	}
	defer f.endWrite()
	if err := v.anchor(); err != nil {
		return f.conclude(v, err)
	}

	// Reserve grows the file, and may limit this commit.
	v.db.AllocSize, v.db.MaxSize, v.nextLargest = 0, 0, v.largest.Load()
	v.move, v.full = nil, false
	committing := false
	_, err = v.transact(true, func(tx *bbolt.Tx) error {
		err := fn(tx)
		if err == nil {
			err = f.prepareCommit(v, tx)
		}
		if err != nil {
			v.undoMove()
		}
		committing = err == nil
		return err
	})
	if !committing {
		return err
	}
	if err = f.conclude(v, err); err == nil {
		done()
	}
	return err
}

// prepareCommit adds the file's own changes to a transaction, and checks that it is safe to commit.
func (f *File) prepareCommit(v *volume, tx *bbolt.Tx) error {
	if time.Since(*f.writingSince.Load()) > verifyAfter {
		if err := f.verify(v); err != nil {
			return err
		}
	}
	if err := stamp(tx); err != nil {
		return err
	}
	if err := v.fitFreeList(tx); err != nil {
		return err
	}
	return v.vetRewrites(tx.Cursor().Bucket())
}

func (f *File) beginWrite(ctx context.Context) (*volume, error) {
	if f.readOnly {
		return nil, driver.ErrReadOnly
	}
	select {
	case f.writer <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if err := f.Intact(); err != nil {
		<-f.writer
		return nil, err
	}
	f.writingSince.Store(new(time.Now()))
	return f.current.Load(), nil
}

func (f *File) endWrite() {
	f.writingSince.Store(nil)
	<-f.writer
}

// Sync flushes the file without writing to it.
func (f *File) Sync() error { return f.current.Load().db.Sync() }

// conclude publishes the result of a commit.
func (f *File) conclude(v *volume, err error) error {
	if err == nil {
		if err := v.noteCommit(); err != nil {
			return f.fail(err)
		}
	}
	var visible int64
	unseen := f.Peek(func(tx *bbolt.Tx) error {
		visible = int64(tx.ID())
		grew := tx.Size() - v.extent.Swap(tx.Size())
		v.held.Store(max(v.held.Load(), tx.Size()))
		// Only the commit just made says where the pages in use end. A large one gains nothing.
		justMade := err == nil && visible == v.durable.Load()+1
		if justMade && grew > 0 && grew <= smallGrowth {
			v.pave(tx.Size())
		}
		if justMade && v.pins.Load() > 0 {
			pageSize := v.opened.PageSize
			v.free.noteAllocated(uint64((tx.Size()-grew)/pageSize), uint64(tx.Size()/pageSize), uint64(visible))
		}
		return nil
	})
	f.mu.Lock()
	defer f.mu.Unlock()
	defer f.flushed.Broadcast()
	traceless := unseen == nil && visible == v.durable.Load()
	switch {
	case err == nil:
		v.durable.Add(1)
		v.largest.Store(v.nextLargest)
		v.keepMove()
		v.countUsed()
		return nil
	case traceless && errors.Is(err, driver.ErrDamaged):
		return err
	case traceless && noRoom(err):
		return fmt.Errorf("%w: %w; %s", driver.ErrFull, err, fullAdvice)
	case traceless && errors.Is(err, bolterrors.ErrMaxSizeReached):
		return fmt.Errorf("%w; %s", driver.ErrFull, fullAdvice)
	}
	f.failure = fmt.Errorf("%w: %w", ErrFailed, err)
	return f.failure
}

// fail refuses every write from now on.
func (f *File) fail(cause error) error {
	if errors.Is(cause, errOverwritten) {
		f.current.Load().overwritten.Store(true)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.failure = fmt.Errorf("%w: %w", ErrFailed, cause)
	f.flushed.Broadcast()
	return f.failure
}

var noRoomErrors = []error{syscall.ENOSPC, syscall.EDQUOT, syscall.EFBIG}

// IsNoRoom reports whether the system refused a call for lack of space, or for a quota or limit.
func IsNoRoom(err error) bool {
	return slices.ContainsFunc(noRoomErrors, func(errno error) bool { return errors.Is(err, errno) })
}

// noRoom reports whether writing or extending the file was refused for lack of
// space. The same errno from a flush does not count: the kernel may have
// dropped the pages. bbolt keeps only the text of an error from extending.
func noRoom(err error) bool {
	var write *fs.PathError
	writing := errors.As(err, &write) && write.Op == "write"
	extending := strings.HasPrefix(err.Error(), "file resize error")
	for _, errno := range noRoomErrors {
		if writing && errors.Is(err, errno) || extending && strings.HasSuffix(err.Error(), errno.Error()) {
			return true
		}
	}
	return false
}

// Failed returns the error that every write gets after a failed flush, or nil.
func (f *File) Failed() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.failure
}

// Health returns an error if writes are refused or stuck, or would not be
// found by the next Open.
func (f *File) Health() error {
	if f.readOnly {
		return driver.ErrReadOnly
	}
	if err := cmp.Or(f.wreck, f.Intact()); err != nil {
		return err
	}
	if err := f.Peek(func(*bbolt.Tx) error { return nil }); err != nil {
		return err
	}
	if since := f.writingSince.Load(); since != nil && time.Since(*since) > stuckAfter {
		return fmt.Errorf("one write has taken %s so far", time.Since(*since).Round(time.Second))
	}
	return f.named(f.path)
}

// Displaced returns an error if the next Open would not find this file. A name that
// cannot be looked up, as after a change of user, is no proof of that.
func (f *File) Displaced() error {
	if SurelyNames(f.path, f.current.Load().identity) {
		return nil
	}
	if err := f.named(f.path); errors.Is(err, errReplaced) {
		return err
	}
	return nil
}

// Named returns an error unless Path still names the file.
func (f *File) Named() error { return f.named(f.target) }

func (f *File) named(path string) error {
	// Replace renames under this lock, so the name and the volume agree.
	f.naming.Lock()
	defer f.naming.Unlock()
	return f.current.Load().named(path)
}

// Size returns the length of the file.
func (f *File) Size() (int64, error) {
	f.naming.Lock()
	defer f.naming.Unlock()
	handle := f.current.Load().handle
	info, err := handle.Stat()
	if err == nil {
		return info.Size(), nil
	}
	// On Windows, Stat does not say that a file is closed. Seek does on every system.
	if _, err := handle.Seek(0, io.SeekCurrent); errors.Is(err, fs.ErrClosed) {
		return 0, driver.ErrClosed
	}
	return 0, err
}

// Used returns the bytes in pages that hold data.
func (f *File) Used() int64 { return f.current.Load().used.Load() }

// PageSize returns the size of the file's pages, which a compaction may change.
func (f *File) PageSize() int64 { return f.current.Load().opened.PageSize }

// Close waits for open transactions, and releases the lock.
func (f *File) Close() error {
	f.writer <- struct{}{}
	defer func() { <-f.writer }()
	return f.current.Load().close()
}
