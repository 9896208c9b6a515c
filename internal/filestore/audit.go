package filestore

// The audit trail is a chain in the file. An entry reaches it as an edit, in the batch of the swap
// or in the transaction that it tells of. A repair and a restore write theirs into the new file.

import (
	"context"
	"log/slog"
	"os"
	"strconv"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// observed returns e with the identity of this process, unless it has one. The user's name is
// not looked up, because that would link every program that opens a store to the C library.
func observed(e driver.AuditEntry) *driver.AuditEntry {
	if e.Identity != "" {
		return &e
	}
	e.Identity = "os:unknown"
	if uid := os.Geteuid(); uid >= 0 {
		e.Identity = "os:uid " + strconv.Itoa(uid)
	}
	return &e
}

// auditEdit returns the edit that stores e with so much more in its count.
func (s *Store) auditEdit(e *driver.AuditEntry, more int) *layout.Edit {
	e = observed(*e).Encrypt(s.cipher())
	e.Count += int64(more)
	return layout.AuditEdit(e)
}

// putAudit stores e in a write transaction on the file, or on a draft.
func (s *Store) putAudit(tx *bbolt.Tx, e *driver.AuditEntry) error {
	_, err := layout.PutAudit(tx, observed(*e).Encrypt(s.cipher()))
	return err
}

// storeTimeOf returns the store time that a file would have if it were opened now. It is for the
// entries of a repair and a restore, which have no clock that runs.
func storeTimeOf(tx *bbolt.Tx, source clock.Source) (driver.Time, error) {
	var head layout.Head
	err := layout.GetHeader(tx, layout.HeadKey, &head)
	return clock.Resume(head.Clock, nil, source, slog.New(slog.DiscardHandler)).Now(), err
}

// auditBytes returns about how many bytes a swap's entry takes.
func auditBytes(swap *driver.Swap) int {
	if swap.Audit == nil {
		return 0
	}
	return layout.AuditEdit(observed(*swap.Audit)).Size()
}

// addAuditEdits adds the entries of the batch's swaps to its edits. It reports whether they may go
// to the log, where one that meets a damaged page would stop every checkpoint.
func (s *Store) addAuditEdits(b *batch) (toLog bool) {
	if len(b.audited) == 0 {
		return true
	}
	first := len(b.edits)
	for e, swaps := range b.audited {
		b.edits = append(b.edits, s.auditEdit(e, swaps))
	}
	err := s.readers.Peek(func(t *layout.Table) error {
		toLog = layout.CanApply(t.Tx, b.edits[first:])
		return nil
	})
	return toLog && err == nil
}

// countAudited follows a batch that is durable. A later one may have more swaps for the same entry.
func (b *batch) countAudited() {
	for e, swaps := range b.audited {
		e.Count += int64(swaps)
	}
}

// Audit implements driver.Auditor.
func (s *Store) Audit(ctx context.Context, q driver.AuditQuery) (page []driver.AuditEntry, more bool, err error) {
	if err := ctx.Err(); err != nil {
		return nil, false, err
	}
	c := s.cipher()
	err = s.withView(nil, func(view *layout.View) error {
		for e := range view.Audit(q) {
			e = e.Decrypt(c)
			page = append(page, e)
			more = len(page) >= q.Limit && e.Damage == nil
			if more {
				break
			}
		}
		return nil
	})
	return page, more, err
}

// AddAudit implements driver.Auditor.
func (s *Store) AddAudit(ctx context.Context, entries []driver.AuditEntry) error {
	return s.transact(ctx, &Tx{store: s, write: &txWrite{priority: application}}, func(tx *Tx) error {
		for _, e := range entries {
			_, found, err := tx.view.Get(layout.SpaceAudit, e.ID[:])
			if err != nil {
				return layout.AsDamage(err, "the audit trail")
			}
			if !found {
				tx.view.Write(s.auditEdit(&e, 0))
			}
		}
		return nil
	})
}

// DropAudit implements driver.Auditor.
func (s *Store) DropAudit(ctx context.Context, ids []driver.AuditID, why *driver.AuditEntry) error {
	return s.transact(ctx, &Tx{store: s, write: &txWrite{priority: essential}}, func(tx *Tx) error {
		for _, id := range ids {
			tx.view.Write(&layout.Edit{Space: layout.SpaceAudit, Key: string(id[:]), Deleted: true})
		}
		if why != nil {
			tx.view.Write(s.auditEdit(why, len(ids)))
		}
		return nil
	})
}
