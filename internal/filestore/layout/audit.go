package layout

import (
	"bytes"
	"encoding/binary"
	"iter"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/chain"
)

// AuditBucket is the chain that holds the audit trail.
var AuditBucket = []byte("audit")

// auditHeadSize is the size of an entry's store time and count.
const auditHeadSize = 8 + 8

// AuditEdit returns the edit that stores an entry, or that replaces it.
func AuditEdit(e *driver.AuditEntry) *Edit {
	head := binary.BigEndian.AppendUint64(NumberKey(uint64(e.Since)), uint64(e.Count))
	return &Edit{Space: SpaceAudit, Key: string(e.ID[:]), Payload: sealed(e.ID[:], head, e.Data())}
}

// PutAudit stores an entry straight in the file, and returns its size.
func PutAudit(tx *bbolt.Tx, e *driver.AuditEntry) (size int, err error) {
	edit := AuditEdit(e)
	return edit.Size(), Open(tx).ApplyEdits([]*Edit{edit})
}

// UnpackAudit reads an entry of audit/. One that is not sound has its Damage set.
func UnpackAudit(key, payload []byte) driver.AuditEntry {
	var e driver.AuditEntry
	copy(e.ID[:], key)
	b, ok := Unseal(key, payload)
	if !ok || len(key) != len(e.ID) || len(b) < auditHeadSize || !e.SetData(b[auditHeadSize:]) {
		return driver.AuditEntry{ID: e.ID, Damage: driver.Damaged(driver.ID{}, driver.DamagedAuditEntry(e.ID).What)}
	}
	e.Since, e.Count = driver.Time(binary.BigEndian.Uint64(b)), int64(binary.BigEndian.Uint64(b[8:]))
	return e
}

// Audit yields the entries that a query asks for, and a damaged one for each gap in the chain.
func (v *View) Audit(q driver.AuditQuery) iter.Seq[driver.AuditEntry] {
	return func(yield func(driver.AuditEntry) bool) {
		trail, err := v.chain(SpaceAudit)
		if err != nil {
			yield(driver.AuditEntry{Damage: AsDamage(err, "the audit trail")})
		}
		if trail == nil {
			return
		}
		before := q.Before
		if before == (driver.AuditID{}) {
			before = driver.AuditID(bytes.Repeat([]byte{0xff}, len(before)))
		}
		walk := viewed{v, SpaceAudit}.From(append(q.After[:], 0))
		if q.NewestFirst {
			walk = v.downFrom(SpaceAudit, trail, before[:])
		}
		for step := range walk {
			if step.Gap && !yield(driver.AuditEntry{Damage: AsDamage(chain.ErrBroken, "the audit trail")}) {
				return
			}
			if len(step.Key) == 0 {
				return
			}
			e := UnpackAudit(step.Key, step.Payload)
			early, late := e.ID.Compare(q.After) <= 0, e.ID.Compare(before) >= 0
			switch {
			case e.Damage != nil && step.Gap, !early && !late: // a damaged key may have any value
				if !yield(e) {
					return
				}
			case early == q.NewestFirst:
				return
			}
		}
	}
}

// downFrom walks the entries before key, the last first, and then the start of the chain. It
// ends sooner if damage would lead it round in a circle.
func (v *View) downFrom(space Space, c *chain.Chain, key []byte) iter.Seq[chain.Entry] {
	return func(yield func(chain.Entry) bool) {
		for key, gap := key, false; ; {
			prev := c.Below(key)
			gap = gap || prev.Gap
			if bytes.Compare(prev.Key, key) >= 0 {
				yield(chain.Entry{Gap: true})
				return
			}
			if edit := v.editBelow(space, string(key)); edit != nil && edit.Key >= string(prev.Key) {
				prev = edit.entry()
				if edit.Deleted {
					key = prev.Key
					continue
				}
			}
			prev.Gap, gap = gap, false
			if !yield(prev) || len(prev.Key) == 0 {
				return
			}
			key = prev.Key
		}
	}
}
