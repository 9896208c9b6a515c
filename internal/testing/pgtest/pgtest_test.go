package pgtest

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
)

func TestMain(m *testing.M) {
	defer CloseShared()
	m.Run()
}

func queryText(t *testing.T, url, sql string) (text string) {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	defer conn.Close(t.Context())
	require.NoError(t, conn.QueryRow(t.Context(), sql).Scan(&text))
	return text
}

func TestPrivateServer(t *testing.T) {
	s := Private(t, Options{Settings: map[string]string{"work_mem": "7MB"}})

	t.Run("takes settings and is durable", func(t *testing.T) {
		require.Equal(t, "7MB", queryText(t, s.URL(), "SHOW work_mem"))
		require.Equal(t, "on", queryText(t, s.URL(), "SHOW fsync"))
		require.Equal(t, "127.0.0.1", queryText(t, s.URL(), "SHOW listen_addresses"))
	})
	t.Run("keeps its data and address over a restart", func(t *testing.T) {
		url, pid := s.URL(), s.PID()
		require.NoError(t, execute(url, "CREATE TABLE kept AS SELECT 'yes' AS answer"))
		require.NoError(t, s.Restart(t.Context()))
		require.NotEqual(t, pid, s.PID())
		require.Equal(t, "yes", queryText(t, url, "SELECT answer FROM kept"))
	})
	t.Run("serves Database when the environment names it", func(t *testing.T) {
		t.Setenv(serverVariable, s.URL()+"&dbname=postgres")
		const count = "SELECT count(*)::text FROM pg_database WHERE datname LIKE 'onceward_test_%'"
		t.Run("in a test", func(t *testing.T) {
			require.Contains(t, queryText(t, Database(t), "SELECT current_database()"), "onceward_test_")
			require.Equal(t, "1", queryText(t, s.URL(), count))
		})
		require.Equal(t, "0", queryText(t, s.URL(), count))
	})
	t.Run("cuts connections when stopped and leaves nothing when closed", func(t *testing.T) {
		conn, err := pgx.Connect(t.Context(), s.URL())
		require.NoError(t, err)
		defer conn.Close(t.Context())
		require.NoError(t, s.Stop())
		require.Error(t, conn.Ping(t.Context()))
		require.NoError(t, s.Close())
		require.NoDirExists(t, s.dir)
	})
}

func TestEachTestDatabaseIsEmpty(t *testing.T) {
	for range 2 {
		t.Run("beside another, and after it", func(t *testing.T) {
			for range 2 {
				require.NoError(t, execute(Database(t), "CREATE TABLE once (n int); CREATE SCHEMA own"))
			}
		})
	}
}

func TestNewestInstalledVersionIsChosen(t *testing.T) {
	t.Setenv("PATH", "")
	root := t.TempDir()
	_, err := findBinaries(root)
	require.ErrorIs(t, err, ErrNotInstalled)

	for _, version := range []string{"9.6", "15", "17"} {
		bin := filepath.Join(root, version, "bin")
		require.NoError(t, os.MkdirAll(bin, 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(bin, "initdb"), nil, 0o600))
	}
	bin, err := findBinaries(root)
	require.NoError(t, err)
	require.Equal(t, filepath.Join(root, "17", "bin"), bin)
}

// ending panics with the way in which a test would have ended.
type ending struct{ testing.TB }

func (ending) Skip(...any)           { panic("skipped") }
func (ending) Fatalf(string, ...any) { panic("failed") }

func TestMissingServerSkipsUnlessForbidden(t *testing.T) {
	for value, want := range map[string]string{"": "skipped", "1": "failed"} {
		t.Setenv(noSkipVariable, value)
		require.PanicsWithValue(t, want, func() { Unavailable(ending{t}, ErrNotInstalled) })
	}
}
