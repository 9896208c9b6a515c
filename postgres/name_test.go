package postgres

import (
	"context"
	"io/fs"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// awkwardName has every character that means something in SQL.
const awkwardName = `It's "$$" \ $1; -- onceward.é`

func TestStoresInDifferentSchemasShareNothing(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	simple := d.pool(d.url, func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeSimpleProtocol })
	pools := map[string]*pgxpool.Pool{strings.Repeat("n", maxNameBytes): d.admin, awkwardName: d.admin, awkwardName + "2": simple}
	for name, pool := range pools {
		a := d.replicaOn(pool, Options{Schema: name})
		d.NoError(d.reserve(a, request("k")).Abandon(d.ctx, onceward.Response{}, nil))
		d.resolve(a, "k", onceward.StateCompleted)
		_, replayed, err := DoTx(d.ctx, a.Store, request("tx"), func(context.Context, pgx.Tx, *onceward.Claim) (int, error) { return 1, nil })
		d.NoError(err)
		d.False(replayed)
		stats, err := a.Stats(d.ctx)
		d.NoError(err)
		d.EqualValues(2, stats.Completed)
		lock, err := a.backend.TryLock(d.ctx, driver.ID{Key: "sweep"}, driver.Never)
		d.NoError(err)
		d.NotNil(lock, "another schema's sweep holds this one up")
		d.Equal(2, d.count(pgx.Identifier{name, "records"}.Sanitize()))
	}
	d.Zero(d.count(`pg_namespace WHERE nspname = 'onceward'`))
}

func TestAStoreThatIsStartingHoldsUpNoOtherSchema(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	tx, err := d.admin.Begin(d.ctx)
	d.NoError(err)
	defer tx.Rollback(context.Background()) //nolint:errcheck // it changes nothing
	_, err = tx.Exec(d.ctx, `SELECT pg_advisory_xact_lock($1), pg_advisory_xact_lock($2)`, defaultSchemaLock, (&schemaName{name: "mail"}).lockKey("schema"))
	d.NoError(err)
	ctx, cancel := context.WithTimeout(d.ctx, patience)
	defer cancel()
	s, err := Open(ctx, d.admin, Options{Schema: "billing"})
	d.NoError(err)
	d.NoError(s.Close())
}

func TestANameThatWouldLeadToAnotherSchemaIsRefused(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	d.replica(Options{Schema: "billing"})
	for name, why := range map[string]string{
		strings.Repeat("é", 32): "would cut it",
		"billing\r":             "cannot be printed",
		"\ufeffbilling":         "cannot be printed",
		"a\x00b":                "cannot be printed",
		"\xff":                  "cannot be printed",
		"billing ":              "space",
		`"billing"`:             "in quotes",
		"pg_temp":               "reserved",
		"Billing":               `"billing" has one`,
	} {
		_, err := Open(d.ctx, d.admin, Options{Schema: name})
		d.ErrorIs(err, onceward.ErrInvalid, "%q", name)
		d.ErrorContains(err, why)
	}
	d.Equal(1, d.count(`pg_tables WHERE tablename = 'store'`))
}

func TestAnApplicationsOwnTableNamedStoreIsLeftAlone(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	d.exec(`CREATE TABLE public.store AS SELECT 1 AS version`)
	_, err := Open(d.ctx, d.admin, Options{Schema: "public"})
	d.ErrorIs(err, onceward.ErrForeignFile)
	d.Equal(1, d.count(`public.store WHERE version = 1`))
}

func TestTheURLNamesTheSchemaForConnectAlone(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	sql, err := SchemaSQL("billing")
	d.NoError(err)
	d.exec(sql)
	opts := Options{Lease: time.Hour, Store: onceward.Options{MustExist: true}}
	s, err := Connect(d.ctx, d.url+"&schema=billing", opts)
	d.NoError(err)
	d.NoError(s.Close())
	_, err = Connect(d.ctx, d.url+"&search_path=billing", opts)
	d.ErrorIs(err, fs.ErrNotExist)
	d.ErrorContains(err, `in the schema "onceward"`)

	_, err = Connect(d.ctx, d.url+"&schema=billing", Options{Schema: "mail"})
	d.ErrorIs(err, onceward.ErrInvalid)
	_, err = Open(d.ctx, d.pool(d.url+"&schema=billing"), Options{})
	d.ErrorIs(err, onceward.ErrInvalid)
	d.ErrorContains(err, "set Options.Schema")
}

func TestTheSchemaInAURLIsReadAsMeantOrRefused(t *testing.T) {
	t.Parallel()
	const base = "postgres://app:secret@127.0.0.1/shop"
	for query, want := range map[string]string{
		"":                                       "",
		"?schema=billing":                        "billing",
		"?SCHEMA=billing&sslmode=disable\r":      "billing",
		"?schema=a&schema=a":                     "a",
		"?schema=" + url.PathEscape(awkwardName): awkwardName,
	} {
		config, schema, err := parseURL(base + query)
		require.NoError(t, err, query)
		assert.Equal(t, want, schema)
		assert.Empty(t, config.ConnConfig.RuntimeParams, query)
	}
	for _, query := range []string{
		"?schema=", "?schema", "?schema=a&schema=b", "?schema=a+b", "?schema=100%", "?schema=a?sslmode=disable",
		"?schema=a;password=secret", "?application_name=shop?schema=billing",
	} {
		_, err := SchemaName(base + query)
		require.ErrorIs(t, err, onceward.ErrInvalid, query)
		assert.NotContains(t, err.Error(), "secret")
	}
}

func TestARenamedSchemaOfVersion1IsUpgraded(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	d.loadVersion1()
	d.exec(`ALTER SCHEMA onceward RENAME TO ` + pgx.Identifier{awkwardName}.Sanitize())
	a := d.replica(Options{Schema: awkwardName})
	d.is(a, "completed", onceward.StateCompleted)
	d.NoError(d.reserve(a, request("new")).Complete(d.ctx, response))
}
