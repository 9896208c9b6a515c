package canon

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
)

// FuzzMultipart wants a body to have one digest, whether it is in memory or is read from a file.
func FuzzMultipart(f *testing.F) {
	const part = "Content-Disposition: form-data; name=\"a\"; filename=\"x\"\r\nContent-Type: text/plain\r\n\r\nvalue"
	f.Add([]byte("--b\r\n"+part+"\r\n--b\r\n"+part+"\r\n--b--\r\n"), "b", true)
	f.Add([]byte("preamble\n--b\nA: 1\n folded\n\n\n--b--epilogue"), "b", false)
	f.Add([]byte("--b\r\nA: 1"), "b", true)
	f.Fuzz(func(t *testing.T, body []byte, boundary string, isForm bool) {
		original := string(body)
		got := Multipart(InMemory(body), boundary, isForm)
		require.Equal(t, original, string(body), "the input was changed")
		size := int64(len(body))
		require.Equal(t, got, Multipart(FromReader(bytes.NewReader(body), size, 1<<20), boundary, isForm))
	})
}
