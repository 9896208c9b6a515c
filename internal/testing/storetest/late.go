package storetest

import (
	"context"
	"time"

	"github.com/onceward/onceward"
)

var lateRetries = []behaviour{
	{"a retry that says its age is replayed while there is a record, and refused afterwards", func(s *suite) {
		req := request("k")
		s.put(req, onceward.StateCompleted)
		req.Age = 30 * day
		s.replays(req, response)
		s.env.Advance(2 * day)
		_, err := s.ask(req)
		s.ErrorIs(err, onceward.ErrTooOld)
		s.Equal(onceward.DeadLetter, onceward.Triage(err))
		s.absent("k")
		s.EqualValues(1, s.stats().TooOldRefusals)

		req.Age = day - time.Second // it may have been on its way for longer than that
		s.refused(req, onceward.ErrTooOld)
		req.Age, req.FirstSent = 23*time.Hour, time.Now().Add(-400*day)
		s.reserve(req)
	}},

	{"a request is too old by the time that it was first sent", func(s *suite) {
		req := request("k")
		for _, sent := range []time.Time{time.Now().Add(-25 * time.Hour), time.Unix(0, 0), time.Date(1, 1, 2, 0, 0, 0, 0, time.UTC)} {
			req.FirstSent = sent
			s.refused(req, onceward.ErrTooOld)
		}
		req.FirstSent = time.Now().Add(2 * day)
		s.refused(req, onceward.ErrInvalid)
		req.FirstSent, req.ReferenceTTL = time.Now().Add(-25*time.Hour), 2*day
		s.reserve(req)
	}},

	{"a sender whose clock is ahead finds its record until it is too old", func(s *suite) {
		req := request("k")
		req.FirstSent = time.Now().Add(3 * time.Hour)
		s.put(req, onceward.StateCompleted)
		s.env.Advance(26 * time.Hour)
		s.refused(req, onceward.ErrResponseGone)
		s.env.Advance(2 * time.Hour)
		s.absent("k")
	}},
}

var history = []behaviour{
	{"a first attempt that is final leaves no history or label", func(s *suite) {
		req := request("k")
		req.Label = "POST /orders"
		c := s.reserve(req)
		s.Equal(req.Label, s.get("k").Label)
		s.NoError(c.Complete(s.ctx, response))
		s.Empty(s.get("k").History)
		s.Empty(s.get("k").Label)
	}},

	{"the history has each attempt and verdict, and is bounded", func(s *suite) {
		s.put(request("k"), onceward.StateUnknown)
		s.NoError(s.resolve("k", onceward.StateRetryable))
		s.put(request("k"), onceward.StateRetryable)
		entries := s.get("k").History
		s.Len(entries, 3)
		s.False(entries[0].StartedAt.IsZero())
		for i := range entries {
			s.WithinDuration(time.Now(), entries[i].At, time.Hour)
			entries[i].At, entries[i].StartedAt = time.Time{}, time.Time{}
		}
		s.Equal([]onceward.HistoryEntry{
			{Attempt: 1, State: onceward.StateUnknown, Cause: "boom"},
			{Attempt: 1, State: onceward.StateRetryable, Cause: "asked the bank", By: "operator"},
			{Attempt: 2, State: onceward.StateRetryable, Cause: "boom"},
		}, entries)

		for range 20 {
			s.put(request("k"), onceward.StateRetryable)
		}
		s.NoError(s.do(request("k"), func(context.Context, *onceward.Claim) error { return nil }).err)
		entries = s.get("k").History
		s.Len(entries, 16)
		s.Equal([]int{1, 9, 23}, []int{entries[0].Attempt, entries[1].Attempt, entries[15].Attempt})
		s.Equal(onceward.StateCompleted, entries[15].State)
	}},
}
