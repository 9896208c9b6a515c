package onceward

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/journal"
	"github.com/onceward/onceward/internal/storage"
)

// Damage is one thing that is wrong with a store.
type Damage struct {
	// Scope and Key name the record. Both are empty if the damage cannot be put down to one.
	Scope, Key string
	// What is wrong. Users' text in it is quoted.
	What string
	// Lost means that [Store.Repair] cannot bring back what this names.
	Lost bool
	// Irreparable means that Repair refuses the file because of this. Only a backup helps.
	Irreparable bool
}

// String is safe to print.
func (d Damage) String() string {
	if d.Scope == "" && d.Key == "" {
		return d.What
	}
	return fmt.Sprintf("scope %q, key %q: %s", d.Scope, d.Key, d.What)
}

func (d Damage) id() storage.ID { return storage.ID{Scope: d.Scope, Key: d.Key} }

// Check reads the whole store, and yields all that is wrong with it, which for a sound
// store is nothing. It covers every page, record, index, constraint and message. The
// application's values have no checksums, so only the pages that hold them are checked.
// On PostgreSQL it reads every record.
//
// It writes nothing of its own, holds up no caller, and holds nothing while it yields.
// An error means that the check could not be finished, and ends it. progress may be nil,
// and must not wait or call the store; a total of zero is not known.
func (s *Store) Check(ctx context.Context, progress func(done, total int64)) iter.Seq2[Damage, error] {
	return func(yield func(Damage, error) bool) {
		if s.file == nil {
			s.checkRecords(ctx, progress, yield)
			return
		}
		var found []Damage
		err := s.upkeep(ctx, progress, func(job *upkeep) (err error) {
			found, err = job.check()
			return err
		})
		for _, d := range found {
			s.meter.damaged.Add(1)
			if !yield(d, nil) {
				return
			}
		}
		if err != nil {
			yield(Damage{}, err)
		}
	}
}

func (u *upkeep) check() (found []Damage, err error) {
	db := u.store.file.db
	if doubt := db.Doubt(); doubt != "" {
		found = append(found, Damage{What: doubt})
	}
	var sv *survey
	if wreck, ok := db.Wreck(); ok {
		sv, err = u.survey(wreck, nil, nil)
	} else {
		err = u.store.viewAll(u.ctx, func(tx *bbolt.Tx, left []*journal.Step) (err error) {
			sv, err = u.survey(db.Pages(tx), left, nil)
			return err
		})
	}
	if err != nil {
		return found, err
	}
	return append(found, sv.found...), nil
}

// checkRecords is Check for a backend that keeps its own pages and indexes.
func (s *Store) checkRecords(ctx context.Context, progress func(done, total int64), yield func(Damage, error) bool) {
	var read int64
	for _, set := range []storage.Set{storage.AllRunning, storage.RestByKey} {
		for row, err := range storage.Rows(ctx, s.backend, storage.Query{Set: set, Limit: pageRows}) {
			if err != nil {
				yield(Damage{}, err)
				return
			}
			if read++; progress != nil {
				progress(read, 0)
			}
			if _, err := s.decode(row); errors.Is(err, ErrDamaged) && !yield(missingRecord(row.ID), nil) {
				return
			}
		}
	}
}

func missingRecord(id storage.ID) Damage {
	return Damage{Scope: id.Scope, Key: id.Key, What: "the record is missing or fails its checksum", Lost: true}
}
