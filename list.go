package onceward

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/redact"
)

// Filter picks records. Each field that is set must match, so the zero Filter picks all.
type Filter struct {
	// Scope, Key and Kind match exactly. Key needs Scope.
	Scope, Key, Kind string
	State            State
	// Since and Until bound Record.UpdatedAt: Since is included, and Until is not.
	Since, Until time.Time
	// Error matches a part of Record.Error, in any letter case.
	Error string
	// Overdue picks running records that are past their time limit.
	Overdue bool
	// Unfinished picks the records that wait to be resumed: see [Record.Unfinished].
	Unfinished bool
}

// unfinishedRows is the scan that finds the unfinished records.
var unfinishedRows = driver.Query{Set: driver.SettledByDue, DueFrom: unfinishedDue, DueBy: driver.Never - 1}

func (f *Filter) check() error {
	switch {
	case f.State != 0 && !f.State.valid():
		return invalid("%v is not a state", f.State)
	case f.Scope == archiveScope:
		return invalid("the scope %q is the store's own", f.Scope)
	case f.Key != "" && f.Scope == "":
		return invalid("a key means nothing without its scope; give both")
	}
	return errors.Join(checkSize("Scope", f.Scope, MaxScopeBytes), checkSize("Key", f.Key, MaxKeyBytes))
}

func (f *Filter) matches(r *Record) bool {
	return (f.Scope == "" || r.Scope == f.Scope) &&
		(f.Key == "" || r.Key == f.Key) &&
		(f.Kind == "" || r.Kind == f.Kind) &&
		(f.State == 0 || r.State == f.State) &&
		(f.Since.IsZero() || !r.UpdatedAt.Before(f.Since)) &&
		(f.Until.IsZero() || r.UpdatedAt.Before(f.Until)) &&
		(f.Error == "" || strings.Contains(strings.ToLower(r.Error), strings.ToLower(f.Error))) &&
		(!f.Overdue || r.Overdue) &&
		(!f.Unfinished || r.Unfinished)
}

// describe returns the filter as the audit trail has it.
func (f *Filter) describe() string {
	var parts []string
	add := func(set bool, format string, args ...any) {
		if set {
			parts = append(parts, fmt.Sprintf(format, args...))
		}
	}
	add(f.Scope != "", "scope %q", f.Scope)
	add(f.Key != "", "key %q", f.Key)
	add(f.Kind != "", "kind %q", f.Kind)
	add(f.State != 0, "state %v", f.State)
	add(!f.Since.IsZero(), "since %s", f.Since.UTC().Format(time.RFC3339))
	add(!f.Until.IsZero(), "until %s", f.Until.UTC().Format(time.RFC3339))
	add(f.Overdue, "overdue")
	add(f.Unfinished, "unfinished")
	add(f.Error != "", "error has %q", f.Error)
	return redact.Clip(strings.Join(parts, ", "))
}

// List yields the records that match, by scope and then key; or, if the filter asks
// for unknown or unfinished ones, those that expire or were written first. It reads a page at a time and holds
// nothing in between, so it is no snapshot: a record that changes meanwhile may
// show in either state, or not at all.
//
// A damaged record yields an [ErrDamaged], and the list goes on. Any other error ends it.
func (s *Store) List(ctx context.Context, f Filter) iter.Seq2[*Record, error] {
	return func(yield func(*Record, error) bool) {
		for rec, err := range s.candidates(ctx, &f) {
			if err == nil && rec.archive.rows > 0 && f.matches(s.export(&rec)) {
				rec, err = s.readArchive(ctx, rec)
			}
			if err != nil {
				if !yield(nil, err) || !unreadable(err) {
					return
				}
				continue
			}
			rec = rec.at(s.driver.Now())
			if rec.absent() {
				continue
			}
			if r := s.export(&rec); f.matches(r) && !yield(r, nil) {
				return
			}
		}
	}
}

// candidates yields every record that f might match, expired ones too, reading no
// more than it must.
func (s *Store) candidates(ctx context.Context, f *Filter) iter.Seq2[record, error] {
	return func(yield func(record, error) bool) {
		if err := f.check(); err != nil {
			yield(record{}, err)
			return
		}
		if f.Key != "" {
			if rec, err := s.load(ctx, driver.ID{Scope: f.Scope, Key: f.Key}); err != nil || !rec.absent() {
				yield(rec, err)
			}
			return
		}

		// Running records are few, and are merged into the rest from memory.
		var running []record
		seen := map[driver.ID]bool{}
		for rec, err := range s.scan(ctx, driver.Query{Set: driver.AllRunning}) {
			if err == nil {
				running, seen[rec.id] = append(running, rec), true
			} else if !yield(rec, err) || !unreadable(err) {
				return
			}
		}
		slices.SortFunc(running, func(a, b record) int { return a.id.Compare(b.id) })

		if f.State != StateRunning && !f.Overdue {
			q := driver.Query{Set: driver.RestByKey, Scope: f.Scope}
			if f.State == StateUnknown {
				q = driver.Query{Set: driver.UnknownByDue}
			} else if f.Unfinished {
				q = unfinishedRows
			}
			for rec, err := range s.scan(ctx, q) {
				for ; err == nil && q.Set == driver.RestByKey && len(running) > 0 && running[0].id.Compare(rec.id) < 0; running = running[1:] {
					if !yield(running[0], nil) {
						return
					}
				}
				if (err != nil || !seen[rec.id]) && !yield(rec, err) || err != nil && !unreadable(err) {
					return
				}
			}
		}
		for _, rec := range running {
			if !yield(rec, nil) {
				return
			}
		}
	}
}

// scan yields the records of a query, those whose owner has gone as interrupted.
func (s *Store) scan(ctx context.Context, q driver.Query) iter.Seq2[record, error] {
	q.Limit = driver.PageRows
	return func(yield func(record, error) bool) {
		if err := s.outsideTx(ctx); err != nil {
			yield(record{}, err)
			return
		}
		for row, err := range driver.Rows(ctx, s.driver, q) {
			if row.Scope == archiveScope {
				continue
			}
			var rec record
			if err == nil {
				rec, err = s.decode(&row)
				rec, _ = s.interruptOrphan(rec, s.driver.Now())
			}
			if !yield(rec, err) {
				return
			}
		}
	}
}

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
	// AuditRestore is a backup that [Restore] has put in place.
	AuditRestore AuditAction = driver.AuditRestore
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
			if e.Damage != nil {
				s.reportDamage(e.Damage)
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
