package onceward_test

import (
	"log/slog"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func TestAServiceOutwaitsAReaderAndNoOtherService(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		readOnly       bool
		held, lockWait time.Duration
		want           error
		within         time.Duration
	}{
		"a reader":             {readOnly: true, held: 5 * time.Second, within: 6 * time.Second},
		"a reader that stays":  {readOnly: true, held: 20 * time.Second, want: onceward.ErrLocked, within: 12 * time.Second},
		"a wait that is given": {readOnly: true, held: 5 * time.Second, lockWait: time.Second, want: onceward.ErrLocked, within: time.Second},
		"a service":            {held: 5 * time.Second, want: onceward.ErrLocked, within: time.Second / 2},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				path, quiet := filepath.Join(t.TempDir(), "once.db"), slog.New(slog.DiscardHandler)
				holder, err := onceward.Open(path, onceward.Options{Logger: quiet})
				require.NoError(t, err)
				require.NoError(t, holder.Close())
				holder, err = onceward.Open(path, onceward.Options{Logger: quiet, ReadOnly: c.readOnly})
				require.NoError(t, err)
				defer holder.Close()
				defer time.AfterFunc(c.held, func() { _ = holder.Close() }).Stop()

				start := time.Now()
				store, err := onceward.Open(path, onceward.Options{Logger: quiet, LockWait: c.lockWait})
				assert.LessOrEqual(t, time.Since(start), c.within)
				require.ErrorIs(t, err, c.want)
				if err == nil {
					require.NoError(t, store.Close())
				}
			})
		})
	}
}
