package storetest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/onceward/onceward"
)

// winners sends one request from 64 callers at once, and counts the claims.
func (s *suite) winners(req onceward.Request) int {
	var (
		won     atomic.Int64
		callers sync.WaitGroup
	)
	store, start := s.store(), make(chan struct{})
	for range 64 {
		callers.Go(func() {
			<-start
			if claim, _, err := store.Reserve(s.ctx, req); claim != nil {
				won.Add(1)
			} else {
				assert.ErrorIs(s.t, err, onceward.ErrInProgress)
			}
		})
	}
	close(start)
	callers.Wait()
	return int(won.Load())
}

var requests = []behaviour{
	{"each state answers a retry in its own way", func(s *suite) {
		for _, state := range states {
			s.put(request(state.String()), state)
			s.is(state.String(), state)
		}
		s.refused(request("running"), onceward.ErrInProgress)
		s.replays(request("completed"), response)
		s.refused(request("unknown"), onceward.ErrOutcomeUnknown)
		_, err := s.ask(request("failed"))
		s.Equal(&onceward.FailedError{Message: "boom", Response: onceward.Response{Status: 402}}, err)
		s.Equal(2, s.reserve(request("retryable")).Attempt())
	}},

	{"a replay is the first response, byte for byte", func(s *suite) {
		want := onceward.Response{
			Status:  200,
			Header:  map[string][]string{"Link": {`</a>; title="a, b"`, `</b>; title="c, d"`}, "X-Bytes": {"\xff\x00", ""}},
			Trailer: map[string][]string{"Digest": {"abc"}},
		}
		for b := range 256 {
			want.Body = append(want.Body, byte(b))
		}
		s.NoError(s.reserve(request("k")).Complete(s.ctx, want))
		s.replays(request("k"), want)
		s.env.Crash()
		s.replays(request("k"), want)
	}},

	{"changing a response or a replay does not change the record", func(s *suite) {
		given := onceward.Response{Status: 201, Header: map[string][]string{"Location": {"/orders/1"}}, Body: []byte("made")}
		s.NoError(s.reserve(request("k")).Complete(s.ctx, given))
		for _, r := range []onceward.Response{given, s.get("k").Response} {
			r.Body[0], r.Header["Location"][0] = 'X', "elsewhere"
		}
		s.replays(request("k"), response)
	}},

	{"scopes and keys are opaque, and never run together", func(s *suite) {
		ids := [][2]string{
			{"a:b", "k"}, {"a", "b:k"}, {"a\x00b", "k"}, {"a", "b\x00k"}, {"a", "k"}, {"A", "k"}, {"a", "k "}, {"a", "k\x00"},
			{"\xff", "\xfe"}, {"\xfe", "\xff"}, {"\x00", "\x00"}, {"a", "'; DROP TABLE records; --"},
			{strings.Repeat("s", onceward.MaxScopeBytes), strings.Repeat("k", onceward.MaxKeyBytes)},
		}
		of := func(i int) (onceward.Request, onceward.Response) {
			req := request(ids[i][1])
			req.Scope = ids[i][0]
			return req, onceward.Response{Status: 200 + i}
		}
		for i := range ids {
			req, resp := of(i)
			s.NoError(s.reserve(req).Complete(s.ctx, resp))
		}
		for i := range ids {
			s.replays(of(i))
		}
	}},

	{"another fingerprint or kind is a mismatch in every state, and changes nothing", func(s *suite) {
		for _, state := range states {
			req := request(state.String())
			req.Kind = "charge"
			s.put(req, state)
			before := s.get(req.Key)

			other, refund := req, req
			other.Fingerprint, refund.Kind = onceward.FingerprintBytes([]byte("pay 11")), "refund"
			s.Nil(s.refused(other, onceward.ErrMismatch), "another request's record is not shown")
			_, err := s.ask(refund)
			s.Equal(&onceward.MismatchError{Part: "kind"}, err)
			s.Equal(before.Revision, s.get(req.Key).Revision)
		}
		s.EqualValues(2*len(states), s.stats().Mismatches)
	}},

	{"a request can have mismatches ignored in every state", func(s *suite) {
		other := func(key string) onceward.Request {
			return onceward.Request{Scope: scope, Key: key, Kind: "other", Fingerprint: onceward.NoFingerprint, IgnoreMismatch: true}
		}
		for _, state := range states {
			s.put(request(state.String()), state)
		}
		s.refused(other("running"), onceward.ErrInProgress)
		s.replays(other("completed"), response)
		s.refused(other("unknown"), onceward.ErrOutcomeUnknown)
		_, err := s.ask(other("failed"))
		s.ErrorAs(err, new(*onceward.FailedError))
		s.Equal(2, s.reserve(other("retryable")).Attempt())
	}},

	{"another destination is a mismatch in every state, and none matches any", func(s *suite) {
		to := func(key, destination string) onceward.Request {
			req := request(key)
			req.Destination, req.IgnoreMismatch = destination, true
			return req
		}
		for _, state := range states {
			s.put(to(state.String(), "north "+state.String()), state)
			_, err := s.ask(to(state.String(), "south"))
			s.Equal(&onceward.MismatchError{Part: "destination"}, err)
		}
		s.replays(to("completed", "north completed"), response)
		s.replays(to("completed", ""), response)
		s.put(to("nowhere", ""), onceward.StateCompleted)
		s.replays(to("nowhere", "south"), response)
	}},

	{"a bad request is refused by name, and writes nothing", func(s *suite) {
		tooMany := map[string]string{}
		for i := range 65 {
			tooMany[fmt.Sprint(i)] = ""
		}
		for cause, spoil := range map[string]func(*onceward.Request){
			"Scope is empty":           func(r *onceward.Request) { r.Scope = "" },
			"Key is empty":             func(r *onceward.Request) { r.Key = "" },
			"Scope has 1025":           func(r *onceward.Request) { r.Scope = strings.Repeat("s", 1025) },
			"Key has 1025":             func(r *onceward.Request) { r.Key = strings.Repeat("k", 1025) },
			"Kind has 256":             func(r *onceward.Request) { r.Kind = strings.Repeat("k", 256) },
			"OperationID has 256":      func(r *onceward.Request) { r.OperationID = strings.Repeat("o", 256) },
			"Fingerprint is not set":   func(r *onceward.Request) { r.Fingerprint = onceward.Fingerprint{} },
			": TTL is negative":        func(r *onceward.Request) { r.TTL = -1 },
			"ReferenceTTL is negative": func(r *onceward.Request) { r.ReferenceTTL = -1 },
			"UnknownTTL is negative":   func(r *onceward.Request) { r.UnknownTTL = -1 },
			"Timeout is negative":      func(r *onceward.Request) { r.Timeout = -1 },
			"Wait is negative":         func(r *onceward.Request) { r.Wait = -1 },
			"65 notes":                 func(r *onceward.Request) { r.Notes = tooMany },
			"value has 4097":           func(r *onceward.Request) { r.Notes = map[string]string{"n": strings.Repeat("v", 4097)} },
		} {
			req := request("k")
			spoil(&req)
			_, err := s.ask(req)
			s.ErrorIs(err, onceward.ErrInvalid)
			s.ErrorContains(err, cause)
			s.Equal(onceward.DeadLetter, onceward.Triage(err))
		}
		s.Empty(s.list(onceward.Filter{}))
	}},

	{"64 callers on one key have one winner", func(s *suite) {
		s.Equal(1, s.winners(request("new")))

		s.put(request("released"), onceward.StateRetryable)
		s.Equal(1, s.winners(request("released")))
	}},

	{"a cancelled Reserve returns a claim or leaves no reservation", func(s *suite) {
		store := s.store()
		var callers sync.WaitGroup
		for i := range 100 {
			callers.Go(func() {
				key := fmt.Sprint(i)
				ctx, cancel := context.WithTimeout(s.ctx, time.Duration(i*i)*time.Microsecond)
				defer cancel()
				claim, _, err := store.Reserve(ctx, request(key))
				_, found := store.Get(s.ctx, scope, key)
				if claim == nil {
					assert.ErrorIs(s.t, err, context.DeadlineExceeded)
					assert.ErrorIs(s.t, found, onceward.ErrNotFound)
				} else {
					assert.NoError(s.t, errors.Join(err, found))
				}
			})
		}
		callers.Wait()
	}},

	{"duplicates that wait get the outcome", func(s *suite) {
		req := request("k")
		req.Wait = patience
		first := s.begin(req)
		results := make(chan result)
		for range 20 {
			go func() { results <- s.do(req, returning(nil)) }()
		}
		s.refused(request("k"), onceward.ErrInProgress)
		s.Equal(result{value: "paid"}, first.end())
		for range 20 {
			s.Equal(result{value: "paid", replayed: true}, <-results)
		}
		s.EqualValues(1, s.runs.Load())
	}},

	{"of the duplicates that wait for work that is released, one runs", func(s *suite) {
		req := request("k")
		req.Wait = patience
		claim := s.reserve(req)
		results := make(chan result)
		for range 20 {
			go func() { results <- s.do(req, returning(nil)) }()
		}
		s.NoError(claim.Release(s.ctx, nil))
		for range 20 {
			s.NoError((<-results).err)
		}
		s.EqualValues(1, s.runs.Load())
	}},

	{"a wait ends at its limit, or with its context", func(s *suite) {
		req := request("k")
		s.reserve(req)
		req.Wait = time.Millisecond
		s.refused(req, onceward.ErrInProgress)

		req.Wait = day
		ctx, cancel := context.WithTimeout(s.ctx, 20*time.Millisecond)
		defer cancel()
		_, _, err := s.store().Reserve(ctx, req)
		s.ErrorIs(err, context.DeadlineExceeded)
		s.Equal(onceward.Redeliver, onceward.Triage(err))
	}},

	{"attempts past MaxRunning are refused, and replays are not", func(s *suite) {
		s.start(onceward.Options{MaxRunning: 2})
		s.put(request("done"), onceward.StateCompleted)
		a := s.reserve(request("a"))
		s.reserve(request("b"))
		s.refused(request("c"), onceward.ErrBusy)
		s.absent("c")
		s.replays(request("done"), response)
		s.NoError(a.Complete(s.ctx, response))
		s.reserve(request("c"))
	}},

	{"a response over the limit leaves a reference, and one at the limit is whole", func(s *suite) {
		s.start(onceward.Options{MaxResponseBytes: 1 << 20})
		large := response
		large.Body = bytes.Repeat([]byte("x"), 1<<20)
		s.NoError(s.reserve(request("fits")).Complete(s.ctx, large))
		s.replays(request("fits"), large)

		large.Body = append(large.Body, 'x')
		s.NoError(s.reserve(request("over")).Complete(s.ctx, large))
		s.Equal(reference, s.refused(request("over"), onceward.ErrResponseGone).Response)
	}},
}

// reference is what is left of response.
var reference = onceward.Response{Status: response.Status, Header: response.Header}
