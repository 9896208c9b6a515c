package onceward

// This file finds and removes old copies of running rows, for recover.go.

import (
	"bytes"
	"context"
	"errors"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/chain"
	"github.com/onceward/onceward/internal/storage"
)

// laterRows takes the revisions of running rows, and returns the later rows that the index
// has for the same keys. In a sound file there are none.
func (s *Store) laterRows(ctx context.Context, running map[storage.ID]uint64) (map[storage.ID]storage.Row, error) {
	later := map[storage.ID]storage.Row{}
	err := s.view(ctx, func(tx *bbolt.Tx) error {
		t := &table{tx: tx}
		for id, revision := range running {
			at := t.indexed(id)
			if at.revision() <= revision {
				continue
			}
			row, err := t.read(id, at)
			if err != nil {
				row = storage.Row{ID: id, Damage: err}
			}
			row.Data = bytes.Clone(row.Data)
			later[id] = row
		}
		return nil
	})
	return later, err
}

// indexed returns where the index says that a row is, whether or not the key is also
// running. The state is Absent if the index has no pointer that can be read.
func (t *table) indexed(id storage.ID) location {
	var pointer []byte
	scope, found, _ := t.scope(id.Scope)
	if found {
		pointer, found, _ = scope.Get(t.scopeKey(id))
	}
	if !found {
		pointer, _, _ = t.inTray(id)
	}
	at, _ := pointedAt(pointer)
	return at
}

// removeRunningCopies deletes the running rows that hide these. The file's counts already leave them out.
func (s *Store) removeRunningCopies(ctx context.Context, later map[storage.ID]storage.Row) error {
	return s.update(ctx, func(t *table) error {
		for id := range later {
			t.write.Touch(id)
			// A copy that a search cannot find hides nothing.
			if err := t.running().Delete(t.runningKey(id)); err != nil && !errors.Is(err, chain.ErrBroken) {
				return err
			}
		}
		return nil
	})
}
