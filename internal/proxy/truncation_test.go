package proxy

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func gzipped(t *testing.T, text string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, err := io.WriteString(w, text)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return packed.String()
}

func TestABodyThatEndsWithItsConnectionIsJudgedByItsFormat(t *testing.T) {
	t.Parallel()
	const (
		json      = "Content-Type: application/json"
		xml       = "Content-Type: application/soap+xml"
		multipart = "Content-Type: multipart/mixed; boundary=b"
		zipped    = "Content-Encoding: gzip\r\n" + json
	)
	packed := gzipped(t, `{"id":12}`)
	for name, tc := range map[string]struct {
		header, body string
		whole        bool
	}{
		"cut JSON":              {json, `{"id":12`, false},
		"cut in a string":       {"Content-Type: Application/Problem+JSON; charset=utf-8", `{"a":"\"}`, false},
		"no JSON at all":        {json, "", false},
		"a cut line of JSON":    {"Content-Type: application/x-ndjson", "{}\n[1,", false},
		"long cut JSON":         {json, "[" + strings.Repeat("1,", 100_000), false},
		"cut gzip":              {zipped, packed[:len(packed)-3], false},
		"cut gzip of text":      {"Content-Encoding: gzip", packed[:15], false},
		"gzip of cut JSON":      {zipped, gzipped(t, `{"id":12`), false},
		"cut CSV":               {"Content-Type: text/csv", "id,name\n1,a\n2", false},
		"cut XML":               {xml, `<?xml version="1.0" encoding="ISO-8859-1"?><a><b>1</b>`, false},
		"cut multipart":         {multipart, "--b\r\n\r\none\r\n--b\r\n\r\ntw", false},
		"JSON":                  {json, "\uFEFF" + `{"a":"[\\","b":[NaN]}` + "\n", true},
		"a number":              {json, "12", true},
		"text called JSON":      {json, `a 5" nail`, true},
		"gzip":                  {zipped, packed, true},
		"CSV":                   {"Content-Type: text/csv", "id,name\n1,a", true},
		"XML":                   {xml, "<a><b>1</b></a>", true},
		"multipart":             {multipart, "--b\r\n\r\none\r\n--b--\r\n", true},
		"text":                  {"Content-Type: text/plain", `{"id":12`, true},
		"JSON of a told length": {json + "\r\nContent-Length: 8", `{"id":12`, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			g := start(t, setup{upstream: cutOff(fmt.Sprintf("HTTP/1.0 201 Created\r\n%s\r\n\r\n%s", tc.header, tc.body))})
			first, retry := g.pay("k", "Accept-Encoding", "gzip"), g.pay("k", "Accept-Encoding", "gzip")
			assert.EqualValues(t, 1, g.calls.Load())
			if tc.whole {
				assert.Equal(t, []any{nil, tc.body, tc.body}, []any{first.err, first.body, retry.body})
				return
			}
			require.Error(t, first.err)
			assertAnswer(t, retry, http.StatusConflict, "outcome_unknown")
			assert.Contains(t, g.record("k").Error, "cut off")
		})
	}
}

func TestARefusalMayNameJSONAndHaveNoBody(t *testing.T) {
	t.Parallel()
	g := start(t, setup{upstream: cutOff("HTTP/1.0 401 No\r\nContent-Type: application/json\r\n\r\n")})
	assertAnswer(t, g.pay("k"), http.StatusUnauthorized, "")
}

func TestACutOffVerdictDecidesNothing(t *testing.T) {
	t.Parallel()
	reconciler, _ := endpoint(t, "", cutOff("HTTP/1.0 201 Created\r\nOnceward-Verdict: completed\r\nContent-Type: application/json\r\n\r\n{\"id\":12"))
	_, err := reconciler(t.Context(), &onceward.Record{OperationID: "1"})
	assert.ErrorIs(t, err, errTruncated)
}
