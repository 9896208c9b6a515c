package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	neturl "net/url"
	"regexp"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/onceward/onceward"
)

// Connect is [Open] for a program that has no pool: it makes one from a URL such as
// postgres://user@host/database, and closes it with the store. What the URL leaves
// out comes from PGPASSWORD, ~/.pgpass and the like. No error shows the password.
//
// The parameter schema, as in postgres://host/database?schema=billing, sets [Options.Schema].
// It is the store's own, so psql and pgxpool.New do not take a URL that has it.
func Connect(ctx context.Context, url string, opts Options) (*onceward.Store, error) {
	config, schema, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	if schema != "" && opts.Schema != "" && schema != opts.Schema {
		return nil, fmt.Errorf("%w: the URL names the schema %q, and Options.Schema is %q; leave one of them out", onceward.ErrInvalid, schema, opts.Schema)
	}
	opts.Schema = cmp.Or(opts.Schema, schema)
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

// SchemaName returns the schema that a URL for [Connect] names, or "" if it names none.
func SchemaName(url string) (string, error) {
	_, schema, err := parseURL(url)
	return schema, err
}

// schemaParameter is the parameter of a URL that names the store's schema.
const schemaParameter = "schema"

// parseURL never quotes a URL that it refuses, because the password could be anywhere in a
// malformed one.
func parseURL(url string) (config *pgxpool.Config, schema string, err error) {
	refuse := func(why string) (*pgxpool.Config, string, error) {
		return nil, "", fmt.Errorf("%w: the database URL, not shown because it may hold a password, %s", onceward.ErrInvalid, why)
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
	rest, schema, err = cutSchema(rest)
	if err != nil {
		return refuse(err.Error())
	}
	config, err = pgxpool.ParseConfig(scheme + "://" + rest)
	if err != nil {
		return refuse("cannot be used; check its port, its parameters and any files that they name, the PG* variables, and that a % in the password is written as %25")
	}
	// A failure to connect can quote any of these.
	if c := config.ConnConfig; strings.Contains(strings.ToLower(fmt.Sprint(c.Host, c.User, c.Database, c.RuntimeParams, schema)), "password=") {
		return refuse("has its password inside a name or another parameter; put ? before the first parameter, and & between them")
	}
	return config, schema, nil
}

// cutSchema takes the schema's parameter out of a URL. Whatever could be a mistyped one is an
// error, because it would lead to another store. The error is the end of a sentence about the URL.
func cutSchema(url string) (rest, schema string, err error) {
	rest, query, _ := strings.Cut(url, "?")
	var others []string
	for parameter := range strings.SplitSeq(query, "&") {
		name, value, _ := strings.Cut(parameter, "=")
		if !strings.EqualFold(name, schemaParameter) {
			if !strings.EqualFold(name, "password") && misplacedSchema.MatchString(value) {
				return "", "", errors.New("has its schema inside another parameter; put & between parameters")
			}
			others = append(others, parameter)
			continue
		}
		decoded, err := neturl.PathUnescape(value)
		switch {
		case err != nil || strings.ContainsAny(value, "?;#=+"):
			return "", "", errors.New("has an ambiguous schema; put & between parameters, and percent-encode any space, ?, ;, #, =, + or % in the name")
		case decoded == "":
			return "", "", errors.New("has an empty schema; name one, or leave the parameter out")
		case schema != "" && decoded != schema:
			return "", "", errors.New("names two schemas; leave one out")
		}
		schema = decoded
	}
	if query = strings.Join(others, "&"); query != "" {
		rest += "?" + query
	}
	return rest, schema, nil
}

var misplacedSchema = regexp.MustCompile(`(?i)[?;#, ]schema=`)

// refuseSchemaParameter fails for a pool that was made from a URL for [Connect]. A server would
// refuse the parameter, but a pooler can ignore it, and the store would then be another one.
func refuseSchemaParameter(pool *pgxpool.Pool) error {
	for name := range pool.Config().ConnConfig.RuntimeParams {
		if strings.EqualFold(name, schemaParameter) {
			return fmt.Errorf("%w: the pool was made with the parameter %s, which only postgres.Connect understands; "+
				"take it out of the pool's URL, and set Options.Schema", onceward.ErrInvalid, schemaParameter)
		}
	}
	return nil
}
