package storetest

import (
	"fmt"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/onceward/onceward"
)

func keptFor(key string, ttl time.Duration) onceward.Request {
	req := request(key)
	req.TTL = ttl
	return req
}

// many calls fn for n keys, from enough callers to share their commits.
func many(n int, fn func(key string)) {
	const callers = 500
	var group sync.WaitGroup
	for first := range min(n, callers) {
		group.Go(func() {
			for i := first; i < n; i += callers {
				fn(fmt.Sprintf("%05d", i))
			}
		})
	}
	group.Wait()
}

var retention = []behaviour{
	{"a settled record lasts a day, and then its key is new", func(s *suite) {
		settled := []onceward.State{onceward.StateCompleted, onceward.StateFailed, onceward.StateRetryable}
		for _, state := range settled {
			s.put(request(state.String()), state)
			rec := s.get(state.String())
			s.Equal(day, rec.ExpiresAt.Sub(rec.UpdatedAt))
		}
		s.env.Advance(day - time.Hour)
		for _, state := range settled {
			s.is(state.String(), state)
		}
		s.env.Advance(time.Hour)
		for _, state := range settled {
			s.absent(state.String())
			s.Equal(1, s.reserve(request(state.String())).Attempt())
		}
	}},

	{"running work never expires, and retention counts from its end", func(s *suite) {
		req := keptFor("k", 2*time.Hour)
		req.Timeout = day
		slow := s.begin(req)
		s.env.Advance(3 * time.Hour)
		s.refused(req, onceward.ErrInProgress)
		s.NoError(slow.end().err)
		s.env.Advance(time.Hour)
		s.True(s.do(req, returning(nil)).replayed)
		s.env.Advance(time.Hour)
		s.absent("k")
	}},

	{"the first request fixes the retention", func(s *suite) {
		s.put(keptFor("k", 10*time.Hour), onceward.StateRetryable)
		s.put(keptFor("k", time.Hour), onceward.StateCompleted)
		s.env.Advance(9 * time.Hour)
		s.replays(keptFor("k", 100*day), response)
		s.env.Advance(time.Hour)
		s.absent("k")
	}},

	{"the largest retention does not overflow", func(s *suite) {
		for _, ttl := range []time.Duration{onceward.Forever, onceward.Forever - 1} {
			req := keptFor(ttl.String(), ttl)
			req.Timeout = ttl
			s.put(req, onceward.StateCompleted)
			s.env.Advance(20 * 365 * day)
			s.replays(req, response)
		}
		s.Zero(s.get(onceward.Forever.String()).ExpiresAt)
	}},

	{"an unknown record is kept until its verdict", func(s *suite) {
		s.reserve(request("k"))
		s.env.Crash()
		s.refused(request("k"), onceward.ErrOutcomeUnknown)
		s.env.Advance(1000 * day)
		s.Zero(s.refused(request("k"), onceward.ErrOutcomeUnknown).ExpiresAt)
	}},

	{"an UnknownTTL drops it, no sooner than its retention would, and the loss is counted", func(s *suite) {
		s.start(onceward.Options{UnknownTTL: 30 * day})
		s.put(request("usual"), onceward.StateUnknown)
		s.put(keptFor("long", 40*day), onceward.StateUnknown)
		s.env.Advance(29 * day)
		s.Len(s.list(onceward.Filter{}), 2)
		s.env.Advance(day)
		s.Equal([]string{"long"}, s.list(onceward.Filter{}))
		s.env.Advance(10 * day)
		s.EqualValues(2, s.stats().UnknownDropped)
	}},

	{"after the retention a derived key runs once more, and its unknown record stays listed", func(s *suite) {
		req := request("k")
		req.DerivedKey = true
		first := s.put(req, onceward.StateUnknown)
		s.env.Advance(day - time.Hour)
		s.refused(req, onceward.ErrOutcomeUnknown)
		s.env.Advance(time.Hour)
		s.Equal(1, s.winners(req))
		s.NotEqual(first.OperationID(), s.get("k").OperationID)

		unknown := s.list(onceward.Filter{State: onceward.StateUnknown})
		s.Len(unknown, 1)
		s.Equal(first.OperationID(), s.get(unknown[0]).OperationID)
		s.NoError(s.resolve(unknown[0], onceward.StateCompleted))
		s.Zero(s.stats().UnknownDropped)
	}},

	{"an unknown record lasts as long as its reference would", func(s *suite) {
		req := request("k")
		req.ReferenceTTL, req.UnknownTTL = 90*day, day
		s.put(req, onceward.StateUnknown)
		s.env.Advance(89 * day)
		s.refused(req, onceward.ErrOutcomeUnknown)
		s.env.Advance(day)
		s.absent("k")
	}},

	{"a reference outlives the response", func(s *suite) {
		req := keptFor("k", time.Hour)
		req.ReferenceTTL, req.Notes = 10*day, map[string]string{"order": "1"}
		s.put(req, onceward.StateCompleted)
		s.env.Advance(9 * day)

		rec := s.refused(req, onceward.ErrResponseGone)
		s.Equal(reference, rec.Response)
		s.Equal(req.Notes, rec.Notes)
		other := req
		other.Fingerprint = onceward.FingerprintBytes(nil)
		s.refused(other, onceward.ErrMismatch)

		s.env.Advance(day)
		s.absent("k")
	}},

	{"the sweeper removes what has expired, and nothing else", func(s *suite) {
		expiring := ifShort(300, 1000) // a batch has 256 rows
		s.store()
		many(expiring, func(key string) { assert.NoError(s.t, s.do(keptFor(key, time.Hour), returning(nil)).err) })
		s.put(request("kept"), onceward.StateCompleted)
		slow := s.begin(keptFor("running", time.Hour))
		s.env.Advance(2 * time.Hour)

		stats := s.stats()
		s.EqualValues(expiring, stats.Swept)
		s.Equal([]int64{1, 1, 0}, []int64{stats.Completed, stats.Running, stats.SweepBacklog})
		s.NoError(slow.end().err)
	}},

	{"64 callers have one winner as their key expires", func(s *suite) {
		req := keptFor("k", time.Millisecond)
		s.put(req, onceward.StateCompleted)
		var sweep sync.WaitGroup
		sweep.Go(func() { s.env.Advance(time.Second) })
		s.Eventually(func() bool { return len(s.list(onceward.Filter{})) == 0 }, patience, 50*time.Microsecond)
		s.Equal(1, s.winners(req))
		sweep.Wait()
		s.is("k", onceward.StateRunning)
	}},
}
