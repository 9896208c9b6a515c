package storetest

import (
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/onceward/onceward"
)

// list returns the keys that match.
func (s *suite) list(f onceward.Filter) (keys []string) {
	s.t.Helper()
	for rec, err := range s.store().List(s.ctx, f) {
		s.NoError(err)
		keys = append(keys, rec.Key)
	}
	return keys
}

var operators = []behaviour{
	{"a dry run makes every check and writes nothing", func(s *suite) {
		s.put(request("k"), onceward.StateUnknown)
		s.put(request("done"), onceward.StateCompleted)
		dry := onceward.Resolution{Scope: scope, Key: "k", Verdict: happened, DryRun: true}
		rec, err := s.store().Resolve(s.ctx, dry)
		s.NoError(err)
		s.Equal(onceward.StateCompleted, rec.State)
		s.is("k", onceward.StateUnknown)
		dry.Key = "done"
		_, err = s.store().Resolve(s.ctx, dry)
		s.ErrorIs(err, onceward.ErrChanged)
	}},

	{"a verdict's body must be one that Do can decode", func(s *suite) {
		s.ErrorIs(s.do(request("k"), returning(errBoom)).err, onceward.ErrOutcomeUnknown)
		give := func(body string) error {
			verdict := onceward.Verdict{State: onceward.StateCompleted, Reason: "asked", Response: onceward.Response{Body: []byte(body)}}
			_, err := s.store().Resolve(s.ctx, onceward.Resolution{Scope: scope, Key: "k", Verdict: verdict})
			return err
		}
		for _, body := range []string{`@resp.json`, `paid`, `17`, `{"id":"paid"}`} {
			s.ErrorIs(give(body), onceward.ErrInvalid, body)
		}
		bad := onceward.Verdict{State: onceward.StateCompleted, Reason: "asked", Response: onceward.Response{Body: []byte("paid")}}
		_, err := s.store().Resolve(s.ctx, onceward.Resolution{Scope: scope, Key: "k", Verdict: bad, By: "reconciler"})
		s.ErrorIs(err, onceward.ErrInvalid, "the check does not depend on who gives the verdict")
		s.NoError(give(`"paid"`))
		s.Equal(result{value: "paid", replayed: true}, s.do(request("k"), returning(nil)))
	}},

	{"the way in which records are found cannot change while they are live", func(s *suite) {
		declare := func(kind, description string, replace bool) error {
			return s.store().DeclareKeying(s.ctx, onceward.Keying{Kind: kind, Description: description, Replace: replace})
		}
		s.NoError(declare(kind, "by token", false))
		s.NoError(declare(kind, "by account", false), "there are no records yet")
		s.put(request("k"), onceward.StateCompleted)
		s.env.Crash()
		s.NoError(declare(kind, "by account", false))
		s.ErrorIs(declare(kind, "by token", false), onceward.ErrKeyingChanged)
		s.NoError(declare("refund", "by token", false), "another kind has its own")
		s.NoError(declare(kind, "by token", true))
		s.ErrorIs(declare(kind, "by account", false), onceward.ErrKeyingChanged)
		s.env.Advance(day)
		s.NoError(declare(kind, "by account", false))
	}},

	{"an operator's verdict applies at once, and stays on the record", func(s *suite) {
		for _, state := range []onceward.State{onceward.StateCompleted, onceward.StateFailed, onceward.StateRetryable} {
			s.put(request(state.String()), onceward.StateUnknown)
			s.NoError(s.resolve(state.String(), state))
			rec := s.get(state.String())
			s.Equal(state, rec.State)
			s.Equal([]string{"operator", "asked the bank"}, []string{rec.ResolvedBy, rec.Reason})
			s.NotZero(rec.ResolvedAt)
		}
		s.replays(request("completed"), response)
		stats := s.stats()
		s.Equal([]uint64{1, 1, 1}, []uint64{stats.CompletedVerdicts, stats.FailedVerdicts, stats.RetryableVerdicts})
	}},

	{"only an unknown record, at the revision named, takes a verdict", func(s *suite) {
		for _, state := range states {
			s.put(request(state.String()), state)
		}
		s.ErrorIs(s.resolve("none", onceward.StateRetryable), onceward.ErrNotFound)
		s.ErrorIs(s.resolve("running", onceward.StateRetryable), onceward.ErrInProgress)
		s.ErrorIs(s.resolve("completed", onceward.StateRetryable), onceward.ErrChanged)
		s.ErrorIs(s.resolve("unknown", onceward.StateRunning), onceward.ErrInvalid)

		r := onceward.Resolution{Scope: scope, Key: "unknown", Revision: s.get("running").Revision, Verdict: happened}
		_, err := s.store().Resolve(s.ctx, r)
		s.ErrorIs(err, onceward.ErrChanged)
		r.Revision, r.Verdict.Reason = s.get("unknown").Revision, " "
		_, err = s.store().Resolve(s.ctx, r)
		s.ErrorContains(err, "no reason")
		for _, state := range states {
			s.is(state.String(), state)
		}
	}},

	{"List filters, in order of scope and key", func(s *suite) {
		for _, state := range states {
			req := request(state.String())
			req.Timeout = day
			s.put(req, state)
		}
		s.env.Advance(2 * time.Hour)
		other := request("a")
		other.Scope, other.Kind = "zeta", "refund"
		s.put(other, onceward.StateCompleted)
		between := s.get("failed").UpdatedAt.Add(time.Hour)

		all := []string{"completed", "failed", "retryable", "running", "unknown"}
		s.Equal(append(all[:5:5], "a"), s.list(onceward.Filter{}))
		s.Equal(all, s.list(onceward.Filter{Scope: scope}))
		s.Equal(all, s.list(onceward.Filter{Until: between}))
		s.Equal([]string{"a"}, s.list(onceward.Filter{Since: between}))
		s.Equal([]string{"a"}, s.list(onceward.Filter{Kind: "refund"}))
		s.Equal([]string{"failed", "retryable", "unknown"}, s.list(onceward.Filter{Error: "BOO"}))
		s.Empty(s.list(onceward.Filter{Scope: "acm"}))
		for _, state := range states {
			s.Equal([]string{state.String()}, s.list(onceward.Filter{Scope: scope, State: state}))
			s.Equal([]string{state.String()}, s.list(onceward.Filter{Scope: scope, Key: state.String()}))
		}
	}},

	{"List and Purge cover many pages, and Purge keeps running work", func(s *suite) {
		n := ifShort(600, 1200) // a page has 512 rows
		s.store()
		many(n, func(key string) { assert.ErrorIs(s.t, s.do(request(key), returning(errBoom)).err, errBoom) })
		s.reserve(request("running"))
		other := request("other")
		other.Scope = "zeta"
		s.put(other, onceward.StateCompleted)

		keys := s.list(onceward.Filter{Scope: scope})
		s.Len(keys, n+1)
		s.IsIncreasing(keys)
		s.Len(s.list(onceward.Filter{State: onceward.StateUnknown}), n)

		purged, err := s.store().Purge(s.ctx, onceward.Filter{Scope: scope})
		s.NoError(err)
		s.Equal(onceward.Purged{Deleted: n, Kept: 1}, purged)
		s.Equal([]string{"running", "other"}, s.list(onceward.Filter{}))
	}},

	{"Stats counts records and requests", func(s *suite) {
		for _, state := range states {
			req := request(state.String())
			req.Timeout = day
			s.put(req, state)
		}
		s.env.Advance(2 * time.Hour)
		stats := s.stats()
		s.Equal([]int64{1, 1, 1, 1, 1}, []int64{stats.Running, stats.Completed, stats.Failed, stats.Retryable, stats.Unknown})
		s.InDelta(2, stats.OldestUnknown.Hours(), 0.5)
		s.Positive(stats.FileBytes)

		for _, state := range states {
			_, _, _ = s.store().Reserve(s.ctx, request(state.String()))
		}
		stats = s.stats()
		s.Equal([]uint64{5, 1, 2, 1, 1}, []uint64{stats.FirstRuns, stats.Reruns, stats.Replays, stats.InProgressRefusals, stats.UnknownRefusals})
		s.EqualValues(10, stats.CommitLatency.Count, "replays and refusals write nothing")
		for i, bound := range stats.RetryDelay.Bounds {
			s.Equal(bound > 2*time.Hour, stats.RetryDelay.Counts[i] == 5, "retries within %v", bound)
		}
	}},
}
