package boltfile

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime/debug"
	"slices"
	"sync/atomic"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/pages"
)

// volume is one inode, open and locked. Replace gives a File another.
type volume struct {
	db     *bbolt.DB
	handle *os.File
	// identity describes handle.
	identity fs.FileInfo
	// opened is the last commit as of opening, and doubt what the headers then left unclear.
	opened pages.Meta
	doubt  string

	durable atomic.Int64 // the last transaction that is on the disk
	lent    atomic.Int64 // the newest that beginRead has returned, which may not be there yet
	extent  atomic.Int64 // the end of the last page in use
	used    atomic.Int64 // the bytes in pages that hold data
	pins    atomic.Int64 // the Pins that have not been released
	// free is nil if the file is open for reading alone.
	free *freeList
	// wedged means that bbolt panicked while it held a lock of its own, so that any
	// further call of it would wait for ever.
	wedged atomic.Bool
	// overwritten means that the content is no longer this store's, and must not be read.
	overwritten atomic.Bool

	header       atomic.Pointer[header] // of the last commit
	held         atomic.Int64           // the end of the blocks that are known to be allocated
	largest      atomic.Int64           // the longest row of pages that a commit has written
	smallMapping bool

	// The rest belongs to the writer.
	parking
	nextLargest int64 // what largest will be if the commit under way succeeds
	grown       bool  // the file's length has changed since the last flush
	mapping     int64 // the address space that the file is known to be able to take
	anchored    bool
	lastPromise int64 // what Hold had been asked for at the last commit
	paved       int64 // the end of the zeros that pave wrote
}

// anchor makes the commit that the file was opened at durable, before the first write
// builds on it. The last process may have died before that commit's header was flushed.
// The disk then still has the commit before, whose pages the next write would reuse.
// The headers are written again because, if their flush failed, Linux holds them to be
// clean and no other flush would write them.
func (v *volume) anchor() error {
	if v.anchored {
		return nil
	}
	headers := make([]byte, 2*v.opened.PageSize)
	if _, err := v.handle.ReadAt(headers, 0); err != nil {
		return err
	}
	if _, err := v.handle.WriteAt(headers, 0); err != nil {
		return err
	}
	err := v.db.Sync()
	v.anchored = err == nil
	return err
}

var (
	errWedged   = driver.Damaged(driver.ID{}, "the file was damaged or cut short while it was open")
	errWentBack = driver.Damaged(driver.ID{}, "the file's newest header was lost while it was open")
)

// usable returns an error if no transaction may begin.
func (v *volume) usable() error {
	switch {
	case v.overwritten.Load():
		return errOverwritten
	case v.wedged.Load():
		return errWedged
	}
	return nil
}

// guard turns a panic or a memory fault in fn into ErrDamaged.
func guard(fn func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if p := recover(); p != nil {
			err = driver.Damaged(driver.ID{}, fmt.Sprintf("a page cannot be read (%v)", p))
		}
	}()
	if err = fn(); err == nil {
		return nil
	}
	if errors.Is(err, bolterrors.ErrDatabaseNotOpen) {
		return driver.ErrClosed
	}
	if slices.ContainsFunc(misfits, func(misfit error) bool { return errors.Is(err, misfit) }) {
		return driver.Damaged(driver.ID{}, fmt.Sprintf("a page holds an entry that cannot be right (%v)", err))
	}
	return err
}

// misfits are refusals that sound keys and values never get, but those read from a damaged page may.
var misfits = []error{
	bolterrors.ErrKeyRequired, bolterrors.ErrKeyTooLarge, bolterrors.ErrValueTooLarge, bolterrors.ErrIncompatibleValue,
	bolterrors.ErrBucketExists, bolterrors.ErrBucketNotFound,
}

// transact runs fn in a transaction, and reports whether that began.
func (v *volume) transact(writable bool, fn func(*bbolt.Tx) error) (began bool, err error) {
	if err := v.usable(); err != nil {
		return false, err
	}
	var (
		tx       *bbolt.Tx
		returned bool
	)
	oldest := v.durable.Load()
	run := func(t *bbolt.Tx) error {
		// bbolt falls back on the older header at any time, and says nothing.
		tx = t
		if int64(t.ID()) < oldest || writable && int64(t.ID()) == oldest {
			return errWentBack
		}
		return fn(t)
	}
	err = guard(func() (err error) {
		if writable {
			err = v.db.Update(run)
		} else {
			err = v.db.View(run)
		}
		returned = true
		return err
	})
	if !returned && (tx == nil || tx.DB() != nil) {
		v.wedged.Store(true)
	}
	return tx != nil, err
}

// beginRead is transact for a reader that ends with endRead.
func (v *volume) beginRead() (tx *bbolt.Tx, err error) {
	if err := v.usable(); err != nil {
		return nil, err
	}
	oldest, returned := v.durable.Load(), false
	err = guard(func() (err error) {
		tx, err = v.db.Begin(false)
		returned = true
		return err
	})
	if !returned {
		v.wedged.Store(true)
	}
	if err != nil {
		return nil, err
	}
	id := int64(tx.ID())
	if id < oldest {
		v.endRead(tx)
		return nil, errWentBack
	}
	for lent := v.lent.Load(); lent < id; lent = v.lent.Load() {
		v.lent.CompareAndSwap(lent, id)
	}
	return tx, nil
}

func (v *volume) endRead(tx *bbolt.Tx) {
	if !v.wedged.Load() {
		_ = tx.Rollback() // fails only if it has ended
	}
}

// named returns an error unless path still names the volume. The lock is on the
// inode, and compaction puts another in its place.
func (v *volume) named(path string) error {
	held, err := v.handle.Stat()
	if err != nil {
		return err
	}
	named, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(held, named) {
		return errReplaced
	}
	return err
}

// close waits for open transactions, and releases the lock.
func (v *volume) close() error {
	if v.wedged.Load() {
		return v.abandon()
	}
	return v.db.Close()
}

// abandon releases the lock without bbolt. Its mapping stays, and would keep the
// lock alive if the file were only closed.
func (v *volume) abandon() error {
	unlock(v.handle)
	if err := v.handle.Close(); !errors.Is(err, fs.ErrClosed) {
		return err
	}
	return nil
}
