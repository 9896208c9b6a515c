package onceward_test

import (
	"errors"
	"log/slog"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/wal"
)

// makePending leaves every nth key as a busy checkpoint would have.
func makePending(t *testing.T, s *onceward.Store, n int) {
	require.NoError(t, s.FileDriver().EditFile(t.Context(), func(table *layout.Table) error {
		binding, err := layout.ReadBinding(table.Tx)
		require.NoError(t, err)
		step := layout.Step{MaxPending: math.MaxInt}
		for rows := range slices.Chunk(table.Scan(driver.Query{Set: driver.RestByKey, Limit: math.MaxInt}).Rows, n) {
			added := &layout.Change{Row: rows[0]}
			require.NoError(t, table.Write(&layout.Change{Row: driver.Row{ID: added.ID}, Was: added.Version()}))
			step.Put, step.Link = append(step.Put, added), append(step.Link, added)
		}
		// A step needs a binding, which a store without a journal lacks.
		require.NoError(t, layout.WriteBinding(table.Tx, layout.Binding{Needed: true}))
		require.NoError(t, table.ApplyWithPending(&step, new([]byte), 0))
		return layout.WriteBinding(table.Tx, binding)
	}))
}

// refusingFile takes no step of a checkpoint.
type refusingFile struct{ wal.File }

func (refusingFile) Failed() error { return driver.ErrReadOnly }

// halfApply leaves a crashed file as a checkpoint does that has moved its rows, and so many of their keys.
func halfApply(t *testing.T, path string, keys int) {
	db, err := bbolt.Open(path, 0o600, nil)
	require.NoError(t, err)
	err = db.Update(func(tx *bbolt.Tx) error {
		table, err := layout.OpenForWrite(tx, nil)
		require.NoError(t, err)
		binding, err := layout.ReadBinding(tx)
		require.NoError(t, err)
		recovery, err := wal.Recover(path+wal.Suffix, binding, table.Head)
		require.NoError(t, err)
		steps, _, err := wal.New(refusingFile{}, recovery, wal.Options{Logger: slog.New(slog.DiscardHandler)}).Pause(t.Context())
		require.NoError(t, err)
		half := steps[0]
		half.Link, half.Head = half.Link[:keys], nil
		return table.Apply(half)
	})
	require.NoError(t, errors.Join(err, db.Close()))
}
