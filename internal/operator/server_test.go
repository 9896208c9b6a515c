package operator

import (
	"bytes"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

// newHandler serves a store with the records s/running and s/unknown.
func newHandler(tb testing.TB) *handler {
	store, err := onceward.Open(filepath.Join(tb.TempDir(), "once.db"), onceward.Options{
		Logger: slog.New(slog.DiscardHandler), WorkTimeout: onceward.Forever,
	})
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = store.Close() })
	var claim *onceward.Claim
	for _, key := range []string{"running", "unknown"} {
		claim, _, err = store.Reserve(tb.Context(), onceward.Request{Scope: "s", Key: key, Fingerprint: onceward.NoFingerprint})
		require.NoError(tb, err)
	}
	require.NoError(tb, claim.Abandon(tb.Context(), onceward.Response{}, errors.New("timed out")))
	return &handler{store: store, slots: make(chan struct{}, maxRequests)}
}

// post checks that the answer is frames, of which only the last is an end, and returns its error.
func post(t *testing.T, h *handler, name string, body io.Reader) error {
	r, w := httptest.NewRequest(http.MethodPost, "/", body), httptest.NewRecorder()
	r.URL.Path = routePrefix + name
	h.ServeHTTP(w, r)
	for dec := jsontext.NewDecoder(w.Body); ; {
		var f frame[jsontext.Value]
		require.NoError(t, json.UnmarshalDecode(dec, &f, wire))
		if f.End != nil {
			_, err := dec.ReadToken()
			require.ErrorIs(t, err, io.EOF)
			return f.End.Fault.Err()
		}
	}
}

func TestBadRequestsAreRefusedAndChangeNothing(t *testing.T) {
	h := newHandler(t)
	for _, c := range []struct{ name, body, why string }{
		{"erase", `{}`, "has no operation"},
		{"purge", ``, "cannot read the request"},
		{"purge", `{"Tenant":"other"}`, "use the CLI of its release"},
		{"purge", `{"Scope":"%zz"}`, "cannot read the request"},
		{"purge", `{}` + strings.Repeat(" ", maxRequestBytes), "at most 16777216 bytes"},
		{"resolve", `{"Records":[{}` + strings.Repeat(",{}", MaxBatch) + `]}`, "the limit is 1000"},
		{"purge", `{}`, "would purge every record"},
		{"backup", `""`, "not absolute"},
	} {
		assert.ErrorContains(t, post(t, h, c.name, strings.NewReader(c.body)), c.why)
	}
	for range maxRequests {
		h.slots <- struct{}{}
	}
	assert.ErrorContains(t, post(t, h, "purge", strings.NewReader(`{}`)), "running 64 admin requests")

	rec, err := h.store.Get(t.Context(), "s", "unknown")
	require.NoError(t, err)
	assert.Equal(t, onceward.StateUnknown, rec.State)
}

// A command may be of another release than the service, so these bytes must not change.
func TestTheWireFormatOfARecordIsFixed(t *testing.T) {
	rec := onceward.Record{Key: "a b\xff", State: onceward.StateUnknown, Fingerprint: onceward.FingerprintBytes([]byte("tea"))}
	want := `{"Key":"a+b%FF","State":5,"Fingerprint":"` + rec.Fingerprint.String() + `"}`
	sent, err := json.Marshal(&rec, wire)
	require.NoError(t, err)
	assert.JSONEq(t, want, string(sent))

	var got onceward.Record
	require.NoError(t, json.Unmarshal([]byte(want), &got, wire))
	assert.Equal(t, rec, got)
}

// Every request gets a whole answer, and none touches running work or damages the store.
func FuzzAdminRequest(f *testing.F) {
	for _, seed := range [][2]string{
		{"stats", `{}`}, {"sweep", `null`}, {"check", `{}`}, {"repair", `{}`}, {"compact", `{}`}, {"reconcile", `[`}, {"\x00", ``},
		{"get", `{"Scope":"s","Key":"%00%ff"}`},
		{"list", `{"Filter":{"Key":"running","Since":"2026-01-01T00:00:00Z","Error":"OUT"},"AnyScope":true,"Brief":true}`},
		{"count", `{"State":5}`}, {"count", `{"State":200}`},
		{"purge", `{"Scope":"s"}`}, {"purge", `{"Scope":"s","Key":"running"}`},
		{"resolve", `{"Records":[{"Scope":"s","Key":"running"},{"Scope":"s","Key":"unknown"}],"Verdict":{"State":2,"Reason":"r","Response":{"Status":-1,"Header":{"":[]},"Body":"AA=="}}}`},
		{"resolve", `{"Records":[{}],"DryRun":true}`},
	} {
		f.Add(seed[0], []byte(seed[1]))
	}
	f.Fuzz(func(t *testing.T, name string, body []byte) {
		if name == Backup.name {
			t.Skip("it writes wherever it is told to")
		}
		h := newHandler(t)
		before, err := h.store.Get(t.Context(), "s", "running")
		require.NoError(t, err)
		_ = post(t, h, name, bytes.NewReader(body))
		after, err := h.store.Get(t.Context(), "s", "running")
		require.NoError(t, err)
		require.Equal(t, before.Revision, after.Revision)
		for damage, err := range h.store.Check(t.Context(), nil) {
			require.Fail(t, "the store is not sound", "%v %v", damage, err)
		}
	})
}
