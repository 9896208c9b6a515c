package oncehttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"os"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

func TestRetryGetsTheFirstResponseAlsoAfterARestart(t *testing.T) {
	s := serve(t, setup{})
	first := s.send(payment)
	assert.Equal(t, 201, first.status)
	assertReplay(t, first, s.send(payment))
	s.ran(1)

	// Another handler function, as after a rename or an upgrade.
	restarted := serve(t, setup{path: s.crashed(), handler: http.NotFound})
	assertReplay(t, first, restarted.send(payment))
	restarted.ran(0)
}

func TestCallersNeverShareARecord(t *testing.T) {
	s := serve(t, setup{})
	a := s.send(post("/payments", "", "Account: a:b", "Idempotency-Key: k"))
	b := s.send(post("/payments", "", "Account: a", "Idempotency-Key: b:k"))
	c := s.send(post("/payments", "", "Account: a", "Idempotency-Key: k"))
	assert.False(t, a.replayed() || b.replayed() || c.replayed())
	s.ran(3)

	assertRefused(t, s.send(payment.with("Account:")), 400, "scope_missing")
	assertRefused(t, s.send(payment.with("Account: "+strings.Repeat("a", onceward.MaxScopeBytes+1))), 400, "scope_missing")
	s.ran(3)
}

func TestRequestsWithoutAKeyAllRunOrAreAllRefused(t *testing.T) {
	for _, profile := range []oncehttp.Profile{oncehttp.DefaultProfile(), oncehttp.Tracer()} {
		keyless := post("/payments", `{"amount":10}`)
		s := serve(t, setup{Options: oncehttp.Options{Profile: profile}, handler: func(w http.ResponseWriter, r *http.Request) {
			claim := oncehttp.ClaimFrom(r.Context())
			assert.Nil(t, claim)
			assert.NoError(t, claim.MarkNoReturn(r.Context()))
			oncehttp.SetOutcome(r.Context(), oncehttp.Unknown)
			oncehttp.SetCause(r.Context(), io.EOF)
			_, _ = io.Copy(w, r.Body)
		}})
		strict := serve(t, setup{Options: oncehttp.Options{Profile: profile, RequireKey: true}})
		for range 2 {
			assert.Equal(t, keyless.body, s.send(keyless).body)
			assertRefused(t, strict.send(keyless), 400, "key_missing")
		}
		s.ran(2)
		strict.ran(0)
		assert.Empty(t, s.records())
		assert.Equal(t, 201, strict.send(request{line: "GET /payments"}).status)
	}
}

func TestConcurrentDuplicatesRunOnceAlsoAsTheKeyExpires(t *testing.T) {
	burst := func(s *site) {
		var pending []<-chan reply
		for range 64 {
			pending = append(pending, s.start(s.t.Context(), payment))
		}
		bodies := map[string]bool{}
		for _, done := range pending {
			got := <-done
			assert.Equal(s.t, 201, got.status)
			bodies[got.body] = true
		}
		assert.Len(s.t, bodies, 1)
	}
	opts := oncehttp.Options{Wait: time.Minute, TTL: time.Hour}
	s := serve(t, setup{Options: opts})
	burst(s)
	s.ran(1)

	synctest.Test(t, func(t *testing.T) {
		opts.TTL = 2 * time.Minute // the sweeper runs in every second of it
		s := serve(t, setup{Options: opts, piped: true})
		s.send(payment)
		time.Sleep(opts.TTL + time.Millisecond)
		burst(s)
		s.ran(2)
	})
}

func TestHandlerOutlivesItsClient(t *testing.T) {
	g, hungUp := newGate(t), make(chan struct{})
	type userKey struct{}
	s := serve(t, setup{
		Options: oncehttp.Options{Wait: time.Minute},
		outer: func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.Header.Get("Hold") != "" {
					context.AfterFunc(r.Context(), func() { close(hungUp) })
				}
				next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), userKey{}, "ada")))
			})
		},
		handler: func(w http.ResponseWriter, r *http.Request) {
			g.wait()
			for range 100 {
				_, err := fmt.Fprint(w, r.Context().Value(userKey{}))
				assert.NoError(t, errors.Join(err, http.NewResponseController(w).Flush(), r.Context().Err()))
			}
			_, hasDeadline := r.Context().Deadline()
			assert.True(t, hasDeadline)
		},
	})
	ctx, hangUp := context.WithCancel(t.Context())
	first := s.start(ctx, payment.with("Hold: yes"))
	<-g.entered
	hangUp()
	require.Error(t, (<-first).err)
	<-hungUp
	g.open()

	retry := s.send(payment)
	assert.True(t, retry.replayed())
	assert.Equal(t, strings.Repeat("ada", 100), retry.body)
	s.ran(1)
}

