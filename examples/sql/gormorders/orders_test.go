package gormorders

import (
	"context"
	"database/sql"
	"errors"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncesql"
	"github.com/onceward/onceward/oncetest"
)

func open(t *testing.T) (*gorm.DB, *sql.DB) {
	orm, err := gorm.Open(sqlite.Open(filepath.Join(t.TempDir(), "shop.db")))
	require.NoError(t, err)
	db, err := orm.DB()
	require.NoError(t, err)
	t.Cleanup(func() { _ = db.Close() })
	require.NoError(t, orm.AutoMigrate(&Order{}))
	return orm, db
}

func all(t *testing.T, orm *gorm.DB) (orders []Order) {
	require.NoError(t, orm.Find(&orders).Error)
	return orders
}

func TestAnOrderIsPlacedOnceAtEveryCrash(t *testing.T) {
	oncetest.EachCrash(t, func(t *testing.T, point oncetest.CrashPoint) {
		orm, _ := open(t)
		h := oncetest.New(t, onceward.Options{})
		h.CrashAt(point)
		_, _, _ = Place(t.Context(), h.Store(), orm, "k1", "book")

		order, _, err := Place(t.Context(), h.Store(), orm, "k1", "book")
		require.NoError(t, err)
		assert.Equal(t, Order{ID: 1, Item: "book"}, order)
		assert.Equal(t, []Order{order}, all(t, orm))
	})
}

func TestGORMCommitsNothingByItself(t *testing.T) {
	orm, db := open(t)
	refused := errors.New("out of stock")
	req := onceward.Request{Scope: "shop", Key: "k1", Fingerprint: onceward.FingerprintBytes([]byte("book"))}
	_, _, err := oncesql.Do(t.Context(), oncetest.New(t, onceward.Options{}).Store(), db, req, func(ctx context.Context, tx *sql.Tx) (struct{}, error) {
		session := within(ctx, orm, tx)
		require.NoError(t, session.Create(&Order{Item: "book"}).Error)
		require.NoError(t, session.Transaction(func(inner *gorm.DB) error { return inner.Create(&Order{Item: "pen"}).Error }))
		require.Len(t, all(t, session), 2)
		return struct{}{}, refused
	})
	require.ErrorIs(t, err, refused)
	assert.Empty(t, all(t, orm))
}
