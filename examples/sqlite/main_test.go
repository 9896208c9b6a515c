package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The test binary stands in for the program.
const asProgram = "SQLITE_TEST_RUN_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	m.Run()
}

func order(t *testing.T, status int, args ...string) string {
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self, args...)
	cmd.Env = append(os.Environ(), asProgram+"=1")
	output, _ := cmd.CombinedOutput()
	require.Equal(t, status, cmd.ProcessState.ExitCode(), string(output))
	return string(output)
}

func query(t *testing.T, dir, statement string) (n int) {
	o, err := openOrders(t.Context(), filepath.Join(dir, "orders.sqlite"))
	require.NoError(t, err)
	defer o.db.Close()
	require.NoError(t, o.db.QueryRowContext(t.Context(), statement).Scan(&n))
	return n
}

func TestAnOrderIsPlacedOnceWhereverTheProgramCrashes(t *testing.T) {
	for point, retry := range map[string]string{"before-insert": "order 1, replayed: false", "after-insert": "order 1, replayed: true"} {
		t.Run(point, func(t *testing.T) {
			dir := filepath.Join(t.TempDir(), "a shop? 100%")
			order(t, 137, "-dir", dir, "-crash", point, "key-1", "teapot")
			assert.Contains(t, order(t, 0, "-dir", dir, "key-1", "teapot"), retry)
			assert.Contains(t, order(t, 0, "-dir", dir, "key-1", "teapot"), "order 1, replayed: true")
			assert.Contains(t, order(t, 0, "-dir", dir, "key-2", "teapot"), "order 2, replayed: false")
			assert.Equal(t, 2, query(t, dir, "SELECT count(*) FROM orders"))
		})
	}
}

func TestSQLiteFlushesEveryCommit(t *testing.T) {
	const full = 2
	assert.Equal(t, full, query(t, t.TempDir(), "PRAGMA synchronous"))
}
