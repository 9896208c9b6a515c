// Package sqlcorders places each order exactly once with the code that sqlc generates for database/sql.
package sqlcorders

//go:generate sqlc generate

import (
	"context"
	"database/sql"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/examples/sql/sqlcorders/queries"
	"github.com/onceward/onceward/oncesql"
)

// Place adds one order for a key, however often it is called.
func Place(ctx context.Context, store *onceward.Store, db *sql.DB, key, item string) (order queries.Order, replayed bool, err error) {
	req := onceward.Request{Scope: "shop", Key: key, Fingerprint: onceward.FingerprintBytes([]byte(item))}
	return oncesql.Do(ctx, store, db, req, func(ctx context.Context, tx *sql.Tx) (queries.Order, error) {
		return queries.New(tx).CreateOrder(ctx, item)
	})
}
