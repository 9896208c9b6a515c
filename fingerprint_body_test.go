package onceward

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const multipartB = "multipart/form-data; boundary=B"

func readerPrint(t *testing.T, contentType, body string) Fingerprint {
	f, err := FingerprintReader(contentType, strings.NewReader(body), int64(len(body)), JSONRules{})
	require.NoError(t, err)
	return f
}

func TestFingerprintReaderAgreesWithFingerprintBody(t *testing.T) {
	t.Parallel()
	bodies := []string{"", `{"b":1.0,"a":[]}`, qtyOfFirstItem, "--B\r\nbroken" + strings.Repeat("x", 200_000)}
	// Each byte of a delimiter and of a header falls, in turn, on the edge of what is read at once.
	for size := 64<<10 - 130; size < 64<<10; size++ {
		bodies = append(bodies, "a\r\n"+multipartBody("B", formPart("i[][b]", strings.Repeat("x", size)), formPart("i[][a]", "1"))+"z")
	}
	for i, body := range bodies {
		types := []string{multipartB, "", "application/json", "application/x-www-form-urlencoded"}
		if i > 4 {
			types = types[:1]
		}
		for _, contentType := range types {
			assert.Equal(t, FingerprintBody(contentType, []byte(body), JSONRules{}), readerPrint(t, contentType, body), "%s, %d bytes", contentType, len(body))
		}
	}
}

func TestFingerprintReaderParsesOnlyWhatFitsInMemory(t *testing.T) {
	t.Parallel()
	large := strings.Repeat("x", MaxParsedBytes)
	atLimit := `"` + large[2:] + `"`
	assert.Equal(t, jsonPrint(atLimit), readerPrint(t, "application/json", atLimit))
	assert.Equal(t, FingerprintBytes([]byte(atLimit+" ")), readerPrint(t, "application/json", atLimit+" "))

	sameUnderANewBoundary := func(part string) bool {
		other := readerPrint(t, "multipart/form-data; boundary=C", multipartBody("C", part, part))
		return other.Equal(readerPrint(t, multipartB, multipartBody("B", part, part)))
	}
	assert.True(t, sameUnderANewBoundary(formPart("file", large)), "contents have no limit")
	assert.False(t, sameUnderANewBoundary("Memo: "+large[:MaxParsedBytes/2]+"\r\n"+formPart("file", "")))
}

func TestFingerprintReaderReportsABodyThatCannotBeRead(t *testing.T) {
	body := multipartBody("B", formPart("file", strings.Repeat("x", 200_000)))
	for _, contentType := range []string{"", "application/json", multipartB} {
		f, err := FingerprintReader(contentType, strings.NewReader(body[:100_000]), int64(len(body)), JSONRules{})
		assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
		assert.True(t, f.isZero())
	}
	_, err := FingerprintReader("", strings.NewReader(body), -1, JSONRules{})
	assert.ErrorIs(t, err, ErrInvalid)
}
