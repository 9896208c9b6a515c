package oncehttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

// A shop takes orders in the steps reserve, charge and receipt. Headers say what goes wrong:
// Charge is how that step ends, and End is what the handler does after it.
type shop struct {
	mu      sync.Mutex
	effects []string
	gate    *gate
}

func (s *shop) done() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return strings.Join(s.effects, " ")
}

func (s *shop) step(ctx context.Context, name, how string, opts ...onceward.StepOption) error {
	_, err := onceward.Step(ctx, oncehttp.ClaimFrom(ctx), name, func(context.Context, string) (string, error) {
		switch how {
		case "not sent":
			return "", onceward.Retryable(errLost)
		case "declined":
			return "", onceward.Final(errors.New("declined"))
		}
		s.mu.Lock()
		s.effects = append(s.effects, name)
		s.mu.Unlock()
		switch how {
		case "lost":
			return "", errLost
		case "held":
			s.gate.wait()
		}
		return name, nil
	}, opts...)
	return err
}

func (s *shop) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	ctx := r.Context()
	if status, err := strconv.Atoi(r.Header.Get("Refuse")); err == nil {
		w.WriteHeader(status)
		return
	}
	if s.step(ctx, "reserve", "") != nil {
		w.WriteHeader(http.StatusInternalServerError)
		return
	}
	var opts []onceward.StepOption
	if r.Header.Get("Repeatable") != "" {
		opts = append(opts, onceward.Repeatable)
	}
	err := s.step(ctx, "charge", r.Header.Get("Charge"), opts...)
	switch end := r.Header.Get("End"); {
	case end == "panic":
		panic("between steps")
	case end == "timeout":
		<-ctx.Done()
	case end == "silence":
	case end == "stream":
		fmt.Fprint(w, "paid")
		_ = http.NewResponseController(w).Flush()
	case end == "declare":
		oncehttp.SetOutcome(ctx, oncehttp.Complete)
	case end == "settle":
		_ = oncehttp.ClaimFrom(ctx).Complete(ctx, onceward.Response{Status: 201})
		w.WriteHeader(http.StatusCreated)
	case end != "" && end != "wait":
		status, _ := strconv.Atoi(end)
		w.WriteHeader(status)
	case err != nil:
		w.WriteHeader(http.StatusPaymentRequired)
	default:
		if end == "wait" {
			s.gate.wait()
		}
		if s.step(ctx, "receipt", "") != nil {
			w.WriteHeader(http.StatusInternalServerError)
			return
		}
		body, _ := io.ReadAll(r.Body)
		w.Header().Set("Location", "/orders/1")
		w.Header().Set("Set-Cookie", "session=secret")
		w.WriteHeader(http.StatusCreated)
		fmt.Fprintf(w, "ordered %s", body)
	}
}

const allSteps = "reserve charge receipt"

func openShop(t *testing.T, cfg setup) (*shop, *site) {
	orders := &shop{gate: newGate(t)}
	cfg.InSteps, cfg.Kind, cfg.Timeout, cfg.piped = true, "order", time.Minute, true
	if cfg.handler == nil {
		cfg.handler = orders.ServeHTTP
	}
	if cfg.Input != nil {
		resumer, err := oncehttp.Resumer(cfg.Options, orders)
		require.NoError(t, err)
		cfg.store.Resumers = map[string]onceward.Resumer{"order": resumer}
	}
	return orders, serve(t, cfg)
}

func eachInBubble(t *testing.T, names []string, test func(t *testing.T, name string)) {
	t.Parallel()
	for _, name := range names {
		t.Run(name, func(t *testing.T) { inBubble(t, func(t *testing.T) { test(t, name) }) })
	}
}

func TestAHandlerThatStopsBetweenStepsResumes(t *testing.T) {
	eachInBubble(t, []string{"500", "504", "401", "403", "429", "panic", "timeout"}, func(t *testing.T, end string) {
		orders, s := openShop(t, setup{})
		switch first := s.try(payment.with("End: " + end)); end {
		case "panic":
			assert.Error(t, first.err)
		case "timeout":
			assertRefused(t, first, 503, "unfinished")
		default:
			assert.Equal(t, end, strconv.Itoa(first.status))
		}
		assert.True(t, s.record().Unfinished)
		assertRefused(t, s.send(post("/payments", "another", keyK)), 422, "request_mismatch")

		assert.Equal(t, 201, s.send(payment).status)
		assert.True(t, s.send(payment).replayed())
		assert.Equal(t, allSteps, orders.done())
	})
}

