package oncehttp_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
	"github.com/onceward/onceward/oncetest"
)

// serveTx serves a handler that is given the site.
func serveTx(t *testing.T, cfg setup, handler func(*site, http.ResponseWriter, *http.Request)) *site {
	t.Helper()
	var s *site
	ready := make(chan struct{})
	cfg.handler = func(w http.ResponseWriter, r *http.Request) {
		<-ready
		handler(s, w, r)
	}
	s = serve(t, cfg)
	close(ready)
	return s
}

var transactional = setup{Options: oncehttp.Options{Transactional: true}}

// book counts one booking in the application's data, and answers as echoStatus does.
func book(w http.ResponseWriter, r *http.Request, tx *onceward.Tx) error {
	echoStatus(w, r)
	_, err := tx.Data().NextSequence()
	return err
}

func commitBooking(s *site, w http.ResponseWriter, r *http.Request) {
	assert.NoError(s.t, oncehttp.Commit(s.store, w, r, book))
}

func (s *site) booked(want uint64) {
	s.t.Helper()
	require.NoError(s.t, s.store.View(s.t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		assert.Equal(s.t, want, tx.Data().Sequence(), "bookings")
		return nil
	}))
}

func TestTheClientIsSentExactlyWhatWasCommitted(t *testing.T) {
	for name, cfg := range map[string]setup{"transactional": transactional, "ordinary": {}} {
		t.Run(name, func(t *testing.T) {
			cfg.outer = func(next http.Handler) http.Handler {
				return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					w.Header().Set("Vary", "Origin")
					next.ServeHTTP(w, r)
				})
			}
			s := serveTx(t, cfg, func(s *site, w http.ResponseWriter, r *http.Request) {
				w.Header().Add("Vary", "Accept")
				w.Header().Set("Content-Encoding", "gzip") // as an eager compressor would
				commitBooking(s, w, r)
				w.Header().Set("Afterthought", "yes")
				http.Error(w, "and then this", http.StatusInternalServerError)
			})
			first := s.send(payment)
			assert.Equal(t, http.StatusCreated, first.status)
			assert.Equal(t, string(s.record().Response.Body), first.body)
			assert.Equal(t, []string{"Origin", "Accept"}, first.header["Vary"])
			assert.Empty(t, first.header["Afterthought"])
			assertReplay(t, first, s.send(payment))
			s.booked(1)
		})
	}
}

func TestNothingStreamsOnceAnOrdinaryRouteHasCommitted(t *testing.T) {
	for name, afterthought := range map[string]func(http.ResponseWriter){
		"flushed":   func(w http.ResponseWriter) { _, _ = io.WriteString(w, " and more"); w.(http.Flusher).Flush() },
		"oversized": func(w http.ResponseWriter) { _, _ = w.Write(make([]byte, 1001)) },
	} {
		t.Run(name, func(t *testing.T) {
			s := serveTx(t, setup{Options: oncehttp.Options{MaxResponseBytes: 1000}}, func(s *site, w http.ResponseWriter, r *http.Request) {
				assert.NoError(t, oncehttp.Commit(s.store, w, r, func(w http.ResponseWriter, _ *http.Request, _ *onceward.Tx) error {
					_, err := io.WriteString(w, "committed")
					return err
				}))
				afterthought(w)
			})
			first := s.send(payment)
			assert.Equal(t, "committed", first.body)
			assertReplay(t, first, s.send(payment))
		})
	}
}

func TestAResponseStreamedAheadOfItsCommitIsCutOff(t *testing.T) {
	s := serveTx(t, setup{}, func(s *site, w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, "too soon")
		w.(http.Flusher).Flush()
		commitBooking(s, w, r)
	})
	require.Error(t, s.try(payment).err)
	assert.Contains(t, s.logs.String(), "streamed before its commit")
	assert.Equal(t, http.StatusCreated, s.send(payment).status)
	s.booked(1)
}

func TestACommittedBodyMayComeStraightFromTheFile(t *testing.T) {
	key, stored := []byte("document"), strings.Repeat("original", 1000)
	s := serveTx(t, transactional, func(s *site, _ http.ResponseWriter, r *http.Request) {
		put := func(value string) {
			assert.NoError(t, s.store.Update(r.Context(), func(_ context.Context, tx *onceward.Tx) error { return tx.Data().Put(key, []byte(value)) }))
		}
		put(stored)
		assert.NoError(t, oncehttp.ClaimFrom(r.Context()).CompleteTx(r.Context(), func(_ context.Context, tx *onceward.Tx) (onceward.Response, error) {
			return onceward.Response{Status: http.StatusOK, Body: tx.Data().Get(key)}, nil
		}))
		for range 5 { // as other requests would, which reuses the pages
			put(strings.Repeat("another's", 800))
		}
	})
	assert.True(t, s.send(payment).body == stored, "the client was sent what the pages held later")
}

