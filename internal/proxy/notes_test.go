package proxy

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

func TestNotesTakeOnlyPlainValues(t *testing.T) {
	var notes Notes
	for _, pointer := range []string{"/amount", " /to/id", "/items/1"} {
		require.NoError(t, notes.AddMember(pointer))
	}
	var zipped bytes.Buffer
	w := gzip.NewWriter(&zipped)
	_, _ = w.Write([]byte(`{"amount":7}`))
	require.NoError(t, w.Close())

	type noted = map[string]string
	form := []string{"Content-Type", "application/x-www-form-urlencoded; charset=utf-8"}
	for name, tc := range map[string]struct {
		body    string
		headers []string
		want    noted
	}{
		"each kind":         {`{"items": [0, true], "to": {"id" : "\u00e9"}, "amount": 9007199254740993.10}`, nil, noted{"/amount": "9007199254740993.10", "/to/id": "é", "/items/1": "true"}},
		"no plain value":    {`{"amount":{"card":"4242"},"to":{"id":null},"items":[0,["x"]]}`, nil, noted{}},
		"elsewhere":         {`{"other":{"amount":1},"to":"id"}`, nil, noted{}},
		"twice":             {`{"amount":1,"amount":2}`, nil, noted{"/amount": "2"}},
		"cut short":         {`{"amount":10`, nil, noted{}},
		"too deep":          {strings.Repeat("[", 20000), nil, noted{}},
		"no body":           {"", nil, noted{}},
		"JSON as a form":    {"\uFEFF\r\n{\"amount\":1}", form, noted{"/amount": "1"}},
		"a form":            {"amount=1&to%5Bid%5D=a+b", form, noted{"/amount": "1", "/to/id": "a b"}},
		"compressed":        {zipped.String(), []string{"Content-Encoding", "gzip"}, noted{"/amount": "7"}},
		"not as it says":    {`{"amount":7}`, []string{"Content-Encoding", "gzip"}, noted{}},
		"long":              {`{"amount":"` + strings.Repeat("é", 9000) + `"}`, nil, noted{"/amount": strings.Repeat("é", 126) + "..."}},
		"secrets by value":  {`{"amount":"Bearer abcdefghijklmnop","to":{"id":"eyJhbGciOiJIUzI1NiJ9.e30.c2ln"}}`, nil, noted{"/amount": "REDACTED", "/to/id": "REDACTED"}},
		"a secret in a URL": {`{"amount":"Basic plan","to":{"id":"https://shop/back?key=hunter2"}}`, nil, noted{"/amount": "Basic plan", "/to/id": "https://shop/back?REDACTED"}},
	} {
		r := httptest.NewRequest(http.MethodPost, "/pay", nil)
		addHeaders(r.Header, tc.headers)
		assert.Equal(t, tc.want, notes.Pick(r, []byte(tc.body)), name)
	}
}

func TestASecretCannotBeChosenAsANote(t *testing.T) {
	for _, name := range []string{"authorization", "Cookie", "X_Api_Key", "X-Hub-Signature-256", "X-Shop-Token", "x-badge"} {
		assert.ErrorContains(t, new(Notes).AddHeader(name, "", "X-Badge"), "holds a credential", name)
	}
	for _, pointer := range []string{"/password", "/user/accessToken", "/card/number", "/card_number", "/card/cvc", "/credentials/0"} {
		assert.ErrorContains(t, new(Notes).AddMember(pointer), "names a secret", pointer)
	}
	for _, pointer := range []string{"", "amount"} {
		assert.ErrorContains(t, new(Notes).AddMember(pointer), "not a JSON Pointer")
	}
	var notes Notes
	for i := range maxNotes {
		require.NoError(t, notes.AddMember(fmt.Sprint("/shipping/", i)))
	}
	assert.ErrorContains(t, notes.AddHeader("X-Order"), "at most 16")
}

func TestTheReconcileEndpointIsToldWhatTheRequestWas(t *testing.T) {
	handler, seen := watching(answering(http.StatusCreated, verdictHeader, "completed"))
	reconciler, _ := endpoint(t, "/reconcile", handler)
	var notes Notes
	require.NoError(t, notes.AddHeader("x-order"))
	require.NoError(t, notes.AddMember("/amount"))
	g := start(t, setup{Config: Config{Guard: oncehttp.Options{Notes: notes.Pick}}, store: reconciledBy(reconciler), upstream: hangUp})
	for range 2 {
		g.do(g.request(http.MethodPost, "/pay?token=hunter2", `{"amount":100,"card":"hunter2"}`,
			"Idempotency-Key", "k", "X-Order", "a&scope=b", "Authorization", "Bearer hunter2"))
	}
	assert.Equal(t, url.Values{
		"operation_id": {g.record("k").OperationID}, "scope": {"shared"}, "key": {"k"},
		"label": {"POST /pay"}, "note[X-Order]": {"a&scope=b"}, "note[/amount]": {"100"},
	}, (<-seen).URL.Query())
	assert.NotContains(t, g.everythingKept(), "hunter2")
}

func TestTheReconcileEndpointIsToldOfALostOperationID(t *testing.T) {
	handler, seen := watching(inTurn(
		answering(http.StatusNotFound, verdictHeader, "retryable"),
		answering(http.StatusNotFound, verdictHeader, "retryable", withoutIDHeader, "true", repeatHeader, "true"),
	))
	reconciler, _ := endpoint(t, "", handler)
	for _, want := range []bool{false, true} {
		v, err := reconciler(t.Context(), &onceward.Record{OperationID: "new", OperationIDLost: true})
		require.NoError(t, err)
		assert.Equal(t, "true", (<-seen).URL.Query().Get("operation_id_lost"))
		assert.Equal(t, []bool{want, want}, []bool{v.WithoutID, v.MayHaveHappened})
	}
}
