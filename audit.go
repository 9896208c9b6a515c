package onceward

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/redact"
)

// Actor is who acts on a store, as the audit trail names them.
type Actor struct {
	// Name is the one that they give, which nothing checks.
	Name string
	// Identity is what the program has established, such as "console:alice" after a login. If it
	// is empty, the store records the process's user ID, or on PostgreSQL the database role.
	Identity string
}

// WithActor returns a context under which verdicts, purges and all else that [Store.Audit]
// lists are put down to actor. Each of its parts is cut to 4 KiB.
func WithActor(ctx context.Context, actor Actor) context.Context {
	return driver.WithActor(ctx, driver.Actor{Name: redact.Clip(actor.Name), Identity: redact.Clip(actor.Identity)})
}

// AuditAction says what an [AuditEntry] tells of.
type AuditAction string

const (
	// AuditVerdict is the verdict of an operator or a reconciler, on a record or a step.
	AuditVerdict AuditAction = driver.AuditVerdict
	// AuditAmend is the correction of a verdict's response.
	AuditAmend AuditAction = driver.AuditAmend
	// AuditPurge is one batch of a [Store.Purge].
	AuditPurge AuditAction = driver.AuditPurge
	// AuditRestore is a backup that [Restore] has put in place, or a failover or restore of PostgreSQL that
	// may have lost commits. For the latter it counts the records that are held as unknown.
	AuditRestore AuditAction = driver.AuditRestore
	// AuditFailover is a failover of PostgreSQL that has lost nothing.
	AuditFailover AuditAction = driver.AuditFailover
	// AuditAcceptGap is the acceptance of a [Gap]. It counts the records that became unknown.
	AuditAcceptGap AuditAction = driver.AuditAcceptGap
	// AuditRepair is a [Store.Repair] that found damage. It counts what was lost.
	AuditRepair AuditAction = driver.AuditRepair
	// AuditOutboxRetry is one batch of messages that were retried.
	AuditOutboxRetry AuditAction = driver.AuditOutboxRetry
	// AuditOutboxDrop is one batch of messages that were dropped.
	AuditOutboxDrop AuditAction = driver.AuditOutboxDrop
)

// AuditEntry says who did what to a store. It never holds a response.
type AuditEntry struct {
	// ID is the same in every backup and copy.
	ID     string
	At     time.Time
	Action AuditAction
	// By is the name that was given, if any. Identity is what was observed, after a word for
	// its source: "socket:", "os:", "postgres:", or one that a program chose.
	By, Identity string

	// These name what a verdict or an amendment was on. A purge has the Scope, Key and Kind of its filter.
	Scope, Key, Kind, Step, OperationID string
	// State and Reason are those of the verdict.
	State  State
	Reason string

	// Detail is for people: the filter of a purge or of an action on messages, or what a restore
	// or a repair gave up. Users' text in it is quoted.
	Detail string
	// Count is how many records or messages the action changed.
	Count int
}

// AuditFilter picks entries. Each field that is set must match, so the zero AuditFilter picks all.
type AuditFilter struct {
	// Since is included, and Until is not.
	Since, Until time.Time
	// Scope and Key match exactly. An action on the whole store, such as a restore, has neither.
	Scope, Key string
	Action     AuditAction

	NewestFirst bool
	// After is the ID of the last entry of the page before, in either order.
	After string
}

func (f *AuditFilter) query() (driver.AuditQuery, error) {
	q := driver.AuditQuery{NewestFirst: f.NewestFirst}
	if !f.Since.IsZero() {
		q.After = driver.AuditBound(f.Since)
	}
	if !f.Until.IsZero() {
		q.Before = driver.AuditBound(f.Until)
	}
	if f.Action != "" && !slices.Contains(driver.AuditActions(), string(f.Action)) {
		return q, invalid("%q is not an action; give one of %s", f.Action, strings.Join(driver.AuditActions(), ", "))
	}
	if f.After == "" {
		return q, nil
	}
	last, ok := driver.ParseAuditID(f.After)
	switch {
	case !ok:
		return q, invalid("%.64q is not the ID of an audit entry", f.After)
	case !f.NewestFirst && last.Compare(q.After) > 0:
		q.After = last
	case f.NewestFirst && (f.Until.IsZero() || last.Compare(q.Before) < 0):
		q.Before = last
	}
	return q, nil
}

func (f *AuditFilter) matches(e *driver.AuditEntry) bool {
	return (f.Scope == "" || e.Scope == f.Scope) && (f.Key == "" || e.Key == f.Key) && (f.Action == "" || AuditAction(e.Action) == f.Action)
}

