package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
	"github.com/onceward/onceward/oncesql"
	"github.com/onceward/onceward/outbox"
)

// SQLite and PostgreSQL both take every statement in this file.
const schema = `
	CREATE TABLE IF NOT EXISTS counters (name text PRIMARY KEY, last bigint NOT NULL);
	CREATE TABLE IF NOT EXISTS invoices (number text PRIMARY KEY, order_id text NOT NULL UNIQUE, customer text NOT NULL, cents bigint NOT NULL);
	CREATE TABLE IF NOT EXISTS balances (account text PRIMARY KEY, cents bigint NOT NULL)`

func migrate(ctx context.Context, db *sql.DB) error {
	_, err := db.ExecContext(ctx, schema)
	if err != nil {
		_, err = db.ExecContext(ctx, schema) // another replica may have been creating the tables
	}
	return err
}

type invoice struct {
	Number   string `json:"number"`
	Order    string `json:"order"`
	Customer string `json:"customer"`
	Cents    int32  `json:"cents"`
}

type ledger struct{ db *sql.DB }

func (l ledger) routes(ctx context.Context, store *onceward.Store) (http.Handler, error) {
	guard, err := oncesql.Middleware(ctx, store, l.db, oncehttp.Options{
		Scope:      oncehttp.SharedScope, // a real service names the authenticated caller
		RequireKey: true,
	})
	if err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	mux.Handle("POST /invoices", guard(http.HandlerFunc(createInvoice)))
	mux.HandleFunc("GET /balances", l.showBalances)
	return mux, nil
}

func createInvoice(w http.ResponseWriter, r *http.Request) {
	var inv invoice
	if err := json.NewDecoder(r.Body).Decode(&inv); err != nil || inv.Cents <= 0 || !isName(inv.Order) || !isName(inv.Customer) {
		http.Error(w, "send JSON with an order and a customer of 1 to 100 bytes, and positive cents", http.StatusBadRequest)
		return
	}
	err := oncesql.Commit(w, r, func(w http.ResponseWriter, r *http.Request, tx *sql.Tx) error {
		body, err := issue(r.Context(), tx, inv)
		if err != nil {
			return err
		}
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusCreated)
		_, err = w.Write(body)
		return err
	})
	if invoiced, ok := errors.AsType[invoicedError](err); ok {
		http.Error(w, invoiced.Error(), http.StatusConflict)
	} else if err != nil {
		fail(w, err)
	}
}

type invoicedError struct{ number string }

func (e invoicedError) Error() string { return "the order already has the invoice " + e.number }

// issue numbers an invoice, books it and announces it. An error undoes all of that,
// the taking of the number included.
func issue(ctx context.Context, tx *sql.Tx, inv invoice) ([]byte, error) {
	// The counter's row stays locked, so invoices are issued one at a time.
	var n int64
	err := tx.QueryRowContext(ctx, `INSERT INTO counters VALUES ('invoice', 1)
		ON CONFLICT (name) DO UPDATE SET last = counters.last + 1 RETURNING last`).Scan(&n)
	if err != nil {
		return nil, err
	}
	inv.Number = fmt.Sprintf("INV-%08d", n)

	var earlier string
	switch err := tx.QueryRowContext(ctx, `SELECT number FROM invoices WHERE order_id = $1`, inv.Order).Scan(&earlier); {
	case err == nil:
		return nil, invoicedError{earlier}
	case !errors.Is(err, sql.ErrNoRows):
		return nil, err
	}
	if _, err := tx.ExecContext(ctx, `INSERT INTO invoices VALUES ($1, $2, $3, $4)`, inv.Number, inv.Order, inv.Customer, inv.Cents); err != nil {
		return nil, err
	}
	_, err = tx.ExecContext(ctx, `INSERT INTO balances VALUES ($1, $2), ('revenue', $3)
		ON CONFLICT (account) DO UPDATE SET cents = balances.cents + excluded.cents`, "owed:"+inv.Customer, inv.Cents, -inv.Cents)
	if err != nil {
		return nil, err
	}

	body, err := json.Marshal(inv)
	if err != nil {
		return nil, err
	}
	// With a key for each invoice, one that the receiver holds up delays no other.
	_, err = oncesql.Send(ctx, tx, outbox.Message{Topic: "invoices", Key: inv.Number, Body: body})
	return body, err
}

func (l ledger) showBalances(w http.ResponseWriter, r *http.Request) {
	all, err := l.balances(r.Context())
	if err != nil {
		fail(w, err)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(all) // fails only if the client has gone
}

func (l ledger) balances(ctx context.Context) (map[string]int64, error) {
	rows, err := l.db.QueryContext(ctx, `SELECT account, cents FROM balances`)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	all := map[string]int64{}
	for rows.Next() {
		var (
			account string
			cents   int64
		)
		if err := rows.Scan(&account, &cents); err != nil {
			return nil, err
		}
		all[account] = cents
	}
	return all, rows.Err()
}

// isName refuses NUL, which PostgreSQL's text cannot hold.
func isName(s string) bool { return s != "" && len(s) <= 100 && !strings.ContainsRune(s, 0) }

func fail(w http.ResponseWriter, err error) {
	slog.Error("a request failed", "error", err)
	http.Error(w, "try again", http.StatusInternalServerError)
}
