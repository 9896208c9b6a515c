package cli_test

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

var awkward = []string{
	"nul\x00", "\xff\xfe", "\xff\xfd", "\ufffd\ufffd", "\x1b[2J\x07", "\u009b2J\x7f", "\u202egpj.exe\u2066", "two\r\nlines\n", "a\tb\u2028",
	"--as=failed", "-", "-\x00", "it's $(echo x) `echo y` *", ` "q" \n \`, "%41+%", "ключ 🔑", "~", "#",
}

// leaveAwkward leaves an unknown record for each awkward text, with the text in every field.
func leaveAwkward(t *testing.T, store *onceward.Store) {
	for _, text := range awkward {
		req := keyed(text, text)
		req.Kind, req.OperationID, req.Notes = text, text, map[string]string{text: text}
		claim, _, err := store.Reserve(t.Context(), req)
		require.NoError(t, err)
		resp := onceward.Response{Status: 500, Header: map[string][]string{text: {text}}, Body: []byte(text)}
		require.NoError(t, claim.Abandon(t.Context(), resp, errors.New(text)))
	}
}

func assertHarmless(t *testing.T, out string) {
	t.Helper()
	assert.True(t, utf8.ValidString(out), "%q", out)
	assert.False(t, strings.ContainsFunc(out, func(r rune) bool {
		return r != '\n' && unicode.In(r, unicode.Cc, unicode.Cf, unicode.Zl, unicode.Zp)
	}), "%q", out)
}

func TestAnyBytesRoundTripThroughThePipelineAndNoneReachesTheTerminal(t *testing.T) {
	for _, mode := range []string{"live", "offline"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			f := newStoreFile(t)
			store := f.serve()
			leaveAwkward(t, store)
			if mode == "offline" {
				require.NoError(t, store.Close())
			}
			for _, format := range []string{"--json=false", "--json"} {
				assertHarmless(t, f.run(0, format, "scopes"))
				assertHarmless(t, f.run(0, format, "list"))
				for _, text := range awkward {
					assertHarmless(t, f.run(0, format, "inspect", "--", text))
				}
			}
			assert.Equal(t, len(awkward)+1, strings.Count(f.run(0, "list"), "\n"), "a record has one line")
			text := strings.Join(awkward, "")
			assertHarmless(t, f.run(1, "inspect", text))
			assertHarmless(t, f.run(2, "list", "--db", text))
			assertHarmless(t, f.run(1, "list", "--db", strings.ReplaceAll(text, "\r", "")))
			assertHarmless(t, f.run(2, text))
			assertHarmless(t, f.run(2, "list", "--"+text))
			assertHarmless(t, f.run(2, "list", "--state", text))

			const resolve = "onceward resolve --stdin --as failed --reason x"
			assert.Equal(t, "Resolved 18 records as failed.\n", f.sh("onceward list --json | "+resolve))
			assert.Empty(t, f.run(0, "list", "--state", "unknown"))
			assertHarmless(t, f.sh("onceward list --json | "+resolve+" || true"))
		})
	}
}

func TestSuggestedCommandsWorkWhenPasted(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	f.path += " it's\x1b $HOME"
	if err := os.WriteFile(f.path+".probe", nil, 0o600); err != nil {
		f.path = filepath.Join(filepath.Dir(f.path), "it's $HOME")
	}
	store := f.serve()
	leaveAwkward(t, store)
	suggestion := regexp.MustCompile(`(?m)^ +onceward resolve .*$`)
	for i, text := range awkward {
		commands := suggestion.FindAllString(f.run(0, "inspect", "--", text), -1)
		require.Len(t, commands, 3)
		f.sh("unset ONCEWARD_DB\n" + commands[i%3])
		rec, err := store.Get(t.Context(), text, text)
		require.NoError(t, err)
		assert.Equal(t, []string{"completed", "retryable", "failed"}[i%3], rec.State.String(), commands[i%3])
	}
}

func TestTheLogOfAClosedFileIsHarmlessToo(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	store := f.open()
	leaveAwkward(t, store)
	_, _, err := store.Reserve(t.Context(), keyed("acme", "del\x7f"))
	require.NoError(t, err)
	require.NoError(t, store.Close())
	out := f.run(0, "purge", "--all", "--yes")
	assert.Equal(t, len(awkward)+1, strings.Count(out, "dropped without a verdict"))
	assertHarmless(t, out)
}
