package operator

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

const (
	// maxGroupsCounted bounds the memory of a survey, and maxGroupsShown its answer.
	maxGroupsCounted = 100_000
	maxGroupsShown   = 20
)

// Group is the records that are alike, and need an operator for the same reason.
type Group struct {
	Likeness
	Count int
	// Oldest has waited the longest, since Since.
	Oldest Ref
	Since  time.Time
}

// Backlog is all the records that need an operator for one reason.
type Backlog struct {
	Count int
	// Groups has the oldest groups, the oldest first. Others counts the records in none of them.
	Groups []Group
	Others int
}

// Survey says whether anything needs an operator.
type Survey struct {
	Stats                        onceward.Stats
	Unknown, Overdue, Unfinished Backlog
	Damaged                      int
	// Gap is nil if the store has none.
	Gap *onceward.Gap
	// Unhealthy says why a store that is open for writing takes no work.
	Unhealthy *Fault
	// Retention is the shortest among a few records, or else the store's default.
	Retention time.Duration
}

// Overview reads the records that are not settled, and one page of the others.
var Overview = define("overview", single(func(ctx context.Context, s *onceward.Store, _ None) (v Survey, err error) {
	if v.Stats, err = s.Stats(ctx); err != nil {
		return v, err
	}
	if gap, ok := s.Gap(); ok {
		v.Gap = &gap
	} else if !s.Options().ReadOnly {
		v.Unhealthy = faultOf(s.Health(ctx))
	}
	for backlog, filter := range map[*Backlog]onceward.Filter{
		&v.Unknown:    {State: onceward.StateUnknown},
		&v.Overdue:    {Overdue: true},
		&v.Unfinished: {Unfinished: true},
	} {
		if err := backlog.count(ctx, s, &Query{Filter: filter}, &v.Damaged); err != nil {
			return v, err
		}
	}
	v.Retention = retention(ctx, s)
	return v, nil
}))

func (b *Backlog) count(ctx context.Context, s *onceward.Store, q *Query, damaged *int) error {
	groups := map[Likeness]Group{}
	err := q.each(ctx, s, damaged, func(rec *onceward.Record) bool {
		b.Count++
		likeness, since := LikenessOf(rec), waitingSince(rec)
		group, known := groups[likeness]
		if !known && len(groups) == maxGroupsCounted {
			return true
		}
		if !known || since.Before(group.Since) {
			group.Likeness, group.Since, group.Oldest = likeness, since, Ref{Scope: rec.Scope, Key: rec.Key}
		}
		group.Count++
		groups[likeness] = group
		return true
	})
	b.Groups = slices.SortedFunc(maps.Values(groups), func(a, b Group) int {
		return cmp.Or(a.Since.Compare(b.Since), a.Oldest.id().Compare(b.Oldest.id()))
	})
	b.Groups, b.Others = b.Groups[:min(len(b.Groups), maxGroupsShown)], b.Count
	for _, group := range b.Groups {
		b.Others -= group.Count
	}
	return err
}

// retention looks at records, because requests and HTTP profiles can set their own.
func retention(ctx context.Context, s *onceward.Store) (shortest time.Duration) {
	onePage := driver.WithBookmark(ctx, &driver.Bookmark{})
	for rec := range s.List(onePage, onceward.Filter{}) {
		if rec != nil && (shortest == 0 || rec.TTL < shortest) {
			shortest = rec.TTL
		}
	}
	return cmp.Or(shortest, s.Options().TTL)
}

// Traffic counts what a store has done with requests since it was opened.
type Traffic struct{ Runs, Replays, Refusals uint64 }

// TrafficOf sums up the counters.
func TrafficOf(st *onceward.Stats) Traffic {
	return Traffic{
		Runs: st.FirstRuns + st.Reruns, Replays: st.Replays,
		Refusals: st.Mismatches + st.InProgressRefusals + st.UnknownRefusals + st.UnavailableRefusals + st.TooOldRefusals,
	}
}

// CountTraffic reads no record, and asks no database, so it can be called often.
var CountTraffic = define("traffic", single(func(ctx context.Context, s *onceward.Store, _ None) (Traffic, error) {
	ended, end := context.WithCancel(ctx)
	end()
	st, _ := s.Stats(ended) // it returns the counters with any error
	return TrafficOf(&st), nil
}))
