package proxy

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

func TestAKeyedRequestIsForwardedOnceAndReplayed(t *testing.T) {
	upstream, seen := watching(answering(http.StatusCreated, "Location", "/pay/1", "Date", "Mon, 01 Jan 2024 00:00:00 GMT"))
	g := start(t, setup{upstream: upstream})
	first, second := g.pay("k", "Accept-Encoding", "br", "Expect", "100-continue"), g.pay("k")
	assert.Equal(t, []bool{false, true}, []bool{first.replayed(), second.replayed()})
	assert.Equal(t, []any{201, "Created", "/pay/1"}, []any{second.status, second.body, second.header.Get("Location")})
	assert.NotContains(t, second.header.Get("Date"), "2024")
	assertAnswer(t, g.do(g.request(http.MethodPost, "/pay", "amount=6", "Idempotency-Key", "k")), http.StatusUnprocessableEntity, "request_mismatch")

	got := <-seen
	assert.Empty(t, seen)
	assert.Equal(t, "amount=5", got.body)
	assert.Equal(t, "k", got.Header.Get("Idempotency-Key"))
	assert.Equal(t, "identity", got.Header.Get("Accept-Encoding"), "the retry could not have read br")
}

func TestUnguardedTrafficPassesUntouched(t *testing.T) {
	upstream, seen := watching(func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Content-Type"] = nil
		w.Header().Set("Set-Cookie", "a=b")
		_, _ = io.WriteString(w, "<html>")
	})
	g := start(t, setup{Config: Config{Guard: oncehttp.Options{MaxRequestBytes: 1}}, upstream: upstream})
	const target = "/a//b/../c%2Fd?x=1;y=%zz"
	for _, method := range []string{http.MethodGet, http.MethodPost} {
		req := g.request(method, target, "more than a keyed body may have",
			"Accept-Encoding", "br", "X-Forwarded-Proto", "https", "X-Forwarded-For", "192.0.2.1", "Authorization", "Bearer x")
		req.Host = "shop.example"
		answer, got := g.do(req), <-seen
		assert.Equal(t, []string{target, "shop.example", "more than a keyed body may have"}, []string{got.RequestURI, got.Host, got.body})
		for name, want := range map[string]string{
			"Accept-Encoding": "br", "X-Forwarded-Proto": "https", "X-Forwarded-For": "192.0.2.1, 127.0.0.1", "Authorization": "Bearer x",
		} {
			assert.Equal(t, []string{want}, got.Header[name])
		}
		assert.Equal(t, "a=b", answer.header.Get("Set-Cookie"))
		assert.Empty(t, answer.header["Content-Type"])
	}
	assert.Empty(t, g.records())
}

// echo answers each line of the request as it arrives.
func echo(w http.ResponseWriter, r *http.Request) {
	conn := http.NewResponseController(w)
	_ = conn.EnableFullDuplex()
	for lines := bufio.NewScanner(r.Body); lines.Scan(); {
		fmt.Fprintln(w, lines.Text())
		_ = conn.Flush()
	}
}

func TestAStreamFlowsBothWaysPastEveryTimeLimit(t *testing.T) {
	t.Parallel()
	const limit = 50 * time.Millisecond
	g := start(t, setup{Config: Config{BodyTimeout: limit, Guard: oncehttp.Options{Timeout: limit}}, upstream: echo})
	conn, from := g.dial("POST /chat HTTP/1.1\nHost: shop\nTransfer-Encoding: chunked\n\n4\nhi\n\n")
	lines := bufio.NewScanner(g.head(from).Body) //nolint:bodyclose // see head
	require.True(t, lines.Scan())
	assert.Equal(t, "hi", lines.Text())

	time.Sleep(3 * limit)
	_, err := io.WriteString(conn, "4\r\nbye\n\r\n0\r\n\r\n")
	require.NoError(t, err)
	require.True(t, lines.Scan())
	assert.Equal(t, "bye", lines.Text())
	assert.False(t, lines.Scan())
	assert.NoError(t, lines.Err())
}

// upgrading accepts an upgrade, and echoes what follows.
func upgrading(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Upgrade") == "" {
		created(w, r)
	} else if conn, from, err := http.NewResponseController(w).Hijack(); err == nil {
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
		_, _ = io.Copy(conn, from)
	}
}

const upgrade = " /ws HTTP/1.1\nHost: shop\nConnection: keep-alive, Upgrade\nUpgrade: WebSocket\nIdempotency-Key: k\n\n"

