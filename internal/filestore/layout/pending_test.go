package layout

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/onceward/onceward/driver"
)

func TestPendingKeysKeepTheOrderOfIDs(t *testing.T) {
	t.Parallel()
	part := rapid.StringOfN(rapid.SampledFrom([]rune{0, 1, 2, 'a'}), 1, 4, -1)
	rapid.Check(t, func(t *rapid.T) {
		a := driver.ID{Scope: part.Draw(t, "scope"), Key: part.Draw(t, "key")}
		b := driver.ID{Scope: part.Draw(t, "scope"), Key: part.Draw(t, "key")}
		require.Equal(t, a, ParsePendingKey(appendPendingKey(nil, a)))
		require.Equal(t, a.Compare(b), bytes.Compare(appendPendingKey(nil, a), appendPendingKey(nil, b)))
	})
}
