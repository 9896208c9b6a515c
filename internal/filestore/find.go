package filestore

import (
	"context"
	"slices"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/wal"
)

// scopesPerFind is how many scopes one transaction looks in.
const scopesPerFind = 8192

// ScopesWith implements driver.Finder.
func (s *Store) ScopesWith(ctx context.Context, key, after string) (scopes []string, next string, err error) {
	if err := ctx.Err(); err != nil {
		return nil, "", err
	}
	// The overlay is read first, because a row leaves it only once it is in the file.
	recent := s.journal.WithKey(key)
	search := layout.KeySearch{Key: key, After: after, Absent: s.filter.definitelyAbsent}
	if err := s.db.View(func(tx *bbolt.Tx) error { return layout.Open(tx).Find(&search, scopesPerFind) }); err != nil {
		return nil, "", err
	}
	for _, id := range recent {
		search.Consider(id)
	}
	slices.Sort(search.Scopes)
	return slices.Compact(search.Scopes), search.Last, nil
}

// AfterID implements driver.Finder.
func (s *Store) AfterID(id driver.ID) []byte { return wal.AfterID(id) }
