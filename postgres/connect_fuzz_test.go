package postgres

import (
	"net/url"
	"testing"

	"github.com/stretchr/testify/require"
)

// FuzzSchemaInURL wants the schema that a URL names never to be missed, since that would lead to another store.
func FuzzSchemaInURL(f *testing.F) {
	for _, seed := range []string{"sslmode=disable&SCHEMA=a%20b", "a=b?schema=c", "schema=a&schema=a&&x", "schema=%zz", "password=x;schema=y"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, query string) {
		rest, schema, err := cutSchema("host/db?" + query)
		if err != nil {
			return
		}
		again, left, err := cutSchema(rest)
		require.NoError(t, err)
		require.Equal(t, rest, again)
		require.Empty(t, left)
		if parameters, err := url.ParseQuery(query); err == nil && parameters.Has(schemaParameter) {
			require.Equal(t, parameters.Get(schemaParameter), schema)
		}
	})
}
