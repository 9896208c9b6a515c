package appdata

import (
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// entryWeight is what Migrate charges for an entry beside its bytes, which bounds the entries of a commit.
const entryWeight = 512

// Unmigrated reports whether the file has data where format 1 keeps it.
func Unmigrated(tx *bbolt.Tx) bool {
	old := tx.Bucket(layout.DataBucket)
	first, _ := old.Cursor().First()
	return first != nil || old.Sequence() != 0
}

// Migrate moves about so many bytes of format 1's data into the chain, and at least one entry. It deletes
// what it moves, so the file is whole after each commit, and the next one reuses the pages. A rekey
// encrypts the entries afterwards.
func Migrate(tx *bbolt.Tx, bytes int) (moved int, done bool, err error) {
	if err := layout.RaiseVersion(tx); err != nil {
		return 0, false, err
	}
	view := layout.NewView(tx)
	m := migration{left: bytes}
	done, err = m.move(tx.Bucket(layout.DataBucket), Root(view, driver.NoKeys{}, false))
	if err != nil {
		return 0, false, err
	}
	return m.moved, done, layout.Open(tx).ApplyEdits(view.Edits())
}

type migration struct {
	// left counts bytes, and moved entries.
	left, moved int
}

// move reports whether it has emptied from.
func (m *migration) move(from *bbolt.Bucket, to *Bucket) (emptied bool, err error) {
	if sequence := from.Sequence(); sequence != 0 {
		if err := to.SetSequence(sequence); err != nil {
			return false, err
		}
		if err := from.SetSequence(0); err != nil {
			return false, err
		}
	}
	cursor := from.Cursor()
	for key, value := cursor.First(); key != nil; key, value = cursor.First() {
		if m.left <= 0 {
			return false, nil
		}
		if value == nil {
			emptied, err = m.moveBucket(from, to, key)
			if !emptied {
				return false, err
			}
		} else if err = to.Put(key, value); err == nil {
			err = cursor.Delete()
		}
		if err != nil {
			return false, err
		}
		m.left -= entryWeight + len(key) + len(value)
		m.moved++
	}
	return true, nil
}

func (m *migration) moveBucket(from *bbolt.Bucket, to *Bucket, name []byte) (emptied bool, err error) {
	child, err := to.CreateBucket(name, true)
	if err != nil {
		return false, err
	}
	emptied, err = m.move(from.Bucket(name), child)
	if !emptied {
		return false, err
	}
	return true, boltfile.DeleteEmptied(from, name)
}
