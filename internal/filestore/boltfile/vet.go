package boltfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/pages"
)

// vetPages is how many pages Open reads. That is all of a file of 16 MiB, and the
// branch pages of about two million records.
const vetPages = 4096

// HeadBucket is where a file's user keeps what every commit changes, such as counts.
var HeadBucket = []byte("onceward")

// The sequence of these buckets is the number of the commit that wrote them, and so tells
// a stale page in the top tree, which would show an older file that is sound in itself.
// That tree may have several leaves, so one stamp is on its first and one beside the counts.
var stampBuckets = [][]byte{[]byte("commit"), HeadBucket}

func stamp(tx *bbolt.Tx) error {
	for _, name := range stampBuckets {
		b, err := tx.CreateBucketIfNotExists(name)
		if err == nil {
			err = b.SetSequence(uint64(tx.ID()))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// firstPage keeps the first write, and refuses the rest.
type firstPage []byte

func (p *firstPage) Write(b []byte) (int, error) {
	*p = bytes.Clone(b)
	return 0, io.ErrShortWrite
}

// metaOf returns a read transaction's header, which bbolt gives out only as the start of a copy.
func metaOf(tx *bbolt.Tx) pages.Meta {
	var page firstPage
	_, _ = tx.WriteTo(&page)
	meta, _ := pages.ParseMeta(page)
	return meta
}

// Pages returns the pages of a read transaction, for as long as it lasts. Replace
// must not run meanwhile.
func (f *File) Pages(tx *bbolt.Tx) pages.Snapshot {
	return pages.Snapshot{File: f.current.Load().handle, Meta: metaOf(tx)}
}

// Wreck returns the pages of a file that is open for salvage alone.
func (f *File) Wreck() (pages.Snapshot, bool) {
	v := f.current.Load()
	return pages.Snapshot{File: v.handle, Meta: v.opened}, f.wreck != nil
}

// Condemn leaves a file open for salvage alone. It comes before any write, and before the file is shared.
func (f *File) Condemn(why error) { f.wreck = why }

// Doubt says what was wrong with the file's headers or length when it was opened, if
// no commit has put that right since.
func (f *File) Doubt() string {
	if v := f.current.Load(); uint64(v.durable.Load()) <= v.opened.Commit {
		return v.doubt
	}
	return ""
}

// vet looks at a volume that nobody writes to. It returns wreck if bbolt must not be
// let loose on the pages, and err if there is nothing to salvage either.
func (v *volume) vet(verify func(*bbolt.Tx) error, whole bool) (wreck, err error) {
	info, err := v.handle.Stat()
	if err != nil {
		return nil, err
	}
	other := pages.ReadHeader(v.handle, v.opened.PageSize, (v.opened.Commit+1)%2)
	switch {
	case other.Flipped && other.Commit > v.opened.Commit:
		v.opened, v.doubt = other.Meta, "a bit of the file's newest header is wrong"
		wreck = damagedPages(v.doubt)
	case !other.Sound && !other.Flipped:
		v.doubt = "one of the file's two headers is unreadable; unless it is the older, or power was lost while it was written, the last commit is lost"
	}
	if err := checkSize(info.Size(), int64(v.opened.End)*v.opened.PageSize); err != nil {
		v.doubt, wreck = "the file is truncated", err
	}

	var stamped uint64
	look := pages.Visitor{Enter: readStamp(&stamped), Fault: func(f pages.Fault) error {
		if f.Unsafe {
			wreck = cmp.Or(wreck, damagedPages(f.What))
		}
		if f.Unsafe && f.InTree && len(f.Bucket) == 0 {
			return wreck // the list of buckets itself
		}
		return nil
	}}
	snapshot := pages.Snapshot{File: v.handle, Meta: v.opened, Expect: v.prefetch}
	if whole || snapshot.End <= vetPages {
		err = snapshot.Walk(look)
	} else {
		err = snapshot.Skim(vetPages, look)
		// Another bbolt program may have copied the list of parked pages to a file where they are in use.
		if err == nil && stamped != 0 && stamped != v.opened.Commit {
			err = snapshot.Walk(look)
		}
	}
	if err != nil {
		return nil, err
	}
	if _, err := v.transact(false, verify); err != nil {
		if wreck != nil && !errors.Is(err, driver.ErrNewerFile) {
			return nil, wreck
		}
		return nil, err
	}
	// A commit by another bbolt program leaves the stamp as it was, but none puts it back.
	if stamped != 0 && stamped != v.opened.Commit && other.Sound {
		var before uint64
		_ = pages.Snapshot{File: v.handle, Meta: other.Meta}.Skim(vetPages, pages.Visitor{Enter: readStamp(&before)})
		if stamped < before && before <= v.opened.Commit {
			return nil, fmt.Errorf("%w: the disk dropped a write, so the file shows commit %d in place of %d; restore a backup",
				driver.ErrDamaged, stamped, v.opened.Commit)
		}
	}
	return wreck, nil
}

// readStamp finds the older of the stamps.
func readStamp(into *uint64) func(pages.Path, uint64) error {
	return func(bucket pages.Path, sequence uint64) error {
		for _, name := range stampBuckets {
			if len(bucket) == 1 && bytes.Equal(bucket[0], name) && sequence != 0 {
				*into = min(cmp.Or(*into, sequence), sequence)
			}
		}
		return nil
	}
}

func damagedPages(what string) error { return driver.Damaged(driver.ID{}, what) }
