package pgtest

import (
	"fmt"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
)

// Pooler starts a PgBouncer on a loopback port in front of a database, for as long as the
// test lasts, and returns the URL through it. Each setting is a line of pgbouncer.ini.
// Unless they say otherwise, it does not keep prepared statements.
func Pooler(t testing.TB, database string, settings ...string) string {
	t.Helper()
	program := findPooler(t)
	server, err := pgx.ParseConfig(database)
	require.NoError(t, err)
	port, err := FreePort()
	require.NoError(t, err)
	// The folder of t.TempDir is closed to the user that PgBouncer runs as under root.
	dir, err := os.MkdirTemp("", "pgtest-")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })

	users, ini := filepath.Join(dir, "users"), filepath.Join(dir, "pgbouncer.ini")
	config := fmt.Sprintf("[databases]\n* = host=%s port=%d\n[pgbouncer]\n", server.Host, server.Port)
	config += fmt.Sprintf("listen_addr = 127.0.0.1\nlisten_port = %d\nunix_socket_dir =\nauth_file = %s\n", port, users)
	if PoolerKeepsStatements(t) {
		config += "max_prepared_statements = 0\n"
	}
	for _, setting := range settings {
		config += setting + "\n"
	}
	require.NoError(t, os.WriteFile(ini, []byte(config), 0o600))
	require.NoError(t, os.WriteFile(users, fmt.Appendf(nil, "%q %q\n", server.User, server.Password), 0o600))
	owner, err := handOver(dir, ini, users)
	require.NoError(t, err)

	cmd := exec.Command(program, "--quiet", ini)
	owner.apply(cmd)
	dieWithParent(cmd)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait() // it reports the kill
	})
	address := net.JoinHostPort("127.0.0.1", strconv.Itoa(port))
	require.Eventually(t, func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	}, startLimit, 5*time.Millisecond, "PgBouncer did not start")

	through := url.URL{
		Scheme: "postgres", User: url.UserPassword(server.User, server.Password),
		Host: address, Path: server.Database, RawQuery: "sslmode=disable",
	}
	return through.String()
}

func findPooler(t testing.TB) string {
	t.Helper()
	program, err := exec.LookPath("pgbouncer")
	if err != nil {
		program, err = exec.LookPath("/usr/sbin/pgbouncer") // on Debian, that is on root's PATH only
	}
	if err != nil {
		Unavailable(t, err)
	}
	return program
}

// PoolerKeepsStatements reports whether the installed PgBouncer has max_prepared_statements.
// Older ones refuse the setting.
func PoolerKeepsStatements(t testing.TB) bool {
	t.Helper()
	out, err := exec.Command(findPooler(t), "--version").Output()
	require.NoError(t, err)
	var major, minor int
	_, err = fmt.Sscanf(string(out), "PgBouncer %d.%d", &major, &minor)
	require.NoError(t, err)
	return major > 1 || minor >= 21
}