func TestDuplicateWaitsUntilItsLimitOrItsHangUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, returned := newGate(t), make(chan struct{}, 3)
		s := serve(t, setup{Options: oncehttp.Options{Wait: time.Minute}, piped: true, handler: g.handler,
			outer: func(next http.Handler) http.Handler {
				return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					next.ServeHTTP(w, r)
					returned <- struct{}{}
				})
			}})
		first := s.hold(g, payment)

		began := time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.Error(t, (<-s.start(ctx, payment)).err)
		<-returned
		assert.Equal(t, time.Second, time.Since(began))

		got := s.send(payment)
		assertRefused(t, got, 409, "in_progress")
		assert.NotEmpty(t, got.header.Get("Retry-After"))
		assert.Equal(t, time.Second+time.Minute, time.Since(began))

		g.open()
		assert.Equal(t, 201, (<-first).status)
		s.ran(1)
	})
}

func TestRetentionCountsFromTheEndOfTheWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serve(t, setup{Options: oncehttp.Options{TTL: 2 * time.Second, ReferenceTTL: time.Minute}, piped: true,
			handler: func(w http.ResponseWriter, r *http.Request) {
				time.Sleep(3 * time.Second)
				echoStatus(w, r)
			}})
		running := s.start(t.Context(), payment)
		time.Sleep(2500 * time.Millisecond)
		assertRefused(t, s.send(payment), 409, "in_progress")
		first := <-running
		time.Sleep(1999 * time.Millisecond)
		assertReplay(t, first, s.send(payment))

		time.Sleep(2 * time.Millisecond)
		late := s.send(payment)
		assertRefused(t, late, 410, "response_gone")
		assert.EqualValues(t, 201, late.json()["original_status"])
		assert.Equal(t, "/payments/1", late.json()["location"])
		assert.Equal(t, "/payments/1", late.header.Get("Location"))
		s.ran(1)

		time.Sleep(2 * time.Minute)
		assert.Equal(t, 201, s.send(payment).status)
		s.ran(2)
	})
}

func TestRetentionIsTheOptionsThenTheProfilesThenTheStores(t *testing.T) {
	for want, opts := range map[time.Duration]oncehttp.Options{
		1000 * time.Hour:       {},
		24 * time.Hour:         {Profile: oncehttp.Stripe()},
		500 * time.Millisecond: {Profile: oncehttp.Stripe(), TTL: 500 * time.Millisecond},
		math.MaxInt64:          {TTL: math.MaxInt64},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := serve(t, setup{Options: opts, store: onceward.Options{TTL: 1000 * time.Hour}, piped: true})
			s.send(payment)
			time.Sleep(499 * time.Millisecond)
			assert.True(t, s.send(payment).replayed())
			assert.Equal(t, want, s.record().TTL)
		})
	}
}

func TestPanicLeavesTheOutcomeUnknown(t *testing.T) {
	for name, stop := range map[string]func(http.ResponseWriter){
		"panic":      func(http.ResponseWriter) { panic("boom") },
		"abort":      func(http.ResponseWriter) { panic(http.ErrAbortHandler) },
		"goexit":     func(http.ResponseWriter) { runtime.Goexit() },
		"bad status": func(w http.ResponseWriter) { w.WriteHeader(42) },
		"mid-body":   func(w http.ResponseWriter) { fmt.Fprint(w, strings.Repeat("x", 1<<16)); panic("boom") },
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, setup{handler: func(w http.ResponseWriter, r *http.Request) {
				oncehttp.SetOutcome(r.Context(), oncehttp.Release)
				stop(w)
			}})
			first := s.try(payment)
			require.Error(t, first.err)
			assert.Zero(t, first.status)
			retry := s.send(payment)
			assertRefused(t, retry, 409, "outcome_unknown")
			assert.NotEmpty(t, retry.header.Get("Retry-After"))
			assert.Contains(t, retry.body, "Keep the key")
			assert.Equal(t, onceward.StateUnknown, s.record().State)
			s.ran(1)
		})
	}
}

