package operator

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// Window asks for part of the records of an indexed query, taken oldest first.
type Window struct {
	Query         Query
	Offset, Limit int
}

// Page is what a search has found.
type Page struct {
	Rows []Summary
	// Total counts all that match a Window's query.
	Total int
	// Next is where a Scan or a FindKey goes on, and is zero at the end. Read counts
	// the records that it came to.
	Next driver.ID
	Read int64
	// Damaged counts the records on the way that could not be read.
	Damaged int
}

// Oldest returns the records in a window, and counts all that match.
var Oldest = define("oldest", single(func(ctx context.Context, s *onceward.Store, in Window) (page Page, err error) {
	if in.Offset < 0 || in.Limit <= 0 {
		return page, mistakef("%d records from number %d on are no page", in.Limit, in.Offset)
	}
	keep := in.Offset + in.Limit
	trim := func() {
		slices.SortFunc(page.Rows, func(a, b Summary) int {
			return cmp.Or(a.UpdatedAt.Compare(b.UpdatedAt), a.id().Compare(b.id()))
		})
		page.Rows = page.Rows[:min(keep, len(page.Rows))]
	}
	err = in.Query.each(ctx, s, &page.Damaged, func(rec *onceward.Record) bool {
		page.Total++
		page.Rows = append(page.Rows, summaryOf(rec))
		if len(page.Rows)/2 > keep {
			trim()
		}
		return true
	})
	trim()
	page.Rows = page.Rows[min(in.Offset, len(page.Rows)):]
	return page, err
}))

func (r Ref) id() driver.ID { return driver.ID{Scope: r.Scope, Key: r.Key} }

// Slice asks for part of a search that goes by scope and key.
type Slice struct {
	Query Query
	// After is the Next of the slice before.
	After driver.ID
	// The slice ends with Limit records, or soon after it has taken For.
	Limit int
	For   time.Duration
}

// Scan reads every record of a slice. Nothing is kept from one slice to the next.
var Scan = define("scan", single(func(ctx context.Context, s *onceward.Store, in Slice) (page Page, err error) {
	mark := driver.Bookmark{At: in.After, Until: time.Now().Add(in.For)}
	ctx = driver.WithMeter(driver.WithBookmark(ctx, &mark), func(rows int) { page.Read += int64(rows) })
	err = in.Query.each(ctx, s, &page.Damaged, func(rec *onceward.Record) bool {
		row := summaryOf(rec)
		if row.id().Compare(in.After) <= 0 { // running records are read anew for each slice
			return true
		}
		page.Rows = append(page.Rows, row)
		if len(page.Rows) >= in.Limit {
			page.Next = row.id()
		}
		return len(page.Rows) < in.Limit
	})
	if errors.Is(err, driver.ErrPaused) {
		page.Next, err = mark.At, nil
	}
	return page, err
}))

// FindKey returns the records of a slice whose key is the query's Text, in any scope. It
// reads no others.
var FindKey = define("find-key", single(func(ctx context.Context, s *onceward.Store, in Slice) (page Page, err error) {
	q := Query{Filter: in.Query.Filter, Group: in.Query.Group}
	q.Filter.Key = in.Query.Text
	if q.Filter.Key == "" || len(q.Filter.Key) > onceward.MaxKeyBytes {
		return page, nil
	}
	if q.Filter.Scope != "" {
		err = page.collect(ctx, s, &q)
		return page, err
	}
	finder, ok := s.Driver().(driver.Finder)
	if !ok {
		return page, nil // a scan finds it
	}
	for after, end := in.After.Scope, time.Now().Add(in.For); ; {
		scopes, next, err := finder.ScopesWith(ctx, q.Filter.Key, after)
		if errors.Is(err, onceward.ErrDamaged) {
			page.Damaged++
			return page, nil // a scan goes on past it
		}
		if err != nil {
			return page, err
		}
		for _, q.Filter.Scope = range scopes {
			// The store refuses to read from a scope of its own.
			if err := page.collect(ctx, s, &q); err != nil && !errors.Is(err, onceward.ErrInvalid) {
				return page, err
			}
			if len(page.Rows) >= in.Limit {
				page.Next = driver.ID{Scope: q.Filter.Scope, Key: q.Filter.Key}
				return page, nil
			}
		}
		if next == "" {
			return page, nil
		}
		if !time.Now().Before(end) {
			page.Next = driver.ID{Scope: next, Key: q.Filter.Key}
			return page, nil
		}
		after = next
	}
}))

// inAnyScope is [onceward.Store.List] for a filter that has a key and no scope. It reads every
// record only if the driver cannot find the key, or its index is damaged.
func inAnyScope(ctx context.Context, s *onceward.Store, f onceward.Filter) iter.Seq2[*onceward.Record, error] {
	return func(yield func(*onceward.Record, error) bool) {
		key := f.Key
		scopes, err := scopesWith(ctx, s, key)
		if err != nil { // the scan meets the same failure, and goes on past damage
			scopes, f.Key = []string{""}, ""
		}
		for _, f.Scope = range scopes {
			for rec, err := range s.List(ctx, f) {
				ownScope := f.Scope != "" && errors.Is(err, onceward.ErrInvalid)
				if !ownScope && (err != nil || key == "" || rec.Key == key) && !yield(rec, err) {
					return
				}
			}
		}
	}
}

func scopesWith(ctx context.Context, s *onceward.Store, key string) (all []string, err error) {
	finder, ok := s.Driver().(driver.Finder)
	if !ok || key == "" {
		return nil, errors.ErrUnsupported
	}
	for after := ""; ; {
		scopes, next, err := finder.ScopesWith(ctx, key, after)
		all, after = append(all, scopes...), next
		if err != nil || next == "" {
			return all, err
		}
	}
}

// collect adds all the records of a query.
func (p *Page) collect(ctx context.Context, s *onceward.Store, q *Query) error {
	return q.each(ctx, s, &p.Damaged, func(rec *onceward.Record) bool {
		p.Rows = append(p.Rows, summaryOf(rec))
		return true
	})
}

// Summarize returns those of the records that are still there, at whatever revision.
var Summarize = define("summarize", single(func(ctx context.Context, s *onceward.Store, refs []Ref) (page Page, err error) {
	for _, ref := range refs {
		if !ref.id().Valid() {
			return page, mistakef("a record is named by a scope and a key, of at most %d bytes each", onceward.MaxKeyBytes)
		}
		if err := page.collect(ctx, s, &Query{Filter: onceward.Filter{Scope: ref.Scope, Key: ref.Key}}); err != nil {
			return page, err
		}
	}
	return page, nil
}))
