package proxy

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/redact"
)

// FuzzUpstreamText gives what an upstream sent to the checks for a body that was cut off, and to
// the redaction of errors.
func FuzzUpstreamText(f *testing.F) {
	for _, seed := range []string{
		`{"a":["}\"",1]}`, "<?xml version='1.0'?><a>b</a>", "a;b\r\n\"1\";", "--b\r\nA: 1\r\n\r\nx\r\n--b--", "\x1f\x8b\x08\x00", "x\x9c",
		`Get "https://u:p@host/a?key=1 2": EOF`,
	} {
		f.Add(seed, uint8(5))
	}
	f.Fuzz(func(t *testing.T, text string, cut uint8) {
		early := func(body, mediaType, coding string) bool {
			return endsEarly(strings.NewReader(body), http.Header{"Content-Type": {mediaType}, "Content-Encoding": {coding}}, true)
		}
		for _, mediaType := range []string{"application/json", "text/xml", "text/csv", "multipart/mixed; boundary=b"} {
			early(text, mediaType, "") // these must end, and not panic
		}
		early(text, "application/json", "gzip")
		early(text, "application/json", "deflate")
		if whole := strings.TrimSpace(text); json.Valid([]byte(text)) {
			require.False(t, early(text, "application/json", ""))
			if strings.Contains(`{["`, whole[:1]) {
				require.True(t, early(whole[:int(cut)%len(whole)], "application/json", ""))
			}
		}

		const secret = "s3cr3t"
		if !strings.Contains(text, secret) {
			require.NotContains(t, redact.URLs(text+" https://me:"+secret+"@host/?key="+secret), secret)
		}
	})
}
