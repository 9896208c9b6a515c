package ownerlock_test

import (
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/ownerlock"
)

func newStore(t *testing.T) string {
	folder, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	store := filepath.Join(folder, "jobs.db")
	require.NoError(t, os.WriteFile(store, nil, 0o600))
	return store
}

func acquire(t *testing.T, store string) *ownerlock.Lock {
	l, err := ownerlock.Acquire(store)
	require.NoError(t, err)
	t.Cleanup(l.Release)
	return l
}

func TestALockIsHeldUntilItsOwnerEnds(t *testing.T) {
	store := newStore(t)
	released, died := acquire(t, store), acquire(t, store)
	assert.True(t, ownerlock.Held(store, released.Name))
	assert.False(t, ownerlock.Held(store+".backup", released.Name))

	released.Release()
	assert.False(t, ownerlock.Held(store, released.Name))
	assert.True(t, ownerlock.AnyHeld(store))

	require.NoError(t, died.File.Close())
	assert.False(t, ownerlock.Held(store, died.Name))
	assert.False(t, ownerlock.AnyHeld(store))
}

func TestAcquireRemovesOnlyTheFilesOfDeadOwners(t *testing.T) {
	store := newStore(t)
	live, dead := acquire(t, store), acquire(t, store)
	require.NoError(t, dead.File.Close())
	require.NoError(t, os.WriteFile(store+".run-notes", nil, 0o600))

	acquire(t, store)
	assert.NoFileExists(t, dead.File.Name())
	assert.FileExists(t, live.File.Name())
	assert.FileExists(t, store+".run-notes")
}

func TestANewLockSurvivesTheCleaningOfOthers(t *testing.T) {
	store := newStore(t)
	var owners sync.WaitGroup
	for range 8 {
		owners.Go(func() {
			for range 200 {
				l, err := ownerlock.Acquire(store)
				if !assert.NoError(t, err) {
					return
				}
				assert.True(t, ownerlock.Held(store, l.Name))
				l.Release()
			}
		})
	}
	owners.Wait()
}
