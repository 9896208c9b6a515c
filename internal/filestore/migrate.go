package filestore

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/appdata"
)

const (
	// migrationBytes is how much of format 1's data one commit moves, if the disk has the room.
	migrationBytes = 4 << 20
	// migrationLogEvery is how often a migration says how far it has come.
	migrationLogEvery = 5 * time.Second
)

// openData looks for data where format 1 keeps it, and moves it if the store may be written. If
// that fails the data is still read, and each transaction that would write tries again.
func (s *Store) openData() {
	unmigrated := true // if its first page cannot be read
	_ = s.db.View(func(tx *bbolt.Tx) error {
		unmigrated = appdata.Unmigrated(tx)
		return nil
	})
	// A store that refuses plaintext has moved all its data, so it must not take in any more.
	s.txs.unmigrated.Store(unmigrated && s.cipher().AcceptsPlaintext())
	if s.config.ReadOnly || s.config.Salvage {
		return
	}
	if err := s.migrateData(context.Background()); err != nil {
		s.config.Logger.Error("onceward: transactions can read and not write", "error", err.Error())
	}
}

// migrateData moves what is left of format 1's data. No transaction may be writing.
func (s *Store) migrateData(ctx context.Context) error {
	bytes, total, logged := migrationBytes, 0, time.Time{}
	for s.txs.unmigrated.Load() {
		if time.Since(logged) >= migrationLogEvery {
			logged = time.Now()
			s.config.Logger.Info("onceward: giving the application's data checksums", "path", s.db.Path(), "entries", total)
		}
		var (
			moved int
			done  bool
		)
		err := s.write(ctx, func(w *writeTx) (err error) {
			w.lower(ordinary)
			moved, done, err = appdata.Migrate(w.Tx, bytes)
			return err
		})
		switch {
		case errors.Is(err, driver.ErrFull) && moved > 1:
			bytes /= 2
		case err != nil:
			return fmt.Errorf("giving the application's data checksums: %w", err)
		default:
			total += moved
			s.txs.unmigrated.Store(!done)
		}
	}
	return nil
}
