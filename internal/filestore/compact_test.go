//go:build unix

package filestore

import (
	"bytes"
	"fmt"
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/wal"
)

// duringCopy returns a Progress that runs fn once, on the goroutine that is copying.
func duringCopy(fn func()) driver.Progress {
	once := sync.OnceFunc(fn)
	return func(_, _ int64) { once() }
}

func TestWritesGoOnDuringACompactionAndSurviveACrashAfterIt(t *testing.T) {
	inBothModes(t, func(t *testing.T, config driver.Config) {
		ctx, s := t.Context(), filledStore(t, config)
		inFile, inLog := driver.ID{Scope: "new", Key: "1"}, driver.ID{Scope: "a", Key: "late"}
		deleted, err := s.Get(ctx, settledIDs[4])
		require.NoError(t, err)
		require.NoError(t, s.Compact(ctx, duringCopy(func() {
			put(t, s, inFile, driver.Completed, 0)
			put(t, s, deleted.ID, driver.Absent, deleted.Revision)
			require.NoError(t, s.SetSetting(ctx, "name", "value"))
			require.NoError(t, s.journal.Checkpoint(ctx))
			put(t, s, inLog, driver.Running, 0)
		})))
		require.True(t, s.db.Holds(s.roomOwed()), "the room was given up")
		put(t, s, strangerID, driver.Completed, 0)

		for _, s := range []*Store{s, open(t, crashCopy(t, s), config, Options{})} {
			requireKnown(t, s, inFile, inLog, strangerID, runningIDs[0], settledIDs[0])
			row, err := s.Get(ctx, deleted.ID)
			require.NoError(t, err)
			require.Equal(t, driver.Absent, row.State)
			value, err := s.Setting(ctx, "name")
			require.NoError(t, err)
			require.Equal(t, "value", value)
			require.Empty(t, damageIn(t, s))
		}
	})
}

func TestABusyCompactionLeavesNoTraceOfAnErasureInTheFileOrTheLog(t *testing.T) {
	inBothModes(t, func(t *testing.T, config driver.Config) {
		s, erased := filledStore(t, config), driver.ID{Scope: "a", Key: "zoe@example.com"}
		put(t, s, erased, driver.Absent, put(t, s, erased, driver.Completed, 0))
		require.NoError(t, s.Compact(t.Context(), duringCopy(func() {
			for i := range 3 {
				put(t, s, driver.ID{Scope: "a", Key: fmt.Sprint("new", i)}, driver.Completed, 0)
			}
		})))
		for _, suffix := range []string{"", wal.Suffix} {
			content, _ := os.ReadFile(s.Path() + suffix) // there may be no log
			require.False(t, bytes.Contains(content, []byte(erased.Key)), "what was erased is still in the file%s", suffix)
		}
	})
}