func TestInnerTimeoutLeavesTheOutcomeUnknown(t *testing.T) {
	g := newGate(t)
	slow := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		g.wait()
		oncehttp.SetOutcome(r.Context(), oncehttp.Release)
	})
	s := serve(t, setup{handler: http.TimeoutHandler(slow, time.Millisecond, "").ServeHTTP})
	assert.Equal(t, 503, s.send(payment).status)
	assertRefused(t, s.send(payment), 409, "outcome_unknown")
	s.ran(1)
}

func TestSilenceAtTheTimeLimitIsNotASuccess(t *testing.T) {
	s := serve(t, setup{Options: oncehttp.Options{Timeout: 20 * time.Millisecond},
		handler: func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }})
	assertRefused(t, s.send(payment), 503, "outcome_unknown")
	assertRefused(t, s.send(payment), 409, "outcome_unknown")
	s.ran(1)
}

func TestHandlerDoesNotRunWhenTheStoreCannotReserve(t *testing.T) {
	closed := serve(t, setup{})
	require.NoError(t, closed.store.Close())
	readOnly := serve(t, setup{path: closed.path, store: onceward.Options{ReadOnly: true}})
	for _, s := range []*site{closed, readOnly} {
		assertRefused(t, s.send(payment), 503, "store_unavailable")
		assert.Contains(t, s.logs.String(), "could not be reserved")
		s.ran(0)
	}
}

func TestClientGetsTheTrueResultWhenTheStoreFailsAfterTheWork(t *testing.T) {
	g := newGate(t)
	s := serve(t, setup{handler: g.handler})
	running := s.hold(g, payment)
	require.NoError(t, s.store.Close())
	g.open()
	assert.Equal(t, 201, (<-running).status)
	require.NoError(t, s.store.Shutdown(t.Context())) // the file closes in the background, and must not do so during the copy

	restarted := serve(t, setup{path: s.crashed()})
	restarted.send(payment)
	restarted.ran(0)
}

func TestSecretsAreNeitherStoredNorLoggedNorReplayed(t *testing.T) {
	const card, token, cookie, password = "4242424242424242", "tok-9f8e7d", "sid-1a2b3c", "pw-5e6f7a"
	s := serve(t, setup{Options: oncehttp.Options{FingerprintHeaders: []string{"Authorization"}},
		handler: func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Set-Cookie", cookie)
			w.Header()["set-cookie"] = []string{cookie}
			w.Header().Set(http.TrailerPrefix+"Set-Cookie", cookie)
			if r.URL.Path == "/passwords" {
				oncehttp.ClaimFrom(r.Context()).OmitResponse()
				fmt.Fprint(w, password)
				return
			}
			echoStatus(w, r)
		}})
	req := post("/payments?token="+token, `{"card":"`+card+`"}`, keyK, "Authorization: "+token)
	assert.Equal(t, []string{cookie, cookie}, s.send(req).header["Set-Cookie"])
	replay := s.send(req)
	assert.True(t, replay.replayed())
	s.send(post("/payments", req.body, "Idempotency-Key: failing", "Answer: 500"))
	secret := post("/passwords", "", "Idempotency-Key: secret")
	assert.Equal(t, password, s.send(secret).body)
	assertRefused(t, s.send(secret), 410, "response_gone")

	file, err := os.ReadFile(s.path)
	require.NoError(t, err)
	log, _ := os.ReadFile(s.path + "-journal") // absent without a journal
	file = append(file, log...)
	require.True(t, strings.Contains(string(file), replay.body), "the search would see a secret")
	for _, secret := range []string{card, token, cookie, password} {
		assert.False(t, strings.Contains(string(file)+s.logs.String()+fmt.Sprint(replay), secret), secret)
	}
}

