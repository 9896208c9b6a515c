package oncehttp_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

func flush(w http.ResponseWriter) { w.(http.Flusher).Flush() }

func noise(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

// Each handler is also served unguarded, so net/http says what is right.
func TestFirstResponseAndReplayAreWhatTheBareHandlerSends(t *testing.T) {
	text := func(body string) func(http.ResponseWriter) {
		return func(w http.ResponseWriter) { fmt.Fprint(w, body) }
	}
	handlers := map[string]func(http.ResponseWriter){
		"nothing": func(http.ResponseWriter) {},
		"null":    text("null"), "zero": text("0"), "false": text("false"), "empty string": text(`""`),
		"sniffed": text("<html>hello"),
		"204": func(w http.ResponseWriter) {
			w.WriteHeader(http.StatusNoContent)
			_, err := w.Write([]byte("x"))
			assert.ErrorIs(t, err, http.ErrBodyNotAllowed)
		},
		"304": func(w http.ResponseWriter) {
			w.Header().Set("Etag", `"1"`)
			w.WriteHeader(http.StatusNotModified)
		},
		"links and every byte": func(w http.ResponseWriter) {
			w.Header()["Link"] = []string{`</a>; title="a, b"`, `</c>, </d>`}
			w.Header().Set("Last-Modified", "2026-03-01T00:30:00+05:30")
			for b := range 256 {
				_, _ = w.Write([]byte{byte(b)})
			}
		},
		"one header in three spellings": func(w http.ResponseWriter) {
			for _, name := range []string{"Link", "link", "LINK"} {
				w.Header()[name] = []string{"</" + name + ">"}
			}
		},
		"sniffing turned off": func(w http.ResponseWriter) {
			w.Header()["Content-Type"] = nil
			fmt.Fprint(w, "<html>")
		},
		"declared length": func(w http.ResponseWriter) {
			w.Header().Set("Content-Length", "10000")
			_, _ = w.Write(noise(10000))
		},
		"late header and status": func(w http.ResponseWriter) {
			w.WriteHeader(http.StatusAccepted)
			w.Header().Set("Late", "yes")
			w.WriteHeader(http.StatusInternalServerError)
		},
		"trailers": func(w http.ResponseWriter) {
			w.Header().Set("Trailer", "checksum, Rows")
			fmt.Fprint(w, "body")
			w.Header().Set("Checksum", "abc")
			w.Header()["Rows"] = []string{"1", "2"}
		},
		"flushed, with an undeclared trailer": func(w http.ResponseWriter) {
			fmt.Fprint(w, "<ht")
			flush(w)
			fmt.Fprint(w, "ml>")
			w.Header().Set(http.TrailerPrefix+"Checksum", "abc")
		},
		"flushed first": func(w http.ResponseWriter) {
			flush(w)
			_, _ = w.Write(bytes.Repeat([]byte("<html>"), 1000))
		},
	}
	for _, http2 := range []bool{false, true} {
		s := serve(t, setup{http2: http2, handler: func(w http.ResponseWriter, r *http.Request) { handlers[r.Header.Get("Case")](w) }})
		for name := range handlers {
			t.Run(fmt.Sprint(name, "/http2=", http2), func(t *testing.T) {
				req := post("/", "", "Case: "+name)
				bare := s.send(req)
				req = req.with("Idempotency-Key: case " + name)
				first, replay := s.send(req), s.send(req)
				if strings.HasPrefix(name, "flushed") {
					replay.header.Del("Content-Length") // framing: a replay is not a stream
				}
				assertReplay(t, first, replay)
				assertReplay(t, bare, replay)
			})
		}
	}
}

func TestReplayHasFreshOuterHeadersAndNoHopByHopOnes(t *testing.T) {
	var requests atomic.Int32
	s := serve(t, setup{
		outer: func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				for _, name := range []string{"Request-Id", "Server-Timing", "Cache-Control", "Removed"} {
					w.Header().Set(name, fmt.Sprint("outer", requests.Load()))
				}
				requests.Add(1)
				next.ServeHTTP(w, r)
			})
		},
		handler: func(w http.ResponseWriter, _ *http.Request) {
			h := w.Header()
			assert.Equal(t, "outer0", h.Get("Request-Id"))
			h.Add("Server-Timing", "inner")
			h.Set("Cache-Control", "inner")
			h.Del("Removed")
			h.Set("Connection", "hop")
			h.Set("Hop", "1")
			h.Set("Keep-Alive", "timeout=1")
		},
	})
	for i, outer := range []string{"outer0", "outer1"} {
		h := s.send(payment).header
		assert.Equal(t, []string{outer}, h["Request-Id"])
		assert.Equal(t, []string{outer, "inner"}, h["Server-Timing"])
		assert.Equal(t, []string{"inner"}, h["Cache-Control"])
		assert.Empty(t, h["Removed"])
		if i == 1 {
			assert.Empty(t, h.Get("Hop")+h.Get("Keep-Alive"))
		}
	}
}