// Audit yields the entries of the audit trail that match, the oldest first. Each was written in
// the same commit as its effect, and is kept for Options.AuditTTL, whatever becomes of its record.
// It reads every entry between Since and Until, a page at a time, and holds nothing in between.
//
// A damaged entry yields an [ErrDamaged], and the list goes on. Any other error ends it.
func (s *Store) Audit(ctx context.Context, f AuditFilter) iter.Seq2[AuditEntry, error] {
	return func(yield func(AuditEntry, error) bool) {
		q, err := f.query()
		if _, kept := s.driver.(driver.Auditor); !kept {
			err = fmt.Errorf("onceward: the store's driver keeps no audit trail: %w", errors.ErrUnsupported)
		}
		if err != nil {
			yield(AuditEntry{}, err)
			return
		}
		for e, err := range s.auditEntries(ctx, q) {
			switch {
			case err != nil:
				if !yield(AuditEntry{}, err) {
					return
				}
			case f.matches(&e):
				if !yield(exportAudit(&e), nil) {
					return
				}
			}
		}
	}
}

func exportAudit(e *driver.AuditEntry) AuditEntry {
	return AuditEntry{
		ID: e.ID.String(), At: e.ID.Time(), Action: AuditAction(e.Action), By: e.By, Identity: e.Identity,
		Scope: e.Scope, Key: e.Key, Kind: e.Kind, Step: e.Step, OperationID: e.OperationID,
		State: State(e.State), Reason: e.Reason, Detail: e.Detail, Count: int(e.Count),
	}
}

// auditEntries reports damage, and yields it as an error. A driver that keeps no trail has no entries.
func (s *Store) auditEntries(ctx context.Context, q driver.AuditQuery) iter.Seq2[driver.AuditEntry, error] {
	return func(yield func(driver.AuditEntry, error) bool) {
		auditor, ok := s.driver.(driver.Auditor)
		if !ok {
			return
		}
		if err := s.outsideTx(ctx); err != nil {
			yield(driver.AuditEntry{}, err)
			return
		}
		for e, err := range driver.AuditEntries(ctx, auditor, q) {
			if errors.Is(e.Damage, ErrDamaged) {
				s.reportDamage(e.Damage)
			}
			if e.Damage != nil {
				err = e.Damage
			}
			if !yield(e, err) {
				return
			}
		}
	}
}

// newAuditEntry returns an entry for what the context's actor does now.
func (s *Store) newAuditEntry(ctx context.Context, action AuditAction) *driver.AuditEntry {
	return driver.NewAuditEntry(ctx, string(action), s.driver.Epoch(), s.driver.Now())
}

const (
	defaultAuditTTL = 400 * 24 * time.Hour
	auditTTLSetting = "audit-ttl"
)

// declareAuditTTL has the store remember Options.AuditTTL, if that is set.
func (s *Store) declareAuditTTL(ctx context.Context) error {
	if s.opts.AuditTTL == 0 || s.opts.ReadOnly || s.maintainer.Wrecked() {
		return nil
	}
	if stored, err := s.driver.Setting(ctx, auditTTLSetting); err == nil && stored == s.opts.AuditTTL.String() {
		return nil
	}
	return s.driver.SetSetting(ctx, auditTTLSetting, s.opts.AuditTTL.String())
}

func (s *Store) auditTTL(ctx context.Context) (time.Duration, error) {
	if s.opts.AuditTTL != 0 {
		return s.opts.AuditTTL, nil
	}
	stored, err := s.driver.Setting(ctx, auditTTLSetting)
	if err != nil || stored == "" {
		return defaultAuditTTL, err
	}
	ttl, err := time.ParseDuration(stored)
	if err != nil || ttl <= 0 {
		return 0, driver.Damaged(driver.ID{}, fmt.Sprintf("the setting %q is %.64q, and not a retention", auditTTLSetting, stored))
	}
	return ttl, nil
}

// sweepAudit drops the oldest entries of the trail, up to the first that is within its retention.
func (s *Store) sweepAudit(ctx context.Context, now driver.Time) error {
	if s.opts.ReadOnly {
		return nil
	}
	var expired []driver.AuditID
	drop := func() error {
		ids := expired
		expired = nil
		if len(ids) == 0 {
			return nil
		}
		return s.driver.(driver.Auditor).DropAudit(ctx, ids, nil)
	}
	retention := sync.OnceValues(func() (time.Duration, error) { return s.auditTTL(ctx) })
	for e, err := range s.auditEntries(ctx, driver.AuditQuery{}) {
		if e.Damage != nil {
			continue
		}
		if err != nil {
			return err
		}
		ttl, err := retention()
		if err != nil {
			return err
		}
		if now < e.Since.Add(s.driver.Downtime(e.Since).Uncounted).Add(ttl) {
			break
		}
		expired = append(expired, e.ID)
		if len(expired) == minSweepBatch {
			if err := drop(); err != nil {
				return err
			}
		}
	}
	return drop()
}
