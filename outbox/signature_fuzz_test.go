package outbox

import (
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// FuzzSignature reads a secret and a webhook's headers, which verify only if they hold the right signature.
func FuzzSignature(f *testing.F) {
	f.Add("\ufeffwhsec_"+strings.Repeat("QUJD", 8)+"\r\n", "msg_1", "", "v1,AAAA v2,BBBB")
	f.Add(strings.Repeat("QUJD", 10)+"QQ==", "a.b", "-9223372036854775808", "")
	f.Add("whsec_", "", "1e9", "v1,")
	f.Fuzz(func(t *testing.T, text, id, timestamp, signatures string) {
		secret, err := ParseSecret(text)
		if err != nil {
			return
		}
		require.True(t, len(secret.key()) >= minSecretBytes && len(secret.key()) <= maxSecretBytes)
		verify := func(timestamp, signatures string) error {
			r := &http.Request{Header: http.Header{}}
			r.Header.Set(headerID, id)
			r.Header.Set(headerTimestamp, timestamp)
			r.Header.Set(headerSignature, signatures)
			return Verify(r, secret)
		}
		now := strconv.FormatInt(time.Now().Unix(), 10)
		require.ErrorIs(t, verify(timestamp, signatures), ErrNotSigned)
		require.ErrorIs(t, verify(now, signatures), ErrNotSigned)
		require.Equal(t, id != "", verify(now, signatures+" "+secret.sign(id, now, nil)) == nil)
	})
}