func TestKindsKeepOperationsApart(t *testing.T) {
	charge := serve(t, setup{Options: oncehttp.Options{Kind: "charge"}})
	charge.send(payment)
	refund := serve(t, setup{Options: oncehttp.Options{Kind: "refund"}, path: charge.crashed()})
	assertRefused(t, refund.send(payment), 422, "request_mismatch")
}

func TestGuardingTwiceIsHarmless(t *testing.T) {
	var inner http.Handler
	s := serve(t, setup{Options: oncehttp.Options{Scope: oncehttp.SharedScope},
		handler: func(w http.ResponseWriter, r *http.Request) { inner.ServeHTTP(w, r) }})
	guard, err := oncehttp.Middleware(s.store, oncehttp.Options{Scope: oncehttp.SharedScope})
	require.NoError(t, err)
	inner = guard(http.HandlerFunc(echoStatus))
	first := s.send(payment)
	assert.Equal(t, 201, first.status)
	assertReplay(t, first, s.send(payment))
}

func TestNotesThatCannotBeStoredAreNamed(t *testing.T) {
	s := serve(t, setup{Options: oncehttp.Options{Kind: strings.Repeat("k", 255), Notes: func(_ *http.Request, body []byte) map[string]string {
		return map[string]string{"asked": string(body)}
	}}})
	got := s.send(post("/payments", strings.Repeat("x", 4097), keyK))
	assertRefused(t, got, 413, "request_too_large")
	assert.Contains(t, got.body, "a note's value has 4097 bytes, and the limit is 4096")
	assert.Contains(t, s.logs.String(), "Options.Notes")
	s.ran(0)
	assert.True(t, s.reaches(post("/payments", strings.Repeat("x", 4096), keyK)))
}

func TestBadOptionsAreNamed(t *testing.T) {
	s := serve(t, setup{})
	for want, edit := range map[string]func(*oncehttp.Options){
		"SharedScope":        func(o *oncehttp.Options) { o.Scope = nil },
		"Options.Wait":       func(o *oncehttp.Options) { o.Wait = -1 },
		"Options.Kind":       func(o *oncehttp.Options) { o.Kind = strings.Repeat("k", 256) },
		"MaxBufferedBytes":   func(o *oncehttp.Options) { o.MaxBufferedBytes = -1 },
		"FingerprintHeaders": func(o *oncehttp.Options) { o.FingerprintHeaders = []string{"X-A: b"} },
		"no KeyHeaders":      func(o *oncehttp.Options) { o.Profile.KeyHeaders = nil },
		"JSON Pointer":       func(o *oncehttp.Options) { o.Profile.KeyMember = "requestId" },
		"MaxKeyLength":       func(o *oncehttp.Options) { o.Profile.MaxKeyLength = 256 },
		"Profile.TTL":        func(o *oncehttp.Options) { o.Profile.TTL = -1 },
		"Profile.Routes":     func(o *oncehttp.Options) { o.Profile.Routes = []oncehttp.Route{{Pattern: "POST /a/{rest...}"}} },
		"ScopePattern":       func(o *oncehttp.Options) { o.Profile.ScopePattern = "ledgers" },
		"Profile.Methods":    func(o *oncehttp.Options) { o.Profile.Methods = []string{"POST, PUT"} },
		"Profile.Outcomes":   func(o *oncehttp.Options) { o.Profile.Outcomes = []oncehttp.StatusRule{{From: 500}} },
		"ReplayStatus":       func(o *oncehttp.Options) { o.Profile.ReplayStatus = map[int]int{201: 0} },
		"Profile.Refusals":   func(o *oncehttp.Options) { o.Profile.Refusals["in_progress"] = oncehttp.Refusal{Status: 200} },
	} {
		opts := oncehttp.Options{Scope: oncehttp.SharedScope, Profile: oncehttp.DefaultProfile()}
		edit(&opts)
		_, err := oncehttp.Middleware(s.store, opts)
		assert.ErrorIs(t, err, onceward.ErrInvalid, want)
		assert.ErrorContains(t, err, want)
	}
	_, err := oncehttp.StatusHandler(nil, oncehttp.Options{Scope: oncehttp.SharedScope})
	assert.ErrorIs(t, err, onceward.ErrInvalid)
}
