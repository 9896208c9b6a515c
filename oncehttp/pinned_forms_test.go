package oncehttp_test

// These tests hold the scopes, keys, fingerprints and notes of requests to literals that are in
// users' records. If one fails, mend the code, not the literal.

import (
	"compress/gzip"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
	"github.com/onceward/onceward/oncekey"
)

const (
	// pinnedPayment is the fingerprint of payment.
	pinnedPayment = "6524a989806ffe76c71561d3503fd00c4b93db623209273f3b562ae62a95fcfd"
	// pinnedTransaction is the fingerprint of the same body at pinnedLedger+"/json".
	pinnedTransaction = "4a49208f7ad31b429e87af554af3ce7d06f801d1e343a001cef0c1a38835eb79"
	pinnedOrigin      = "http://shop.example"
	pinnedLedger      = "/v1/organizations/o/ledgers/l/transactions"
	pinnedRandomKey   = "6f1c0a52-9d3e-4b7a-8c41-2e5f7a9b0d13"
	// pinnedBinding is the key of the binding of payment under pinnedRandomKey.
	pinnedBinding = "c64e8f013e33f3b15fe4b9c8d34a69f732c6116f8879ee993d56d24e003a6cee"
)

func pinnedFingerprint(t *testing.T, text string) (f onceward.Fingerprint) {
	require.NoError(t, f.UnmarshalText([]byte(text)))
	return f
}

// plant stores a record, as an earlier release would have left it.
func (s *site) plant(req onceward.Request, state onceward.State, resp onceward.Response) {
	claim, _, err := s.store.Reserve(s.t.Context(), req)
	require.NoError(s.t, err)
	require.NoError(s.t, claim.Settle(s.t.Context(), state, resp, assert.AnError))
}

func (s *site) recordAt(scope, key string) *onceward.Record {
	s.t.Helper()
	rec, err := s.store.Get(s.t.Context(), scope, key)
	require.NoError(s.t, err, "no record of %q in %q", key, scope)
	return rec
}

// sendNow returns once the middleware has returned, and so has written all that it will.
func (s *site) sendNow(origin string, r request) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	s.server.Config.Handler.ServeHTTP(w, r.to(s.t.Context(), origin))
	return w
}

func compressedPayment(t *testing.T) request {
	var body strings.Builder
	w := gzip.NewWriter(&body)
	_, err := io.WriteString(w, payment.body)
	require.NoError(t, errors.Join(err, w.Close()))
	return post("/payments", body.String(), keyK, "Content-Encoding: gzip")
}

func TestPinnedFingerprintsOfRequests(t *testing.T) {
	t.Parallel()
	const upload = "--B\r\nContent-Disposition: form-data; name=\"i[][sku]\"\r\n\r\na\r\n" +
		"--B\r\nContent-Disposition: form-data; name=\"i[][file]\"; filename=\"a.txt\"\r\nContent-Type: text/plain\r\n\r\ntext\r\n--B--\r\n"
	s := serve(t, setup{})
	for name, c := range map[string]struct {
		request request
		want    string
	}{
		"plain":                {payment, pinnedPayment},
		"compressed":           {compressedPayment(t), pinnedPayment},
		"in UTF-8":             {payment.with("Content-Type: application/json; charset=UTF-8"), pinnedPayment},
		"with parameters":      {payment.with(`Content-Type: application/json; Version="2"; charset=Latin1`), "3c69b04e210aecacbc7e0f0e9aa317e7edb2c74264d60e9dee35c6a4bf2ba78a"},
		"with bad parameters":  {payment.with("Content-Type: application/json; version"), "6a39a88a2856d290a2c9274c15805ad8398d1dc77ee95dc816236a808796a59e"},
		"multipart":            {post("/payments", upload, keyK, "Content-Type: multipart/form-data; boundary=B"), "7741910cee15df1d30745963ee8daf1c0e1cff033d4e6cb9f07958639fb96bc8"},
		"with a list in a URL": {post("/payments?i[][sku]=a&i[][qty]=5", "", keyK), "173389e6f89eb3b22698a4ac07c193ebabf23fc942fffb20a12e089d1bf03229"},
	} {
		s.sendNow(pinnedOrigin, c.request.with("Account: "+name))
		assert.Equal(t, c.want, s.recordAt(name, "k").Fingerprint.String(), name)
	}
}

