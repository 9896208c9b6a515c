package value

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

type fuzzedResult struct {
	Text    string
	Count   int64
	Ratio   float64
	Exact   json.Number
	Bytes   []byte
	Wait    time.Duration
	At      time.Time
	Items   []*fuzzedResult
	ByName  map[string]uint8
	Skipped string `json:"-"`
}

// FuzzDecode wants a value that was decoded, and can be stored, to stay the same from then on.
func FuzzDecode(f *testing.F) {
	whole, err := Encode(fuzzedResult{Text: "é", Count: -1 << 63, Ratio: 0.1, Exact: "1e3", Bytes: []byte{0}, Items: []*fuzzedResult{nil}})
	require.NoError(f, err)
	f.Add(whole)
	incomplete, err := Encode(fuzzedResult{Exact: "1", Skipped: "set"})
	require.NoError(f, err)
	f.Add(incomplete)
	f.Add([]byte(` {"exact":7,"at":"2026-03-31T14:00:00+02:00","byname":{"a":255}} `))
	f.Add([]byte("null"))
	f.Fuzz(func(t *testing.T, text []byte) {
		v, err := Decode[fuzzedResult](text)
		if err != nil {
			require.NotContains(t, err.Error(), "an unmarshaler panicked: runtime error")
			require.Zero(t, v)
			return
		}
		stored, err := Encode(v)
		if err != nil {
			return
		}
		replayed, err := Decode[fuzzedResult](stored)
		require.NoError(t, err)
		again, err := Encode(replayed)
		require.NoError(t, err)
		require.Equal(t, string(stored), string(again))
	})
}
