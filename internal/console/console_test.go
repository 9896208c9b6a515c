package console

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/operator"
	"github.com/onceward/onceward/outbox"
)

// changes returns a request for each way in which the console changes a store, all of which would succeed.
func (f *fixture) changes() map[string]url.Values {
	first, second := f.unknown("first", "", "x"), f.unknown("second", "", "x")
	id := f.sendMessages("receipts", 1)[0]
	return map[string]url.Values{
		recordLink("acme", "first"): {"do": {"confirm"}, "as": {"retryable"}, "reason": {"x"}, "revision": {strconv.FormatUint(first.Revision, 10)}},
		"confirm":                   {"as": {"retryable"}, "reason": {"x"}, "plan": {token(operator.Ref{Scope: "acme", Key: "second", Revision: second.Revision})}},
		"outbox":                    {"do": {"drop"}, "id": {id}},
	}
}

func (f *fixture) sendMessages(topic string, n int) (ids []string) {
	require.NoError(f, f.store.Update(f.Context(), func(_ context.Context, tx *onceward.Tx) error {
		for i := range n {
			id, err := outbox.Send(tx, outbox.Message{Topic: topic, Key: fmt.Sprint("k", i), Body: []byte("private body")})
			if err != nil {
				return err
			}
			ids = append(ids, id)
		}
		return nil
	}))
	return ids
}

// pending counts what the changes would remove.
func (f *fixture) pending() int64 {
	st, err := f.store.Stats(f.Context())
	require.NoError(f, err)
	return st.Unknown + st.Messages
}

func TestOnlyANamedWriterOnTheConsolesOwnSiteChangesAnything(t *testing.T) {
	f := newFixture(t)
	changes := f.changes()
	try := func(status int, why string, more http.Header) {
		t.Helper()
		for link, fields := range changes {
			header := http.Header{"Content-Type": {"application/x-www-form-urlencoded"}}
			for name, values := range more {
				header[name] = values
			}
			f.send(http.MethodPost, link, header, strings.NewReader(fields.Encode())).has(status, why)
		}
		require.EqualValues(t, 3, f.pending())
	}
	try(http.StatusForbidden, "another site", http.Header{"Sec-Fetch-Site": {"cross-site"}})
	try(http.StatusForbidden, "another site", http.Header{"Sec-Fetch-Site": {"same-site"}})
	try(http.StatusForbidden, "another site", http.Header{"Origin": {"http://localhost:3000"}})
	try(http.StatusMisdirectedRequest, "add it to Hosts", http.Header{"Host": {"rebound.example"}, "Sec-Fetch-Site": {"same-origin"}})
	for access, why := range map[Access]string{None: "Sign in", Read: "read-only", Write + 1: "Sign in"} {
		f.access = access
		try(http.StatusForbidden, why, nil)
	}
	f.access, f.user = Write, " "
	try(http.StatusForbidden, "needs your name", nil)

	f.user = "maria"
	for link, fields := range changes {
		separator := map[bool]string{true: "&", false: "?"}[strings.Contains(link, "?")]
		f.get(link + separator + fields.Encode())
	}
	assert.EqualValues(t, 3, f.pending(), "a GET changes nothing")
	for link, fields := range changes {
		f.post(link, fields)
	}
	assert.Zero(t, f.pending())
}

var everyPage = []string{"", "records", "records?state=unknown", "record?scope=acme&key=first", "batch", "outbox", "audit"}

func TestAReaderGetsNoFormsAndAStrangerNoData(t *testing.T) {
	f := newFixture(t)
	f.changes()
	f.config.Name = "secret.db"
	for _, link := range everyPage {
		f.access = Read
		p := f.get(link).has(http.StatusOK, "read-only")
		assert.NotContains(t, p.html, `method="post"`, link)
		f.access = None
		p = f.get(link).has(http.StatusForbidden)
		assert.NotRegexp(t, "acme|secret|maria", p.html, link)
	}
}

