package onceward

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/onceward/onceward/internal/storage"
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
}

func (f *Filter) check() error {
	switch {
	case f.State != 0 && !f.State.valid():
		return invalid("%v is not a state", f.State)
	case f.Key != "" && f.Scope == "":
		return invalid("a key means nothing without its scope; give both")
	}
	return cmp.Or(checkSize("Scope", f.Scope, MaxScopeBytes), checkSize("Key", f.Key, MaxKeyBytes))
}

func (f *Filter) matches(r *Record) bool {
	return (f.Scope == "" || r.Scope == f.Scope) &&
		(f.Key == "" || r.Key == f.Key) &&
		(f.Kind == "" || r.Kind == f.Kind) &&
		(f.State == 0 || r.State == f.State) &&
		(f.Since.IsZero() || !r.UpdatedAt.Before(f.Since)) &&
		(f.Until.IsZero() || r.UpdatedAt.Before(f.Until)) &&
		(f.Error == "" || strings.Contains(strings.ToLower(r.Error), strings.ToLower(f.Error))) &&
		(!f.Overdue || r.Overdue)
}

// List yields the records that match, by scope and then key; or, if the filter asks
// for unknown ones, those that expire first. It reads a page at a time and holds
// nothing in between, so it is no snapshot: a record that changes meanwhile may
// show in either state, or not at all.
//
// A damaged record yields an [ErrDamaged], and the list goes on. Any other error ends it.
func (s *Store) List(ctx context.Context, f Filter) iter.Seq2[*Record, error] {
	return func(yield func(*Record, error) bool) {
		for rec, err := range s.candidates(ctx, &f) {
			if err != nil {
				if !yield(nil, err) {
					return
				}
				continue
			}
			now := s.backend.Now()
			if rec = rec.at(now); rec.absent() {
				continue
			}
			if r := rec.export(now, s.backend.Epoch()); f.matches(r) && !yield(r, nil) {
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
			if rec, err := s.load(ctx, storage.ID{Scope: f.Scope, Key: f.Key}); err != nil || !rec.absent() {
				yield(rec, err)
			}
			return
		}

		// Running records are few, and are merged into the rest from memory.
		var running []record
		seen := map[storage.ID]bool{}
		for rec, err := range s.scan(ctx, storage.Query{Set: storage.AllRunning}) {
			if err == nil {
				running, seen[rec.id] = append(running, rec), true
			} else if !yield(rec, err) || !errors.Is(err, ErrDamaged) {
				return
			}
		}
		slices.SortFunc(running, func(a, b record) int { return compareIDs(a.id, b.id) })

		if f.State != StateRunning && !f.Overdue {
			q := storage.Query{Set: storage.RestByKey, Scope: f.Scope}
			if f.State == StateUnknown {
				q = storage.Query{Set: storage.UnknownByDue}
			}
			for rec, err := range s.scan(ctx, q) {
				for ; err == nil && q.Set == storage.RestByKey && len(running) > 0 && compareIDs(running[0].id, rec.id) < 0; running = running[1:] {
					if !yield(running[0], nil) {
						return
					}
				}
				if (err != nil || !seen[rec.id]) && !yield(rec, err) || err != nil && !errors.Is(err, ErrDamaged) {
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

func compareIDs(a, b storage.ID) int {
	return cmp.Or(strings.Compare(a.Scope, b.Scope), strings.Compare(a.Key, b.Key))
}

// scan yields the records of a query, those whose owner has gone as interrupted.
func (s *Store) scan(ctx context.Context, q storage.Query) iter.Seq2[record, error] {
	q.Limit = pageRows
	return func(yield func(record, error) bool) {
		for row, err := range storage.Rows(ctx, s.backend, q) {
			var rec record
			if err == nil {
				rec, err = s.decode(row)
				rec, _ = s.orphaned(rec)
			}
			if !yield(rec, err) {
				return
			}
		}
	}
}

// Purged counts the records that matched a purge.
type Purged struct {
	Deleted int
	// Kept were running, or changed while the purge went on.
	Kept int
}

// Purge deletes the records that match, including any that have expired and are not
// yet swept. A retry of a purged key runs again. Running records are never deleted.
//
// The zero Filter gets [ErrInvalid], because it is what a scope that was left empty by
// mistake would give. To delete every record, set Until.
//
// It works in batches, so an error leaves some deleted. Damaged records are passed
// over, and reported as an [ErrDamaged] at the end.
func (s *Store) Purge(ctx context.Context, f Filter) (Purged, error) {
	if f == (Filter{}) {
		return Purged{}, invalid("the filter is empty, and would purge every record; if that is meant, set Until")
	}
	var (
		result        Purged
		before, after []*record
		damage        error
	)
	flush := func() error {
		n := 0
		err := s.rewrite(ctx, before, after, func(*record) { n++ })
		result.Deleted += n
		if err == nil {
			result.Kept += len(after) - n
		}
		before, after = before[:0], after[:0]
		return err
	}
	for rec, err := range s.candidates(ctx, &f) {
		switch {
		case errors.Is(err, ErrDamaged):
			damage = cmp.Or(damage, err)
		case err != nil:
			return result, err
		case !f.matches(rec.export(s.backend.Now(), s.backend.Epoch())):
		case rec.state == StateRunning:
			result.Kept++
		default:
			rec.response = Response{}
			before, after = append(before, &rec), append(after, new(rec.removed()))
		}
		if len(after) == pageRows {
			if err := flush(); err != nil {
				return result, err
			}
		}
	}
	err := flush()
	return result, cmp.Or(err, damage)
}
