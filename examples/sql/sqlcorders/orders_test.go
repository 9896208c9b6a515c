package sqlcorders

import (
	"database/sql"
	_ "embed"
	"path/filepath"
	"testing"

	_ "github.com/mattn/go-sqlite3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/examples/sql/sqlcorders/queries"
	"github.com/onceward/onceward/oncetest"
)

//go:embed schema.sql
var schema string

func TestAnOrderIsPlacedOnceAtEveryCrash(t *testing.T) {
	oncetest.EachCrash(t, func(t *testing.T, point oncetest.CrashPoint) {
		db, err := sql.Open("sqlite3", filepath.Join(t.TempDir(), "shop.db"))
		require.NoError(t, err)
		t.Cleanup(func() { _ = db.Close() })
		_, err = db.ExecContext(t.Context(), schema)
		require.NoError(t, err)
		h := oncetest.New(t, onceward.Options{})
		h.CrashAt(point)
		_, _, _ = Place(t.Context(), h.Store(), db, "k1", "book")

		order, _, err := Place(t.Context(), h.Store(), db, "k1", "book")
		require.NoError(t, err)
		assert.Equal(t, queries.Order{ID: 1, Item: "book"}, order)
		all, err := queries.New(db).ListOrders(t.Context())
		require.NoError(t, err)
		assert.Equal(t, []queries.Order{order}, all)
	})
}
