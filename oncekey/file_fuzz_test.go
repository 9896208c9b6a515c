package oncekey_test

import (
	"encoding/binary"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/oncekey"
)

// spelledOut returns the text of a file as an editor shows it.
func spelledOut(data []byte) string {
	text := string(data)
	for mark, order := range map[string]binary.ByteOrder{"\xff\xfe": binary.LittleEndian, "\xfe\xff": binary.BigEndian} {
		if strings.HasPrefix(string(data), mark) && len(data)%2 == 0 {
			units := make([]uint16, len(data)/2)
			for i := range units {
				units[i] = order.Uint16(data[2*i:])
			}
			text = string(utf16.Decode(units))
		}
	}
	return strings.ReplaceAll(text, "\ufeff", "")
}

// FuzzKeyFile wants each key to be one that the file spells out, and no error to quote a secret.
func FuzzKeyFile(f *testing.F) {
	secret := strings.Repeat("\xa7", oncekey.SecretSize)
	seeded, err := oncekey.New([]byte(secret))
	require.NoError(f, err)
	line := "onceward-key-" + seeded.ID() + "-" + strings.Repeat("a7", oncekey.SecretSize)
	for _, seed := range []string{
		"\ufeff# old\r\n " + strings.ToUpper(line) + " # new\r\n\r\n" + line, line[:len(line)-1], "\xff\xfe#\x00\n\x00", "\xfe\xff\xd8\x00", "",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		text := spelledOut(data)
		keys, err := oncekey.File(save(t, string(data))).Keys(t.Context())
		if err != nil {
			require.NotContains(t, strings.ToLower(err.Error()), "a7a7a7a7")
			if !strings.Contains(err.Error(), "it has no key") {
				return
			}
		}
		for _, key := range keys {
			require.Contains(t, strings.ToLower(text), "onceward-key-"+key.ID()+"-")
		}
		if !strings.Contains(strings.ToLower(text), pinnedID) && len(text) < 1<<19 { // a key file has at most 1 MiB
			// The mark keeps the text from being decoded a second time.
			more := idsOf(t, oncekey.File(save(t, "\ufeff"+text+"\n"+pinnedLine)))
			require.Len(t, more, len(keys)+1)
			require.Equal(t, pinnedID, more[len(keys)])
		}
	})
}