func TestPinnedPlacesOfRecords(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		profile    oncehttp.Profile
		request    request
		scope, key string
	}{
		"scope headers": {
			oncehttp.Stripe(), payment.with("Stripe-Context: a/b", "Stripe-Account: acct_1"),
			"acme/Stripe-Account=acct_1/Stripe-Context=a%2Fb", "k",
		},
		"a method and a path": {oncehttp.Matcher(), payment, "acme/POST/%2Fpayments", "k"},
		"a scope that is too long": {
			oncehttp.Stripe(), payment.with("Stripe-Account: " + strings.Repeat("a", 2000)),
			"acme/ffbf22bdd0a2413f7ac3e0d9676647c8149cfac8d69e9ea04990582e9b051ba9", "k",
		},
		"a derived key": {oncehttp.Midaz(), post(pinnedLedger+"/json", payment.body), "acme/o/l", pinnedTransaction},
		"a lock":        {oncehttp.Midaz(), post(pinnedLedger+"/TX-7/commit", "", "Answer: 504"), "acme/o/l/locks", "transaction/tx-7"},
		"a UUID in capitals": {
			oncehttp.Repeatable(),
			post("/payments", "", "Repeatability-Request-ID: "+strings.ToUpper(pinnedRandomKey),
				"Repeatability-First-Sent: "+time.Now().UTC().Format(http.TimeFormat)),
			"acme", pinnedRandomKey,
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := serve(t, setup{Options: oncehttp.Options{Profile: c.profile}})
			s.sendNow(pinnedOrigin, c.request)
			records := s.records()
			require.Len(t, records, 1)
			assert.Equal(t, c.scope, records[0].Scope)
			assert.Equal(t, c.key, records[0].Key)
		})
	}
}

// The root package pins what Digest makes of a text. This pins the texts, and where their digests go.
func TestPinnedPlacesInAnEncryptedStore(t *testing.T) {
	t.Parallel()
	digestOf := func(s *site, text string) string {
		keys, err := s.store.DigestKeys(t.Context())
		require.NoError(t, err)
		return keys[0].Digest(text)
	}
	s := serve(t, setup{Options: oncehttp.Options{Profile: oncehttp.Midaz(), SecretScope: true}, store: under(oncekey.Generate())})
	s.sendNow(pinnedOrigin, post(pinnedLedger+"/json", payment.body))
	s.recordAt("keyed:"+digestOf(s, "acme")+"/o/l", digestOf(s, pinnedTransaction))

	s = serve(t, setup{Options: oncehttp.Options{BindRandomKeys: true}, store: under(oncekey.Generate())})
	s.sendNow(pinnedOrigin, post("/payments", payment.body, "Idempotency-Key: "+pinnedRandomKey))
	s.recordAt("onceward:random-keys", digestOf(s, pinnedBinding))
}

func TestPinnedRecordsOfABinding(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		answer, scope string
		state         onceward.State
		notes         map[string]string
	}{
		"a receipt": {"201", "onceward:random-keys", onceward.StateCompleted, map[string]string{"scope": "first"}},
		"a lock":    {"500", "onceward:random-keys/locks", onceward.StateRetryable, map[string]string{"scope": "first", "key": pinnedRandomKey}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cfg := setup{Options: oncehttp.Options{BindRandomKeys: true}}
			paid := post("/payments", payment.body, "Idempotency-Key: "+pinnedRandomKey, "Answer: "+c.answer)
			s := serve(t, cfg)
			s.sendNow(pinnedOrigin, paid.with("Account: first"))
			assert.Equal(t, c.notes, s.recordAt(c.scope, pinnedBinding).Notes)

			s = serve(t, cfg)
			s.plant(onceward.Request{Scope: "first", Key: pinnedRandomKey, Fingerprint: pinnedFingerprint(t, pinnedPayment)}, onceward.StateCompleted, onceward.Response{})
			s.plant(onceward.Request{
				Scope: c.scope, Key: pinnedBinding, Kind: "onceward:random-key", Fingerprint: onceward.NoFingerprint, Notes: c.notes,
			}, c.state, onceward.Response{})
			assert.Contains(t, s.sendNow(pinnedOrigin, paid.with("Account: second")).Body.String(), "with another credential")
			s.ran(0)
		})
	}
}

