package main

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncetest"
	"github.com/onceward/onceward/outbox"
)

func TestEachSignedEventIsActedOnOnce(t *testing.T) {
	const key, wrongKey = "the sender's key, of 32 bytes...", "a stranger's key, of 32 bytes..."
	secret, err := outbox.ParseSecret(base64.StdEncoding.EncodeToString([]byte(key)))
	require.NoError(t, err)
	store := oncetest.New(t, onceward.Options{}).Store()
	var acted []string
	status := http.StatusServiceUnavailable
	handler, err := receiver(store, secret, func(w http.ResponseWriter, r *http.Request) {
		event, _ := io.ReadAll(r.Body)
		acted = append(acted, string(event))
		w.WriteHeader(status)
	})
	require.NoError(t, err)
	deliver := func(key, id, event string) int {
		now, mac := fmt.Sprint(time.Now().Unix()), hmac.New(sha256.New, []byte(key))
		mac.Write([]byte(id + "." + now + "." + event))
		r, w := httptest.NewRequest(http.MethodPost, "/webhooks/billing", strings.NewReader(event)), httptest.NewRecorder()
		r.Header = http.Header{
			"Webhook-Id": {id}, "Webhook-Timestamp": {now}, "Webhook-Signature": {"v1," + base64.StdEncoding.EncodeToString(mac.Sum(nil))},
		}
		handler.ServeHTTP(w, r)
		return w.Code
	}

	assert.Equal(t, 401, deliver(wrongKey, "evt_1", "unsigned"))
	for rec := range store.List(t.Context(), onceward.Filter{}) {
		assert.Fail(t, "an unsigned request left a record", rec.Key)
	}
	assert.Equal(t, 503, deliver(key, "evt_1", "refused"))
	status = http.StatusNoContent
	assert.Equal(t, 204, deliver(key, "evt_1", "redelivered"))
	assert.Equal(t, 204, deliver(key, "evt_1", "in another envelope"))
	assert.Equal(t, 401, deliver(wrongKey, "evt_1", "redelivered"), "a replay needs a signature too")
	assert.Equal(t, 204, deliver(key, "evt_2", "another event"))
	assert.Equal(t, []string{"refused", "redelivered", "another event"}, acted)
}
