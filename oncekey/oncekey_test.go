package oncekey_test

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/oncekey"
)

// The ID and the derived bytes were computed with Python's hmac module, by RFC 5869.
const (
	pinnedSecret  = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"
	pinnedID      = "dcf5ca4f446273f2"
	pinnedDerived = "1cf3cdefbb80b2f4b5fbe4822bd78befa38a881197c9a5da104a7da18264b2ed"
	pinnedLine    = "onceward-key-" + pinnedID + "-" + pinnedSecret
)

func save(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "once.key")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func contents(t *testing.T, path string) string {
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(data)
}

func idsOf(t *testing.T, source oncekey.Source) (ids []string) {
	keys, err := source.Keys(t.Context())
	require.NoError(t, err)
	for _, key := range keys {
		ids = append(ids, key.ID())
	}
	return ids
}

func add(t *testing.T, path string) (id string) {
	keys, err := oncekey.AddToFile(path)
	require.NoError(t, err)
	return keys[len(keys)-1].ID()
}

func TestIDsAndDerivedBytesNeverChange(t *testing.T) {
	secret, _ := hex.DecodeString(pinnedSecret)
	key, err := oncekey.New(secret)
	require.NoError(t, err)
	clear(secret)
	assert.Equal(t, pinnedID, key.ID())
	assert.Equal(t, pinnedDerived, hex.EncodeToString(key.Derive("test")))
	assert.NotEqual(t, key.Derive("test"), key.Derive("other"))
}

func TestNewRefusesWhatIsNoSecret(t *testing.T) {
	for _, secret := range [][]byte{nil, []byte("hunter2"), []byte(pinnedSecret), make([]byte, oncekey.SecretSize)} {
		_, err := oncekey.New(secret)
		assert.Error(t, err)
	}
}

func TestAKeyShowsOnlyItsID(t *testing.T) {
	key, err := oncekey.New(bytes.Repeat([]byte("S"), oncekey.SecretSize))
	require.NoError(t, err)
	var shown bytes.Buffer
	for _, value := range []any{key, &key, []oncekey.Key{key}, struct{ hidden oncekey.Key }{key}, oncekey.Static(key)} {
		for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%x", "%d"} {
			fmt.Fprintf(&shown, verb, value)
		}
		_ = json.NewEncoder(&shown).Encode(value)
		slog.New(slog.NewTextHandler(&shown, nil)).Info("", "key", value)
	}
	assert.Contains(t, shown.String(), key.ID())
	assert.NotRegexp(t, `SSSS|53535353|83 83|0x53, 0x53|U1NT`, shown.String())
}

func inUTF16(order binary.AppendByteOrder, text string) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

func TestAFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	path := save(t, pinnedLine)
	want := []string{pinnedID, add(t, path)}
	clean := contents(t, path)
	for name, text := range map[string]string{
		"CRLF":             strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":               strings.ReplaceAll(clean, "\n", "\r"),
		"BOM":              "\ufeff" + clean,
		"upper case":       strings.ToUpper(clean),
		"blanks":           "\n \t" + strings.ReplaceAll(clean, "\n", " \u00a0\n\n  "),
		"comments":         "# ours\n" + clean + "  #" + pinnedLine[:20],
		"no last line end": strings.TrimSpace(clean),
		"UTF-16LE":         inUTF16(binary.LittleEndian, clean),
		"UTF-16BE":         inUTF16(binary.BigEndian, clean),
		"an old file too":  clean + "\ufeff" + pinnedLine,
	} {
		path := save(t, text)
		assert.Equal(t, want, idsOf(t, oncekey.File(path)), name)
		added := add(t, path)
		assert.Equal(t, []string{want[0], want[1], added}, idsOf(t, oncekey.File(path)), name)
	}
}

func TestEveryMistypedCharacterIsAnErrorThatShowsNoSecret(t *testing.T) {
	path := save(t, "")
	for i := range len(pinnedLine) {
		other := "7"
		if pinnedLine[i] == '7' {
			other = "8"
		}
		for _, typed := range []string{other, "", "z", pinnedLine[i:i+1] + "0"} {
			require.NoError(t, os.WriteFile(path, []byte("# ours\n"+pinnedLine[:i]+typed+pinnedLine[i+1:]), 0o600))
			_, err := oncekey.File(path).Keys(t.Context())
			require.ErrorContains(t, err, "line 2 ")
			require.NotRegexp(t, `0[0-9a-f]0[0-9a-f]0[0-9a-f]|1[0-9a-f]1[0-9a-f]1[0-9a-f]`, strings.ReplaceAll(err.Error(), path, ""))
		}
	}
}

func TestWhatIsNoKeyFileIsRefusedAndLeftAlone(t *testing.T) {
	for text, says := range map[string]string{
		pinnedSecret:                      "line 1 is neither a key",
		pinnedLine + "\n\x00\x00\xed\xda": "line 2 is neither a key",
		pinnedLine + pinnedLine:           "cut short or mistyped",
		strings.Repeat("#", 1<<20+1):      "check the path",
	} {
		path := save(t, text)
		_, err := oncekey.File(path).Keys(t.Context())
		assert.ErrorContains(t, err, says)
		_, err = oncekey.AddToFile(path)
		assert.ErrorContains(t, err, says)
		assert.True(t, text == contents(t, path))
	}
	_, err := oncekey.File(save(t, "# none yet\n")).Keys(t.Context())
	assert.ErrorContains(t, err, "it has no key")
	_, err = oncekey.AddToFile(t.TempDir())
	assert.ErrorContains(t, err, "not a regular file")
}

func TestAMissingKeyFileIsNotTakenForAMissingStore(t *testing.T) {
	_, err := oncekey.File(filepath.Join(t.TempDir(), "absent.key")).Keys(t.Context())
	assert.ErrorContains(t, err, "absent.key")
	assert.NotErrorIs(t, err, fs.ErrNotExist)
}

func TestAKeyInPlaceOfAPathIsNotShown(t *testing.T) {
	t.Chdir(t.TempDir())
	_, readErr := oncekey.File(pinnedLine).Keys(t.Context())
	_, addErr := oncekey.AddToFile(pinnedLine)
	for _, err := range []error{readErr, addErr} {
		require.ErrorContains(t, err, "in place of the key file's path")
		assert.NotContains(t, err.Error(), pinnedSecret)
	}
}

func TestASourceSeesAKeyThatIsAddedLater(t *testing.T) {
	path := filepath.Join(t.TempDir(), "once.key")
	first, source := add(t, path), oncekey.File(path)
	require.Equal(t, []string{first}, idsOf(t, source))
	before := contents(t, path)
	second := add(t, path)
	assert.Equal(t, []string{first, second}, idsOf(t, source))
	assert.True(t, strings.HasPrefix(contents(t, path), before))
}

func TestAddsAtTheSameTimeLoseNoKey(t *testing.T) {
	folder := t.TempDir()
	path := filepath.Join(folder, "once.key")
	require.NoError(t, os.WriteFile(path+".keygen-draft", []byte("left by a crash"), 0o600))
	added := make([]string, 24)
	var adders sync.WaitGroup
	for i := range added {
		adders.Go(func() {
			keys, err := oncekey.AddToFile(path)
			if assert.NoError(t, err) {
				added[i] = keys[len(keys)-1].ID()
				_, err = oncekey.File(path).Keys(t.Context())
				assert.NoError(t, err, "a reader met half a file")
			}
		})
	}
	adders.Wait()
	assert.ElementsMatch(t, added, idsOf(t, oncekey.File(path)))
	left, err := os.ReadDir(folder)
	require.NoError(t, err)
	assert.Len(t, left, 1)
}
