package operator

import (
	"context"
	"errors"

	"github.com/onceward/onceward"
)

// AuditListing asks for entries of the audit trail.
type AuditListing struct {
	Filter onceward.AuditFilter
	// Limit, unless it is zero, ends the listing after so many sound entries.
	Limit int
}

// AuditItem is an entry, or the error of one that is damaged.
type AuditItem struct {
	Entry  onceward.AuditEntry
	Damage *Fault
}

// Fault implements [Damageable].
func (i AuditItem) Fault() *Fault { return i.Damage }

// Audit yields the entries that match.
var Audit = define("audit", func(ctx context.Context, s *onceward.Store, in AuditListing, out Sink[AuditItem]) error {
	listed := 0
	for entry, err := range s.Audit(ctx, in.Filter) {
		if errors.Is(err, onceward.ErrDamaged) {
			err = out.Item(AuditItem{Damage: faultOf(err)})
		} else if err == nil {
			listed++
			err = out.Item(AuditItem{Entry: entry})
		}
		if err != nil || in.Limit > 0 && listed == in.Limit {
			return err
		}
	}
	return nil
})
