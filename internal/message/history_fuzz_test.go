package message

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/uuid"
)

// FuzzHistory reads a text as an entry of the history, and as a message's ID.
func FuzzHistory(f *testing.F) {
	f.Add(encodeEntry("source", []uuid.UUID{{1}, {2}}))
	f.Add(strings.Repeat("\xff", 9) + "\x01")
	f.Add(ID(uuid.UUID{0xab}))
	f.Fuzz(func(t *testing.T, text string) {
		if source, ids, ok := decodeEntry([]byte(text)); ok {
			_, written, _ := strings.Cut(encodeEntry("", ids), "\x00")
			require.True(t, strings.HasSuffix(text, source+written))
		}
		if id, ok := ParseID(text); ok {
			require.Equal(t, text, ID(id))
		}
	})
}
