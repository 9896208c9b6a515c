package oncehttp_test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

// uploadBody returns size bytes that can be read only once, and are the same each time.
func uploadBody(size int64) io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{}), size) }

func sumOfUpload(body io.Reader) string {
	h := sha256.New()
	n, _ := io.Copy(h, body)
	return fmt.Sprintf("%d %x", n, h.Sum(nil))
}

func uploadTo(tb testing.TB, url string, body io.Reader, declared int64) *http.Request {
	req, err := http.NewRequestWithContext(tb.Context(), http.MethodPost, url, body)
	require.NoError(tb, err)
	req.ContentLength = declared
	return req
}

func uploadServer(tb testing.TB) *httptest.Server {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, sumOfUpload(r.Body))
	}))
	tb.Cleanup(server.Close)
	return server
}

func TestClientSendsALargeUploadAgainWhole(t *testing.T) {
	t.Parallel()
	const size = 12 << 20
	server, dir := uploadServer(t), t.TempDir()
	opts := oncehttp.ClientOptions{Base: losingFirstResponse(server.Client().Transport), TempDir: dir, MinBackoff: time.Millisecond}
	got := retrying(t, opts, uploadTo(t, server.URL, uploadBody(size), 0))
	require.NoError(t, got.err)
	assert.Equal(t, sumOfUpload(uploadBody(size)), got.body)
	assert.Equal(t, 2, got.Attempts)
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestClientRefusesAnUploadThatCannotFitWithoutReadingIt(t *testing.T) {
	t.Parallel()
	link := &script{}
	opts := oncehttp.ClientOptions{Base: link, TempDir: t.TempDir(), MaxTempBytes: 20 << 20}
	unread := iotest.ErrReader(errLost)
	assert.ErrorIs(t, retrying(t, opts, uploadTo(t, "http://127.0.0.1", unread, 1<<30+1)).err, onceward.ErrInvalid)
	err := retrying(t, opts, uploadTo(t, "http://127.0.0.1", unread, 1<<30)).err
	assert.ErrorIs(t, err, onceward.ErrUnavailable)
	assert.ErrorContains(t, err, "MaxTempBytes")
	assert.Empty(t, link.requests)
}

func TestUploadsStayWithinTheLimitAndGiveTheirRoomBack(t *testing.T) {
	t.Parallel()
	const size = 1 << 20
	var held io.Reader
	transport, err := oncehttp.NewTransport(oncehttp.ClientOptions{
		TempDir: t.TempDir(), MaxTempBytes: size, MaxAttempts: 1,
		Base: roundTripFunc(func(r *http.Request) (*http.Response, error) {
			held = r.Body
			if r.URL.Path == "/lost" {
				return nil, errLost
			}
			return answer(200, "", "Content-Type: "+strings.TrimPrefix(r.URL.Path, "/"))(r)
		}),
	})
	require.NoError(t, err)
	send := func(path string, size int64) (*http.Response, error) {
		return transport.RoundTrip(uploadTo(t, "http://127.0.0.1/"+path, uploadBody(size), 0))
	}
	_, err = send("text/plain", 17<<20) //nolint:bodyclose // there is no response
	require.ErrorIs(t, err, onceward.ErrUnavailable)

	// An upload that had a file can no longer be read once the file is gone.
	fileWasRemoved := func() bool {
		_, err := io.CopyN(io.Discard, held, size/8) // more than memory has of it
		return errors.Is(err, os.ErrClosed)
	}
	_, err = send("lost", size) //nolint:bodyclose // there is no response
	require.ErrorIs(t, err, errLost)
	assert.True(t, fileWasRemoved(), "after an error")

	resp, err := send("text/plain", size)
	require.NoError(t, err)
	assert.True(t, fileWasRemoved(), "after a whole response")
	require.NoError(t, resp.Body.Close())

	resp, err = send("text/event-stream", size)
	require.NoError(t, err)
	assert.False(t, fileWasRemoved(), "while a response streams")
	require.NoError(t, resp.Body.Close())
	assert.True(t, fileWasRemoved(), "after it")
}

// BenchmarkClientUpload shows, in B/op, that an upload's memory does not grow with its size.
func BenchmarkClientUpload(b *testing.B) {
	for _, size := range []int64{1 << 20, 1 << 30} {
		b.Run(fmt.Sprint(size>>20, "MiB"), func(b *testing.B) {
			server := uploadServer(b)
			transport, err := oncehttp.NewTransport(oncehttp.ClientOptions{Base: server.Client().Transport, TempDir: b.TempDir()})
			require.NoError(b, err)
			b.SetBytes(size)
			b.ReportAllocs()
			for b.Loop() {
				resp, err := transport.RoundTrip(uploadTo(b, server.URL, uploadBody(size), size))
				require.NoError(b, err)
				require.NoError(b, resp.Body.Close())
			}
		})
	}
}

func TestClientAddsItsKeyToALargeBody(t *testing.T) {
	t.Parallel()
	members := `"scan":"` + strings.Repeat("a", 11<<20) + `"}`
	server := uploadServer(t)
	opts := oncehttp.ClientOptions{Base: server.Client().Transport, Profile: oncehttp.Tracer()}
	got := retrying(t, opts, uploadTo(t, server.URL, strings.NewReader("{"+members), 0))
	require.NoError(t, got.err)
	assert.Equal(t, sumOfUpload(strings.NewReader(`{"requestId":"`+got.Key+`",`+members)), got.body)
}

func TestClientKeepsAKeyFromAnyUsualHeader(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{})
	for _, name := range []string{"Idempotency-Key", "X-Idempotency-Key", "X-Idempotency"} {
		got := retrying(t, oncehttp.ClientOptions{Base: s.client.Transport}, s.build(t.Context(), post("/", "{}", name+": k")))
		assert.Equal(t, "k", got.Key, name)
	}
	s.ran(1)
}
