package storetest

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/onceward/onceward"
)

// lapsed returns a claim whose lease has ended.
func (s *suite) lapsed(req onceward.Request) *onceward.Claim {
	req.Timeout = time.Hour
	claim := s.reserve(req)
	s.env.Advance(2 * time.Hour)
	return claim
}

// writes are all the ways in which a claim changes its record.
func (s *suite) writes(c *onceward.Claim) []func() error {
	return []func() error{
		func() error { return c.Note(s.ctx, "step", "late") },
		func() error { return c.MarkNoReturn(s.ctx) },
		func() error { return c.Extend(s.ctx, time.Hour) },
		func() error { return c.Complete(s.ctx, onceward.Response{Status: 599}) },
		func() error { return c.Fail(s.ctx, onceward.Response{}, errBoom) },
		func() error { return c.Release(s.ctx, nil) },
		func() error { return c.Discard(s.ctx) },
		func() error { return c.Abandon(s.ctx, onceward.Response{}, nil) },
	}
}

var claims = []behaviour{
	{"a former owner can write nothing", func(s *suite) {
		for i := range s.writes(nil) {
			req := request(string(rune('a' + i)))
			former := s.lapsed(req)
			s.NoError(s.resolve(req.Key, onceward.StateRetryable))
			present := s.reserve(req)
			revision := s.get(req.Key).Revision

			s.ErrorIs(s.writes(former)[i](), onceward.ErrClaimLost)
			s.Equal(revision, s.get(req.Key).Revision)
			s.NoError(present.Complete(s.ctx, response))
		}
		s.EqualValues(5, s.stats().Discrepancies, "each try at settling counts")
	}},

	{"a former owner cannot write to a record that was deleted and made again", func(s *suite) {
		former := s.lapsed(request("k"))
		_, err := s.store().Purge(s.ctx, onceward.Filter{Scope: scope})
		s.NoError(err)
		s.Equal(1, s.reserve(request("k")).Attempt())
		s.ErrorIs(former.Complete(s.ctx, response), onceward.ErrClaimLost)
		s.is("k", onceward.StateRunning)
	}},

	{"an owner that is merely late still settles", func(s *suite) {
		late := s.lapsed(request("k"))
		s.refused(request("k"), onceward.ErrOutcomeUnknown)
		s.ErrorIs(late.Extend(s.ctx, time.Hour), onceward.ErrClaimLost)
		s.NoError(late.Note(s.ctx, "charge", "ch_1"))
		s.NoError(late.Complete(s.ctx, response))
		s.replays(request("k"), response)
		s.Zero(s.stats().Discrepancies)
	}},

	{"a late owner corrects a verdict of retryable before the next attempt", func(s *suite) {
		late := s.lapsed(request("k"))
		s.NoError(s.resolve("k", onceward.StateRetryable))
		s.NoError(late.Complete(s.ctx, response))
		s.replays(request("k"), response)
		s.EqualValues(1, s.stats().Discrepancies)
	}},

	{"a final verdict stands against a late owner", func(s *suite) {
		late := s.lapsed(request("k"))
		s.NoError(s.resolve("k", onceward.StateCompleted))
		s.ErrorIs(late.Release(s.ctx, nil), onceward.ErrClaimLost)
		s.replays(request("k"), response)
	}},

	{"a claim settles once", func(s *suite) {
		for _, state := range []onceward.State{onceward.StateCompleted, onceward.StateFailed, onceward.StateRetryable} {
			claim := s.put(request(state.String()), state)
			s.True(claim.Settled())
			for _, write := range s.writes(claim) {
				s.ErrorIs(write(), onceward.ErrClaimLost)
			}
			s.is(state.String(), state)
		}
	}},

	{"an extended lease lasts", func(s *suite) {
		req := request("k")
		req.Timeout = time.Hour
		claim := s.reserve(req)
		s.NoError(claim.Extend(s.ctx, 3*time.Hour))
		s.env.Advance(2 * time.Hour)
		s.is("k", onceward.StateRunning)
		s.env.Advance(2 * time.Hour)
		s.is("k", onceward.StateUnknown)
		s.Contains(s.get("k").Error, "lease")
	}},

	{"settling and notes outlive the caller's context", func(s *suite) {
		claim := s.reserve(request("k"))
		ctx, cancel := context.WithCancel(s.ctx)
		cancel()
		s.NoError(claim.Note(ctx, "charge", "ch_1"))
		s.NoError(claim.Complete(ctx, response))
		s.replays(request("k"), response)
	}},

	{"Discard frees the key for a corrected request", func(s *suite) {
		first := s.reserve(request("k"))
		s.NoError(first.Discard(s.ctx))
		s.absent("k")
		corrected := request("k")
		corrected.Fingerprint = onceward.FingerprintBytes([]byte("pay 11"))
		s.NotEqual(first.OperationID(), s.reserve(corrected).OperationID())
	}},

	{"Discard only releases a record that was ever unknown", func(s *suite) {
		first := s.put(request("k"), onceward.StateUnknown)
		s.NoError(s.resolve("k", onceward.StateRetryable))
		s.NoError(s.reserve(request("k")).Discard(s.ctx))
		s.is("k", onceward.StateRetryable)
		s.Equal(first.OperationID(), s.reserve(request("k")).OperationID())
	}},

	{"only a first attempt may discard", func(s *suite) {
		first := s.reserve(request("k"))
		s.NoError(first.Note(s.ctx, "charge", "ch_1"))
		s.NoError(first.Release(s.ctx, errBoom))
		s.NoError(s.reserve(request("k")).Discard(s.ctx))
		third := s.reserve(request("k"))
		s.Equal(first.OperationID(), third.OperationID())
		s.Equal(map[string]string{"charge": "ch_1"}, third.Notes())
	}},

	{"Abandon does not keep its caller's buffers", func(s *suite) {
		claim := s.reserve(request("k"))
		resp := onceward.Response{Header: map[string][]string{"Link": {"a"}}, Body: []byte("timed out")}
		s.NoError(claim.Abandon(s.ctx, resp, errBoom))
		copy(resp.Body, "XXXXXXXXX")
		resp.Header["Link"][0] = "X"
		s.NoError(claim.Note(s.ctx, "charge", "ch_1"))
		s.Equal(onceward.Response{Header: map[string][]string{"Link": {"a"}}, Body: []byte("timed out")}, s.get("k").Response)
	}},

	{"a cause is stored without the secrets in its URLs", func(s *suite) {
		s.NoError(s.reserve(request("k")).Abandon(s.ctx, onceward.Response{}, errors.New(`calling "https://bank.example/pay?api_key=s3": EOF`)))
		s.Equal(`calling "https://bank.example/pay?REDACTED": EOF`, s.get("k").Error)
	}},

	{"the operation ID and notes pass from attempt to attempt", func(s *suite) {
		req := request("k")
		req.Notes = map[string]string{"order": "7", "step": "none"}
		first := s.reserve(req)
		s.NoError(first.Note(s.ctx, "step", "charged\x00\xff"))
		s.NoError(first.Release(s.ctx, errBoom))
		s.env.Crash()

		second := s.reserve(req)
		s.Len(first.OperationID(), 36)
		s.Equal(first.OperationID(), second.OperationID())
		s.Equal(first.ChildID("charge"), second.ChildID("charge"))
		s.Equal(first.ChildID("charge"), s.get("k").ChildID("charge"))
		s.NotEqual(first.ChildID("charge"), first.ChildID("email"))
		s.Equal(map[string]string{"order": "7", "step": "charged\x00\xff"}, second.Notes())
		s.Equal("none", req.Notes["step"], "the caller's map is not modified")
	}},

	{"a request can supply its operation ID", func(s *suite) {
		for _, id := range []string{"order-7", "0A8E1F0C-5C1B-4E0F-9A57-2B6E6D1C3F11", "0a8e1f0c-5c1b-4e0f-9a57-2b6e6d1c3f11"} {
			req := request(id)
			req.OperationID = id
			s.Equal(id, s.reserve(req).OperationID())
			s.Equal(id, s.get(id).OperationID)
		}
	}},

	{"a note past its limit is refused, and the claim goes on", func(s *suite) {
		claim := s.reserve(request("k"))
		s.ErrorIs(claim.Note(s.ctx, "n", strings.Repeat("v", 4097)), onceward.ErrInvalid)
		s.NoError(claim.Note(s.ctx, "n", strings.Repeat("v", 4096)))
		s.NoError(claim.Complete(s.ctx, response))
	}},

	{"work can keep a secret response out of the store", func(s *suite) {
		claim := s.reserve(request("k"))
		claim.OmitResponse()
		s.NoError(claim.Complete(s.ctx, response))
		s.Equal(reference, s.refused(request("k"), onceward.ErrResponseGone).Response)
	}},
}
