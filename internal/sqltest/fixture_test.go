//go:build linux

package sqltest

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/mattn/go-sqlite3"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/oncesql"
	"github.com/onceward/onceward/oncetest"
	"github.com/onceward/onceward/postgres"
)

func TestMain(m *testing.M) {
	if plan := os.Getenv(victimVariable); plan != "" {
		fmt.Println("the victim was not killed:", runVictim(plan))
		os.Exit(1)
	}
	m.Run()
	pgtest.CloseShared()
	if sharedMariaDB.server != nil {
		sharedMariaDB.server.close()
	}
}

// These are named as oncesql.Schema takes them.
const (
	sqlite     = "sqlite"
	postgreSQL = "postgresql"
	mariaDB    = "mysql"
)

var drivers = map[string]driver.Driver{sqlite: &sqlite3.SQLiteDriver{}, postgreSQL: stdlib.GetDefaultDriver(), mariaDB: mysql.MySQLDriver{}}

// A database is a pool of connections to one that has the table effects.
type database struct {
	*sql.DB
	*faults
	kind string
}

func connect(kind, address string) *database {
	f := &faults{driver: drivers[kind], address: address}
	return &database{sql.OpenDB(f), f, kind}
}

func open(t *testing.T, kind, address string) *database {
	db := connect(kind, address)
	t.Cleanup(func() { _ = db.Close() })
	return db
}

func newDatabase(t *testing.T, kind string) *database {
	var address string
	switch kind {
	case sqlite:
		address = "file:" + filepath.Join(t.TempDir(), "app.db") + "?_journal_mode=WAL"
	case postgreSQL:
		address = pgtest.Database(t)
	case mariaDB:
		address = newMariaDB(t)
	}
	db := open(t, kind, address)
	execute(t, db.DB, `CREATE TABLE effects (name varchar(100))`)
	return db
}

func eachDatabase(t *testing.T, test func(*testing.T, *database)) {
	t.Parallel()
	for kind := range drivers {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			test(t, newDatabase(t, kind))
		})
	}
}

func execute(t *testing.T, db *sql.DB, statement string) {
	t.Helper()
	_, err := db.ExecContext(context.Background(), statement)
	require.NoError(t, err)
}

// count counts the rows of a table, which a condition may follow.
func (db *database) count(t *testing.T, rows string) (n int) {
	t.Helper()
	require.NoError(t, db.QueryRowContext(t.Context(), `SELECT count(*) FROM `+rows).Scan(&n))
	return n
}

const (
	effects  = `effects`
	receipts = `onceward_receipts WHERE state = 'committed'`
	bars     = `onceward_receipts WHERE state = 'barred' AND id <> 'database'`

	insertEffect = `INSERT INTO effects VALUES `
)

type work = func(context.Context, *sql.Tx) (string, error)

// effect returns work that adds a row, and gives its name.
func effect(name string) work {
	return func(ctx context.Context, tx *sql.Tx) (string, error) {
		_, err := tx.ExecContext(ctx, insertEffect+`('`+name+`')`)
		return name, err
	}
}

// effectThen returns work that adds the row "first", and goes on with rest.
func effectThen(rest func(context.Context, *sql.Tx) error) work {
	return func(ctx context.Context, tx *sql.Tx) (string, error) {
		name, err := effect("first")(ctx, tx)
		if err == nil {
			err = rest(ctx, tx)
		}
		return name, err
	}
}

func request(key string) onceward.Request {
	return onceward.Request{Scope: "shop", Key: key, Fingerprint: onceward.FingerprintBytes([]byte("order")), TTL: time.Hour}
}

func (db *database) do(ctx context.Context, store *onceward.Store, key string, w work) (string, error) {
	v, _, err := oncesql.Do(ctx, store, db.DB, request(key), w)
	return v, err
}

// requireAnswer sends the key "k" with work that would give "retry", and checks its answer and that there is one effect.
func (db *database) requireAnswer(t *testing.T, store *onceward.Store, want string) {
	t.Helper()
	got, replayed, err := oncesql.Do(t.Context(), store, db.DB, request("k"), effect("retry"))
	require.NoError(t, err)
	require.Equal(t, want, got)
	require.Equal(t, want != "retry", replayed)
	require.Equal(t, 1, db.count(t, effects))
	require.Equal(t, 1, db.count(t, effects+` WHERE name = '`+want+`'`))
}

// requireHeld checks that the key "k" is unknown, and that its retry does not run.
func (db *database) requireHeld(t *testing.T, store *onceward.Store) {
	t.Helper()
	before := db.count(t, effects)
	_, err := db.do(t.Context(), store, "k", effect("retry"))
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	require.Equal(t, before, db.count(t, effects))
}

func stateOf(t *testing.T, store *onceward.Store, key string) onceward.State {
	t.Helper()
	rec, err := store.Get(t.Context(), "shop", key)
	require.NoError(t, err)
	return rec.State
}

// attached returns a harness whose store has db attached.
func attached(t *testing.T, db *database) *oncetest.Harness {
	h := oncetest.New(t, onceward.Options{})
	require.NoError(t, oncesql.Attach(t.Context(), h.Store(), db.DB))
	return h
}

// openStore opens a store in real time, at a path or a URL.
func openStore(ctx context.Context, place string, opts onceward.Options) (*onceward.Store, error) {
	opts.Logger = slog.New(slog.DiscardHandler)
	if strings.HasPrefix(place, "postgres") {
		return postgres.Connect(ctx, place, postgres.Options{Store: opts, Lease: 2 * time.Second})
	}
	return onceward.Open(place, opts)
}

func storeAt(t *testing.T, place string, opts onceward.Options) *onceward.Store {
	store, err := openStore(t.Context(), place, opts)
	require.NoError(t, err)
	t.Cleanup(func() { _ = store.Close() })
	return store
}

func newPath(t *testing.T) string { return filepath.Join(t.TempDir(), "store.db") }

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for began := time.Now(); !done(); time.Sleep(10 * time.Millisecond) {
		require.Less(t, time.Since(began), time.Minute, "waiting until %s", what)
	}
}
