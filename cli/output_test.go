package cli

import (
	"io"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func TestACommandWhoseOutputCannotBeWrittenFails(t *testing.T) {
	db := filepath.Join(t.TempDir(), "once.db")
	store, err := onceward.Open(db, onceward.Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	claim, _, err := store.Reserve(t.Context(), onceward.Request{Scope: "s", Key: "k", Fingerprint: onceward.NoFingerprint})
	require.NoError(t, err)
	require.NoError(t, claim.Complete(t.Context(), onceward.Response{}))
	require.NoError(t, store.Close())

	reader, closedPipe := io.Pipe()
	require.NoError(t, reader.Close())
	for _, line := range []string{"stats", "stats --json", "list", "scopes --json", "inspect k", "inspect k --json", "check", "sweep", "sweep --json"} {
		var stderr strings.Builder
		root := New(Options{})
		root.SetArgs(append(strings.Fields(line), "--db", db))
		root.SetOut(closedPipe)
		root.SetErr(&stderr)
		assert.Equal(t, 1, Execute(root), line)
		assert.Contains(t, stderr.String(), io.ErrClosedPipe.Error(), line)
	}
}