func TestAWebSocketUpgradePassesThrough(t *testing.T) {
	g := start(t, setup{upstream: upgrading})
	conn, from := g.dial(http.MethodGet + upgrade)
	require.Equal(t, http.StatusSwitchingProtocols, g.head(from).StatusCode) //nolint:bodyclose // see head
	_, err := io.WriteString(conn, "\x81\x00")
	require.NoError(t, err)
	require.NoError(t, conn.(*net.TCPConn).CloseWrite())
	back, err := io.ReadAll(from)
	require.NoError(t, err)
	assert.Equal(t, "\x81\x00", string(back))
}

func TestAnUpgradeDoesNotTakeAKeyedRequestAroundTheGuard(t *testing.T) {
	g := start(t, setup{upstream: upgrading})
	for range 2 {
		_, from := g.dial(http.MethodPost + upgrade)
		assert.Equal(t, http.StatusCreated, g.head(from).StatusCode) //nolint:bodyclose // see head
	}
	assert.EqualValues(t, 1, g.calls.Load())
}

func TestAKeyIsEchoedOnceWhateverTheUpstreamSends(t *testing.T) {
	g := start(t, setup{Config: Config{Guard: oncehttp.Options{Profile: oncehttp.Stripe()}}, upstream: inTurn(
		answering(http.StatusCreated, "Idempotency-Key", "echoed"), answering(http.StatusEarlyHints),
	)})
	for _, key := range []string{"echoed", "echoed", "hinted", "hinted"} {
		assert.Equal(t, []string{key}, g.pay(key).header["Idempotency-Key"])
	}
}

func TestALockOnlyRouteRunsOneRequestAtATime(t *testing.T) {
	slow := newGate()
	g := start(t, setup{Config: Config{Guard: oncehttp.Options{Profile: oncehttp.Midaz()}}, upstream: slow.serve})
	commit := func() reply { return g.do(g.request(http.MethodPost, "/transactions/1/commit", "{}")) }
	first := g.inBackground(commit)
	<-slow.entered
	assertAnswer(t, commit(), http.StatusConflict, "0486")
	slow.open()
	assertAnswer(t, <-first, http.StatusCreated, "")
	assert.Empty(t, g.records())
}

func TestASlowClientIsCutOffBeforeAnythingRuns(t *testing.T) {
	t.Parallel()
	const limit = 50 * time.Millisecond
	g := start(t, setup{Config: Config{HeaderTimeout: limit}, upstream: created})
	_, from := g.dial("POST /pay HTTP/1.1\nHost: sh")
	began := time.Now()
	_, err := io.ReadAll(from)
	require.NoError(t, err)
	assert.Less(t, time.Since(began), patience/2)

	g = start(t, setup{Config: Config{BodyTimeout: limit}, upstream: created})
	_, from = g.dial("POST /pay HTTP/1.1\nHost: shop\nIdempotency-Key: k\nContent-Length: 8\n\namo")
	assert.Equal(t, http.StatusRequestTimeout, g.head(from).StatusCode) //nolint:bodyclose // see head
	assert.Empty(t, g.records())
	assert.Zero(t, g.calls.Load())
}

func TestWorkMayOutlastTheBodyTimeout(t *testing.T) {
	t.Parallel()
	const limit = 50 * time.Millisecond
	g := start(t, setup{Config: Config{BodyTimeout: limit}, upstream: func(w http.ResponseWriter, r *http.Request) {
		time.Sleep(3 * limit)
		created(w, r)
	}})
	for _, key := range []string{"Idempotency-Key: k\n", ""} {
		_, from := g.dial("POST /pay HTTP/1.1\nHost: shop\n" + key + "Content-Length: 1\n\nx")
		assert.Equal(t, http.StatusCreated, g.head(from).StatusCode) //nolint:bodyclose // see head
	}
}

func TestAFloodOfLargeBodiesGets503(t *testing.T) {
	const size, room, flood = 1 << 20, 4, 12
	slow := newGate()
	g := start(t, setup{Config: Config{Guard: oncehttp.Options{MaxTempBytes: room * size, MaxBufferedBytes: size}}, upstream: slow.serve})
	body := strings.Repeat("x", size)
	send := func(i int) reply {
		return g.do(g.request(http.MethodPost, "/pay", body, "Idempotency-Key", strconv.Itoa(i)))
	}
	var held []<-chan reply
	for i := range room {
		held = append(held, g.inBackground(func() reply { return send(i) }))
		<-slow.entered
	}
	for i := range flood {
		assertAnswer(t, send(room+i), http.StatusServiceUnavailable, "server_busy")
	}
	assert.EqualValues(t, room, g.calls.Load())
	slow.open()
	for _, answer := range held {
		assertAnswer(t, <-answer, http.StatusCreated, "")
	}
	assert.Eventually(t, func() bool { return send(room).status == http.StatusCreated }, patience, time.Millisecond)
}

