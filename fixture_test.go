package onceward_test

import (
	"context"
	"log/slog"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/onceward/onceward"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func tempPath(tb testing.TB) string { return filepath.Join(tb.TempDir(), "once.db") }

// openStore opens a new store, which is closed when the test ends.
func openStore(tb testing.TB, opts onceward.Options) *onceward.Store {
	tb.Helper()
	return openAt(tb, tempPath(tb), opts)
}

func openAt(tb testing.TB, path string, opts onceward.Options) *onceward.Store {
	tb.Helper()
	if opts.Logger == nil {
		opts.Logger = slog.New(slog.DiscardHandler)
	}
	s, err := onceward.Open(path, opts)
	require.NoError(tb, err)
	tb.Cleanup(func() {
		require.NoError(tb, s.Close())
		require.NoError(tb, s.Shutdown(context.Background()))
	})
	return s
}
