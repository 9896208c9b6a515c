//go:build unix

package postgres_test

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/oncehttp"
)

// steps returns the shell blocks of the manual's page.
func steps(t *testing.T) (copyRecords, startProxy, migrate string) {
	page, err := os.ReadFile("../docs/sql.md")
	require.NoError(t, err)
	blocks := regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(string(page), -1)
	require.Len(t, blocks, 3, "every block must be run")
	return blocks[0][1], blocks[1][1], blocks[2][1]
}

func serve(t *testing.T, s *onceward.Store, opts oncehttp.Options, handler http.Handler) string {
	opts.Scope = func(r *http.Request) string { return r.Header.Get("X-Tenant") }
	guard, err := oncehttp.Middleware(s, opts)
	require.NoError(t, err)
	server := httptest.NewServer(guard(handler))
	t.Cleanup(server.Close)
	return server.URL
}

func posts(t *testing.T, url, key string, want answer) {
	t.Helper()
	got, err := post(t.Context(), url, key)
	require.NoError(t, err)
	assert.Equal(t, want, got)
}

func TestTheManualMovesAServiceFromAFileToReplicas(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	copyRecords, proxyLine, _ := steps(t)
	dir, db := t.TempDir(), pgtest.Database(t)
	var orders atomic.Int64
	shop := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusCreated)
		fmt.Fprint(w, "order ", orders.Add(1))
	})
	embedded := open(t, filepath.Join(dir, "keys.db"))
	posts(t, serve(t, embedded, oncehttp.Options{}, shop), "old", answer{201, "order 1", false})
	require.NoError(t, embedded.Shutdown(t.Context()))

	out, err := shell(t, dir, copyRecords, "DATABASE_URL="+db).CombinedOutput()
	require.NoError(t, err, "%s", out)
	assert.Contains(t, string(out), "Copied 1 record")

	upstream := httptest.NewServer(shop)
	defer upstream.Close()
	for i, url := range []string{
		serve(t, open(t, db), oncehttp.Options{}, shop),
		serve(t, open(t, db), oncehttp.Options{}, shop),
		startProxy(t, proxyLine, "DATABASE_URL="+db, "ADDRESS=127.0.0.1:0", "UPSTREAM="+upstream.URL).url,
	} {
		posts(t, url, "old", answer{201, "order 1", true})
		posts(t, url, "new", answer{201, "order 2", i > 0})
	}
}

func newPool(t *testing.T, db string) *pgxpool.Pool {
	pool, err := pgxpool.New(t.Context(), db)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

func TestTheManualsMigrationAndGrantsAreEnough(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	if _, err := exec.LookPath("psql"); err != nil {
		pgtest.Unavailable(t, err)
	}
	_, _, migrate := steps(t)
	db, role, password := pgtest.Database(t), "onceward_test_"+strings.ToLower(rand.Text()), rand.Text()
	admin := newPool(t, db)
	_, err := admin.Exec(t.Context(), "CREATE ROLE "+role+" LOGIN PASSWORD '"+password+"'")
	require.NoError(t, err)
	defer func() {
		_, err := admin.Exec(t.Context(), "DROP OWNED BY "+role+"; DROP ROLE "+role)
		assert.NoError(t, err)
	}()
	service, err := url.Parse(db)
	require.NoError(t, err)
	service.User = url.UserPassword(role, password)
	file := newFile(t)
	s := open(t, file)
	put(t, s, request("k"), unknown, "a")
	require.NoError(t, s.Close())
	copies(t, file, service.String(), 1, "have an administrator apply")

	out, err := shell(t, t.TempDir(), migrate, "ADMIN_URL="+db, "ROLE="+role).CombinedOutput()
	require.NoError(t, err, "%s", out)
	copies(t, file, service.String(), 0, `"added":1,`)
	s = open(t, service.String())
	put(t, s, request("new"), completed, "a")
	require.NoError(t, s.Close())
}

func TestTheManualsHandlerCommitsWithItsRecord(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	db := pgtest.Database(t)
	pool := newPool(t, db)
	url := serve(t, open(t, db), oncehttp.Options{MarksNoReturn: true}, placeOrder(pool))
	posts(t, url, "k", answer{503, "try again\n", false})
	_, err := pool.Exec(t.Context(), `CREATE TABLE orders (id serial, item text)`)
	require.NoError(t, err)
	posts(t, url, "k", answer{201, "1", false})
	posts(t, url, "k", answer{201, "1", true})
}

// The example has no Output comment, which would fail it where there is no server.
func TestTheExamplePrintsWhatItSays(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	cmd := shell(t, t.TempDir(), "onceward", "DATABASE_URL="+pgtest.Database(t), asExample+"=1")
	var log strings.Builder
	cmd.Stderr = &log
	out, err := cmd.Output()
	require.NoError(t, err, log.String())
	assert.Equal(t, "1 false <nil>\n1 true <nil>\n", string(out))
}
