package storetest

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/onceward/onceward"
)

func (s *suite) trail(f onceward.AuditFilter) (entries []onceward.AuditEntry) {
	s.t.Helper()
	for e, err := range s.store().Audit(s.ctx, f) {
		s.NoError(err)
		entries = append(entries, e)
	}
	return entries
}

// audited returns the keys of the entries that match.
func (s *suite) audited(f onceward.AuditFilter) (keys []string) {
	s.t.Helper()
	for _, e := range s.trail(f) {
		keys = append(keys, e.Key)
	}
	return keys
}

// judged makes a record whose state is a verdict's.
func (s *suite) judged(req onceward.Request, state onceward.State) {
	s.t.Helper()
	s.put(req, onceward.StateUnknown)
	s.NoError(s.resolve(req.Key, state))
}

var corrected = onceward.Response{Status: 200, Body: []byte(`"corrected"`)}

func (s *suite) amend(key string, state onceward.State) error {
	verdict := onceward.Verdict{State: state, Reason: "a typing mistake"}
	if state != onceward.StateRetryable {
		verdict.Response = corrected
	}
	_, err := s.store().Resolve(s.ctx, onceward.Resolution{Scope: scope, Key: key, Verdict: verdict, Amend: true})
	return err
}

var audit = []behaviour{
	{"a verdict's entry names who gave it, and outlives a crash and the record", func(s *suite) {
		const key = "k\x00\xff"
		operation := s.put(request(key), onceward.StateUnknown).OperationID()
		alice := onceward.WithActor(s.ctx, onceward.Actor{Name: "the-cfo", Identity: "console:alice"})
		rec, err := s.store().Resolve(alice, onceward.Resolution{Scope: scope, Key: key, Verdict: happened})
		s.NoError(err)
		s.Equal("the-cfo", rec.ResolvedBy)
		s.env.Crash()
		s.env.Advance(2 * day)
		s.absent(key)

		entries := s.trail(onceward.AuditFilter{})
		s.Len(entries, 1)
		s.WithinDuration(rec.ResolvedAt, entries[0].At, time.Minute)
		s.Equal(onceward.AuditEntry{
			ID: entries[0].ID, At: entries[0].At, Action: onceward.AuditVerdict, By: "the-cfo", Identity: "console:alice",
			Scope: scope, Key: key, Kind: kind, OperationID: operation, State: onceward.StateCompleted, Reason: "found it", Count: 1,
		}, entries[0])
	}},
	{"a reconciler's verdict has an entry, with the identity that the store observes", func(s *suite) {
		s.reconciling(onceward.Options{}, func(context.Context, *onceward.Record) (onceward.Verdict, error) { return happened, nil })
		s.put(request("k"), onceward.StateUnknown)
		s.replays(request("k"), response)
		entries := s.trail(onceward.AuditFilter{})
		s.Len(entries, 1)
		s.Equal("reconciler", entries[0].By)
		s.Regexp(`^(os|postgres):.`, entries[0].Identity)
	}},
	{"what changes nothing leaves no entry", func(s *suite) {
		s.put(request("unknown"), onceward.StateUnknown)
		s.put(request("done"), onceward.StateCompleted)
		s.put(request("running"), onceward.StateRunning)
		_, err := s.store().Resolve(s.ctx, onceward.Resolution{Scope: scope, Key: "unknown", Verdict: happened, DryRun: true})
		s.NoError(err)
		s.ErrorIs(s.resolve("done", onceward.StateFailed), onceward.ErrChanged)
		_, err = s.store().Purge(s.ctx, onceward.Filter{Scope: scope, Key: "running"})
		s.NoError(err)
		s.Empty(s.trail(onceward.AuditFilter{}))
	}},
	{"of verdicts that race, only the winner has an entry", func(s *suite) {
		s.put(request("k"), onceward.StateUnknown)
		var operators sync.WaitGroup
		for n := range 8 {
			operators.Go(func() {
				_, _ = s.store().Resolve(s.ctx, onceward.Resolution{Scope: scope, Key: "k", Verdict: happened, By: fmt.Sprint(n)})
			})
		}
		operators.Wait()
		entries := s.trail(onceward.AuditFilter{})
		s.Len(entries, 1)
		s.Equal(s.get("k").ResolvedBy, entries[0].By)
	}},
	{"a purge's entry has its filter and what it deleted", func(s *suite) {
		for _, state := range states {
			s.put(request(state.String()), state)
		}
		_, err := s.store().Purge(onceward.WithActor(s.ctx, onceward.Actor{Name: "bob"}), onceward.Filter{Scope: scope, Kind: kind})
		s.NoError(err)
		entries := s.trail(onceward.AuditFilter{Scope: scope})
		s.Len(entries, 1)
		s.Equal(onceward.AuditEntry{
			ID: entries[0].ID, At: entries[0].At, Identity: entries[0].Identity, Action: onceward.AuditPurge, By: "bob",
			Scope: scope, Kind: kind, Detail: `scope "acme", kind "payment"`, Count: len(states) - 1,
		}, entries[0])
	}},
	{"the trail is filtered, and paged in either order", func(s *suite) {
		keys := []string{"a", "b", "c", "d", "e"}
		for _, key := range keys {
			s.judged(request(key), onceward.StateFailed)
			s.env.Advance(time.Second)
		}
		all := s.trail(onceward.AuditFilter{})
		s.Equal(keys, s.audited(onceward.AuditFilter{}))
		s.Equal(keys[2:], s.audited(onceward.AuditFilter{After: all[1].ID}))
		s.Equal(keys[1:3], s.audited(onceward.AuditFilter{Since: all[1].At, Until: all[3].At}))
		s.Equal(keys[3:], s.audited(onceward.AuditFilter{Since: all[3].At, After: all[0].ID}))
		s.Equal([]string{"c"}, s.audited(onceward.AuditFilter{Scope: scope, Key: "c"}))
		s.Empty(s.audited(onceward.AuditFilter{Scope: "another"}))
		s.Empty(s.audited(onceward.AuditFilter{Action: onceward.AuditPurge}))
		s.Empty(s.audited(onceward.AuditFilter{Until: time.Unix(-1, 0)}))
		s.Empty(s.audited(onceward.AuditFilter{Since: time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC)}))

		slices.Reverse(keys)
		s.Equal(keys, s.audited(onceward.AuditFilter{NewestFirst: true}))
		s.Equal([]string{"c", "b"}, s.audited(onceward.AuditFilter{NewestFirst: true, After: all[3].ID, Since: all[1].At}))
		s.Equal([]string{"a"}, s.audited(onceward.AuditFilter{NewestFirst: true, After: all[3].ID, Until: all[1].At}))

		for _, bad := range []onceward.AuditFilter{{After: "7"}, {Action: "erase"}} {
			var errs []error
			for _, err := range s.store().Audit(s.ctx, bad) {
				errs = append(errs, err)
			}
			s.Len(errs, 1)
			s.ErrorIs(errs[0], onceward.ErrInvalid)
		}
	}},
	{"entries are swept after 400 days", func(s *suite) {
		s.judged(request("old"), onceward.StateFailed)
		s.env.Advance(399 * day)
		s.judged(request("new"), onceward.StateFailed)
		s.Equal([]string{"old", "new"}, s.audited(onceward.AuditFilter{}))
		s.env.Advance(2 * day)
		s.Equal([]string{"new"}, s.audited(onceward.AuditFilter{}))
		s.Equal([]string{"new"}, s.audited(onceward.AuditFilter{NewestFirst: true}))
	}},
	{"AuditTTL sets how long entries are kept", func(s *suite) {
		s.start(onceward.Options{AuditTTL: 3 * day})
		s.judged(request("k"), onceward.StateFailed)
		s.env.Advance(2 * day)
		s.Len(s.trail(onceward.AuditFilter{}), 1)
		s.env.Advance(2 * day)
		s.Empty(s.trail(onceward.AuditFilter{}))
	}},

	{"an amendment corrects a verdict's response, and keeps the record no less long", func(s *suite) {
		s.judged(request("k"), onceward.StateCompleted)
		s.env.Advance(day / 2)
		s.env.Crash()
		before := s.get("k")
		s.NoError(s.amend("k", onceward.StateCompleted))
		s.NoError(s.amend("k", onceward.StateCompleted), "an amendment can be mistyped too")
		s.replays(request("k"), corrected)
		s.False(s.get("k").ExpiresAt.Before(before.ExpiresAt))
		s.Equal("a typing mistake", s.get("k").Reason)
		s.Equal([]string{"k", "k"}, s.audited(onceward.AuditFilter{Action: onceward.AuditAmend}))
		s.Equal([]string{"k"}, s.audited(onceward.AuditFilter{Action: onceward.AuditVerdict}))
	}},
	{"an amendment changes no state", func(s *suite) {
		s.judged(request("completed"), onceward.StateCompleted)
		s.ErrorIs(s.amend("completed", onceward.StateRetryable), onceward.ErrInvalid)
		s.ErrorIs(s.amend("completed", onceward.StateFailed), onceward.ErrChanged)
		s.replays(request("completed"), response)

		s.judged(request("failed"), onceward.StateFailed)
		s.ErrorIs(s.amend("failed", onceward.StateCompleted), onceward.ErrChanged)
		s.NoError(s.amend("failed", onceward.StateFailed))
		s.Equal(corrected, s.get("failed").Response)

		s.put(request("unknown"), onceward.StateUnknown)
		s.ErrorIs(s.amend("unknown", onceward.StateCompleted), onceward.ErrChanged)
		s.ErrorIs(s.amend("absent", onceward.StateCompleted), onceward.ErrNotFound)
		s.Equal([]string{"failed"}, s.audited(onceward.AuditFilter{Action: onceward.AuditAmend}))
	}},
	{"an amendment never touches a response that the work stored", func(s *suite) {
		s.put(request("at once"), onceward.StateCompleted)
		s.judged(request("again"), onceward.StateRetryable)
		s.put(request("again"), onceward.StateCompleted)
		late := s.put(request("late"), onceward.StateUnknown)
		s.NoError(s.resolve("late", onceward.StateRetryable))
		s.NoError(late.Complete(s.ctx, response))
		for _, key := range []string{"at once", "again", "late"} {
			s.ErrorIs(s.amend(key, onceward.StateCompleted), onceward.ErrChanged, key)
			s.replays(request(key), response)
		}
	}},
	{"an amendment's body must suit work under Do", func(s *suite) {
		s.ErrorIs(s.do(request("k"), returning(errBoom)).err, errBoom)
		give := func(body string, amend bool) error {
			verdict := onceward.Verdict{State: onceward.StateCompleted, Response: onceward.Response{Body: []byte(body)}, Reason: "found it"}
			_, err := s.store().Resolve(s.ctx, onceward.Resolution{Scope: scope, Key: "k", Verdict: verdict, Amend: amend})
			return err
		}
		s.NoError(give(`"piad"`, false))
		s.ErrorIs(give(`7`, true), onceward.ErrInvalid)
		s.NoError(give(`"paid"`, true))
		s.Equal(result{value: "paid", replayed: true}, s.do(request("k"), returning(nil)))
	}},
}
