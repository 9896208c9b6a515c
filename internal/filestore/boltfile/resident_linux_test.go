package boltfile

import (
	"bytes"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"
)

// residentKiB returns how much of the file at path this process has mapped in.
func residentKiB(t *testing.T, path string) int {
	t.Helper()
	maps, err := os.ReadFile("/proc/self/smaps")
	require.NoError(t, err)
	found := regexp.MustCompile(`(?s)` + regexp.QuoteMeta(path) + `\n.*?Rss:\s+(\d+)`).FindSubmatch(maps)
	require.NotNil(t, found)
	size, err := strconv.Atoi(string(found[1]))
	require.NoError(t, err)
	return size
}

func TestLargeValuesLeaveResidentMemoryAndStayReadable(t *testing.T) {
	t.Parallel()
	path, name, value := filepath.Join(t.TempDir(), "large.db"), []byte("name"), bytes.Repeat([]byte("v"), 1<<20)
	db, err := bbolt.Open(path, 0o600, nil)
	require.NoError(t, err)
	defer db.Close()
	require.NoError(t, db.Update(func(tx *bbolt.Tx) error {
		bucket, err := tx.CreateBucket(name)
		require.NoError(t, err)
		return bucket.Put(name, value)
	}))
	require.NoError(t, db.View(func(tx *bbolt.Tx) error {
		var resident ResidentSet
		mapped := tx.Bucket(name).Get(name)
		require.True(t, bytes.Equal(value, mapped))
		resident.Touched(tx, trimInterval-len(value))
		assert.GreaterOrEqual(t, residentKiB(t, path), 1024)
		resident.Touched(tx, len(value))
		assert.Zero(t, residentKiB(t, path))
		assert.True(t, bytes.Equal(value, mapped))
		return nil
	}))
}
