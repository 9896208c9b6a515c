package fsck

import (
	"errors"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/pages"
)

var errPastAudit = errors.New("the walk has passed the audit trail")

// SalvageAudit calls visit with each sound audit entry of a snapshot, however damaged the rest is, and
// then with those of unapplied. An entry can come again, with a later count. whole is false if any may be missing.
func (j *Job) SalvageAudit(from pages.Snapshot, unapplied []*layout.Step, visit func(driver.AuditEntry)) (whole bool, err error) {
	whole = true
	take := func(key, payload []byte) {
		if e := layout.UnpackAudit(key, payload); e.Damage == nil {
			visit(e)
		} else {
			whole = false
		}
	}
	links := chain.NewReader(layout.AuditBucket)
	err = j.walk(from, pages.Visitor{
		Entry: func(path pages.Path, key, value []byte) error {
			if partOf(path) != partAudit {
				return nil
			}
			if e, ok := links.Next(key, value); ok {
				whole = whole && !e.Gap
				take(e.Key, e.Payload)
			}
			return nil
		},
		Fault: func(f pages.Fault) error {
			whole = whole && (!f.InTree || partOf(f.Bucket) != partAudit && partOf(f.Bucket) != partTop)
			return nil
		},
		Leave: func(path pages.Path) error {
			if partOf(path) != partAudit {
				return nil
			}
			end, _ := links.Next(nil, nil)
			whole = whole && !end.Gap
			return errPastAudit
		},
	})
	if err != nil && !errors.Is(err, errPastAudit) {
		return false, err
	}
	for _, step := range unapplied {
		for _, e := range step.Edits {
			if e.Space == layout.SpaceAudit && !e.Deleted {
				take([]byte(e.Key), e.Payload)
			}
		}
	}
	return whole, nil
}
