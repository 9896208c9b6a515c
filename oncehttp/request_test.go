package oncehttp_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

const formType = "Content-Type: application/x-www-form-urlencoded"

func upload(boundary, content string) request {
	body := fmt.Sprintf("--%s\r\nContent-Disposition: form-data; name=\"f\"; filename=\"a\"\r\n\r\n%s\r\n--%[1]s--\r\n", boundary, content)
	return post("/files", body, "Content-Type: multipart/form-data; boundary="+boundary)
}

func TestOnlyTheSameRequestIsReplayed(t *testing.T) {
	rules, err := onceward.NewJSONRules([]string{"/sent_at"}, map[string]string{"/currency": `"EUR"`})
	require.NoError(t, err)
	s := serve(t, setup{
		Options: oncehttp.Options{JSONRules: rules, FingerprintHeaders: []string{"api-version"}},
		outer: func(next http.Handler) http.Handler {
			mux := http.NewServeMux()
			mux.Handle("/", next)
			mux.Handle("/eu/", http.StripPrefix("/eu", next))
			return mux
		},
	})
	for name, c := range map[string]struct {
		first, second request
		differs       string
	}{
		"path":            {post("/orders/1/cancel", ""), post("/orders/2/cancel", ""), "path"},
		"escaped slash":   {post("/a%2Fb", ""), post("/a/b", ""), "path"},
		"stripped prefix": {post("/eu/pay", ""), post("/pay", ""), "path"},
		"query":           {post("/pay", ""), post("/pay?dry=1", ""), "query"},
		"method":          {post("/pay", ""), request{line: "DELETE /pay"}, "method"},
		"media type":      {post("/pay", "a"), post("/pay", "a", "Content-Type: text/plain"), "media type"},
		"large numbers":   {post("/pay", `{"account":9007199254740992}`), post("/pay", `{"account":9007199254740993}`), "body"},
		"file":            {upload("one", "a"), upload("one", "b"), "body"},
		"chosen header":   {post("/pay", "", "Api-Version: 1"), post("/pay", "", "Api-Version: 2"), "headers"},

		"members":      {post("/pay", `{"a":1,"b":2}`), post("/pay", `{ "b":2.0, "a":1 }`, "Content-Type: Application/JSON; charset=utf-8"), ""},
		"JSON rules":   {post("/pay", `{"sent_at":1}`), post("/pay", `{"sent_at":2,"currency":"EUR"}`), ""},
		"form fields":  {post("/pay?x=1&y=2", "a=1&b=2", formType), post("/pay?y=2&x=1", "b=2&a=1", formType), ""},
		"boundary":     {upload("one", "a"), upload("two", "a"), ""},
		"path escapes": {post("/~ada/%c3%a9", ""), post("/%7Eada/%C3%A9", ""), ""},
		"other header": {post("/pay", "", "Traceparent: 1"), post("/pay", "", "Traceparent: 2"), ""},
	} {
		t.Run(name, func(t *testing.T) {
			key := "Idempotency-Key: " + name
			first, second := s.send(c.first.with(key)), s.send(c.second.with(key))
			if c.differs != "" {
				assertRefused(t, second, 422, "request_mismatch")
				assert.Contains(t, second.body, "its "+c.differs)
				second = s.send(c.first.with(key))
			}
			assertReplay(t, first, second)
		})
	}
}

// Stored fingerprints outlive upgrades, so this value must never change.
func TestRequestFingerprintIsPinned(t *testing.T) {
	s := serve(t, setup{Options: oncehttp.Options{FingerprintHeaders: []string{"Api-Version", "Absent"}}})
	s.send(post("/payments/a%20b?x=1", `{"amount":10}`, keyK, "Api-Version: 3"))
	assert.Equal(t, "5493c9750d9d4da0570e9832595ea9e065a3e3b2fb592a1a9d3bb609122059c3", s.record().Fingerprint.String())
}

func TestHandlerMayChangeItsRequest(t *testing.T) {
	s := serve(t, setup{handler: func(w http.ResponseWriter, r *http.Request) {
		assert.Nil(t, r.GetBody)
		r.URL.Path, r.URL.RawQuery = "/elsewhere", "a=b"
		r.Header.Set("Idempotency-Key", "another")
		_, _ = io.Copy(w, r.Body)
	}})
	first := s.send(payment)
	assert.Equal(t, payment.body, first.body)
	assertReplay(t, first, s.send(payment))
}

func TestKeysAreQuotedOrBare(t *testing.T) {
	s := serve(t, setup{})
	keyed := func(fields ...string) reply {
		req := post("/payments", "")
		for _, field := range fields {
			req = req.with("Idempotency-Key: " + field)
		}
		return s.send(req)
	}
	longest := strings.Repeat("k", 255)
	for bare, quoted := range map[string]string{"a b": `"a b"`, `a"\`: `"a\"\\"`, "p": `"p";v=1`, longest: `"` + longest + `"`} {
		first := keyed(bare)
		assertReplay(t, first, keyed(quoted))
		assertReplay(t, first, keyed(quoted, bare))
	}
	assert.False(t, keyed("A B").replayed())
	assert.Equal(t, 201, keyed(strings.Repeat("é", 255)).status)
	s.ran(6)
	for _, bad := range [][]string{{""}, {`""`}, {`"  "`}, {`"open`}, {`"a", "b"`}, {`"a\n"`}, {"a\tb"}, {"\xff"}, {longest + "k"}, {"a", "b"}, {"a", ""}} {
		assertRefused(t, keyed(bad...), 400, "key_invalid")
	}
	s.ran(6)
}

