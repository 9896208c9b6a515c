package oncehttp

import (
	"strings"
	"testing"
	"unicode"

	"github.com/dunglas/httpsfv"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func FuzzKey(f *testing.F) {
	for _, seed := range []string{"k", ` "a\"b" `, `"k";a=1;b=@2;c=%"x"`, `"`, "", `{"requestId":"k"}`, `{"a":[1],"requestId":1e3}`} {
		f.Add(seed)
	}
	p := Tracer()
	f.Fuzz(func(t *testing.T, input string) {
		storable := func(key string) {
			require.LessOrEqual(t, len(key), onceward.MaxKeyBytes)
			require.False(t, strings.ContainsFunc(key, unicode.IsControl))
		}
		if key, err := p.bodyKey([]byte(input)); err == nil {
			storable(key)
		}
		key, err := p.parseKey(input)
		if err != nil {
			return
		}
		require.NotEmpty(t, key)
		storable(key)
		if quoted, err := httpsfv.Marshal(httpsfv.NewItem(key)); err == nil {
			again, err := p.parseKey(quoted)
			require.NoError(t, err)
			require.Equal(t, key, again, "the quoted form is the same key")
		}
	})
}
