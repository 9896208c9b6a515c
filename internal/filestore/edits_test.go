package filestore

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/layout"
)

func accountKey(n int) []byte { return fmt.Appendf(nil, "account-%04d", n) }

// withAccounts returns a store that has n values in its file.
func withAccounts(t *testing.T, n int) *Store {
	s := open(t, tempPath(t), journaled, Options{})
	require.NoError(t, s.Update(t.Context(), driver.ID{}, false, func(tx *Tx) (err error) {
		for i := 0; i < n && err == nil; i++ {
			err = tx.Data().Put(accountKey(i), make([]byte, 200))
		}
		return err
	}))
	require.NoError(t, s.journal.Checkpoint(t.Context()))
	return s
}

func TestADamagedPageOfDataStopsNoCheckpoint(t *testing.T) {
	t.Parallel()
	const accounts, elements = 80, 16
	harms := map[string]func(page []byte){
		"first key": func(page []byte) { page[elements+binary.NativeEndian.Uint32(page[elements+4:])+3] ^= 2 },
		"overflow":  func(page []byte) { page[12] ^= 1 },
		"zeroed":    func(page []byte) { clear(page) },
	}
	writes := map[string]func(b *Bucket, key []byte) error{
		"put":    func(b *Bucket, key []byte) error { return b.Put(key, key) },
		"delete": (*Bucket).Delete,
	}
	for harmName, harm := range harms {
		for writeName, write := range writes {
			t.Run(harmName+"/"+writeName, func(t *testing.T) {
				t.Parallel()
				s := withAccounts(t, accounts)
				image, err := os.ReadFile(s.Path())
				require.NoError(t, err)
				// Only a leaf has a key that is not the first of its page.
				at := bytes.Index(image, accountKey(accounts/2)) / boltfile.PageSize * boltfile.PageSize
				page := image[at:][:boltfile.PageSize]
				harm(page)
				file, err := os.OpenFile(s.Path(), os.O_WRONLY, 0)
				require.NoError(t, err)
				_, err = file.WriteAt(page, int64(at))
				require.NoError(t, err)
				require.NoError(t, file.Close())

				refused := 0
				for n := range accounts {
					err := s.Update(t.Context(), driver.ID{}, false, func(tx *Tx) error { return write(tx.Data(), accountKey(n)) })
					if err != nil {
						require.ErrorIs(t, err, driver.ErrDamaged)
						refused++
					}
				}
				require.NoError(t, s.journal.Checkpoint(t.Context()), "one page has stopped every write")
				require.NoError(t, add(s, 1))
				assert.Positive(t, refused)
				assert.Less(t, refused, accounts/2)
			})
		}
	}
}

func TestWritesOfSoundPagesGoThroughTheLog(t *testing.T) {
	t.Parallel()
	const accounts = 2000 // for three levels of pages
	require.NoError(t, withAccounts(t, accounts).Update(t.Context(), driver.ID{}, false, func(tx *Tx) error {
		for n := range accounts {
			require.NoError(t, tx.Data().Delete(accountKey(n)))
		}
		assert.True(t, layout.CanApply(tx.view.Tx, tx.view.Edits()))
		return nil
	}))
}

// The cost of one deletion after another would grow with the square of their number.
func TestNeighboursAreDeletedAsOneRun(t *testing.T) {
	t.Parallel()
	const accounts = 1000
	s := withAccounts(t, accounts)
	var edits []*layout.Edit
	require.ErrorIs(t, s.Update(t.Context(), driver.ID{}, false, func(tx *Tx) error {
		for n := range accounts {
			require.NoError(t, tx.Data().Delete(accountKey(n)))
		}
		edits = tx.view.Edits()
		return assert.AnError
	}), assert.AnError)
	edit(t, s, func(w *writeTx) error {
		err := w.ApplyEdits(edits)
		stats := w.Tx.Stats()
		assert.Less(t, stats.GetCursorCount(), int64(accounts+accounts/2), "each deletion has mended a link")
		return err
	})
	assert.Empty(t, damageIn(t, s))
}
