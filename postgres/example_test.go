package postgres_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
	"github.com/onceward/onceward/postgres"
)

// An order is inserted exactly once, whichever replica gets each retry.
func ExampleOpen() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Panic(err)
	}
	defer pool.Close()
	if _, err := pool.Exec(ctx, `CREATE TABLE IF NOT EXISTS orders (id serial, item text)`); err != nil {
		log.Panic(err)
	}

	store, err := postgres.Open(ctx, pool, postgres.Options{})
	if err != nil {
		log.Panic(err)
	}
	defer store.Close()

	req := onceward.Request{Scope: "acme", Key: "order-1", Fingerprint: onceward.FingerprintBytes([]byte("tea"))}
	for range 2 {
		id, replayed, err := postgres.DoTx(ctx, store, req, func(ctx context.Context, tx pgx.Tx, _ *onceward.Claim) (id int, err error) {
			err = tx.QueryRow(ctx, `INSERT INTO orders (item) VALUES ('tea') RETURNING id`).Scan(&id)
			return id, err
		})
		fmt.Println(id, replayed, err)
	}
	// It prints:
	// 1 false <nil>
	// 1 true <nil>
}

// placeOrder is a handler for the middleware to guard, with MarksNoReturn set.
func placeOrder(pool *pgxpool.Pool) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		ctx := r.Context()
		resp := onceward.Response{Status: http.StatusCreated}
		tx, err := pool.Begin(ctx)
		if err == nil {
			defer func() { _ = tx.Rollback(ctx) }()
			err = tx.QueryRow(ctx, `INSERT INTO orders (item) VALUES ('tea') RETURNING id::text`).Scan(&resp.Body)
		}
		if err == nil {
			err = postgres.Commit(ctx, tx, oncehttp.ClaimFrom(ctx), resp)
		}
		if err != nil {
			http.Error(w, "try again", http.StatusServiceUnavailable)
			return
		}
		w.WriteHeader(resp.Status)
		_, _ = w.Write(resp.Body)
	}
}
