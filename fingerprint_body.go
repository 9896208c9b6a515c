package onceward

import (
	"fmt"
	"io"
	"mime"
	"strings"

	"github.com/onceward/onceward/internal/canon"
)

// MaxParsedBytes is how much of a body [FingerprintReader] takes into memory.
const MaxParsedBytes = 10 << 20

// FingerprintBody returns a fingerprint of a body as JSON (application/json and
// any +json type), a form, multipart or bytes, according to its Content-Type. In
// a multipart body each part's headers and content count, and the boundary does
// not. The content type only selects the method: make it a [Part] for it to count.
func FingerprintBody(contentType string, body []byte, rules JSONRules) Fingerprint {
	return fingerprintSource(contentType, canon.InMemory(body), rules)
}

// FingerprintReader is [FingerprintBody] for the first size bytes of a body that is
// not in memory, such as a file. The result is the same, except that a body counts
// byte for byte if it is JSON or a form of more than [MaxParsedBytes], or multipart
// with more than that outside the contents of its parts.
func FingerprintReader(contentType string, body io.ReaderAt, size int64, rules JSONRules) (Fingerprint, error) {
	if size < 0 {
		return Fingerprint{}, fmt.Errorf("%w: fingerprint: the body's size is %d; give its real length", ErrInvalid, size)
	}
	source := canon.FromReader(body, size, MaxParsedBytes)
	f := fingerprintSource(contentType, source, rules)
	if err := source.Err(); err != nil {
		return Fingerprint{}, fmt.Errorf("onceward: reading a body for its fingerprint: %w", err)
	}
	return f, nil
}

func fingerprintSource(contentType string, body *canon.Source, rules JSONRules) Fingerprint {
	mediaType, _, _ := strings.Cut(contentType, ";")
	mediaType = strings.ToLower(strings.TrimSpace(mediaType))
	switch {
	case mediaType == "application/json", strings.HasSuffix(mediaType, "+json"):
		if text, ok := body.LoadAll(); ok {
			return FingerprintJSON(text, rules)
		}
	case mediaType == "application/x-www-form-urlencoded":
		if text, ok := body.LoadAll(); ok {
			return FingerprintForm(string(text))
		}
	case strings.HasPrefix(mediaType, "multipart/"):
		if _, params, err := mime.ParseMediaType(contentType); err == nil {
			return fingerprintOfSums(canon.Multipart(body, params["boundary"], mediaType == "multipart/form-data"))
		}
	}
	return fingerprintOf(body.SumBytes())
}
