package proxy

import (
	"fmt"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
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
	body := make([]byte, 8<<20)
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
			for range 20 {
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
