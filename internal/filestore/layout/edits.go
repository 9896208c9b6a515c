package layout

import (
	"errors"

	"github.com/google/btree"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/chain"
)

// ValuesBucket is the chain that holds the application's data. Package appdata says what is in it.
var ValuesBucket = []byte("values")

// Space is a part of the file that transactions write. Its number is stored in the log.
type Space uint8

// The outbox has the spaces from SpaceMessages on. SpaceHeader is the header bucket, and the others are chains.
const (
	SpaceValues Space = iota
	SpaceUnique
	SpaceAudit
	SpaceMessages
	SpaceLanes
	SpaceReady
	SpaceHeader
	Spaces
)

func (s Space) bucket() []byte {
	return [...][]byte{ValuesBucket, UniqueBucket, AuditBucket, MessagesBucket, LanesBucket, ReadyBucket, HeaderBucket}[s]
}

// Edit sets or deletes one entry of a space. It is never modified, and does no harm if it is applied again.
type Edit struct {
	Space   Space
	Deleted bool
	// Adds means that the key is known to have been absent. It is not stored.
	Adds    bool
	Key     string
	Payload []byte
}

// Size returns about how many bytes the edit takes in the file.
func (e *Edit) Size() int {
	const overhead = 24
	return overhead + len(e.Key) + len(e.Payload)
}

// Edits holds the last edit of each key, in order. A clone shares its memory, and either may then change.
type Edits = btree.BTreeG[*Edit]

// NewEdits returns an empty set.
func NewEdits() *Edits {
	const degree = 8 // small nodes are cheap to copy on a write
	return btree.NewG(degree, func(a, b *Edit) bool { return a.Space < b.Space || a.Space == b.Space && a.Key < b.Key })
}

// Merge makes e the last edit of its key in a run of edits, or leaves the key out if it is absent both
// before and after the run. It returns the edit that is replaced, or nil.
func Merge(run *Edits, e *Edit) (old *Edit) {
	old, _ = run.ReplaceOrInsert(e)
	switch {
	case old == nil:
	case old.Adds && e.Deleted:
		run.Delete(e)
	case old.Adds != e.Adds:
		merged := *e
		merged.Adds = old.Adds
		run.ReplaceOrInsert(&merged)
	}
	return old
}

// List returns a set's edits in order. The set may be nil.
func List(edits *Edits) []*Edit {
	if edits == nil {
		return nil
	}
	list := make([]*Edit, 0, edits.Len())
	edits.Ascend(func(e *Edit) bool {
		list = append(list, e)
		return true
	})
	return list
}

// valuesFill suits a chain in which some buckets grow at their ends and others at random places.
const valuesFill = 0.8

// ApplyEdits writes edits in their order. They may have been acknowledged, so a broken chain cannot refuse them.
func (t *Table) ApplyEdits(edits []*Edit) error {
	if len(edits) == 0 {
		return nil
	}
	if err := RaiseVersion(t.Tx); err != nil { // format 1 lacks some chains
		return err
	}
	t.Tx.Bucket(ValuesBucket).FillPercent = valuesFill
	t.Tx.Bucket(MessagesBucket).FillPercent = 1 // messages arrive in the order of their numbers
	t.Tx.Bucket(AuditBucket).FillPercent = 1    // and audit entries in that of their times
	var chains [SpaceHeader]chain.Chain
	for space := range SpaceHeader {
		chains[space] = t.chain(space.bucket()).Kept()
	}
	for i := 0; i < len(edits); {
		yield(i)
		var err error
		e, applied := edits[i], 1
		switch key := []byte(e.Key); {
		case e.Space == SpaceHeader:
			err = t.Tx.Bucket(HeaderBucket).Put(key, e.Payload)
		case e.Deleted:
			keys := leadingDeletions(edits[i:])
			applied, err = len(keys), forceDelete(chains[e.Space], keys)
		default:
			err = chains[e.Space].Force(key, e.Payload)
		}
		if err != nil {
			return err
		}
		i += applied
	}
	return nil
}

// leadingDeletions returns the keys of the deletions from one space with which edits start.
func leadingDeletions(edits []*Edit) (keys [][]byte) {
	for _, e := range edits {
		if !e.Deleted || e.Space != edits[0].Space {
			break
		}
		keys = append(keys, []byte(e.Key))
	}
	return keys
}

// forceDelete removes those of the keys that are there. If damage may hide one, it gets a
// payload that fails its checksum, so that the old one cannot come back.
func forceDelete(c chain.Chain, keys [][]byte) error {
	for i := 0; i < len(keys); {
		yield(i)
		deleted, err := c.DeleteRun(keys[i:])
		if errors.Is(err, chain.ErrBroken) {
			deleted, err = 1, spoil(c, keys[i])
		}
		if err != nil {
			return err
		}
		i += deleted
	}
	return nil
}

// spoil gives a key a payload that fails its checksum, unless it is certain to be absent.
func spoil(c chain.Chain, key []byte) error {
	if _, found, err := c.Get(key); found || err != nil {
		return c.Force(key, nil)
	}
	return nil
}

// CanApply reports whether the pages that ApplyEdits would rewrite for edits look sound in a read transaction.
func CanApply(tx *bbolt.Tx, edits []*Edit) bool {
	file := boltfile.Mapped(tx)
	var buckets [SpaceHeader]*bbolt.Bucket
	for _, e := range edits {
		if e.Space == SpaceHeader { // every commit rewrites it
			continue
		}
		if buckets[e.Space] == nil {
			buckets[e.Space] = tx.Bucket(e.Space.bucket())
		}
		b := buckets[e.Space]
		if b != nil && !file.Rewritable(uint64(b.Root()), chain.Stored([]byte(e.Key)), e.Deleted) {
			return false
		}
	}
	return true
}

// chainsOfFormat2 are those that format 1 lacks.
var chainsOfFormat2 = [][]byte{ValuesBucket, AuditBucket}

// createChainsOfFormat2 makes those that the file does not have.
func createChainsOfFormat2(tx *bbolt.Tx) error {
	for _, name := range chainsOfFormat2 {
		if tx.Bucket(name) != nil {
			continue
		}
		b, err := tx.CreateBucket(name)
		if err != nil {
			return err
		}
		if _, err := chain.Create(b, name); err != nil {
			return err
		}
	}
	return nil
}
