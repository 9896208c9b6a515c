package oncekey

import (
	"bytes"
	"encoding/hex"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// FuzzKeyFile wants each key to be one that the file spells out, and no error to quote a secret.
func FuzzKeyFile(f *testing.F) {
	secret := bytes.Repeat([]byte{0xa7}, SecretSize)
	line, added := formatLine(secret), make([]byte, SecretSize)
	for _, seed := range []string{
		"\ufeff# old\r\n " + strings.ToUpper(line) + " # new\r\n\r\n" + line, line[:len(line)-1], "\xff\xfe#\x00\n\x00", "\xfe\xff\xd8\x00", "",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		text := decodeText(data)
		keys, err := parse(text)
		if err != nil {
			require.NotContains(t, strings.ToLower(err.Error()), hex.EncodeToString(secret[:4]))
			return
		}
		for _, key := range keys {
			require.Contains(t, strings.ToLower(text), linePrefix+key.ID()+"-")
		}
		if newest := keyOf(added).ID(); !strings.Contains(strings.ToLower(text), newest) {
			more, err := parse(text + "\n" + formatLine(added))
			require.NoError(t, err)
			require.Len(t, more, len(keys)+1)
			require.Equal(t, newest, more[len(keys)].ID())
		}
	})
}
