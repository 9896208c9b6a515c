package oncesql_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncesql"
)

// The program has opened these.
var (
	store *onceward.Store
	db    *sql.DB
)

func ExampleDo() {
	ctx, key, item := context.Background(), "k1", "book"

	req := onceward.Request{Scope: "shop", Key: key, Fingerprint: onceward.FingerprintBytes([]byte(item))}
	id, replayed, err := oncesql.Do(ctx, store, db, req, func(ctx context.Context, tx *sql.Tx) (id int64, err error) {
		err = tx.QueryRowContext(ctx, `INSERT INTO orders (item) VALUES ($1) RETURNING id`, item).Scan(&id)
		return id, err
	})
	fmt.Println(id, replayed, err)
}

func ExampleStep() {
	ctx, key, item := context.Background(), "k1", "book"
	charge := func(context.Context, string) (string, error) { return "ch_1", nil }

	if err := oncesql.Attach(ctx, store, db); err != nil { // when the program starts
		log.Fatal(err)
	}

	req := onceward.Request{Scope: "shop", Key: key, Fingerprint: onceward.FingerprintBytes([]byte(item)), InSteps: true}
	id, _, err := onceward.Do(ctx, store, req, func(ctx context.Context, c *onceward.Claim) (int64, error) {
		payment, err := onceward.Step(ctx, c, "charge", charge)
		if err != nil {
			return 0, err
		}
		return oncesql.Step(ctx, store, db, c, "order", func(ctx context.Context, tx *sql.Tx) (id int64, err error) {
			err = tx.QueryRowContext(ctx, `INSERT INTO orders (item, payment) VALUES ($1, $2) RETURNING id`, item, payment).Scan(&id)
			return id, err
		})
	})
	fmt.Println(id, err)
}