func TestOnlyKnownHostsAreAnswered(t *testing.T) {
	f := newFixture(t)
	for host, status := range map[string]int{
		"localhost": 200, "LOCALHOST.:1": 200, "app.localhost:80": 200, "127.0.0.1:9": 200, "[::1]:9": 200, "[::1]": 200, "10.1.2.3": 200,
		"ops.example.com": 200, "ops.example.com.:8443": 200,
		"example.com": 421, "localhost.example.com": 421, "127.0.0.1.example.com": 421, "notlocalhost": 421,
	} {
		assert.Equal(t, status, f.send(http.MethodGet, "audit", http.Header{"Host": {host}}, nil).status, host)
	}
	for _, host := range []string{"", "https://ops.example.com", "*.example.com", "a.example, b.example", "a b"} {
		_, err := New(Config{Hosts: []string{host}})
		assert.ErrorIs(t, err, onceward.ErrInvalid, host)
	}
}

func TestStrangersTextStaysTextOnEveryPage(t *testing.T) {
	f := newFixture(t)
	const text = "<img src=x onerror=alert(1)>\"'\u202e\x00\xff\r\n&x=#"
	f.user, f.config.Name = text, text
	req := request(text, text, text)
	req.Label, req.Notes, req.OperationID, req.Input = text, map[string]string{text: text}, text, []byte(text)
	_, err := f.do(req, errors.New(text))
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	id := f.sendMessages(text, 1)[0]

	check := func(p page) page {
		t.Helper()
		p.has(http.StatusOK, "<img src=x")
		assert.NotContains(t, p.html, "<img src=x")
		assert.NotRegexp(t, "[\u202e\x00\ufffd]", p.text())
		assert.NotRegexp(t, `style=|<style|<script>|https?://`, p.html, "the policy allows only the console's own files")
		assert.Contains(t, p.header.Get("Content-Security-Policy"), "default-src 'none'")
		return p
	}
	for _, link := range []string{"", "records", "batch", "outbox", "outbox?id=" + id, recordLink(text, text) + "&reveal=1"} {
		check(f.get(link))
	}
	// A name can be pasted as it is shown.
	shown := strconv.Quote(text)
	found := check(f.get(link("records", nil, "q", shown, "scope", shown)))
	assert.Equal(t, []string{shown + "/" + shown}, found.names())

	review := check(f.get(recordLink(text, text)).submit("as", "failed", "reason", "<img src=x>", "status", "400", "body", "</textarea><img src=x>"))
	check(review.submit("do", "edit"))
	check(review.submit("do", "confirm")).has(http.StatusOK, "The verdict is recorded")
	assert.Len(t, check(f.get(recordLink(text, text)).follow("Audit trail")).names(), 1)
}

func TestBadAddressesAreExplained(t *testing.T) {
	f := newFixture(t)
	for link, why := range map[string]string{
		"records?state=lost": "not a state", "records?since=01/02/2026": "Since: give a duration", "records?since=1h&until=2h": "not before",
		"records?state=unknown&page=0": "from 1", "records?after=x": "cut short", "records?found=..1": "a scope and a key",
		"records?scope=" + strings.Repeat("s", 2000): "Scope", "record?key=k": "Scope is empty", "audit?until=soon": "Until",
		"audit?after=x": "", "batch?ticked=1": "No record is ticked", "outbox?page=99999999999999999999": "from 1",
	} {
		f.get(link).has(http.StatusBadRequest, why)
	}
	f.get("record?scope=acme&key=gone").has(http.StatusNotFound, "never began")
	f.get("favicon.ico").has(http.StatusNotFound)
	f.get("confirm").has(http.StatusMethodNotAllowed)

	require.NoError(t, f.store.Close())
	for _, link := range everyPage {
		f.get(link).has(http.StatusServiceUnavailable, "admin socket")
	}
}
