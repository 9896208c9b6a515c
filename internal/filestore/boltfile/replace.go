package boltfile

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/pages"
)

func canReplace() error {
	if runtime.GOOS == "windows" {
		return fmt.Errorf("an open file cannot be replaced on Windows; stop the service and put a backup in its place: %w", errors.ErrUnsupported)
	}
	return nil
}

// Replace fills a new database from the pages of this one, and puts it in its place.
// Writers wait meanwhile, and readers do not. Once the new one is in use it calls done,
// before the next writer starts. A crash leaves either database, whole.
func (f *File) Replace(ctx context.Context, fill func(from pages.Snapshot, to *Draft) error, done func()) error {
	if err := canReplace(); err != nil {
		return err
	}
	old, err := f.beginWrite(ctx)
	if err != nil {
		return err
	}
	defer f.endReplace(old)
	from, wrecked := f.Wreck()
	if !wrecked {
		// With no writer, the pages stay as they are after the transaction.
		err := f.Peek(func(tx *bbolt.Tx) error {
			from = f.Pages(tx)
			return nil
		})
		if err != nil {
			return err
		}
	}
	draft, err := f.buildSuccessor(func(d *Draft) error { return fill(from, d) })
	if err != nil {
		return err
	}
	defer draft.remove()
	return f.switchTo(draft, 0, done)
}

// endReplace lets writers go on, and only then closes a file that was replaced, which takes long if it is large.
func (f *File) endReplace(old *volume) {
	f.endWrite()
	if f.current.Load() != old {
		_ = old.close() // it has no name, and nothing left to flush
	}
}

// buildSuccessor is build for a file that is to take the place of this one.
func (f *File) buildSuccessor(fill func(*Draft) error) (*draftFile, error) {
	like, err := f.current.Load().handle.Stat()
	if err != nil {
		return nil, err
	}
	return build(f.target, like, fill)
}

// switchTo gives a draft room for so many bytes more, and then the file's name. The caller is the writer.
func (f *File) switchTo(draft *draftFile, room int64, done func()) error {
	// Whoever opens the name from now on must find it locked.
	next, err := lock(draft.name, false, 0)
	if err != nil {
		return err
	}
	next.anchored = true // build has flushed it
	if room > 0 {
		err = next.hold(next.extent.Load() + room + next.workingRoom(0))
	}
	if err == nil {
		err = f.adopt(draft.name, next)
	}
	if err != nil {
		return errors.Join(err, next.close())
	}
	done()
	if err := SyncFolder(f.target); err != nil {
		// A crash could bring the old file back, without whatever is written to the new one.
		return f.fail(err)
	}
	return nil
}

func (f *File) adopt(draft string, next *volume) error {
	f.naming.Lock()
	defer f.naming.Unlock()
	if err := f.current.Load().named(f.target); err != nil {
		return err // what has the name now is not ours to overwrite
	}
	if err := os.Rename(draft, f.target); err != nil {
		return err
	}
	f.current.Store(next)
	return nil
}
