package filestore

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/wal"
)

// opaqueRecords takes any data for a record. These tests lose none, so none needs a stand-in.
type opaqueRecords struct{ driver.Records }

func (opaqueRecords) Valid(*driver.Row) bool      { return true }
func (opaqueRecords) Later(a, b *driver.Row) bool { return a.Revision > b.Revision }
func (opaqueRecords) Live() []driver.ID           { return nil }
func (opaqueRecords) ReportDamage(error)          {}

func tempPath(t *testing.T) string { return filepath.Join(t.TempDir(), "once.db") }

func open(t *testing.T, path string, config driver.Config, opts Options) *Store {
	config.Records, config.MaxBytes = opaqueRecords{}, 1<<30
	if config.Logger == nil {
		config.Logger = slog.New(slog.DiscardHandler)
	}
	s, err := Open(path, config, opts)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

// inBothModes runs a test with a journal and without, beside the other tests.
func inBothModes(t *testing.T, test func(*testing.T, driver.Config)) {
	t.Parallel()
	for name, journal := range map[string]bool{"file": false, "journal": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, driver.Config{SingleFile: !journal})
		})
	}
}

func newSwap(id driver.ID, state driver.State, from uint64) *driver.Swap {
	return &driver.Swap{From: from, Row: driver.Row{ID: id, State: state, Due: driver.Never, Data: []byte("data")}}
}

// put writes a row in place of the one with revision from, and returns the new revision.
func put(t *testing.T, s *Store, id driver.ID, state driver.State, from uint64) uint64 {
	swap := newSwap(id, state, from)
	s.Swap(t.Context(), swap)
	require.NoError(t, swap.Err)
	return swap.Row.Revision
}

// edit changes the file behind the committer's back, once it holds every row.
func edit(t *testing.T, s *Store, fn func(*writeTx) error) {
	require.NoError(t, s.writeRows(t.Context(), fn))
}

func requireKnown(t *testing.T, s *Store, ids ...driver.ID) {
	for _, id := range ids {
		row, err := s.Get(t.Context(), id)
		require.NoError(t, err)
		require.NotEqual(t, driver.Absent, row.State, "%v: it would run again", id)
	}
}

func damageIn(t *testing.T, s *Store) []driver.Damage {
	found, err := s.Check(t.Context(), nil)
	require.NoError(t, err)
	return found
}

func hasFeature(t *testing.T, s *Store, feature uint64) bool {
	var format layout.Format
	require.NoError(t, s.db.View(func(tx *bbolt.Tx) error { return layout.GetHeader(tx, layout.FormatKey, &format) }))
	return format.Features&feature != 0
}

// crashCopy returns the path of what a kill would leave of a store that is not writing.
func crashCopy(t *testing.T, s *Store) string {
	path := tempPath(t)
	for _, suffix := range []string{"", wal.Suffix} {
		if data, err := os.ReadFile(s.Path() + suffix); !errors.Is(err, os.ErrNotExist) {
			require.NoError(t, errors.Join(err, os.WriteFile(path+suffix, data, 0o600)))
		}
	}
	return path
}

var (
	runningIDs = []driver.ID{{Scope: "a", Key: "r1"}, {Scope: "a", Key: "r2"}, {Scope: "c", Key: "r3"}}
	settledIDs = []driver.ID{{Scope: "a", Key: "1"}, {Scope: "a", Key: "2"}, {Scope: "a", Key: "3"}, {Scope: "b", Key: "1"}, {Scope: "d", Key: "1"}}
	strangerID = driver.ID{Scope: "a", Key: "stranger"}
)

// filledStore has no key filter, and the rows above in its file.
func filledStore(t *testing.T, config driver.Config) *Store {
	s := open(t, tempPath(t), config, Options{})
	var swaps []*driver.Swap
	for _, id := range runningIDs {
		swaps = append(swaps, newSwap(id, driver.Running, 0))
	}
	for _, id := range settledIDs {
		swaps = append(swaps, newSwap(id, driver.Completed, 0))
	}
	s.Swap(t.Context(), swaps...)
	for _, swap := range swaps {
		require.NoError(t, swap.Err)
	}
	require.NoError(t, s.journal.Checkpoint(t.Context()))
	return s
}

var journaled = driver.Config{Journal: true}
