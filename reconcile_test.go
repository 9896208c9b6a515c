package onceward_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncetest"
)

func TestABackgroundReconcilerDrainsAnOutageWithBoundedConcurrency(t *testing.T) {
	t.Parallel()
	outage, bound := int64(1000), int64(16)
	if os.Getenv("ONCEWARD_LONG") != "" {
		outage = 20_000
	} else if testing.Short() {
		outage = 300
	}
	path := tempPath(t)
	crashed := openAt(t, path, onceward.Options{})
	spread(t, 1000, int(outage), func(i int) error {
		_, _, err := crashed.Reserve(t.Context(), benchRequest(fmt.Sprint(i)))
		return err
	})
	require.NoError(t, crashed.Close())

	var calls, active atomic.Int64
	full := make(chan struct{})
	s := openAt(t, path, onceward.Options{Reconcilers: map[string]onceward.Reconciler{
		"": func(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
			assert.LessOrEqual(t, active.Add(1), bound)
			defer active.Add(-1)
			if calls.Add(1) == bound {
				close(full)
			}
			<-full
			return onceward.Completed(rec.Key)
		},
	}})
	require.Eventually(t, func() bool {
		stats, err := s.Stats(t.Context())
		return err == nil && stats.Completed == outage
	}, 5*time.Minute, 100*time.Millisecond)
	require.EqualValues(t, outage, calls.Load())
}

func TestBackgroundLookupsBackOff(t *testing.T) {
	var (
		now   time.Duration
		asked []float64
	)
	h := oncetest.New(t, onceward.Options{Logger: slog.New(slog.DiscardHandler), Reconcilers: map[string]onceward.Reconciler{
		"": func(context.Context, *onceward.Record) (onceward.Verdict, error) {
			asked = append(asked, now.Seconds())
			return onceward.Verdict{}, errors.New("the bank is down")
		},
	}})
	_, _, err := h.Store().Reserve(t.Context(), benchRequest("k"))
	require.NoError(t, err)
	h.Crash()
	for h.Advance(0); now < 30*time.Minute; {
		now += time.Second
		h.Advance(time.Second)
	}
	require.Equal(t, []float64{0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 330, 512, 600, 1200, 1800}, asked)
}

// The look-up saw nothing at a time when the call could still land.
func TestALookupThatBeganInTheQuietPeriodDoesNotCountAfterIt(t *testing.T) {
	var d *device
	d = newDevice(t, today, map[string]onceward.Reconciler{
		"": func(context.Context, *onceward.Record) (onceward.Verdict, error) {
			d.uptime.Add(int64(time.Hour))
			return onceward.Verdict{State: onceward.StateRetryable}, nil
		},
	})
	_, _, err := d.store.Reserve(t.Context(), benchRequest("k"))
	require.NoError(t, err)
	d.boot(today)

	_, _, err = d.store.Reserve(t.Context(), benchRequest("k"))
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	require.NoError(t, pair(d.store, "k"))
}

func TestAWrongWallClockAtARestartDoesNotEndTheQuietPeriod(t *testing.T) {
	d := newDevice(t, today, map[string]onceward.Reconciler{
		"": func(context.Context, *onceward.Record) (onceward.Verdict, error) {
			return onceward.Verdict{State: onceward.StateRetryable}, nil
		},
	})
	_, _, err := d.store.Reserve(t.Context(), benchRequest("k"))
	require.NoError(t, err)
	d.boot(today)
	d.boot(today.AddDate(1, 0, 0))
	require.ErrorIs(t, pair(d.store, "k"), onceward.ErrOutcomeUnknown)
}

func TestRecordsThatNoReconcilerCanJudgeAreNotScannedAgain(t *testing.T) {
	d := newDevice(t, today, map[string]onceward.Reconciler{"refund": onceward.Rerun})
	d.pass(time.Second)
	claim, _, err := d.store.Reserve(t.Context(), benchRequest("k"))
	require.NoError(t, err)
	require.NoError(t, claim.Abandon(t.Context(), onceward.Response{}, nil))
	for range 20 {
		d.pass(time.Minute)
	}
	require.Zero(t, d.scanned.Load())
}

func TestReconcilersThatNeverReturnDoNotPileUp(t *testing.T) {
	const limit, records = 1024, 1100
	var calls sync.WaitGroup
	calls.Add(limit)
	s := oncetest.New(t, onceward.Options{
		Logger: slog.New(slog.DiscardHandler), ReconcileTimeout: time.Millisecond,
		Reconcilers: map[string]onceward.Reconciler{"": func(context.Context, *onceward.Record) (onceward.Verdict, error) {
			calls.Done()
			<-t.Context().Done()
			return onceward.Verdict{}, nil
		}},
	}).Store()
	spread(t, 500, records, func(i int) error {
		claim, _, err := s.Reserve(t.Context(), benchRequest(fmt.Sprint(i)))
		return errors.Join(err, claim.Abandon(t.Context(), onceward.Response{}, nil))
	})

	counts, err := s.Reconcile(t.Context())
	require.NoError(t, err)
	require.Equal(t, onceward.Reconciled{Unresolved: limit, Skipped: records - limit}, counts)
	calls.Wait()
	require.Eventually(t, func() bool {
		stats, err := s.Stats(t.Context())
		return err == nil && stats.ReconcileErrors == limit
	}, time.Minute, 10*time.Millisecond, "each hang is counted")
}
