package oncehttp_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

// export streams body to /export as a proxy would, and so stops when its time is up.
func export(body []byte) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/export" {
			echoStatus(w, r)
			return
		}
		w.Header().Set("Content-Type", "text/csv")
		for rows := range slices.Chunk(body, 32<<10) {
			if r.Context().Err() != nil {
				panic(http.ErrAbortHandler)
			}
			_, _ = w.Write(rows)
			flush(w)
		}
	}
}

var exportRequest = post("/export", "", keyK)

// stall sends req, and reads only the header of its response.
func (s *site) stall(req request) stalledReply {
	s.t.Helper()
	resp, err := s.client.Do(s.build(s.t.Context(), req))
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = resp.Body.Close() })
	return stalledReply{resp.StatusCode, resp.Body}
}

type stalledReply struct {
	status int
	body   io.ReadCloser
}

// A matcher compares what is written to it with want, and keeps none of it.
type matcher struct {
	want    []byte
	size    int
	differs bool
}

func (m *matcher) Write(p []byte) (int, error) {
	m.differs = m.differs || !bytes.HasPrefix(m.want[m.size:], p)
	m.size += len(p)
	return len(p), nil
}

func assertBody(t *testing.T, want []byte, resp stalledReply) {
	t.Helper()
	got := matcher{want: want}
	_, err := io.Copy(&got, resp.body)
	assert.NoError(t, err)
	assert.True(t, !got.differs && got.size == len(want), "the body has %d bytes", got.size)
}

func TestClientThatStallsDoesNotDecideTheOutcome(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		size, limit int
	}{"stored": {6_000_000, 0}, "too large to store": {20 << 20, 1 << 20}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				body := noise(c.size)
				s := serve(t, setup{Options: oncehttp.Options{MaxResponseBytes: c.limit, Timeout: time.Minute}, handler: export(body), piped: true})
				stalled := s.stall(exportRequest)
				time.Sleep(2 * time.Minute)
				assert.Equal(t, onceward.StateCompleted, s.record().State)
				assertBody(t, body, stalled)
				assert.Equal(t, c.limit == 0, s.send(exportRequest).body == string(body))
				s.ran(1)
			})
		})
	}
}

func TestClientsThatStallOnAReplayHoldNoMemory(t *testing.T) {
	t.Parallel()
	body := noise(1 << 20)
	s := serve(t, setup{Options: oncehttp.Options{MaxBufferedBytes: 4 << 20}, handler: export(body), piped: true})
	s.send(exportRequest)
	var stalled []stalledReply
	for range 26 {
		stalled = append(stalled, s.stall(exportRequest))
	}
	assert.Equal(t, 201, s.send(post("/payments", "{}", "Idempotency-Key: small")).status)
	for _, resp := range stalled {
		assertBody(t, body, resp)
	}
}

func TestPanicOfAnOuterWriterStaysWithItsRequest(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{handler: export([]byte("a,b\n")), outer: func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { next.ServeHTTP(panickingWriter{w}, r) })
	}})
	require.Error(t, s.try(exportRequest).err)
	assert.Equal(t, onceward.StateCompleted, s.record().State)
}

type panickingWriter struct{ http.ResponseWriter }

func (panickingWriter) Write([]byte) (int, error) { panic("broken") }

// cramped has no temporary files, and next to no memory.
func cramped(t *testing.T, limit int) oncehttp.Options {
	return oncehttp.Options{TempDir: t.TempDir(), MaxTempBytes: 1, MaxBufferedBytes: 100_000, MaxResponseBytes: limit, Timeout: time.Minute}
}

func TestWithNoRoomAResponseIsStillStoredAndALargeReplayIsRefused(t *testing.T) {
	t.Parallel()
	body := noise(1 << 20)
	s := serve(t, setup{Options: cramped(t, 0), handler: export(body)})
	assert.True(t, s.send(exportRequest).body == string(body))
	assert.True(t, bytes.Equal(body, s.record().Response.Body))
	assertRefused(t, s.send(exportRequest), 503, "server_busy")
	assert.Equal(t, 201, s.send(post("/payments", "{}", "Idempotency-Key: small")).status)
}

func TestWithNoRoomAnOversizedResponseWaitsForItsClientButNotUntilTheTimeLimit(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		body := noise(1 << 20)
		s := serve(t, setup{Options: cramped(t, 1000), handler: export(body), piped: true})
		slow := s.stall(post("/export", "", "Idempotency-Key: slow"))
		time.Sleep(20 * time.Second)
		assertBody(t, body, slow)

		stalled := s.stall(exportRequest)
		time.Sleep(40 * time.Second)
		assert.Equal(t, onceward.StateCompleted, s.record().State)
		_, err := io.ReadAll(stalled.body)
		assert.Error(t, err, "part of a response must not pass for the whole")
	})
}

func TestRoomIsGivenBackHoweverAResponseEnds(t *testing.T) {
	t.Parallel()
	body := noise(1 << 20)
	dir := t.TempDir()
	ended := make(chan struct{}, 1)
	s := serve(t, setup{
		// One body fits, so a leak would have the next replay refused.
		Options: oncehttp.Options{TempDir: dir, MaxTempBytes: 3 << 19, MaxBufferedBytes: 100_000}, piped: true,
		handler: func(w http.ResponseWriter, r *http.Request) {
			_, _ = w.Write(body)
			if r.URL.Path == "/panic" {
				panic(http.ErrAbortHandler)
			}
		},
		outer: func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				defer func() { ended <- struct{}{} }()
				next.ServeHTTP(w, r)
			})
		},
	})
	require.Error(t, s.try(post("/panic", "", "Idempotency-Key: panic")).err)
	<-ended
	for key := range 2 {
		req := post("/", "", fmt.Sprint("Idempotency-Key: export-", key))
		for range 2 { // the first response, and then a replay
			resp := s.stall(req)
			assert.Equal(t, 200, resp.status)
			require.NoError(t, resp.body.Close())
			<-ended
		}
	}
	left, err := filepath.Glob(filepath.Join(dir, "*"))
	require.NoError(t, err)
	assert.Empty(t, left)
}
