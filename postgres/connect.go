package postgres

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/onceward/onceward"
)

// Connect is [Open] for a program that has no pool: it makes one from a URL such as
// postgres://user@host/database, and closes it with the store. What the URL leaves
// out comes from PGPASSWORD, ~/.pgpass and the like. No error shows the password.
func Connect(ctx context.Context, url string, opts Options) (*onceward.Store, error) {
	config, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	config.ConnConfig.ConnectTimeout = cmp.Or(config.ConnConfig.ConnectTimeout, 10*time.Second)
	pool, err := pgxpool.NewWithConfig(context.WithoutCancel(ctx), config)
	if err != nil {
		return nil, err
	}
	store, err := onceward.OpenDriver(connector(ctx, pool, true, opts), opts.Store)
	if err != nil {
		pool.Close()
	}
	return store, err
}

// parseURL never quotes a URL that it refuses, because the password could be anywhere in a
// malformed one.
func parseURL(url string) (*pgxpool.Config, error) {
	refuse := func(why string) (*pgxpool.Config, error) {
		return nil, fmt.Errorf("%w: the database URL, not shown because it may hold a password, %s", onceward.ErrInvalid, why)
	}
	scheme, rest, _ := strings.Cut(strings.TrimSpace(url), "://")
	scheme = strings.ToLower(scheme)
	if scheme != "postgres" && scheme != "postgresql" {
		return refuse("does not begin with postgres:// or postgresql://")
	}
	// Otherwise part of a password could be taken for a host or a database, and be
	// sent to a name server or shown in an error.
	if at := strings.LastIndexByte(rest, '@'); at >= 0 && strings.ContainsAny(rest[:at], "@/?#") {
		return refuse("is ambiguous; inside a password, name or parameter, write @ as %40, / as %2F, ? as %3F and # as %23")
	}
	config, err := pgxpool.ParseConfig(scheme + "://" + rest)
	if err != nil {
		return refuse("cannot be used; check its port, its parameters and any files that they name, the PG* variables, and that a % in the password is written as %25")
	}
	// A failure to connect can quote any of these.
	if c := config.ConnConfig; strings.Contains(strings.ToLower(fmt.Sprint(c.Host, c.User, c.Database, c.RuntimeParams)), "password=") {
		return refuse("has its password inside a name or another parameter; put ? before the first parameter, and & between them")
	}
	return config, nil
}
