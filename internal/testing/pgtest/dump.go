package pgtest

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// DumpSQL returns a dump of the server's database as plain SQL, which can be searched.
func (s *Server) DumpSQL(t testing.TB) []byte {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), filepath.Join(s.bin, "pg_dump"), "--dbname", s.URL()).Output()
	require.NoError(t, err)
	return out
}

// WALFolder returns the folder of the server's write-ahead log.
func (s *Server) WALFolder() string { return filepath.Join(s.data(), "pg_wal") }
