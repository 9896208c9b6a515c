package proxy

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

// unread answers at once, and closes the connection with the request's body unread.
func unread(response string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			_, _ = io.WriteString(conn, response)
			_ = conn.Close()
		}
	}
}

func TestAnAnswerToAnUnreadUploadReachesTheClient(t *testing.T) {
	t.Parallel()
	body, uploads := make([]byte, 8<<20), 6
	if testing.Short() {
		uploads = 2
	}
	for name, tc := range map[string]struct {
		upstream http.HandlerFunc
		key      string
	}{
		"with a length":  {unread("HTTP/1.1 401 No\r\nContent-Length: 2\r\n\r\nno"), "Idempotency-Key: k\n"},
		"with no length": {unread("HTTP/1.0 401 No\r\n\r\nno"), "Idempotency-Key: k\n"},
		"unguarded":      {unread("HTTP/1.1 401 No\r\nContent-Length: 2\r\n\r\nno"), ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			g := start(t, setup{upstream: tc.upstream})
			for range uploads {
				conn, from := g.dial(fmt.Sprintf("POST /upload HTTP/1.1\nHost: shop\n%sContent-Length: %d\n\n", tc.key, len(body)))
				_, err := conn.Write(body)
				require.NoError(t, err)
				resp := g.head(from) //nolint:bodyclose // see head
				text, err := io.ReadAll(resp.Body)
				require.NoError(t, err)
				require.Equal(t, "401 no", fmt.Sprint(resp.StatusCode, " ", string(text)))
			}
			assert.Empty(t, g.records())
		})
	}
}

func TestAnUpstreamThatHangsUpOnAnUploadLeavesItUnknown(t *testing.T) {
	t.Parallel()
	g := start(t, setup{upstream: unread("")})
	got := g.do(g.request(http.MethodPost, "/upload", string(make([]byte, 8<<20)), "Idempotency-Key", "k"))
	assertAnswer(t, got, http.StatusBadGateway, string(codeFailed))
	assert.Equal(t, "unknown", g.record("k").State.String())
}

func TestAnUploadIsCutOffOnlyIfItMakesNoProgress(t *testing.T) {
	t.Parallel()
	const limit, pieces = 500 * time.Millisecond, 15
	for size, want := range map[int]int{progressBytes: http.StatusCreated, 1: http.StatusRequestTimeout} {
		t.Run(fmt.Sprint(size, " bytes at a time"), func(t *testing.T) {
			t.Parallel()
			upstream, _ := watching(created)
			g := start(t, setup{Config: Config{BodyTimeout: limit}, upstream: upstream})
			conn, from := g.dial(fmt.Sprintf("POST /upload HTTP/1.1\nHost: shop\nIdempotency-Key: k\nContent-Length: %d\n\n", size*pieces))
			for range pieces {
				time.Sleep(limit / 10)
				_, _ = conn.Write(make([]byte, size)) // the response tells how that went
			}
			assert.Equal(t, want, g.head(from).StatusCode) //nolint:bodyclose // see head
		})
	}
}

func TestALargeUploadIsGuarded(t *testing.T) {
	t.Parallel()
	upstream, seen := watching(created)
	g := start(t, setup{upstream: upstream})
	body := strings.Repeat("0123456789abcdef", 12<<20/16)
	send := func(body string) reply {
		return g.do(g.request(http.MethodPost, "/upload", body, "Idempotency-Key", "k"))
	}
	require.Equal(t, http.StatusCreated, send(body).status)
	assert.True(t, (<-seen).body == body)
	assert.True(t, send(body).replayed())
	assertAnswer(t, send(body[:len(body)-1]+"!"), http.StatusUnprocessableEntity, "request_mismatch")
}

// stall sends a keyed request, and reads only the head of its response.
func (g *rig) stall(key string) *http.Response {
	conn, from := g.dial("POST /pay HTTP/1.1\nHost: " + g.addr + "\nIdempotency-Key: " + key + "\nContent-Length: 8\n\namount=5")
	require.NoError(g.tb, conn.(*net.TCPConn).SetReadBuffer(64<<10))
	return g.head(from)
}

func TestAClientThatStallsOnAStreamDoesNotDecideItsOutcome(t *testing.T) {
	t.Parallel()
	const rows = 100
	row := strings.Repeat("a,b,c\n", 10_000)
	g := start(t, setup{Config: Config{Guard: oncehttp.Options{Wait: patience / 4}}, upstream: func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/csv")
		for range rows {
			_, _ = io.WriteString(w, row)
			_ = http.NewResponseController(w).Flush()
		}
	}})
	stalled := g.stall("k") //nolint:bodyclose // see head
	retry := g.pay("k")
	assert.Equal(t, []any{200, true, rows * len(row)}, []any{retry.status, retry.replayed(), len(retry.body)})
	late, err := io.Copy(io.Discard, stalled.Body)
	require.NoError(t, err)
	assert.EqualValues(t, rows*len(row), late)
}

func TestClientsThatStallOnAReplayKeepNobodyOut(t *testing.T) {
	t.Parallel()
	const size = 10 << 20
	// The replays that stall come to more than the budget.
	opts, stalls := oncehttp.Options{MaxBufferedBytes: 256 << 20}, 26
	if testing.Short() {
		opts.MaxBufferedBytes, stalls = 64<<20, 7
	}
	g := start(t, setup{Config: Config{Guard: opts}, upstream: inTurn(
		func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, size)) }, created,
	)})
	require.Equal(t, size, len(g.pay("large").body))
	for range stalls {
		require.Equal(t, http.StatusOK, g.stall("large").StatusCode) //nolint:bodyclose // see head
	}
	assertAnswer(t, g.pay("small"), http.StatusCreated, "")
	assert.Equal(t, size, len(g.pay("large").body))
}

func TestAClientThatStopsReadingIsCutOff(t *testing.T) {
	t.Parallel()
	const limit = 300 * time.Millisecond
	g := start(t, setup{Config: Config{SendTimeout: limit}, upstream: func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write(make([]byte, 10<<20))
	}})
	stalled := g.stall("k") //nolint:bodyclose // see head
	assert.Eventually(t, func() bool { return g.record("k").State == onceward.StateCompleted }, patience, time.Millisecond)
	time.Sleep(3 * limit)
	_, err := io.Copy(io.Discard, stalled.Body)
	assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
}
