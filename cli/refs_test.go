package cli

import (
	"bytes"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/operator"
)

const (
	lineA = `{"scope":"acme","key":"é","state":"unknown","revision":7}`
	lineB = `{"scope":"acme","key":"\ufffd","key_base64":"/w==","revision":9007199254740993}`
)

func savedForms(tb testing.TB) map[string]string {
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(lineA + "\r\n" + lineB + "\r\n")
	require.NoError(tb, err)
	return map[string]string{
		"clean":           lineA + "\n" + lineB + "\n",
		"no last newline": lineA + "\n" + lineB,
		"CRLF":            lineA + "\r\n" + lineB + "\r\n",
		"blank lines":     "\n \t\n" + lineA + "  \n\r\n  " + lineB + "\n\n",
		"joined files":    "\ufeff" + lineA + "\n\ufeff" + lineB + "\n",
		"UTF-16":          utf16,
		"a repeat":        lineA + "\n" + lineB + "\n" + lineA,
		"letter case":     strings.Replace(lineA, "scope", "Scope", 1) + "\n" + lineB,
	}
}

func readRefs(r io.Reader) (refs []operator.Ref, err error) {
	records, err := readListed(r, false, "", maxRefs)
	for _, rec := range records {
		refs = append(refs, rec.Ref)
	}
	return refs, err
}

func TestInputIsReadAsPeopleSaveIt(t *testing.T) {
	for name, input := range savedForms(t) {
		refs, err := readRefs(strings.NewReader(input))
		require.NoError(t, err, name)
		assert.Equal(t, []operator.Ref{{Scope: "acme", Key: "é", Revision: 7}, {Scope: "acme", Key: "\xff", Revision: 9007199254740993}}, refs, name)
	}
}

var badLines = map[string]string{
	"unknown  acme  k":             "not one whole JSON object",
	lineA[:30]:                     "not one whole JSON object",
	lineA + lineA:                  "not one whole JSON object",
	"[" + lineA + "]":              "not one whole JSON object",
	"{\"key\":\"\xe9\"}":           "in UTF-8",
	`{"key":"a","key":"b"}`:        "not one whole JSON object",
	`null`:                         `needs a "scope" and a "key"`,
	`{"scope":"s","key":"k"}`:      `needs the "revision"`,
	`{"scope":"s","key":7}`:        `its "key" is not as list`,
	`{"revision":-1}`:              `its "revision" is not as list`,
	`{"key_base64":"not base 64"}`: `its "key_base64" is not as list`,
	`{"scope":"s","key":"` + strings.Repeat("k", onceward.MaxKeyBytes+1) + `","revision":1}`: "longer than any record's",
}

func TestABadLineIsNamedAndNothingIsRead(t *testing.T) {
	for line, why := range badLines {
		refs, err := readRefs(strings.NewReader(lineA + "\r\n\r\n" + line + "\r\n" + lineB))
		require.ErrorContains(t, err, "line 3: ", line)
		assert.ErrorContains(t, err, why, line)
		assert.Empty(t, refs)
	}
}

type endless func(p []byte) int

func (e endless) Read(p []byte) (int, error) { return e(p), nil }

func TestEndlessInputIsRefused(t *testing.T) {
	_, err := readRefs(io.MultiReader(strings.NewReader(lineA+"\n"), endless(func(p []byte) int { return copy(p, bytes.Repeat([]byte("x"), len(p))) })))
	require.ErrorContains(t, err, "line 2: it is longer than 16 MiB")

	n := 0
	_, err = readListed(endless(func(p []byte) int {
		n++
		return copy(p, fmt.Sprintf(`{"scope":"s","key":"k","revision":%d}`+"\n", n))
	}), false, "", 100)
	require.ErrorContains(t, err, "line 101: one run takes 100 records")
}

// Whatever is accepted names records that list could have printed, and reads back the same.
func FuzzResolveInput(f *testing.F) {
	for _, input := range savedForms(f) {
		f.Add([]byte(input))
	}
	for line := range badLines {
		f.Add([]byte(line))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		refs, err := readRefs(bytes.NewReader(input))
		if err != nil {
			require.Regexp(t, `^line \d+: `, err.Error())
			require.Empty(t, refs)
			return
		}
		var listed bytes.Buffer
		cmd := New(Options{})
		cmd.SetOut(&listed)
		p := (&app{json: true}).printer(cmd)
		for _, ref := range refs {
			require.True(t, ref.Scope != "" && ref.Key != "" && ref.Revision != 0)
			require.NoError(t, emit(p, recordObject(operator.Entry{Record: &onceward.Record{Scope: ref.Scope, Key: ref.Key, Revision: ref.Revision}})))
		}
		require.NoError(t, p.flush())
		again, err := readRefs(&listed)
		require.NoError(t, err)
		require.Equal(t, refs, again)
	})
}