func TestPinnedNotesOfARedirect(t *testing.T) {
	t.Parallel()
	followed := map[string]string{"redirect of " + pinnedPayment: "307 shop.example /v2/payments"}
	s := serve(t, setup{})
	s.sendNow(pinnedOrigin, payment.with("Answer: 307", "Answer-Location: /v2/payments"))
	assert.Equal(t, map[string]string{"redirect at": "shop.example"}, s.record().Notes)
	s.sendNow(pinnedOrigin, post("/v2/payments", payment.body, keyK))
	assert.Equal(t, followed, s.record().Notes)

	s.plant(onceward.Request{Scope: "earlier", Key: "k", Fingerprint: onceward.NoFingerprint, Notes: followed}, onceward.StateCompleted, onceward.Response{})
	got := s.sendNow(pinnedOrigin, payment.with("Account: earlier"))
	assert.Equal(t, http.StatusTemporaryRedirect, got.Code)
	assert.Equal(t, "/v2/payments", got.Header().Get("Location"))
}

func TestPinnedSpellingOfADestination(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{})
	earlier := onceward.Request{Scope: "acme", Key: "k", Fingerprint: pinnedFingerprint(t, pinnedPayment), Destination: "shop.example"}
	s.plant(earlier, onceward.StateCompleted, onceward.Response{Status: http.StatusAccepted})
	assert.Equal(t, http.StatusAccepted, s.sendNow("https://Shop.Example.:8443", payment).Code)
	assert.Equal(t, http.StatusUnprocessableEntity, s.sendNow("https://other.example", payment).Code)
}

// A record of format 1 is in a scope without the profile's headers. A new attempt on it stores a
// fingerprint that has them.
func TestPinnedFingerprintOfAnAdoptedRecord(t *testing.T) {
	t.Parallel()
	const adopted = "120ff3aba9c42d61d76aabcf526940c2183f94c71e94d17b435b322b9ba68894"
	s := serve(t, setup{Options: oncehttp.Options{Profile: oncehttp.Stripe()}})
	s.plant(onceward.Request{Scope: "acme", Key: "k", Fingerprint: pinnedFingerprint(t, "1:"+pinnedPayment)}, onceward.StateRetryable, onceward.Response{})
	s.sendNow(pinnedOrigin, payment.with("Stripe-Account: acct_1"))
	assert.Equal(t, adopted, s.record().Fingerprint.String())

	s.plant(onceward.Request{Scope: "earlier", Key: "k", Fingerprint: pinnedFingerprint(t, adopted)}, onceward.StateCompleted, onceward.Response{Status: http.StatusAccepted})
	assert.Equal(t, http.StatusAccepted, s.sendNow(pinnedOrigin, payment.with("Stripe-Account: acct_1", "Account: earlier")).Code)
}

func TestPinnedInputIsWhatTheOptionReturned(t *testing.T) {
	t.Parallel()
	const stored = `{"amount":10}`
	opts := oncehttp.Options{Kind: "pay", Input: func(_ *http.Request, body []byte) []byte { return body }}
	s := serve(t, setup{Options: opts})
	s.sendNow(pinnedOrigin, compressedPayment(t).with("Answer: 500"))
	assert.Equal(t, stored, string(s.record().Input))

	resume, err := oncehttp.Resumer(opts, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }))
	require.NoError(t, err)
	claim, _, err := s.store.Reserve(t.Context(), onceward.Request{Scope: "earlier", Key: "k", Fingerprint: onceward.NoFingerprint})
	require.NoError(t, err)
	_, err = resume(t.Context(), claim, []byte(stored))
	require.NoError(t, err)
	assert.Equal(t, stored, string(s.recordAt("earlier", "k").Response.Body))
}
