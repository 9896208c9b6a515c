package oncesql

import (
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncetest"
)

// FuzzReceipt reads bytes as a receipt's result and as a message, and stores them as a response.
func FuzzReceipt(f *testing.F) {
	a := &attachment{store: oncetest.New(f, onceward.Options{Logger: slog.New(slog.DiscardHandler)}).Store()}
	for _, seed := range []string{
		"\x00" + `{"status":201,"header":{"A":["/w=="],"B":null}}` + "\nbody\n", "\x00{}", "\xc1",
		"\x00" + `{"id":"msg_1","topic":"YQ==","created":"2026-03-31T14:00:00Z"}` + "\n",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		text := string(data)
		request := onceward.FingerprintBytes(data)
		results := []result{{resp: onceward.Response{Header: map[string][]string{"A": {text, ""}, "B": nil}, Body: []byte("\n" + text)}, request: &request}}
		if r, err := a.decodeResult(t.Context(), "id", data); err == nil {
			results = append(results, r)
		}
		for _, r := range results {
			stored, err := a.encodeResult(t.Context(), "id", r)
			require.NoError(t, err)
			again, err := a.decodeResult(t.Context(), "id", stored)
			require.NoError(t, err)
			require.Equal(t, r, again)
		}
		if _, body, err := unpack[messageHead](t.Context(), a.store, data, messagePlace); err == nil {
			require.Equal(t, "\n"+string(body), text[len(text)-len(body)-1:])
		}
	})
}
