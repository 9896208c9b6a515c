package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"net/url"
	"path/filepath"
	"sync"

	_ "github.com/mattn/go-sqlite3" // the C library itself: its translations to Go are slower
)

// An operation's steps lie side by side, under its row's number. A row with no value is running.
const sqliteSchema = `CREATE TABLE operations (id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, input BLOB, value BLOB);
	CREATE TABLE steps (operation INTEGER, name TEXT, value BLOB, PRIMARY KEY (operation, name)) WITHOUT ROWID`

// sqliteEngine is the least that checkpoints by hand can cost: a new operation reads nothing,
// and no index serves expiry or the search for unfinished work.
type sqliteEngine struct {
	op *operation
	// storesStarts commits each step's start, without which a step that is cut short runs again.
	storesStarts bool

	// turn queues callers in order: database/sql would pick among waiters at random, and starve some.
	turn                        sync.Mutex
	db                          *sql.DB
	begin, checkpoint, complete *sql.Stmt
}

func openSQLite(storesStarts bool) func(context.Context, string, *operation) (engine, error) {
	return func(ctx context.Context, dir string, op *operation) (engine, error) {
		dsn := url.URL{Scheme: "file", Path: filepath.Join(dir, "sqlite.db"), RawQuery: "_journal_mode=WAL&_synchronous=FULL&_cache_size=-131072&_mutex=no"}
		db, err := sql.Open("sqlite3", dsn.String())
		if err != nil {
			return nil, err
		}
		db.SetMaxOpenConns(1)
		e := &sqliteEngine{op: op, storesStarts: storesStarts, db: db}
		if err := e.prepare(ctx); err != nil {
			return nil, errors.Join(err, db.Close())
		}
		return e, nil
	}
}

func (e *sqliteEngine) prepare(ctx context.Context) (err error) {
	if _, err = e.db.ExecContext(ctx, sqliteSchema); err != nil {
		return err
	}
	if e.begin, err = e.db.PrepareContext(ctx, `INSERT INTO operations (key, input) VALUES (?, ?) ON CONFLICT DO NOTHING`); err != nil {
		return err
	}
	if e.checkpoint, err = e.db.PrepareContext(ctx, `INSERT INTO steps VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET value = ?3`); err != nil {
		return err
	}
	e.complete, err = e.db.PrepareContext(ctx, `UPDATE operations SET value = ?, input = NULL WHERE id = ?`)
	return err
}

// commit takes no context, with which the driver would start a goroutine for each statement.
func (e *sqliteEngine) commit(statement *sql.Stmt, args ...any) (sql.Result, error) {
	e.turn.Lock()
	defer e.turn.Unlock()
	return statement.Exec(args...)
}

func (e *sqliteEngine) run(ctx context.Context, key string) (last receipt, err error) {
	if err := ctx.Err(); err != nil {
		return last, err
	}
	result, err := e.commit(e.begin, key, e.op.input)
	if err != nil {
		return last, err
	}
	if inserted, _ := result.RowsAffected(); inserted == 0 { // this driver's results never fail
		return e.replay(ctx, key)
	}
	id, _ := result.LastInsertId()
	var value []byte
	for _, name := range e.op.steps {
		if e.storesStarts {
			if _, err := e.commit(e.checkpoint, id, name, nil); err != nil {
				return last, err
			}
		}
		last = e.op.effect()
		if value, err = json.Marshal(last); err != nil {
			return last, err
		}
		if _, err := e.commit(e.checkpoint, id, name, value); err != nil {
			return last, err
		}
	}
	_, err = e.commit(e.complete, value, id)
	return last, err
}

func (e *sqliteEngine) replay(ctx context.Context, key string) (last receipt, err error) {
	var value []byte
	if err := e.db.QueryRowContext(ctx, `SELECT value FROM operations WHERE key = ?`, key).Scan(&value); err != nil {
		return last, err
	}
	err = json.Unmarshal(value, &last)
	return last, err
}

func (e *sqliteEngine) close() error { return e.db.Close() }