func TestATransactionalRouteSendsNothingAheadOfItsCommit(t *testing.T) {
	cfg := transactional
	cfg.MaxResponseBytes = 1000
	s := serveTx(t, cfg, func(_ *site, w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, strings.Repeat("too soon", 1000))
		w.(http.Flusher).Flush()
		assert.NoError(t, oncehttp.ClaimFrom(r.Context()).CompleteTx(r.Context(), func(context.Context, *onceward.Tx) (onceward.Response, error) {
			return onceward.Response{Status: http.StatusAccepted, Body: []byte("committed")}, nil
		}))
	})
	first := s.send(payment)
	assert.Equal(t, "committed", first.body)
	assertReplay(t, first, s.send(payment))
}

func TestACommittedResponseTooLargeToKeepIsSentWholeOnce(t *testing.T) {
	cfg := transactional
	cfg.MaxResponseBytes = 5
	s := serveTx(t, cfg, commitBooking)
	assert.Contains(t, s.send(payment).json(), "serial")
	assertRefused(t, s.send(payment), http.StatusGone, "response_gone")
	s.booked(1)
}

func TestARefusalInsideCommitRollsBackAndFollowsTheTable(t *testing.T) {
	for status, state := range map[int]onceward.State{409: onceward.StateFailed, 429: onceward.StateRetryable, 500: onceward.StateRetryable} {
		s := serveTx(t, transactional, commitBooking)
		got := s.send(payment.with(fmt.Sprint("Answer: ", status)))
		assert.Equal(t, status, got.status)
		assert.Contains(t, got.json(), "serial")
		assert.Equal(t, state, s.record().State)
		s.booked(0)
	}
}

func TestAfterAnErrorOrPanicInsideCommitTheRetryRuns(t *testing.T) {
	broken := errors.New("broken")
	s := serveTx(t, transactional, func(s *site, w http.ResponseWriter, r *http.Request) {
		err := oncehttp.Commit(s.store, w, r, func(w http.ResponseWriter, r *http.Request, tx *onceward.Tx) error {
			err := book(w, r, tx)
			switch r.Header.Get("Fault") {
			case "error":
				return broken
			case "panic":
				panic(broken)
			case "nested":
				return oncehttp.ClaimFrom(r.Context()).Note(r.Context(), "a", "b")
			}
			return err
		})
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	})
	assert.Equal(t, "broken\n", s.send(payment.with("Fault: error")).body)
	require.Error(t, s.try(payment.with("Fault: panic")).err)
	assert.Contains(t, s.send(payment.with("Fault: nested")).body, "from inside one of its own transactions")
	s.booked(0)
	assert.Equal(t, http.StatusCreated, s.send(payment).status)
	s.booked(1)
}

func TestAfterACrashATransactionalRetryRunsOrReplays(t *testing.T) {
	images := make(chan string, 2)
	first := serveTx(t, transactional, func(s *site, w http.ResponseWriter, r *http.Request) {
		images <- s.crashed()
		commitBooking(s, w, r)
		images <- s.crashed()
	}).send(payment)

	cfg := transactional
	cfg.path = <-images
	before := serveTx(t, cfg, commitBooking)
	assert.Equal(t, http.StatusCreated, before.send(payment).status)
	before.ran(1)
	before.booked(1)

	cfg.path = <-images
	after := serveTx(t, cfg, commitBooking)
	assertReplay(t, first, after.send(payment))
	after.booked(1)
}

func TestAHandlerThatIgnoresItsRollbackIsNotBelieved(t *testing.T) {
	s := serveTx(t, transactional, func(s *site, w http.ResponseWriter, r *http.Request) {
		defer func() { _ = recover() }() // which net/http would answer with 200
		_ = oncehttp.Commit(s.store, w, r, func(http.ResponseWriter, *http.Request, *onceward.Tx) error {
			if r.Header.Get("Panic") != "" {
				panic(io.EOF)
			}
			return io.EOF
		})
		if r.Header.Get("Meant") != "" {
			oncehttp.SetOutcome(r.Context(), oncehttp.Complete)
		}
		echoStatus(w, r)
	})
	assertRefused(t, s.send(payment), http.StatusServiceUnavailable, "store_unavailable")
	assertRefused(t, s.send(payment.with("Panic: yes")), http.StatusServiceUnavailable, "store_unavailable")
	assert.Contains(t, s.logs.String(), "after its transaction was rolled back")
	assert.Equal(t, http.StatusCreated, s.send(payment.with("Meant: yes")).status)
}