type gzipWriter struct {
	http.ResponseWriter
	zip *gzip.Writer
}

func (w gzipWriter) WriteHeader(status int) {
	w.Header().Set("Content-Encoding", "gzip")
	w.Header().Del("Content-Length")
	w.ResponseWriter.WriteHeader(status)
}

func (w gzipWriter) Write(p []byte) (int, error) { return w.zip.Write(p) }

func TestOuterCompressionIsChosenAfreshForEachReplay(t *testing.T) {
	s := serve(t, setup{
		outer: func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.Header.Get("Accept-Encoding") == "gzip" {
					zip := gzip.NewWriter(w)
					defer zip.Close()
					w = gzipWriter{w, zip}
				}
				next.ServeHTTP(w, r)
			})
		},
		handler: func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprint(w, "plain ")
			flush(w)
			fmt.Fprint(w, "text")
		},
	})
	for _, req := range []request{payment, payment.with("Accept-Encoding: identity"), payment} {
		got := s.send(req)
		assert.Equal(t, "plain text", got.body)
		assert.Empty(t, got.header.Get("Content-Encoding"))
	}
	s.ran(1)
}

// A tap counts the body bytes that leave the middleware.
type tap struct {
	http.ResponseWriter
	wrote *atomic.Int64
}

func (w tap) Write(p []byte) (int, error) {
	w.wrote.Add(int64(len(p)))
	return w.ResponseWriter.Write(p)
}

func (w tap) WriteHeader(status int) {
	w.wrote.CompareAndSwap(-1, 0)
	w.ResponseWriter.WriteHeader(status)
}

func TestEndOfAResponseWaitsForTheOutcome(t *testing.T) {
	const limit = 10_000
	for name, c := range map[string]struct {
		header       http.Header
		status, size int
		early        int64 // -1 if not even the header may go
	}{
		"declared length": {http.Header{"Content-Length": {"9000"}}, 200, 9000, -1},
		"no content":      {nil, 204, 0, -1},
		"JSON":            {http.Header{"Content-Type": {"application/vnd.api+json"}}, 200, 9000, -1},
		"oversized":       {http.Header{"Content-Length": {"50000"}}, 200, 50_000, 50_000 - 512},
	} {
		t.Run(name, func(t *testing.T) {
			var wrote atomic.Int64
			wrote.Store(-1)
			s := serve(t, setup{
				// The policy is the last thing to run before the outcome is written.
				Options: oncehttp.Options{MaxResponseBytes: limit, Policy: func(*http.Request, onceward.Response) oncehttp.Outcome {
					assert.Eventually(t, func() bool { return wrote.Load() >= c.early }, time.Minute, time.Millisecond)
					assert.Equal(t, c.early, wrote.Load())
					return 0
				}},
				outer: func(next http.Handler) http.Handler {
					return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { next.ServeHTTP(tap{w, &wrote}, r) })
				},
				handler: func(w http.ResponseWriter, _ *http.Request) {
					for name, values := range c.header {
						w.Header()[name] = values
					}
					w.WriteHeader(c.status)
					_, _ = w.Write(noise(c.size))
					flush(w)
				},
			})
			assert.Len(t, s.send(payment).body, c.size)
			assert.Equal(t, onceward.StateCompleted, s.record().State)
		})
	}
}

