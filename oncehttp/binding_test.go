package oncehttp_test

import (
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

const randomKey = "8e03978e-40d5-43e8-bc93-6894a57f9324"

var bound = oncehttp.Options{BindRandomKeys: true, TTL: time.Hour}

func paymentBy(token, key string) request {
	return post("/payments", `{"amount":10}`, "Account: "+token, "Idempotency-Key: "+key)
}

func assertBoundElsewhere(t *testing.T, got reply) {
	t.Helper()
	assertRefused(t, got, 422, "request_mismatch")
	assert.Contains(t, got.body, "another credential")
}

func TestARandomKeyFromAnotherCredentialGetsNeitherARunNorTheBody(t *testing.T) {
	t.Parallel()
	g := newGate(t)
	s := serve(t, setup{Options: bound, handler: g.handler})
	held := s.hold(g, paymentBy("old", randomKey))
	assertBoundElsewhere(t, s.send(paymentBy("new", randomKey)))
	g.open()
	first := <-held
	assertBoundElsewhere(t, s.send(paymentBy("new", randomKey)))
	assertReplay(t, first, s.send(paymentBy("old", randomKey)))
	s.ran(1)
	for token, want := range map[string]int{"old": 200, "new": 404} {
		assert.Equal(t, want, s.send(request{line: "GET /status?key=" + randomKey}.with("Account: "+token)).status)
	}
	assert.Len(t, s.records(), 2, "the request's, and its binding")

	other := paymentBy("new", randomKey)
	other.body = `{"amount":11}`
	for _, req := range []request{other, paymentBy("old", "close-month-2026-12"), paymentBy("new", "close-month-2026-12")} {
		assert.Equal(t, 201, s.send(req).status)
	}
	s.ran(4)
}

func TestOfCredentialsThatArriveAtOnceOneRuns(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{Options: bound})
	for round := range 10 {
		var replies []<-chan reply
		for token := range 6 {
			replies = append(replies, s.start(t.Context(), paymentBy(fmt.Sprint(token), fmt.Sprint(randomKey, round))))
		}
		statuses := map[int]int{}
		for _, got := range replies {
			statuses[(<-got).status]++
		}
		assert.Equal(t, map[int]int{201: 1, 422: 5}, statuses)
	}
	s.ran(10)
}

func TestABindingEndsWithItsRecord(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{Options: bound})
	assert.Equal(t, 401, s.send(paymentBy("expired", randomKey).with("Answer: 401")).status)
	assert.Empty(t, s.records())

	assert.Equal(t, 429, s.send(paymentBy("second", randomKey).with("Answer: 429")).status)
	assertBoundElsewhere(t, s.send(paymentBy("third", randomKey)))
	assert.Equal(t, 201, s.send(paymentBy("second", randomKey)).status)

	purged, err := s.store.Purge(t.Context(), onceward.Filter{Scope: "second"})
	require.NoError(t, err)
	assert.Equal(t, 1, purged.Deleted)
	assert.Equal(t, 201, s.send(paymentBy("third", randomKey)).status)
	assertBoundElsewhere(t, s.send(paymentBy("second", randomKey)))
	assert.Len(t, s.records(), 2)
}

func TestABindingOutlastsTheRetentionOnlyIfTheOutcomeIsUnknown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, opts := newGate(t), bound
		opts.TTL = time.Minute
		s := serve(t, setup{Options: opts, handler: g.handler, piped: true})
		s.send(paymentBy("old", randomKey+"completed"))
		s.send(paymentBy("old", randomKey+"failed").with("Answer: 500"))
		held := s.hold(g, paymentBy("old", randomKey+"crashed"))
		restarted := serve(t, setup{Options: opts, path: s.crashed(), piped: true})
		g.open()
		<-held

		time.Sleep(2 * time.Minute)
		assert.Len(t, restarted.records(), 4, "two unknown records, and their bindings")
		assertBoundElsewhere(t, restarted.send(paymentBy("new", randomKey+"failed")))
		assertBoundElsewhere(t, restarted.send(paymentBy("new", randomKey+"crashed")))
		assert.Equal(t, 201, restarted.send(paymentBy("new", randomKey+"completed")).status)
		stats, err := restarted.store.Stats(t.Context())
		require.NoError(t, err)
		assert.EqualValues(t, 2, stats.Unknown, "a binding never awaits a verdict")
	})
}

func TestABindingKeepsConnectedAccountsApart(t *testing.T) {
	t.Parallel()
	opts := bound
	opts.Profile = oncehttp.Stripe()
	s := serve(t, setup{Options: opts})
	for _, account := range []string{"a", "b"} {
		assert.Equal(t, 201, s.send(paymentBy("old", randomKey).with("Stripe-Account: "+account)).status)
	}
	assert.Equal(t, http.StatusBadRequest, s.send(paymentBy("new", randomKey).with("Stripe-Account: a")).status)
	s.ran(2)
}

func TestARequestThatIsGuardedTwiceRunsOnce(t *testing.T) {
	t.Parallel()
	opts := bound
	opts.Scope = oncehttp.SharedScope
	var inner http.Handler
	s := serve(t, setup{Options: opts, handler: func(w http.ResponseWriter, r *http.Request) { inner.ServeHTTP(w, r) }})
	guard, err := oncehttp.Middleware(s.store, opts)
	require.NoError(t, err)
	inner = guard(http.HandlerFunc(echoStatus))
	req := post("/", "", "Idempotency-Key: "+randomKey)
	first := s.sendChunked(req)
	assert.Equal(t, 201, first.status)
	assertReplay(t, first, s.sendChunked(req))
}

func TestABindingThatWasKeptIsSweptOnceItsRecordIsGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serve(t, setup{Options: bound, piped: true})
		for _, token := range []string{"resolved", "unknown"} {
			s.send(paymentBy(token, randomKey+token).with("Answer: 500"))
		}
		synctest.Wait()
		_, err := s.store.Purge(t.Context(), onceward.Filter{Scope: "resolved"})
		require.NoError(t, err)
		require.Len(t, s.records(), 3)

		time.Sleep(time.Hour)
		s.send(paymentBy("expired", randomKey).with("Answer: 401"))
		synctest.Wait()
		assert.Len(t, s.records(), 2, "the unknown record, and its binding")
		assertBoundElsewhere(t, s.send(paymentBy("new", randomKey+"unknown")))
	})
}
