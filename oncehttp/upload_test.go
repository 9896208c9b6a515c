package oncehttp_test

import (
	"bufio"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/oncehttp"
)

func TestALargeUploadIsGuardedByDefault(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{handler: func(w http.ResponseWriter, r *http.Request) {
		digest := sha256.New()
		_, _ = io.Copy(digest, r.Body)
		fmt.Fprintf(w, "%x", digest.Sum(nil))
	}})
	content := strings.Repeat("0123456789abcdef", 12<<20/16)
	req := upload("one", content).with(keyK)
	first := s.send(req)
	assert.Equal(t, fmt.Sprintf("%x", sha256.Sum256([]byte(req.body))), first.body)
	assertReplay(t, first, s.sendChunked(upload("two", content).with(keyK)))
	assertRefused(t, s.send(upload("one", content+"!").with(keyK)), 422, "request_mismatch")
}

func TestNotesGetTheBodyUnlessItIsTooLargeForMemory(t *testing.T) {
	t.Parallel()
	notes := func(r *http.Request, body []byte) map[string]string {
		streamed, _ := io.Copy(io.Discard, r.Body)
		return map[string]string{"sizes": fmt.Sprint(len(body), streamed)}
	}
	for size, want := range map[int]string{5: "5 5", 1 << 20: "1048576 1048576", 10<<20 + 1: "0 10485761"} {
		s := serve(t, setup{Options: oncehttp.Options{Notes: notes}, handler: func(w http.ResponseWriter, r *http.Request) {
			read, _ := io.Copy(io.Discard, r.Body)
			fmt.Fprint(w, read)
		}})
		assert.Equal(t, strconv.Itoa(size), s.send(post("/", strings.Repeat("x", size), keyK)).body)
		assert.Equal(t, want, s.record().Notes["sizes"])
	}
}

// announce sends only the headers of an upload, and returns the status of the answer.
func (s *site) announce(size int64, header string) int {
	conn, err := net.Dial("tcp", s.server.Listener.Addr().String())
	require.NoError(s.t, err)
	defer conn.Close()
	fmt.Fprintf(conn, "POST / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nIdempotency-Key: new\r\n%s\r\nContent-Length: %d\r\n\r\n", header, size)
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	require.NoError(s.t, err)
	defer resp.Body.Close()
	return resp.StatusCode
}

func TestUploadsThatCannotBeKeptAreRefusedBeforeTheyAreSent(t *testing.T) {
	t.Parallel()
	g, dir := newGate(t), t.TempDir()
	s := serve(t, setup{Options: oncehttp.Options{TempDir: dir, MaxTempBytes: 20 << 20}, handler: g.handler})
	held := s.hold(g, post("/", strings.Repeat("x", 4<<20), keyK))

	assert.Equal(t, 503, s.announce(17<<20, "Account: a"))
	assert.Equal(t, 413, s.announce(21<<20, "Account: a"))
	assert.Equal(t, 400, s.announce(1<<20, "Account:"), "a caller with no scope takes no room")
	assert.Equal(t, 201, s.send(post("/", "{}", "Idempotency-Key: small")).status)
	g.open()
	<-held
	assert.Equal(t, 100, s.announce(17<<20, "Account: a"))
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, left)

	s = serve(t, setup{})
	assert.Equal(t, 413, s.announce(1<<30+1, "Account: a"))
}

func TestTheLogLeavesOutTheSecretsOfAURL(t *testing.T) {
	t.Parallel()
	// An error that names a file is logged, so the folder stands in for a client's error.
	s := serve(t, setup{Options: oncehttp.Options{TempDir: t.TempDir() + "/charge?api_key=secret"}, keepAlive: true})
	assertRefused(t, s.send(post("/", strings.Repeat("a", 17<<20), keyK)), 503, "server_busy")
	assert.Contains(t, s.logs.String(), "charge?REDACTED")
	assert.NotContains(t, s.logs.String(), "secret")
}
