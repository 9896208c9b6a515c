package onceward_test

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/onceward/onceward"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func tempPath(tb testing.TB) string { return filepath.Join(tb.TempDir(), "once.db") }

// openStore opens a new store, which is closed and checked when the test ends.
func openStore(tb testing.TB, opts onceward.Options) *onceward.Store {
	tb.Helper()
	return openAt(tb, tempPath(tb), opts)
}

func openAt(tb testing.TB, path string, opts onceward.Options) *onceward.Store {
	tb.Helper()
	s, err := onceward.Open(path, quietly(opts))
	require.NoError(tb, err)
	tb.Cleanup(func() {
		require.NoError(tb, s.Close())
		require.NoError(tb, s.Shutdown(context.Background()))
		requireSound(tb, path)
	})
	return s
}

func quietly(opts onceward.Options) onceward.Options {
	if opts.Logger == nil {
		opts.Logger = slog.New(slog.DiscardHandler)
	}
	return opts
}

// requireSound checks the file that a test has left, unless it has removed it or holds it still.
func requireSound(tb testing.TB, path string) {
	s, err := onceward.Open(path, quietly(onceward.Options{ReadOnly: true, AllowMissingKeys: true, LockWait: 1}))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, onceward.ErrLocked) {
		return
	}
	require.NoError(tb, err)
	defer s.Close()
	require.Empty(tb, findDamage(tb, s))
}