func TestKeyInTheBody(t *testing.T) {
	p := oncehttp.Webhook()
	p.KeyHeaders, p.KeyMember = nil, "/event/id"
	s := serve(t, setup{Options: oncehttp.Options{Profile: p, RequireKey: true}})
	first := s.send(post("/hook", `{"id":"x","list":[{"event":{"id":"y"}}],"event":{"id":"9007199254740993"}}`))
	for _, same := range []string{
		`{"event":{"id":9007199254740993}}`,
		"\uFEFF" + `{"a":1,"a":"` + "\xff" + `","ev\u0065nt":{"id":"9007199254740993"}} trailing`,
	} {
		assertReplay(t, first, s.send(post("/hook", same)))
	}
	for _, none := range []string{"", "[]", "text", `{"event":1}`, `{"event":{"id":null}}`, strings.Repeat("[", 1<<20)} {
		assertRefused(t, s.send(post("/hook", none)), 400, "key_missing")
	}
	for _, bad := range []string{`""`, `true`, `{}`, `"a\u0000"`, `"a","id":"b"`} {
		assertRefused(t, s.send(post("/hook", `{"event":{"id":`+bad+`}}`)), 400, "key_invalid")
	}
	s.ran(1)
}

func TestKeyedBodiesAreLimited(t *testing.T) {
	const limit = 100_000
	s := serve(t, setup{Options: oncehttp.Options{MaxRequestBytes: limit}, keepAlive: true,
		handler: func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			_, _ = w.Write(body)
		}})
	fits := strings.Repeat("0123456789", limit/10)
	for _, chunked := range []bool{false, true} {
		send := func(body string) reply {
			req := s.build(t.Context(), post("/files", body, fmt.Sprint("Idempotency-Key: ", chunked)))
			if chunked {
				req.ContentLength = -1
			}
			return s.do(req)
		}
		assertRefused(t, send(fits+"!"), 413, "request_too_large")
		assert.True(t, fits == send(fits).body)
	}
	assert.Len(t, s.send(post("/files", fits+"!")).body, limit+1, "a request without a key has no limit")
	s.ran(3)
}

func TestBufferedBodiesShareOneCap(t *testing.T) {
	g := newGate(t)
	s := serve(t, setup{Options: oncehttp.Options{MaxBufferedBytes: 100_000}, keepAlive: true, handler: g.handler})
	sized := func(key string, n int) request {
		return post("/files", strings.Repeat("x", n), "Idempotency-Key: "+key)
	}
	held := s.hold(g, sized("held", 60_000))

	refused := s.send(sized("second", 60_000))
	assertRefused(t, refused, 503, "server_busy")
	assert.NotEmpty(t, refused.header.Get("Retry-After"))
	assert.Equal(t, 201, s.send(sized("small", 30_000)).status)
	assertRefused(t, s.send(sized("never", 100_001)), 413, "request_too_large")

	g.open()
	<-held
	assert.Equal(t, 201, s.send(sized("second", 100_000)).status, "everything was given back")
}

func TestBodyThatBreaksOffReservesNothing(t *testing.T) {
	s := serve(t, setup{})
	conn, err := net.Dial("tcp", s.server.Listener.Addr().String())
	require.NoError(t, err)
	defer conn.Close()
	fmt.Fprint(conn, "POST /payments HTTP/1.1\r\nHost: a\r\nIdempotency-Key: k\r\nContent-Length: 13\r\n\r\n{")
	require.NoError(t, conn.(*net.TCPConn).CloseWrite())
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	require.NoError(t, err)
	defer resp.Body.Close()
	assert.Equal(t, 400, resp.StatusCode)
	assert.Empty(t, s.records())
	s.ran(0)
}

func TestBodyReadInFrontOfTheGuardNeverWeakensTheFingerprint(t *testing.T) {
	s := serve(t, setup{outer: func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_ = r.ParseForm()
			_, _ = io.Copy(io.Discard, r.Body)
			next.ServeHTTP(w, r)
		})
	}})
	assert.Equal(t, 201, s.send(post("/pay", "amount=1", keyK, formType)).status)
	assertRefused(t, s.send(post("/pay", "amount=2", keyK, formType)), 422, "request_mismatch")
	assertRefused(t, s.send(payment), 500, "body_unreadable")
	s.ran(1)
}

func TestUploadsLeaveNoTemporaryFiles(t *testing.T) {
	var name string
	s := serve(t, setup{handler: func(_ http.ResponseWriter, r *http.Request) {
		assert.NoError(t, r.ParseMultipartForm(0))
		file, _, err := r.FormFile("f")
		if assert.NoError(t, err) {
			name = file.(*os.File).Name()
			assert.NoError(t, file.Close())
		}
	}})
	s.send(upload("one", "content").with(keyK))
	require.NotEmpty(t, name)
	assert.NoFileExists(t, name)
}
