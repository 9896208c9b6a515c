package storetest

import (
	"context"
	"errors"
	"time"

	"github.com/onceward/onceward"
)

var recovery = []behaviour{
	{"a crash leaves running work unknown, and the rest as it was", func(s *suite) {
		before := map[onceward.State]*onceward.Record{}
		for _, state := range states {
			s.put(request(state.String()), state)
			before[state] = s.get(state.String())
		}
		s.env.Crash()

		rec := s.refused(request("running"), onceward.ErrOutcomeUnknown)
		s.Equal(before[onceward.StateRunning].OperationID, rec.OperationID)
		s.NotEmpty(rec.Error)
		s.ElementsMatch([]string{"running", "unknown"}, s.list(onceward.Filter{State: onceward.StateUnknown}))
		for _, state := range states[1:] {
			s.Equal(before[state].Revision, s.get(state.String()).Revision)
		}
	}},

	{"no passing of time frees a key after a crash", func(s *suite) {
		s.reserve(keptFor("k", time.Hour))
		s.env.Crash()
		s.env.Advance(29 * day)
		s.env.Crash()
		s.refused(request("k"), onceward.ErrOutcomeUnknown)
	}},

	{"a crash is retryable before the point of no return, and unknown after it", func(s *suite) {
		before, after := request("before"), request("after")
		before.MarksNoReturn, after.MarksNoReturn = true, true
		s.reserve(before)
		s.NoError(s.reserve(after).MarkNoReturn(s.ctx))
		s.env.Crash()
		s.Equal(2, s.reserve(before).Attempt())
		s.refused(after, onceward.ErrOutcomeUnknown)
	}},

	{"a lease that has ended cannot pass the point of no return", func(s *suite) {
		req := request("k")
		req.MarksNoReturn = true
		late := s.lapsed(req)
		s.is("k", onceward.StateRetryable)
		s.ErrorIs(late.MarkNoReturn(s.ctx), onceward.ErrClaimLost)
	}},

	{"work that was given up on cannot pass the point of no return", func(s *suite) {
		req := request("k")
		req.MarksNoReturn = true
		var straggler *onceward.Claim // as a handler under http.TimeoutHandler is
		s.do(req, func(_ context.Context, c *onceward.Claim) error {
			straggler = c
			return errBoom
		})
		s.ErrorIs(straggler.MarkNoReturn(s.ctx), onceward.ErrClaimLost)
		s.is("k", onceward.StateRetryable)
	}},

	{"each attempt declares its point of no return for itself", func(s *suite) {
		declaring := request("k")
		declaring.MarksNoReturn = true
		s.NoError(s.reserve(declaring).Release(s.ctx, errBoom))
		s.reserve(request("k"))
		s.env.Crash()
		s.refused(declaring, onceward.ErrOutcomeUnknown)
	}},

	{"revisions are not used again after a crash", func(s *suite) {
		claim := s.reserve(request("k"))
		first := s.get("k").Revision
		s.NoError(claim.Discard(s.ctx))
		s.env.Crash()
		s.reserve(request("k"))
		s.Greater(s.get("k").Revision, first)
	}},
}

var stopping = []behaviour{
	{"Shutdown refuses new work, serves replays, and waits for what runs", func(s *suite) {
		s.put(request("done"), onceward.StateCompleted)
		store, slow := s.store(), s.begin(request("slow"))
		s.NoError(store.Health(s.ctx))

		impatient, cancel := context.WithTimeout(s.ctx, time.Millisecond)
		defer cancel()
		s.ErrorIs(store.Shutdown(impatient), context.DeadlineExceeded)
		s.ErrorIs(store.Health(s.ctx), onceward.ErrClosed)
		s.refused(request("new"), onceward.ErrUnavailable)
		s.replays(request("done"), response)
		s.NoError(slow.ctx.Err())

		s.Equal(result{value: "paid"}, slow.end())
		s.NoError(store.Shutdown(s.ctx))
		_, _, err := store.Reserve(s.ctx, request("done"))
		s.ErrorIs(err, onceward.ErrClosed)
		s.env.Crash()
		s.is("slow", onceward.StateCompleted)
	}},

	{"Close cancels work, which can still record its outcome", func(s *suite) {
		store, slow := s.store(), s.begin(request("k"))
		s.NoError(store.Close())
		<-slow.ctx.Done()
		s.ErrorIs(context.Cause(slow.ctx), onceward.ErrClosed)
		s.Equal(result{value: "paid"}, slow.end())
		s.NoError(errors.Join(store.Shutdown(s.ctx), store.Close()))
		s.env.Crash()
		s.is("k", onceward.StateCompleted)
	}},

	{"a claim taken by hand becomes unknown at Close", func(s *suite) {
		claim := s.reserve(request("k"))
		s.NoError(s.store().Close())
		s.ErrorIs(claim.Complete(s.ctx, response), onceward.ErrNotRecorded)
		s.env.Crash()
		s.is("k", onceward.StateUnknown)
	}},
}
