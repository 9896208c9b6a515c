package outbox

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/onceward/onceward"
)

// The symmetric scheme of Standard Webhooks 1.0.0.
const (
	headerID        = "Webhook-Id"
	headerTimestamp = "Webhook-Timestamp"
	headerSignature = "Webhook-Signature"
	secretPrefix    = "whsec_"
	signaturePrefix = "v1,"

	minSecretBytes, maxSecretBytes = 24, 64
)

const (
	// tolerance is how far a sender's clock may be from ours, and so how long a
	// captured request can be sent again.
	tolerance = 5 * time.Minute
	// maxVerifiedBytes bounds what a stranger can make a receiver hold in memory.
	maxVerifiedBytes = 10 << 20
)

// ErrNotSigned means that a request does not prove that it comes, unchanged and
// lately, from a holder of the secret. Answer it with 401.
var ErrNotSigned = errors.New("outbox: the webhook is not properly signed")

// Secret is a signing key that a sender shares with one receiver. Printing or
// logging it does not show the key.
type Secret struct {
	// key is a function because fmt prints what is behind a slice or a pointer.
	key func() []byte
}

// ParseSecret reads 24 to 64 bytes in base64, with or without the prefix "whsec_".
// `openssl rand -base64 32` makes one.
func ParseSecret(text string) (Secret, error) {
	text = strings.TrimSpace(strings.TrimPrefix(text, "\uFEFF"))
	key, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimPrefix(text, secretPrefix), "="))
	if err != nil {
		return Secret{}, invalid("the secret is not base64 (%v); give it as whsec_ and then base64", err)
	}
	if len(key) < minSecretBytes || len(key) > maxSecretBytes {
		return Secret{}, invalid("the secret has %d bytes; use %d to %d random ones", len(key), minSecretBytes, maxSecretBytes)
	}
	return Secret{key: func() []byte { return key }}, nil
}

func checkSecrets(secrets []Secret) error {
	if len(secrets) == 0 {
		return invalid("there is no secret; get one from ParseSecret")
	}
	for _, s := range secrets {
		if s.key == nil {
			return invalid("a secret is the zero Secret; get one from ParseSecret")
		}
	}
	return nil
}

func (s Secret) sign(id, timestamp string, body []byte) string {
	mac := hmac.New(sha256.New, s.key())
	mac.Write([]byte(id + "." + timestamp + "."))
	mac.Write(body)
	return signaturePrefix + base64.StdEncoding.EncodeToString(mac.Sum(nil))
}

// Verify returns nil if r is signed with one of the secrets, as Standard Webhooks
// specifies, at a time within five minutes of now. Give two while a secret is being
// replaced. It reads a body of up to 10 MiB, and leaves it in r to be read again.
//
// Call it before the idempotency middleware, like any authentication. The error
// matches [ErrNotSigned], or [onceward.ErrInvalid] if the secrets are at fault.
func Verify(r *http.Request, secrets ...Secret) error {
	if err := checkSecrets(secrets); err != nil {
		return err
	}
	for _, name := range []string{headerID, headerTimestamp} {
		if len(r.Header.Values(name)) != 1 || r.Header.Get(name) == "" {
			return fmt.Errorf("%w: it needs exactly one %s header", ErrNotSigned, name)
		}
	}
	id, timestamp := r.Header.Get(headerID), r.Header.Get(headerTimestamp)
	seconds, err := strconv.ParseInt(timestamp, 10, 64)
	if err != nil {
		return fmt.Errorf("%w: its %s is not a number of seconds", ErrNotSigned, headerTimestamp)
	}
	if now := time.Now(); seconds < now.Add(-tolerance).Unix() || seconds > now.Add(tolerance).Unix() {
		return fmt.Errorf("%w: its %s is over %v from now; check both clocks", ErrNotSigned, headerTimestamp, tolerance)
	}
	body, err := rereadable(r)
	if err != nil {
		return fmt.Errorf("%w: its body cannot be read: %w", ErrNotSigned, err)
	}
	for _, secret := range secrets {
		want := []byte(secret.sign(id, timestamp, body))
		for _, list := range r.Header.Values(headerSignature) {
			for got := range strings.FieldsSeq(list) {
				if hmac.Equal([]byte(got), want) {
					return nil
				}
			}
		}
	}
	return fmt.Errorf("%w: no %s matches; check the secret, and that nothing rewrites the body", ErrNotSigned, headerSignature)
}

func rereadable(r *http.Request) ([]byte, error) {
	if r.Body == nil {
		return nil, nil
	}
	body, err := io.ReadAll(http.MaxBytesReader(nil, r.Body, maxVerifiedBytes))
	r.Body = io.NopCloser(bytes.NewReader(body))
	return body, err
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", onceward.ErrInvalid, fmt.Sprintf(format, args...))
}
