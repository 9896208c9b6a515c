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