func TestWhatTheStoreFailsToCommitIsAnswered503(t *testing.T) {
	for name, tc := range map[string]struct {
		transactional, commits bool
		retry                  int
	}{
		"a commit":                      {true, true, http.StatusCreated},
		"a response without a commit":   {true, false, http.StatusCreated},
		"a commit on an ordinary route": {false, true, http.StatusConflict},
	} {
		t.Run(name, func(t *testing.T) {
			h := oncetest.New(t, onceward.Options{})
			send := func(crash bool) int {
				store := h.Store()
				guard, err := oncehttp.Middleware(store, oncehttp.Options{Scope: oncehttp.SharedScope, Transactional: tc.transactional, Logger: slog.New(slog.DiscardHandler)})
				require.NoError(t, err)
				w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/", nil)
				r.Header.Set("Idempotency-Key", "k")
				guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if crash {
						h.Crash()
					}
					if tc.commits {
						assert.Equal(t, crash, errors.Is(oncehttp.Commit(store, w, r, book), onceward.ErrUnavailable))
					}
					w.WriteHeader(http.StatusCreated)
				})).ServeHTTP(w, r)
				return w.Code
			}
			assert.Equal(t, http.StatusServiceUnavailable, send(true))
			assert.Equal(t, tc.retry, send(false))
		})
	}
}

func TestCommitServesARequestWithoutAKey(t *testing.T) {
	s := serveTx(t, transactional, commitBooking)
	for range 2 {
		got := s.send(post("/payments", "{}"))
		assert.Equal(t, http.StatusCreated, got.status)
		assert.Equal(t, "/payments/1", got.header.Get("Location"))
	}
	assert.Equal(t, http.StatusConflict, s.send(post("/payments", "{}", "Answer: 409")).status)
	s.booked(2)
	assert.Empty(t, s.records())
}

func TestASlowBodyWithoutAKeyHoldsUpNoOtherWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := oncetest.New(t, onceward.Options{}).Store()
		echo := func(body io.Reader) (string, error) {
			w := httptest.NewRecorder()
			err := oncehttp.Commit(store, w, httptest.NewRequest(http.MethodPost, "/", body), func(w http.ResponseWriter, r *http.Request, _ *onceward.Tx) error {
				_, err := io.Copy(w, r.Body)
				return err
			})
			return w.Body.String(), err
		}
		slow, client := io.Pipe()
		cut := make(chan error)
		go func() { _, err := echo(slow); cut <- err }()
		synctest.Wait()

		got, err := echo(strings.NewReader("prompt"))
		require.NoError(t, err)
		assert.Equal(t, "prompt", got)
		client.CloseWithError(io.ErrUnexpectedEOF)
		require.ErrorIs(t, <-cut, io.ErrUnexpectedEOF, "part of a body must not pass for all of it")
		_, err = echo(bytes.NewReader(make([]byte, 10<<20+1)))
		require.ErrorAs(t, err, new(*http.MaxBytesError))
	})
}

func TestCommitRefusesAnotherStoreThanTheGuards(t *testing.T) {
	other := serve(t, setup{})
	serveTx(t, transactional, func(_ *site, w http.ResponseWriter, r *http.Request) {
		assert.ErrorIs(t, oncehttp.Commit(other.store, w, r, book), onceward.ErrInvalid)
	}).send(payment)
	other.booked(0)
	assert.ErrorIs(t, oncehttp.Commit(nil, httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/", nil), book), onceward.ErrInvalid)
}

func TestAStatusAloneFreesNoKeyPastThePointOfNoReturn(t *testing.T) {
	marking := func(w http.ResponseWriter, r *http.Request) {
		assert.NoError(t, oncehttp.ClaimFrom(r.Context()).MarkNoReturn(r.Context()))
		if r.Header.Get("Undone") != "" {
			oncehttp.SetOutcome(r.Context(), oncehttp.Release)
		}
		echoStatus(w, r)
	}
	for _, declared := range []bool{true, false} {
		for _, status := range []int{401, 429} {
			s := serve(t, setup{Options: oncehttp.Options{MarksNoReturn: declared}, handler: marking})
			answer := fmt.Sprint("Answer: ", status)
			assert.Equal(t, status, s.send(payment.with(answer, "Undone: yes")).status)
			assert.Equal(t, status, s.send(payment.with(answer)).status, "the handler's own word frees the key")
			assertRefused(t, s.send(payment), http.StatusConflict, "outcome_unknown")
			s.ran(2)
		}
	}
}
