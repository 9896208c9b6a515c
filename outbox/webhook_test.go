package outbox_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/outbox"
)

const (
	// The bytes 0 to 31.
	secretText = "whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8="
	otherText  = "whsec_BBECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8="
	// Computed with Python's hmac, for the time at which a synctest bubble starts.
	knownSignature = "v1,hpmQ3+PnIxxAn9ba3kss6CoVJNXTi4K1v9CAWuIhKHg="
)

var knownDelivery = outbox.Delivery{ID: "msg_1", Message: outbox.Message{Body: []byte(`{"n":1}`)}}

func secrets(t *testing.T, texts ...string) (parsed []outbox.Secret) {
	t.Helper()
	for _, text := range texts {
		secret, err := outbox.ParseSecret(text)
		require.NoError(t, err)
		parsed = append(parsed, secret)
	}
	return parsed
}

// inProcess is a transport that a synctest bubble can wait for.
type inProcess http.HandlerFunc

func (h inProcess) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	h(w, r)
	return w.Result(), nil
}

func webhookTo(t *testing.T, h http.HandlerFunc, texts ...string) outbox.Deliver {
	t.Helper()
	deliver, err := outbox.Webhook("http://127.0.0.1/hook", outbox.WebhookOptions{Secrets: secrets(t, texts...), Transport: inProcess(h)})
	require.NoError(t, err)
	return deliver
}

func signedRequest(t *testing.T, texts ...string) (sent *http.Request) {
	t.Helper()
	require.NoError(t, webhookTo(t, func(_ http.ResponseWriter, r *http.Request) { sent = r }, texts...)(t.Context(), knownDelivery))
	return sent
}

func TestWebhookIsSignedAsStandardWebhooksSpecifies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := signedRequest(t, secretText)
		assert.Equal(t, http.Header{
			"Content-Type": {"application/json"}, "Webhook-Id": {"msg_1"},
			"Webhook-Timestamp": {"946684800"}, "Webhook-Signature": {knownSignature},
		}, r.Header)
		require.NoError(t, outbox.Verify(r, secrets(t, secretText)...))
		body, err := io.ReadAll(r.Body)
		require.NoError(t, err)
		assert.Equal(t, knownDelivery.Body, body, "Verify leaves the body to be read")
	})
}

func TestEitherSideCanReplaceItsSecretFirst(t *testing.T) {
	assert.NoError(t, outbox.Verify(signedRequest(t, otherText, secretText), secrets(t, secretText)...))
	assert.NoError(t, outbox.Verify(signedRequest(t, secretText), secrets(t, otherText, secretText)...))
	assert.ErrorIs(t, outbox.Verify(signedRequest(t, secretText), secrets(t, otherText)...), outbox.ErrNotSigned)
}

func TestVerifyRefusesWhatWasChangedOrIsStale(t *testing.T) {
	for name, change := range map[string]func(*http.Request){
		"body":           func(r *http.Request) { r.Body = io.NopCloser(strings.NewReader(`{"n":2}`)) },
		"no body":        func(r *http.Request) { r.Body = nil },
		"huge body":      func(r *http.Request) { r.Body = io.NopCloser(strings.NewReader(strings.Repeat("x", 10<<20+1))) },
		"ID":             func(r *http.Request) { r.Header.Set("webhook-id", "msg_2") },
		"second ID":      func(r *http.Request) { r.Header.Add("webhook-id", "msg_2") },
		"timestamp":      func(r *http.Request) { r.Header.Set("webhook-timestamp", "946684801") },
		"no timestamp":   func(r *http.Request) { r.Header.Del("webhook-timestamp") },
		"a date":         func(r *http.Request) { r.Header.Set("webhook-timestamp", "2000-01-01") },
		"no signature":   func(r *http.Request) { r.Header.Del("webhook-signature") },
		"another scheme": func(r *http.Request) { r.Header.Set("webhook-signature", "v1a"+knownSignature[2:]) },
		"stale":          func(*http.Request) { time.Sleep(5*time.Minute + time.Second) },
	} {
		synctest.Test(t, func(t *testing.T) {
			r := signedRequest(t, secretText)
			change(r)
			assert.ErrorIs(t, outbox.Verify(r, secrets(t, secretText)...), outbox.ErrNotSigned, name)
		})
	}

	var early *http.Request
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Hour)
		early = signedRequest(t, secretText)
	})
	synctest.Test(t, func(t *testing.T) {
		assert.ErrorContains(t, outbox.Verify(early, secrets(t, secretText)...), "check both clocks")
	})
}

