package oncehttp_test

import (
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func TestRequestThatFollowsRedirectsRunsOnceFromWhereverItIsRetried(t *testing.T) {
	t.Parallel()
	var paid, redirected atomic.Int32
	mux := http.NewServeMux()
	mux.HandleFunc("POST /old", func(w http.ResponseWriter, r *http.Request) {
		redirected.Add(1)
		http.Redirect(w, r, "http://"+r.Host+"/payments?v=2", http.StatusPermanentRedirect)
	})
	mux.HandleFunc("POST /payments/", func(w http.ResponseWriter, r *http.Request) {
		paid.Add(1)
		echoStatus(w, r)
	})
	s := serve(t, setup{handler: mux.ServeHTTP})
	s.client.CheckRedirect = nil

	first := s.send(post("/old", "10", keyK))
	assert.Equal(t, 201, first.status)
	for _, target := range []string{"/old", "/payments?v=2", "/payments/?v=2"} {
		assertReplay(t, first, s.send(post(target, "10", keyK)))
		assertRefused(t, s.send(post(target, "999", keyK)), 422, "request_mismatch")
	}
	assert.Equal(t, []int32{1, 1}, []int32{paid.Load(), redirected.Load()})
	assert.Equal(t, 201, s.record().Response.Status)
}

func TestOnlyTheRedirectsOwnTargetTakesOverItsKey(t *testing.T) {
	t.Parallel()
	for i, c := range []struct {
		status           int
		location, target string
		runs             bool
	}{
		{307, "/b", "/b", true},
		{308, "/%62?y=2&x=1", "/b?x=1&y=2", true},
		{301, "/a/", "/a/", true},
		{307, "a/", "/a/", true},
		{307, "https://127.0.0.1/a", "/a", true}, // only the scheme changes
		{307, "/b", "/a", false},                 // a retry: the handler may have worked
		{307, "/b", "/c", false},
		{307, "/b?x=1", "/b", false},
		{307, "https://elsewhere.example/a", "/a", false},
		{301, "/a", "/a", false},
		{302, "/b", "/b", false},
		{303, "/b", "/b", false},
		{201, "/b", "/b", false},
	} {
		s := serve(t, setup{})
		s.send(post("/a", "", keyK, "Answer: "+strconv.Itoa(c.status), "Answer-Location: "+c.location))
		assert.Equal(t, c.runs, s.reaches(post(c.target, "", keyK)), i)
		assert.False(t, s.reaches(post(c.target, "", keyK)), i)
		assert.False(t, s.reaches(post("/a", "", keyK)), i)
	}
}

func TestDuplicatesThatFollowOneRedirectRunOnce(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{})
	s.send(post("/a", "", keyK, "Answer: 307", "Answer-Location: /b"))
	var clients sync.WaitGroup
	for range 16 {
		clients.Go(func() { assert.Contains(t, []int{201, 409}, s.try(post("/b", "", keyK)).status) })
	}
	clients.Wait()
	s.ran(2)
}

func TestRedirectToAnotherHostLeadsOnlyItsOwnRequestThere(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{})
	sendTo := func(host string, r request) reply {
		req := s.build(t.Context(), r)
		req.Host = host
		return s.do(req)
	}
	const location = "https://www.north.example/payments"
	sendTo("north.example", payment.with("Answer: 308", "Answer-Location: "+location))
	assertRefused(t, sendTo("south.example", payment), 422, "request_mismatch")
	first := sendTo("www.north.example", payment)
	assert.Equal(t, 201, first.status)

	assert.Equal(t, location, sendTo("north.example", payment).header.Get("Location"))
	assertReplay(t, first, sendTo("www.north.example", payment))
	assertRefused(t, sendTo("south.example", payment), 422, "request_mismatch")

	sendTo("north.example", post("/a", "", "Idempotency-Key: slash", "Answer: 307", "Answer-Location: /a/"))
	assertRefused(t, sendTo("south.example", post("/a/", "", "Idempotency-Key: slash")), 422, "request_mismatch")
	s.ran(3)
}

func TestARefusalAfterARedirectDoesNotLetItsHandlerRunAgain(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{})
	pay, receipt := post("/pay", "", keyK, "Answer: 307", "Answer-Location: /receipt"), post("/receipt", "", keyK)
	s.send(pay)
	assert.Equal(t, 401, s.send(receipt.with("Answer: 401")).status)
	assert.Empty(t, s.record().Response.Body, "a released record keeps no response")
	assert.Equal(t, "/receipt", s.send(pay).header.Get("Location"))
	s.ran(2)
	assert.Equal(t, 201, s.send(receipt).status)
}

func TestARedirectThatAVerdictGaveLetsNoRequestRun(t *testing.T) {
	t.Parallel()
	for _, location := range []string{"/pay", "/receipt"} {
		s := serve(t, setup{})
		s.send(post("/pay", "", keyK, "Answer: 504"))
		redirect := onceward.Response{Status: 307, Header: http.Header{"Location": {location}}}
		for _, amend := range []bool{false, true} {
			verdict := onceward.Verdict{State: onceward.StateCompleted, Reason: "it was paid", Response: redirect}
			_, err := s.store.Resolve(t.Context(), onceward.Resolution{Scope: "acme", Key: "k", Verdict: verdict, Amend: amend})
			require.NoError(t, err)
			require.False(t, s.reaches(post(location, "", keyK)), location)
		}
	}
}
