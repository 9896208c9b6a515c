package oncehttp

import (
	"net/http"
	"strings"
	"testing"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

// FuzzFieldsAndBodies reads one text as each header and each body that the package parses, but for
// keys, which FuzzKey has.
func FuzzFieldsAndBodies(f *testing.F) {
	for _, seed := range []string{
		"12.5", ">=3, >=3", "1e400", "Tue, 06 Oct 2026 08:49:37 GMT", "0001-01-01T00:00:00Z", "br, *;q=0.5, gzip;q=0",
		"\x00\x00\x00\x00\x01m\x80\x00\x00\x00\x0fgrpc-status: 0\n", "gAAAAA5ncnBjLXN0YXR1czo1Cg==", "\x02\x00\x00\x00\x02{}",
		`{"a":1,"meta":null}`, ` {"meta":{"b":[]}}`, "",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		h := http.Header{AgeHeader: {text}, "Retry-After": {text}, "Accept-Encoding": {text}}
		if age, err := ageIn(h); err == nil {
			require.Positive(t, age.elapsed)
		}
		if date, err := parseFirstSent(text); err == nil {
			require.Positive(t, date.Unix())
		}
		require.GreaterOrEqual(t, int64(retryAfter(h)), int64(0))
		require.Equal(t, acceptsGzip(h), acceptsGzip(withDecodableCodings(h)))

		for mediaType, ending := range map[string]string{"grpc-web": "grpc-status", "grpc-web-text": "", "connect+json": "\x02"} {
			status, _ := rpcMeaning(onceward.Response{
				Status: http.StatusOK, Header: http.Header{"Content-Type": {"application/" + mediaType}}, Body: []byte(text),
			})
			if status == http.StatusOK {
				require.Contains(t, strings.ToLower(text), ending, "a stream that has no end is no success")
			}
		}

		e, err := memberEdit(jsontext.NewDecoder(strings.NewReader(text)), []string{"meta", "id"}, `"k"`)
		if err == nil && jsontext.Value(text).IsValid() {
			var edited struct {
				Meta struct {
					ID string `json:"id"`
				} `json:"meta"`
			}
			require.NoError(t, json.Unmarshal([]byte(text[:e.start]+e.text+text[e.end:]), &edited))
			require.Equal(t, "k", edited.Meta.ID)
		}
	})
}
