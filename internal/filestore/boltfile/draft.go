package boltfile

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/pages"
)

const (
	// batchBytes bounds what a draft holds in memory. An entry weighs entryBytes more than its length,
	// and each page that is changed weighs its size.
	batchBytes = 4 << 20
	entryBytes = 128
	// yieldBytes take a few tenths of a millisecond to check and copy.
	yieldBytes = 32 << 10
)

// Draft is a database that is being filled, and that nobody else can see yet.
type Draft struct {
	tx      *bbolt.Tx
	pending int
	// flushes means that each batch is flushed. One flush of the whole would hold up those of other files.
	flushes bool
	// yield lets others have the core.
	yield func()
	// chosen has the buckets whose fill has been chosen for this batch.
	chosen map[*bbolt.Bucket]bool
}

// Tx returns the transaction to write in. Wrote may end it.
func (d *Draft) Tx() *bbolt.Tx { return d.tx }

// Wrote counts an entry of n bytes, and moves to a new transaction when there are enough.
func (d *Draft) Wrote(n int) error {
	// Writers that share a core with a copy would otherwise wait for its time slice to end, at each step of a write.
	if (d.pending+n+entryBytes)/yieldBytes > d.pending/yieldBytes {
		d.yield()
	}
	d.pending += n + entryBytes
	stats := d.tx.Stats()
	if int64(d.pending)+stats.GetNodeCount()*PageSize < batchBytes {
		return nil
	}
	return d.commit()
}

func (d *Draft) commit() error {
	db := d.tx.DB()
	if err := errors.Join(stamp(d.tx), d.tx.Commit()); err != nil {
		return err
	}
	if d.flushes {
		if err := db.Sync(); err != nil {
			return err
		}
	}
	tx, err := db.Begin(true)
	if err == nil {
		clear(d.chosen)
		d.tx, d.pending = tx, 0
	}
	return err
}

func (d *Draft) bucket(path pages.Path) *bbolt.Bucket {
	b := d.tx.Cursor().Bucket()
	for _, name := range path {
		b = b.Bucket(name)
	}
	return b
}

// Enter makes a bucket, if need be, within one that it has made.
func (d *Draft) Enter(path pages.Path, sequence uint64) error {
	name := path[len(path)-1]
	parent := d.bucket(path[:len(path)-1])
	if len(path) > 1 {
		d.chooseFill(parent, name)
	}
	b, err := parent.CreateBucketIfNotExists(name)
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
	b := d.bucket(path)
	d.chooseFill(b, key)
	if err := b.Put(key, bytes.Clone(value)); err != nil {
		return err
	}
	return d.Wrote(len(key) + len(value))
}

// chooseFill gives a bucket full pages if the first key that this batch adds comes at its end.
// Elsewhere the next entry would split them again.
func (d *Draft) chooseFill(b *bbolt.Bucket, key []byte) {
	if d.chosen[b] {
		return
	}
	d.chosen[b] = true
	// bbolt's Last never returns if this batch has emptied every page of the bucket.
	if next, _ := b.Cursor().Seek(key); next == nil {
		b.FillPercent = 1
	}
}

// Delete removes an entry.
func (d *Draft) Delete(path pages.Path, key []byte) error {
	if err := d.bucket(path).Delete(key); err != nil {
		return err
	}
	return d.Wrote(0)
}

// DeleteBucket removes a bucket and all within it.
func (d *Draft) DeleteBucket(path pages.Path) error {
	if err := d.bucket(path[:len(path)-1]).DeleteBucket(path[len(path)-1]); err != nil {
		return err
	}
	return d.Wrote(0)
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
	// Nothing counts until the flush below.
	db, err := bbolt.Open(file.Name(), 0o600, &bbolt.Options{PageSize: PageSize, NoSync: true, NoGrowSync: true})
	if err != nil {
		return err
	}
	d := &Draft{yield: runtime.Gosched, chosen: map[*bbolt.Bucket]bool{}}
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