func TestADrainFinishesGuardedWorkAndCutsEndlessStreams(t *testing.T) {
	t.Parallel()
	slow := newGate()
	g := start(t, setup{upstream: func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			slow.serve(w, r)
			return
		}
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}})
	_, from := g.dial("GET /events HTTP/1.1\nHost: shop\n\n")
	stream := g.head(from) //nolint:bodyclose // see head
	paying := g.inBackground(func() reply { return g.pay("k") })
	<-slow.entered

	g.drain()
	_, err := io.ReadAll(stream.Body)
	require.ErrorIs(t, err, io.ErrUnexpectedEOF, "the grace period ends the stream")
	assert.Error(t, g.pay("late").err)
	slow.open()
	assertAnswer(t, <-paying, http.StatusCreated, "")
	require.NoError(t, g.stopped())

	g.store, err = onceward.Open(g.db, onceward.Options{})
	require.NoError(t, err)
	assert.Equal(t, onceward.StateCompleted, g.record("k").State)
}

func TestTheUpstreamCanBeSentItsOwnName(t *testing.T) {
	upstream, seen := watching(created)
	g := start(t, setup{Config: Config{UpstreamHost: true}, upstream: upstream})
	g.pay("k")
	got := <-seen
	assert.Equal(t, []string{g.upstream.Listener.Addr().String(), g.addr}, []string{got.Host, got.Header.Get("X-Forwarded-Host")})
}

func TestAnUpstreamThatIsTheProxyItselfIsNoticed(t *testing.T) {
	for pair, want := range map[[2]string]bool{
		{"127.0.0.1:8080", "http://127.0.0.1:8080"}: true,
		{"127.0.0.1:80", "http://Localhost/api"}:    true,
		{"[::]:8080", "http://127.0.0.1:8080"}:      true,
		{"[::]:8080", "http://service:8080"}:        false,
		{"127.0.0.2:8080", "http://127.0.0.1:8080"}: false,
		{"127.0.0.1:8080", "http://127.0.0.1:3000"}: false,
		{"127.0.0.1:80", "https://localhost"}:       false,
	} {
		upstream, err := ParseUpstream(pair[1])
		require.NoError(t, err)
		assert.Equal(t, want, Loops(upstream, net.TCPAddrFromAddrPort(netip.MustParseAddrPort(pair[0]))), pair)
	}
}

func TestARefusalReachesAClientThatSendsItsWholeBodyFirst(t *testing.T) {
	const size = 32 << 20 // more than the sockets' buffers hold
	g := start(t, setup{Config: Config{Guard: oncehttp.Options{MaxRequestBytes: size - 1}}, upstream: created})
	for _, connection := range []string{"keep-alive", "close"} {
		conn, from := g.dial(fmt.Sprintf("POST /pay HTTP/1.1\nHost: shop\nIdempotency-Key: k\nConnection: %s\nContent-Length: %d\n\n", connection, size))
		_, err := conn.Write(make([]byte, size))
		require.NoError(t, err)
		assert.Equal(t, http.StatusRequestEntityTooLarge, g.head(from).StatusCode) //nolint:bodyclose // see head
	}
}

func TestARefusalIsWholeBeforeTheBodyIsSent(t *testing.T) {
	g := start(t, setup{upstream: created})
	_, from := g.dial("POST /pay HTTP/1.1\nHost: shop\nIdempotency-Key: k\nExpect: 100-continue\nContent-Length: 1073741825\n\n")
	body, err := io.ReadAll(g.head(from).Body) //nolint:bodyclose // see head
	require.NoError(t, err)
	assert.Contains(t, string(body), "request_too_large")
}

func TestAReplayHasEveryByteAndHeaderOfTheFirstResponse(t *testing.T) {
	var body []byte
	for b := range 256 {
		body = append(body, byte(b))
	}
	links := []string{`</a,b>; rel="next"`, `</c>; title="x, y"`}
	g := start(t, setup{upstream: func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Link"], w.Header()["Trailer"] = links, []string{"Checksum"}
		_, _ = w.Write(body)
		w.Header().Set("Checksum", "7")
	}})
	for _, got := range []reply{g.pay("k"), g.pay("k")} {
		assert.Equal(t, []any{string(body), links, "7"}, []any{got.body, got.header["Link"], got.trailer.Get("Checksum")})
	}
	assert.EqualValues(t, 1, g.calls.Load())
}

func TestAResponseTooLargeToKeepArrivesWholeAndIsThenGone(t *testing.T) {
	const size = 11 << 20
	g := start(t, setup{upstream: func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, size)) }})
	assert.Equal(t, size, len(g.pay("k").body))
	assertAnswer(t, g.pay("k"), http.StatusGone, "response_gone")
	assert.EqualValues(t, 1, g.calls.Load())
}
