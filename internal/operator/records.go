package operator

import (
	"context"
	"errors"
	"iter"

	"github.com/onceward/onceward"
)

// Stats takes a snapshot.
var Stats = define("stats", single(func(ctx context.Context, s *onceward.Store, _ None) (onceward.Stats, error) {
	return s.Stats(ctx)
}))

// Get reads one record, at whatever revision.
var Get = define("get", single(func(ctx context.Context, s *onceward.Store, ref Ref) (Entry, error) {
	rec, err := s.Get(ctx, ref.Scope, ref.Key)
	if err != nil {
		return Entry{}, err
	}
	return entryOf(rec, false), nil
}))

// Listing asks for records.
type Listing struct {
	Filter onceward.Filter
	// AnyScope lets the Filter have a Key without a Scope, at the cost of a look-up in every scope.
	AnyScope bool
	// Brief leaves out all of each response but its status, the input, and the values of steps.
	Brief bool
}

// Damageable is an item of a listing that may stand for one that could not be read.
type Damageable interface{ Fault() *Fault }

// Entry is a record, or the error of one that is damaged.
type Entry struct {
	Record *onceward.Record
	// InputBytes is the size of the record's Input, also if that is left out.
	InputBytes int
	Damage     *Fault
}

// entryOf may change rec.
func entryOf(rec *onceward.Record, brief bool) Entry {
	e := Entry{Record: rec, InputBytes: len(rec.Input)}
	if brief {
		rec.Response, rec.Input = onceward.Response{Status: rec.Response.Status}, nil
		for i := range rec.Steps {
			rec.Steps[i].Value = nil
		}
	}
	return e
}

// Fault implements [Damageable].
func (e Entry) Fault() *Fault { return e.Damage }

// List yields the records that match.
var List = define("list", func(ctx context.Context, s *onceward.Store, in Listing, out Sink[Entry]) error {
	list := s.List
	if in.AnyScope {
		list = func(ctx context.Context, f onceward.Filter) iter.Seq2[*onceward.Record, error] {
			return inAnyScope(ctx, s, f)
		}
	}
	for rec, err := range list(metered(ctx, s, out.Progress, rowsToScan(in.Filter)), in.Filter) {
		switch {
		case errors.Is(err, onceward.ErrDamaged):
			err = out.Item(Entry{Damage: faultOf(err)})
		case err == nil:
			err = out.Item(entryOf(rec, in.Brief))
		}
		if err != nil {
			return err
		}
	}
	return nil
})

// Tally counts records of one scope, or has the error of one that is damaged.
type Tally struct {
	Scope                                          string
	Running, Completed, Failed, Retryable, Unknown int64
	Damage                                         *Fault
}

// Fault implements [Damageable].
func (t Tally) Fault() *Fault { return t.Damage }

func (t *Tally) count(state onceward.State) {
	switch state {
	case onceward.StateRunning:
		t.Running++
	case onceward.StateCompleted:
		t.Completed++
	case onceward.StateFailed:
		t.Failed++
	case onceward.StateRetryable:
		t.Retryable++
	case onceward.StateUnknown:
		t.Unknown++
	}
}

// Count yields a tally for each run of matching records that share a scope. With the
// zero Filter, that is one for each scope.
var Count = define("count", func(ctx context.Context, s *onceward.Store, f onceward.Filter, out Sink[Tally]) error {
	var tally Tally
	flush := func() error {
		if tally.Scope == "" {
			return nil
		}
		return out.Item(tally)
	}
	err := List.run(ctx, s, Listing{Filter: f}, Sink[Entry]{Progress: out.Progress, Item: func(e Entry) (err error) {
		if e.Damage != nil {
			return out.Item(Tally{Damage: e.Damage})
		}
		if e.Record.Scope != tally.Scope {
			err = flush()
			tally = Tally{Scope: e.Record.Scope}
		}
		tally.count(e.Record.State)
		return err
	}})
	if err != nil {
		return err
	}
	return flush()
})

// Purge deletes the records that match.
var Purge = define("purge", func(ctx context.Context, s *onceward.Store, f onceward.Filter, out Sink[onceward.Purged]) error {
	return out.last(s.Purge(metered(ctx, s, out.Progress, rowsToScan(f)), f))
})

// Sweep removes what has expired, and counts it.
var Sweep = define("sweep", func(ctx context.Context, s *onceward.Store, _ None, out Sink[int]) error {
	return out.last(s.Sweep(metered(ctx, s, out.Progress, func(st *onceward.Stats) int64 { return st.SweepBacklog })))
})

// Reconcile asks the reconcilers about every unknown record.
var Reconcile = define("reconcile", func(ctx context.Context, s *onceward.Store, _ None, out Sink[onceward.Reconciled]) error {
	done, err := s.Reconcile(metered(ctx, s, out.Progress, func(st *onceward.Stats) int64 { return st.Unknown }))
	if err == nil {
		err = ctx.Err() // calls of a reconciler were cut short
	}
	return out.last(done, err)
})
