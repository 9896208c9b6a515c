// Package gormorders places each order exactly once with GORM.
package gormorders

import (
	"context"
	"database/sql"

	"gorm.io/gorm"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncesql"
)

// Order is a row of the table orders.
type Order struct {
	ID   uint
	Item string
}

// Place adds one order for a key, however often it is called.
func Place(ctx context.Context, store *onceward.Store, orm *gorm.DB, key, item string) (order Order, replayed bool, err error) {
	db, err := orm.DB()
	if err != nil {
		return order, false, err
	}
	req := onceward.Request{Scope: "shop", Key: key, Fingerprint: onceward.FingerprintBytes([]byte(item))}
	return oncesql.Do(ctx, store, db, req, func(ctx context.Context, tx *sql.Tx) (Order, error) {
		order := Order{Item: item}
		err := within(ctx, orm, tx).Create(&order).Error
		return order, err
	})
}

// within returns a session whose statements run in tx. GORM's own transactions become savepoints of it.
func within(ctx context.Context, orm *gorm.DB, tx *sql.Tx) *gorm.DB {
	session := orm.WithContext(ctx)
	session.Statement.ConnPool = tx
	return session
}
