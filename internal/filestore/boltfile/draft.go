package boltfile

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/pages"
)

const (
	// batchBytes bounds what a draft holds in memory. An entry weighs entryBytes more than its length.
	batchBytes = 4 << 20
	entryBytes = 128
)

// Draft is a database that is being filled, and that nobody else can see yet.
type Draft struct {
	tx      *bbolt.Tx
	pending int
}

// Tx returns the transaction to write in. Wrote may end it.
func (d *Draft) Tx() *bbolt.Tx { return d.tx }

// Wrote counts an entry of n bytes, and moves to a new transaction when there are enough.
func (d *Draft) Wrote(n int) error {
	d.pending += n + entryBytes
	if d.pending < batchBytes {
		return nil
	}
	return d.commit()
}

func (d *Draft) commit() error {
	db := d.tx.DB()
	if err := errors.Join(stamp(d.tx), d.tx.Commit()); err != nil {
		return err
	}
	tx, err := db.Begin(true)
	if err == nil {
		d.tx, d.pending = tx, 0
	}
	return err
}

func (d *Draft) bucket(path pages.Path) *bbolt.Bucket {
	b := d.tx.Cursor().Bucket()
	for _, name := range path {
		b = b.Bucket(name)
		b.FillPercent = 1 // entries come in order
	}
	return b
}

// Enter makes a bucket, if need be, within one that it has made.
func (d *Draft) Enter(path pages.Path, sequence uint64) error {
	name := path[len(path)-1]
	b, err := d.bucket(path[:len(path)-1]).CreateBucketIfNotExists(name)
	if err != nil {
		return err
	}
	if err := b.SetSequence(sequence); err != nil {
		return err
	}
	return d.Wrote(len(name) + 8*entryBytes)
}

// Put copies an entry into a bucket that Enter has made.
func (d *Draft) Put(path pages.Path, key, value []byte) error {
	if err := d.bucket(path).Put(key, bytes.Clone(value)); err != nil {
		return err
	}
	return d.Wrote(len(key) + len(value))
}

// build makes a whole, flushed database beside path. It has the mode and owner of like,
// or else mode 0600. The caller renames it or not, and then calls remove.
func build(path string, like fs.FileInfo, fill func(*Draft) error) (*draftFile, error) {
	draft, err := reserveDraft(path)
	if err != nil {
		return nil, err
	}
	if err := writeDraft(draft.name, like, fill); err != nil {
		draft.remove()
		return nil, err
	}
	return draft, nil
}

func writeDraft(name string, like fs.FileInfo, fill func(*Draft) error) (err error) {
	file, err := os.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	if like != nil {
		if err := copyAccess(file, like); err != nil {
			return fmt.Errorf("the new file cannot be given the old one's owner, group and mode; run this as its owner, and give it a group that the owner is in: %w", err)
		}
	}
	// Nothing counts until the one flush below.
	db, err := bbolt.Open(file.Name(), 0o600, &bbolt.Options{PageSize: PageSize, NoSync: true, NoGrowSync: true})
	if err != nil {
		return err
	}
	d := &Draft{}
	if d.tx, err = db.Begin(true); err == nil {
		err = guard(func() error { return d.fill(fill) })
		_ = d.tx.Rollback()
	}
	if err := errors.Join(err, db.Close()); err != nil {
		return err
	}
	return file.Sync()
}

func (d *Draft) fill(fill func(*Draft) error) error {
	if err := fill(d); err != nil {
		return err
	}
	if err := d.commit(); err != nil {
		return err
	}
	// If the newer header is ever lost, the older must not show half a database.
	return d.commit()
}

// Replace fills a new database from the pages of this one, and puts it in its place.
// Writers wait meanwhile, and readers do not. Once the new one is in use it calls done,
// before the next writer starts. A crash leaves either database, whole.
func (f *File) Replace(ctx context.Context, fill func(from pages.Snapshot, to *Draft) error, done func()) error {
	if runtime.GOOS == "windows" {
		return fmt.Errorf("an open file cannot be replaced on Windows; stop the service and put a backup in its place: %w", errors.ErrUnsupported)
	}
	old, err := f.beginWrite(ctx)
	if err != nil {
		return err
	}
	defer func() {
		f.endWrite()
		if f.current.Load() != old {
			_ = old.close() // it has no name, and nothing left to flush
		}
	}()
	from, wrecked := f.Wreck()
	if !wrecked {
		// With no writer, the pages stay as they are after the transaction.
		if err := f.Peek(func(tx *bbolt.Tx) error { from = f.Pages(tx); return nil }); err != nil {
			return err
		}
	}
	like, err := old.handle.Stat()
	if err != nil {
		return err
	}
	draft, err := build(f.target, like, func(d *Draft) error { return fill(from, d) })
	if err != nil {
		return err
	}
	defer draft.remove()
	// Whoever opens the name from now on must find it locked.
	next, err := lock(draft.name, false, 0)
	if err != nil {
		return err
	}
	if err := f.adopt(draft.name, next); err != nil {
		return errors.Join(err, next.close())
	}
	done()
	if err := SyncFolder(f.target); err != nil {
		// A crash could bring the old file back, without whatever is written to the new one.
		f.mu.Lock()
		defer f.mu.Unlock()
		f.failure = fmt.Errorf("%w: %w", ErrFailed, err)
		return f.failure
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
