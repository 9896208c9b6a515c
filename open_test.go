package onceward_test

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward"
)

// setFormat spells the entry out, because its place and shape must never change.
func setFormat(version uint32, features uint64) func(*testing.T, string) {
	return func(t *testing.T, path string) {
		body := binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint32(nil, version), features)
		sum := crc32.Checksum(append([]byte("format"), body...), crc32.MakeTable(crc32.Castagnoli))
		editBolt(t, path, func(tx *bbolt.Tx) error {
			return tx.Bucket([]byte("onceward")).Put([]byte("format"), append(binary.BigEndian.AppendUint32(nil, sum), body...))
		})
	}
}

func TestAFileThatIsRefusedIsLeftAsItWas(t *testing.T) {
	original, _ := stockedFile(t)
	cutTo := func(size int64) func(*testing.T, string) {
		return func(t *testing.T, path string) { require.NoError(t, os.Truncate(path, size)) }
	}
	for name, c := range map[string]struct {
		harm func(*testing.T, string)
		want error
		says string
	}{
		"empty":               {cutTo(0), onceward.ErrDamaged, "empty"},
		"cut within a header": {cutTo(100), onceward.ErrDamaged, "truncated"},
		"cut after headers":   {cutTo(2 * pageSize), onceward.ErrDamaged, "truncated"},
		"cut in the middle":   {cutTo(20*pageSize + 1), onceward.ErrDamaged, "truncated"},
		"a newer format":      {setFormat(3, 0), onceward.ErrNewerFile, "format 3"},
		"an unknown feature":  {setFormat(1, 1<<40), onceward.ErrNewerFile, "0x10000000000"},
		"a damaged format":    {func(t *testing.T, path string) { spoil(t, path, "format", 13) }, onceward.ErrDamaged, "format"},
		"a missing bucket":    {func(t *testing.T, path string) { spoil(t, path, "unique", 5) }, onceward.ErrDamaged, "unique"},
		"a broken page":       {spoilRoot("settled"), onceward.ErrDamaged, "page"},
		"text": {func(t *testing.T, path string) {
			diskImage{"": bytes.Repeat([]byte("not a database\n"), 1000)}.write(t, path)
		}, onceward.ErrForeignFile, "not a bbolt"},
		"another program's": {func(t *testing.T, path string) {
			require.NoError(t, os.Remove(path))
			editBolt(t, path, func(tx *bbolt.Tx) error {
				_, err := tx.CreateBucket([]byte("users"))
				return err
			})
		}, onceward.ErrForeignFile, "another program"},
		"locked": {func(t *testing.T, path string) {
			db, err := bbolt.Open(path, 0, nil)
			require.NoError(t, err)
			t.Cleanup(func() { require.NoError(t, db.Close()) })
		}, onceward.ErrLocked, "lock"},
	} {
		t.Run(name, func(t *testing.T) {
			path := imageOf(t, original).write(t, tempPath(t))
			c.harm(t, path)
			before := imageOf(t, path)
			// Each Open also shows that the one before let go of the lock.
			for _, opts := range []onceward.Options{{}, {ReadOnly: true}, {SingleFile: true}, {MustExist: true}} {
				opts.LockWait = 1
				_, err := onceward.Open(path, opts)
				require.ErrorIs(t, err, c.want)
				require.ErrorContains(t, err, c.says)
				require.True(t, before.isAt(t, path))
				require.Len(t, namesBeside(t, path), 1)
			}
		})
	}
}

func TestAFileThatIsMarkedAsFormat1Opens(t *testing.T) {
	path, truth := stockedFile(t)
	setFormat(1, 0)(t, path)
	require.Equal(t, truth, takeInventory(t, openAt(t, path, onceward.Options{}), stockSize))
}

func TestAPathThatNamesNoFileGetsAnErrorAndNoFile(t *testing.T) {
	path := tempPath(t)
	for _, opts := range []onceward.Options{{ReadOnly: true}, {MustExist: true}} {
		_, err := onceward.Open(path, opts)
		require.ErrorIs(t, err, fs.ErrNotExist)
	}
	_, err := onceward.Open(filepath.Join(path, "once.db"), onceward.Options{})
	require.ErrorIs(t, err, fs.ErrNotExist)
	_, err = onceward.Open(filepath.Dir(path), onceward.Options{})
	require.ErrorIs(t, err, onceward.ErrForeignFile)
	require.Empty(t, namesBeside(t, path))
}

func TestOnlyTheOwnerCanReadTheFileAndItsBackup(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows has no modes")
	}
	path := tempPath(t)
	require.NoError(t, openAt(t, path, onceward.Options{}).Backup(t.Context(), path+".copy", nil))
	for _, path := range []string{path, path + ".copy"} {
		info, err := os.Stat(path)
		require.NoError(t, err)
		require.Equal(t, fs.FileMode(0o600), info.Mode())
	}
}