func TestSecretsAreReadAsPeopleSaveThemAndNeverPrinted(t *testing.T) {
	for _, text := range []string{"\uFEFF" + secretText + "\r\n", secretText[len("whsec_"):], strings.TrimRight(secretText, "=")} {
		assert.NoError(t, outbox.Verify(signedRequest(t, secretText), secrets(t, text)...), "%q", text)
	}
	for _, text := range []string{"", "whsec_", "whsec_c2hvcnQ=", "not base64 at all, but long enough!", strings.Repeat("A", 88)} {
		_, err := outbox.ParseSecret(text)
		assert.ErrorIs(t, err, onceward.ErrInvalid, "%q", text)
	}
	assert.ErrorIs(t, outbox.Verify(signedRequest(t, secretText)), onceward.ErrInvalid)
	assert.ErrorIs(t, outbox.Verify(signedRequest(t, secretText), outbox.Secret{}), onceward.ErrInvalid)
	assert.Regexp(t, `^\[\{key:0x[0-9a-f]+\}\]$`, fmt.Sprintf("%+v", secrets(t, secretText)))
}

func TestWebhookNeverFollowsARedirect(t *testing.T) {
	var followed atomic.Bool
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/elsewhere" {
			followed.Store(true)
			return
		}
		http.Redirect(w, r, "/elsewhere", http.StatusTemporaryRedirect)
	}))
	defer server.Close()
	deliver, err := outbox.Webhook(server.URL+"/hook?token=hush", outbox.WebhookOptions{Secrets: secrets(t, secretText), Transport: server.Client().Transport})
	require.NoError(t, err)
	assert.ErrorContains(t, deliver(t.Context(), knownDelivery), "answered 307")
	assert.False(t, followed.Load())

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	err = deliver(ctx, knownDelivery)
	require.ErrorIs(t, err, context.Canceled)
	assert.NotContains(t, err.Error(), "hush", "errors are stored and logged")
}

func TestWebhookTakesHeadersAsPeopleSaveThem(t *testing.T) {
	var got http.Header
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { got = r.Header }))
	defer server.Close()
	opts := outbox.WebhookOptions{
		Secrets: secrets(t, secretText), Transport: server.Client().Transport,
		Header: http.Header{"authorization": {"Bearer hush\r\n"}, "content-type": {"text/csv"}},
	}
	deliver, err := outbox.Webhook(server.URL, opts)
	require.NoError(t, err)
	require.NoError(t, deliver(t.Context(), knownDelivery))
	assert.Equal(t, []string{"Bearer hush"}, got["Authorization"])
	assert.Equal(t, []string{"text/csv"}, got["Content-Type"])

	for _, opts.Header = range []http.Header{{"Authorization": {"Bearer hush\nmore"}}, {"Authorization: Bearer hush": {""}}, {"": {"hush"}}} {
		_, err = outbox.Webhook(server.URL, opts)
		require.ErrorIs(t, err, onceward.ErrInvalid)
		assert.NotContains(t, err.Error(), "hush")
	}
}

func TestWebhookRefusesABadEndpoint(t *testing.T) {
	for _, endpoint := range []string{"", "127.0.0.1:80/hook", "ftp://127.0.0.1/", "http://", "http://:80/"} {
		_, err := outbox.Webhook(endpoint, outbox.WebhookOptions{Secrets: secrets(t, secretText)})
		assert.ErrorIs(t, err, onceward.ErrInvalid, "%q", endpoint)
	}
	_, err := outbox.Webhook("http://127.0.0.1/", outbox.WebhookOptions{})
	assert.ErrorIs(t, err, onceward.ErrInvalid)
}
