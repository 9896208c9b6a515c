package main

import (
	"context"
	"database/sql"
	"errors"
	"net/url"

	_ "github.com/mattn/go-sqlite3"

	"github.com/onceward/onceward"
)

type orders struct{ db *sql.DB }

// openOrders insists on synchronous=FULL. With less, a power cut can take back a row
// whose record says that it was written.
func openOrders(ctx context.Context, path string) (orders, error) {
	db, err := sql.Open("sqlite3", "file:"+url.PathEscape(path)+"?_journal_mode=WAL&_synchronous=FULL")
	if err != nil {
		return orders{}, err
	}
	_, err = db.ExecContext(ctx, `CREATE TABLE IF NOT EXISTS orders (
		id           INTEGER PRIMARY KEY,
		operation_id TEXT NOT NULL UNIQUE,
		item         TEXT NOT NULL
	)`)
	return orders{db}, err
}

// place adds one order for a key, however often it is called.
func (o orders) place(ctx context.Context, store *onceward.Store, key, item string) (id int64, replayed bool, err error) {
	req := onceward.Request{Scope: "shop", Key: key, Kind: "order", Fingerprint: onceward.FingerprintBytes([]byte(item))}
	return onceward.Do(ctx, store, req, func(ctx context.Context, c *onceward.Claim) (int64, error) {
		crashPoint("before-insert")
		result, err := o.db.ExecContext(ctx, `INSERT INTO orders (operation_id, item) VALUES (?, ?)`, c.OperationID(), item)
		if err != nil {
			return 0, err // the record becomes unknown, and reconcile will look
		}
		crashPoint("after-insert")
		return result.LastInsertId()
	})
}

// reconcile looks an interrupted order up by its operation ID.
func (o orders) reconcile(ctx context.Context, rec *onceward.Record) (onceward.Verdict, error) {
	var id int64
	err := o.db.QueryRowContext(ctx, `SELECT id FROM orders WHERE operation_id = ?`, rec.OperationID).Scan(&id)
	if errors.Is(err, sql.ErrNoRows) {
		// SQLite runs in this process, so no write of an attempt that has ended can still land.
		return onceward.Verdict{State: onceward.StateRetryable, Certain: true}, nil
	} else if err != nil {
		return onceward.Verdict{}, err
	}
	return onceward.Completed(id)
}
