package onceward_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncetest"
)

type observerFunc func(context.Context, onceward.Event)

func (f observerFunc) Observe(ctx context.Context, e onceward.Event) { f(ctx, e) }

func TestAnObserverIsToldOfAnOperationsWholeLife(t *testing.T) {
	type traceKey struct{}
	type seen struct {
		what    onceward.EventType
		summary string
	}
	var events []seen
	h := oncetest.New(t, quietly(onceward.Options{Observer: observerFunc(func(ctx context.Context, e onceward.Event) {
		events = append(events, seen{e.Type, fmt.Sprint(e.Key, " ", e.Attempt, " ", e.State, " ", ctx.Value(traceKey{}))})
	})}))
	s, ctx := h.Store(), context.WithValue(t.Context(), traceKey{}, "traced")
	run := func(workErr error) error {
		_, err := s.Run(ctx, benchRequest("k"), func(context.Context, *onceward.Claim) error { return workErr })
		return err
	}
	require.ErrorIs(t, run(errors.New("timed out")), onceward.ErrOutcomeUnknown)
	require.ErrorIs(t, run(nil), onceward.ErrOutcomeUnknown)
	_, err := s.Resolve(ctx, onceward.Resolution{Scope: "acme", Key: "k", Verdict: onceward.Verdict{State: onceward.StateRetryable, Reason: "asked"}})
	require.NoError(t, err)
	require.NoError(t, run(nil))
	require.NoError(t, run(nil))
	h.Advance(24 * time.Hour)

	require.Equal(t, []seen{
		{onceward.EventStarted, "k 1 running traced"},
		{onceward.EventInterrupted, "k 1 unknown traced"},
		{onceward.EventHeld, "k 1 unknown traced"},
		{onceward.EventResolved, "k 1 retryable traced"},
		{onceward.EventRestarted, "k 2 running traced"},
		{onceward.EventSettled, "k 2 completed traced"},
		{onceward.EventReplayed, "k 2 completed traced"},
		{onceward.EventExpired, "k 2 completed <nil>"},
	}, events)
}

func TestAnObserverThatPanicsCostsNoOutcome(t *testing.T) {
	s := openStore(t, onceward.Options{Observer: observerFunc(func(context.Context, onceward.Event) { panic("oops") })})
	require.NoError(t, pair(s, "k"))
	rec, err := s.Get(t.Context(), "acme", "k")
	require.NoError(t, err)
	require.Equal(t, onceward.StateCompleted, rec.State)
}