func TestFlushedEventsArriveWhileTheHandlerRuns(t *testing.T) {
	g := newGate(t)
	s := serve(t, setup{handler: func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(w, "data: 1\n\n")
		flush(w)
		g.wait()
		fmt.Fprint(w, "data: 2\n\n")
	}})
	resp, err := s.client.Do(s.build(t.Context(), payment))
	require.NoError(t, err)
	defer resp.Body.Close()
	event := make([]byte, 9)
	_, err = io.ReadFull(resp.Body, event)
	require.NoError(t, err)
	g.open()
	rest, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	assert.Equal(t, "data: 1\n\ndata: 2\n\n", string(event)+string(rest))
	assert.Equal(t, "data: 1\n\ndata: 2\n\n", s.send(payment).body)
}

func TestElevenMiBResponseIsSentWholeOnceAndThenGone(t *testing.T) {
	body := noise(11 << 20)
	s := serve(t, setup{handler: func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Location", "/exports/1")
		_, _ = io.Copy(w, io.LimitReader(bytes.NewReader(body), 11<<20))
	}})
	assert.True(t, string(body) == s.send(payment).body)
	retry := s.send(payment)
	assertRefused(t, retry, 410, "response_gone")
	assert.Equal(t, "/exports/1", retry.json()["location"])
	s.ran(1)
}

func TestBodySurvivesAnyMixOfWritesAndFlushesAroundTheLimit(t *testing.T) {
	const limit = 2000
	s := serve(t, setup{Options: oncehttp.Options{MaxResponseBytes: limit}, handler: func(w http.ResponseWriter, r *http.Request) {
		size, _ := strconv.Atoi(r.Header.Get("Idempotency-Key"))
		random := rand.New(rand.NewPCG(uint64(size), 0))
		for rest := noise(size); len(rest) > 0; {
			n := min(len(rest), random.IntN(1<<random.IntN(13)+1))
			_, _ = w.Write(rest[:n])
			if rest = rest[n:]; random.IntN(8) == 0 {
				flush(w)
			}
		}
	}})
	for size := limit - 300; size < 3*limit; size += 100 {
		req, want := post("/", "", fmt.Sprint("Idempotency-Key: ", size)), string(noise(size))
		require.True(t, want == s.send(req).body, size)
		if retry := s.send(req); size <= limit {
			assert.True(t, want == retry.body, size)
		} else {
			assertRefused(t, retry, 410, "response_gone")
		}
	}
}

func TestBodyThatBeliesItsLengthIsNeverReplayed(t *testing.T) {
	for _, length := range []string{"3", "9"} {
		s := serve(t, setup{handler: func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", length)
			fmt.Fprint(w, "hello")
		}})
		assert.Error(t, s.try(payment).err)
		assertRefused(t, s.send(payment), 410, "response_gone")
		s.ran(1)
	}
}

func TestInterimResponsesPassButAreNotTheOutcome(t *testing.T) {
	s := serve(t, setup{handler: func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Link", "</style.css>")
		w.WriteHeader(http.StatusEarlyHints)
		echoStatus(w, r)
	}})
	var hints []string
	ctx := httptrace.WithClientTrace(context.Background(), &httptrace.ClientTrace{Got1xxResponse: func(_ int, h textproto.MIMEHeader) error {
		hints = append(hints, h.Get("Link"))
		return nil
	}})
	first := s.do(s.build(ctx, payment))
	assert.Equal(t, 201, first.status)
	assertReplay(t, first, s.do(s.build(ctx, payment)))
	assert.Equal(t, []string{"</style.css>"}, hints)
}

func TestGuardedHandlerHasDeadlinesButNotTheConnection(t *testing.T) {
	s := serve(t, setup{handler: func(w http.ResponseWriter, r *http.Request) {
		control, later := http.NewResponseController(w), time.Now().Add(time.Hour)
		assert.NoError(t, control.SetReadDeadline(later))
		assert.NoError(t, control.SetWriteDeadline(later))
		assert.NoError(t, control.EnableFullDuplex())
		conn, _, err := control.Hijack()
		if oncehttp.ClaimFrom(r.Context()) != nil {
			assert.ErrorIs(t, err, http.ErrNotSupported)
		} else if assert.NoError(t, err) {
			fmt.Fprint(conn, "HTTP/1.1 204 No Content\r\n\r\n")
			assert.NoError(t, conn.Close())
		}
	}})
	assert.Equal(t, 200, s.send(payment).status)
	assert.Equal(t, 204, s.send(post("/payments", "")).status)
}