func TestNoAnswerStandsWhileAStepIsUnknown(t *testing.T) {
	ends := []string{"201", "307", "400", "401", "402", "429", "500", "panic", "timeout", "silence", "stream", "declare", "settle"}
	eachInBubble(t, ends, func(t *testing.T, end string) {
		profile := oncehttp.DefaultProfile()
		profile.ReplayUnknown = true
		orders, s := openShop(t, setup{Options: oncehttp.Options{Profile: profile}})
		switch first := s.try(payment.with("Charge: lost", "End: "+end)); end {
		case "panic", "stream":
			assert.Error(t, first.err)
		case "500":
			assert.Equal(t, 500, first.status)
		default:
			assertRefused(t, first, 409, "outcome_unknown")
		}
		assert.Equal(t, onceward.StateUnknown, s.record().State)
		assert.Zero(t, s.record().Response)
		assertRefused(t, s.send(payment), 409, "outcome_unknown")

		verdict := onceward.Verdict{State: onceward.StateCompleted, Response: onceward.Response{Body: []byte(`"charge"`)}, Reason: "found"}
		_, err := s.store.Resolve(t.Context(), onceward.Resolution{Scope: "acme", Key: "k", Step: "charge", Verdict: verdict, By: "test"})
		require.NoError(t, err)
		assert.Equal(t, 201, s.send(payment).status)
		assert.Equal(t, allSteps, orders.done())
	})
}

func TestARetryAsksTheStepsReconcilerAndGoesOn(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		lookUp := oncehttp.Reconciler(func(_ context.Context, w http.ResponseWriter, rec *onceward.Record) (onceward.Verdict, error) {
			assert.Equal(t, []string{"POST /payments", "charge"}, []string{rec.Label, rec.Step.Name})
			fmt.Fprint(w, `"charge"`)
			return onceward.Verdict{State: onceward.StateCompleted}, nil
		})
		orders, s := openShop(t, setup{
			Options: oncehttp.Options{Profile: oncehttp.Stripe()},
			store:   onceward.Options{Reconcilers: map[string]onceward.Reconciler{"order/charge": lookUp}},
		})
		assert.Equal(t, "true", s.send(payment.with("Charge: lost")).header.Get("Stripe-Should-Retry"))
		assert.Equal(t, 201, s.send(payment).status)
		assert.Equal(t, allSteps, orders.done())
	})
}

func TestARefusalAfterAStepFailedForGoodEndsTheOperation(t *testing.T) {
	eachInBubble(t, []string{"default", "stripe", "midaz", "matcher"}, func(t *testing.T, name string) {
		profile, err := oncehttp.ProfileByName(name)
		require.NoError(t, err)
		orders, s := openShop(t, setup{Options: oncehttp.Options{Profile: profile}})
		req := dialects[name].request("k", 1)

		// Before that refusal the handler may not have compensated, so it must run again.
		assert.Equal(t, 500, s.send(req.with("Charge: declined", "End: 500")).status)
		silent := s.send(req.with("End: silence"))
		assert.Equal(t, oncehttp.CodeUnfinished, profile.Recognize(silent.status, []byte(silent.body)))
		assert.True(t, s.recordOf("k").Unfinished)

		assert.Equal(t, 400, s.send(req.with("End: 400")).status)
		assert.Equal(t, onceward.StateFailed, s.recordOf("k").State)
		assert.Equal(t, 400, s.send(req).status)
		assert.Equal(t, "reserve", orders.done())
	})
}

func TestARefusalThatIgnoresWhatWasDoneIsNotFinal(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		orders, s := openShop(t, setup{})
		assertRefused(t, s.send(payment.with("Repeatable: yes", "Charge: lost")), 503, "unfinished")
		assertRefused(t, s.send(payment.with("Refuse: 409")), 503, "unfinished")
		assertRefused(t, s.send(payment.with("Refuse: 307")), 503, "unfinished")
		assert.Equal(t, 401, s.send(payment.with("Refuse: 401")).status)
		assert.Equal(t, true, s.send(request{line: "GET /status?key=k"}).json()["unfinished"])
		assert.Equal(t, 201, s.send(payment).status)
		assert.Equal(t, "reserve charge charge receipt", orders.done())

		invalid := post("/payments", "{}", "Idempotency-Key: other", "Refuse: 422")
		assertReplay(t, s.send(invalid), s.send(invalid))
	})
}

func TestStepsGoOnAfterAHangUp(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		orders, s := openShop(t, setup{})
		ctx, hangUp := context.WithCancel(t.Context())
		first := s.start(ctx, payment.with("End: wait"))
		<-orders.gate.entered
		hangUp()
		require.Error(t, (<-first).err)
		orders.gate.open()
		synctest.Wait()
		assert.True(t, s.send(payment).replayed())
		assert.Equal(t, allSteps, orders.done())
	})
}

func TestAHandlerThatOutlivesAnInnerTimeoutStartsNoStep(t *testing.T) {
	eachInBubble(t, []string{"End: wait", "Charge: held"}, func(t *testing.T, where string) {
		var orders *shop
		orders, s := openShop(t, setup{handler: func(w http.ResponseWriter, r *http.Request) {
			// The handler takes no notice of the time limit.
			deaf := func(w http.ResponseWriter, r *http.Request) {
				orders.ServeHTTP(w, r.WithContext(context.WithoutCancel(r.Context())))
			}
			http.TimeoutHandler(http.HandlerFunc(deaf), time.Second, "").ServeHTTP(w, r)
		}})
		assert.Equal(t, 503, s.send(payment.with(where)).status)
		if where == "Charge: held" {
			assertRefused(t, s.send(payment), 409, "outcome_unknown")
		}
		orders.gate.open()
		synctest.Wait()
		assert.Equal(t, "reserve charge", orders.done())
		assert.Equal(t, 201, s.send(payment).status)
		assert.Equal(t, allSteps, orders.done())
	})
}

