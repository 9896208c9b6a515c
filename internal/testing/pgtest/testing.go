package pgtest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
)

const (
	serverVariable = "ONCEWARD_TEST_POSTGRES"
	noSkipVariable = "ONCEWARD_TEST_NO_SKIP"
)

// shared is the server behind Database. Making a cluster takes a second or more, so a test binary makes one.
var shared struct {
	sync.Mutex
	server *Server
	// spare holds emptied databases: making one costs more than most tests do.
	spare []reusable
}

// reusable is a database of the shared server, and the connection that empties it.
type reusable struct {
	url     string
	cleaner *pgx.Conn
}

// empty ends a database's other sessions, and drops every schema that a test can have used.
const empty = `
	SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid();
	DO $$ DECLARE name text; BEGIN
		FOR name IN SELECT nspname FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname <> 'information_schema' LOOP
			EXECUTE format('DROP SCHEMA %I CASCADE', name);
		END LOOP;
	END $$;
	CREATE SCHEMA public`

// Database returns the postgres:// URL of an empty database, which is the test's until it ends.
//
// It is made on the server whose URL is in ONCEWARD_TEST_POSTGRES, or else on one that the tests of this
// process share; call [CloseShared] from TestMain. With neither, the test is skipped (see [Unavailable]).
func Database(t testing.TB) string {
	t.Helper()
	if admin := os.Getenv(serverVariable); admin != "" {
		db, name := create(t, admin)
		t.Cleanup(func() {
			if err := execute(admin, "DROP DATABASE "+name+" WITH (FORCE)"); err != nil {
				t.Errorf("drop the test database: %v", err)
			}
		})
		return db
	}
	db := sharedDatabase(t)
	t.Cleanup(func() {
		if _, err := db.cleaner.Exec(context.Background(), empty); err != nil {
			t.Errorf("empty the test database: %v", err)
			return
		}
		shared.Lock()
		defer shared.Unlock()
		shared.spare = append(shared.spare, db)
	})
	return db.url
}

func create(t testing.TB, admin string) (db, name string) {
	t.Helper()
	u, err := url.Parse(admin)
	if err != nil || (u.Scheme != "postgres" && u.Scheme != "postgresql") {
		// Neither the value nor the error is shown: both can hold a password.
		t.Fatalf("%s must be a URL such as postgres://user:password@127.0.0.1:5432/postgres", serverVariable)
	}
	name = "onceward_test_" + strings.ToLower(rand.Text())
	if err := execute(admin, "CREATE DATABASE "+name); err != nil {
		t.Fatalf("create a test database: %v", err)
	}
	query := u.Query()
	query.Del("dbname") // it would override the path
	u.Path, u.RawQuery = "/"+name, strings.ReplaceAll(query.Encode(), "+", "%20")
	return u.String(), name
}

// CloseShared removes the server that Database started, if it started one. Call it from TestMain, after m.Run.
func CloseShared() {
	shared.Lock()
	defer shared.Unlock()
	if shared.server == nil {
		return
	}
	for _, db := range shared.spare {
		_ = db.cleaner.Close(context.Background()) // the server is about to go
	}
	if err := shared.server.Close(); err != nil {
		fmt.Fprintln(os.Stderr, "pgtest:", err)
	}
	shared.server, shared.spare = nil, nil
}

// Private starts a server for one test, which may stop and restart it, and closes it when the test ends.
// It ignores ONCEWARD_TEST_POSTGRES, because that server is not ours to stop.
func Private(t testing.TB, opts Options) *Server {
	t.Helper()
	s := mustStart(t, opts)
	t.Cleanup(func() {
		if err := s.Close(); err != nil {
			t.Error(err)
		}
	})
	return s
}

// Standby starts a hot standby of a private server, and closes it when the test ends.
func Standby(t testing.TB, primary *Server) *Server {
	t.Helper()
	s, err := primary.startStandby(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := s.Close(); err != nil {
			t.Error(err)
		}
	})
	return s
}

// Unavailable skips a test for want of a program, or fails it when ONCEWARD_TEST_NO_SKIP=1.
func Unavailable(t testing.TB, cause error) {
	t.Helper()
	if os.Getenv(noSkipVariable) == "1" {
		t.Fatalf("%v; %s=1 forbids skipping", cause, noSkipVariable)
	}
	t.Skip(cause)
}

func sharedDatabase(t testing.TB) (db reusable) {
	t.Helper()
	shared.Lock()
	defer shared.Unlock()
	if shared.server == nil {
		// This server never loses power.
		shared.server = mustStart(t, Options{Settings: map[string]string{"fsync": "off", "autovacuum": "off", "max_connections": "300"}})
	}
	if n := len(shared.spare); n > 0 {
		db, shared.spare = shared.spare[n-1], shared.spare[:n-1]
		return db
	}
	url, _ := create(t, shared.server.URL())
	cleaner, err := pgx.Connect(t.Context(), url+"&application_name=pgtest")
	if err != nil {
		t.Fatalf("connect to a test database: %v", err)
	}
	return reusable{url, cleaner}
}

func mustStart(t testing.TB, opts Options) *Server {
	t.Helper()
	s, err := start(t.Context(), opts, (*Server).copyCluster)
	if errors.Is(err, ErrNotInstalled) {
		Unavailable(t, err)
	}
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func execute(url, sql string) error {
	ctx, cancel := context.WithTimeout(context.Background(), startLimit)
	defer cancel()
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	_, err = conn.Exec(ctx, sql)
	return err
}
