package main

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"iter"
	"net/url"
	"path/filepath"
	"runtime"
	"sync"
	"time"

	"github.com/mattn/go-sqlite3" // the C library itself: its translations to Go are slower
)

// Rows of this size do better in a rowid table with a small index than in a WITHOUT ROWID table.
// The expiry is fixed by the reservation, so that completing touches no index.
const (
	sqliteSchema = `CREATE TABLE records (key TEXT NOT NULL UNIQUE, fingerprint BLOB NOT NULL, expires INTEGER NOT NULL, body BLOB);
		CREATE INDEX records_expires ON records (expires)`
	sqliteRead   = `SELECT fingerprint, body FROM records WHERE key = ? AND expires > ?`
	sqliteInsert = `INSERT INTO records VALUES (?1, ?2, ?3, ?4)
		ON CONFLICT (key) DO UPDATE SET fingerprint = ?2, expires = ?3, body = ?4 WHERE expires <= ?5`
	sqliteComplete = `UPDATE records SET body = ? WHERE key = ?`
)

func init() {
	sql.Register("sqlite-mapped", &sqlite3.SQLiteDriver{ConnectHook: func(conn *sqlite3.SQLiteConn) error {
		// The hook is only reached with cgo, without which the connection has no methods.
		execer, ok := any(conn).(driver.ExecerContext)
		if !ok {
			return errors.New("SQLite needs cgo")
		}
		_, err := execer.ExecContext(context.Background(), "PRAGMA mmap_size = 2147418112", nil)
		return err
	}})
}

// sqliteStore has one writing connection, which never meets SQLITE_BUSY, and a pool of readers.
type sqliteStore struct {
	// turn queues writers in order: database/sql would pick among waiters at random, and starve some.
	turn                   sync.Mutex
	writer, readers        *sql.DB
	read, insert, complete *sql.Stmt
}

func openSQLite(ctx context.Context, dir string, _ int) (store, error) {
	dsn := url.URL{Scheme: "file", Path: filepath.Join(dir, "sqlite.db"),
		RawQuery: "_journal_mode=WAL&_synchronous=FULL&_cache_size=-131072&_mutex=no"}
	s := new(sqliteStore)
	var err error
	if s.writer, err = sql.Open("sqlite-mapped", dsn.String()); err != nil {
		return nil, err
	}
	s.writer.SetMaxOpenConns(1)
	if _, err = s.writer.ExecContext(ctx, sqliteSchema); err != nil {
		return nil, err
	}
	if s.readers, err = sql.Open("sqlite-mapped", dsn.String()); err != nil {
		return nil, err
	}
	s.readers.SetMaxOpenConns(2 * runtime.NumCPU())
	s.readers.SetMaxIdleConns(2 * runtime.NumCPU())
	if s.read, err = s.readers.PrepareContext(ctx, sqliteRead); err != nil {
		return nil, err
	}
	if s.insert, err = s.writer.PrepareContext(ctx, sqliteInsert); err != nil {
		return nil, err
	}
	s.complete, err = s.writer.PrepareContext(ctx, sqliteComplete)
	return s, err
}

// write runs one statement on the writing connection, and returns how many rows it changed.
func (s *sqliteStore) write(exec func() (sql.Result, error)) (int, error) {
	s.turn.Lock()
	defer s.turn.Unlock()
	result, err := exec()
	if err != nil {
		return 0, err
	}
	n, err := result.RowsAffected()
	return int(n), err
}

func (s *sqliteStore) reserve(ctx context.Context, req request) (completer, []byte, error) {
	fp := req.fingerprint()
	for claimed := 0; claimed == 0; { // again only if another caller took the key between the two statements
		var stored, body []byte
		now := time.Now()
		err := s.read.QueryRowContext(ctx, req.key, now.UnixNano()).Scan(&stored, &body)
		if err == nil {
			body, err = replay(fp, stored, body)
			return nil, body, err
		}
		if !errors.Is(err, sql.ErrNoRows) {
			return nil, nil, err
		}
		claimed, err = s.write(func() (sql.Result, error) {
			return s.insert.ExecContext(ctx, req.key, fp[:], req.due.UnixNano(), nil, now.UnixNano())
		})
		if err != nil {
			return nil, nil, err
		}
	}
	return func(ctx context.Context, body []byte) error {
		_, err := s.write(func() (sql.Result, error) { return s.complete.ExecContext(ctx, body, req.key) })
		return err
	}, nil, nil
}

func (s *sqliteStore) load(ctx context.Context, reqs iter.Seq[request]) error {
	return inBatches(reqs, 50_000, func(batch []request) error {
		tx, err := s.writer.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		insert := tx.StmtContext(ctx, s.insert)
		for _, req := range batch {
			fp := req.fingerprint()
			if _, err := insert.ExecContext(ctx, req.key, fp[:], req.due.UnixNano(), req.body, 0); err != nil {
				return errors.Join(err, tx.Rollback())
			}
		}
		return tx.Commit()
	})
}

func (s *sqliteStore) settle(ctx context.Context) error {
	_, err := s.writer.ExecContext(ctx, "PRAGMA wal_checkpoint(TRUNCATE)")
	return err
}

func (s *sqliteStore) sweep(ctx context.Context) (int, error) {
	return s.write(func() (sql.Result, error) {
		return s.writer.ExecContext(ctx, "DELETE FROM records WHERE expires <= ?", time.Now().UnixNano())
	})
}

func (s *sqliteStore) version(ctx context.Context) (version string, err error) {
	err = s.writer.QueryRowContext(ctx, "SELECT 'SQLite ' || sqlite_version()").Scan(&version)
	return version, err
}

func (s *sqliteStore) close() error { return errors.Join(s.readers.Close(), s.writer.Close()) }