func TestStepsRunForARequestWithNoKey(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		orders, s := openShop(t, setup{})
		assert.Equal(t, 201, s.send(post("/payments", "{}")).status)
		assert.Equal(t, allSteps, orders.done())
	})
}

var keepingBody = oncehttp.Options{Input: func(_ *http.Request, body []byte) []byte { return body }}

func TestAResumerFinishesAfterACrashAndTheLateRetryGetsItsResponse(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		before, s := openShop(t, setup{Options: keepingBody})
		first := s.start(t.Context(), payment.with("End: wait"))
		<-before.gate.entered
		after, restarted := openShop(t, setup{Options: keepingBody, path: s.crashed()})
		assert.Equal(t, "reserve charge", before.done())
		before.gate.open()
		<-first

		time.Sleep(10 * time.Second)
		assert.Equal(t, "receipt", after.done())
		late := restarted.send(payment)
		assert.Equal(t, []any{201, "ordered " + payment.body, "/orders/1", "", true},
			[]any{late.status, late.body, late.header.Get("Location"), late.header.Get("Set-Cookie"), late.replayed()})
		assert.Empty(t, restarted.record().Input)
		restarted.ran(0)
	})
}

func TestAResumerIsJudgedLikeAnyHandlerAndMayCommit(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		var s *site
		opened, calls := make(chan struct{}), 0
		resumer, err := oncehttp.Resumer(keepingBodyOf("order"), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			<-opened
			calls++
			switch calls {
			case 1:
				w.WriteHeader(http.StatusInternalServerError)
			case 2:
				w.WriteHeader(http.StatusNotFound) // as a router would, which knows nothing of the steps
			case 3:
				panic("a bug")
			default:
				assert.NoError(t, oncehttp.Commit(s.store, w, r, func(w http.ResponseWriter, _ *http.Request, _ *onceward.Tx) error {
					w.WriteHeader(http.StatusAccepted)
					return nil
				}))
			}
		}))
		require.NoError(t, err)
		s = serve(t, setup{
			Options: keepingBodyOf("order"), handler: new(shop).ServeHTTP, piped: true,
			store: onceward.Options{Resumers: map[string]onceward.Resumer{"order": resumer}},
		})
		close(opened)
		s.send(payment.with("End: 500"))
		time.Sleep(30 * time.Second)
		assert.Equal(t, []int{202, 5}, []int{s.send(payment).status, s.record().Attempt})
		assert.Contains(t, s.logs.String(), "answered 404")
	})
}

func keepingBodyOf(kind string) oncehttp.Options {
	opts := keepingBody
	opts.Kind, opts.InSteps = kind, true
	return opts
}

func TestAResumerDoesNotDoWhatTheClientWasRefused(t *testing.T) {
	eachInBubble(t, []string{"401", "422", "429"}, func(t *testing.T, status string) {
		orders, s := openShop(t, setup{Options: keepingBody})
		s.send(payment.with("Refuse: " + status))
		time.Sleep(10 * time.Second)
		assert.Empty(t, orders.done())
	})
}

func TestAResumerDoesNotDoWhatWasRefusedAfterARedirect(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		orders, s := openShop(t, setup{Options: keepingBody, handler: func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/pay" {
				http.Redirect(w, r, "/orders", http.StatusTemporaryRedirect)
				return
			}
			w.WriteHeader(http.StatusUnauthorized)
		}})
		s.send(post("/pay", "one book", keyK))
		for range 2 {
			assert.Equal(t, 401, s.send(post("/orders", "one book", keyK)).status)
			time.Sleep(10 * time.Second)
		}
		assert.Empty(t, orders.done())
	})
}

func TestInputIsTheDecodedBodyAndHasALimit(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{Options: keepingBodyOf("order"), keepAlive: true})
	for _, size := range []int{onceward.MaxInputBytes + 1, onceward.MaxParsedBytes + 1} {
		assertRefused(t, s.send(post("/", strings.Repeat("x", size), keyK, "Content-Type: text/plain")), 413, "request_too_large")
	}
	s.ran(0)
	s.send(post("/", gzipNamed(payment.body, ""), keyK, "Content-Encoding: gzip", "Answer: 500"))
	assert.Equal(t, payment.body, string(s.record().Input))
}

func TestOptionsForStepsThatCannotWorkAreRefused(t *testing.T) {
	t.Parallel()
	bound := keepingBodyOf("order")
	bound.BindRandomKeys = true
	for _, opts := range []oncehttp.Options{keepingBody, bound, {InSteps: true, Transactional: true}} {
		_, err := oncehttp.Resumer(opts, new(shop))
		assert.ErrorIs(t, err, onceward.ErrInvalid)
	}
}
