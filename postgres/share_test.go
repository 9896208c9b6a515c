package postgres

import (
	"context"
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

func TestOneCallerOnAnyReplicaWinsAKeyAndTheOthersWakeWithItsValue(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	all := []replica{d.replica(Options{}), d.replica(Options{}), d.replica(Options{})}
	const keys = 20
	var (
		runs    atomic.Int64
		values  [keys][12]int64
		callers errgroup.Group
	)
	for key := range keys {
		for i := range values[key] {
			callers.Go(func() (err error) {
				req := request(strconv.Itoa(key))
				req.Wait = patience // nothing but a wake-up ends it sooner
				values[key][i], _, err = onceward.Do(d.ctx, all[i%len(all)].Store, req, func(context.Context, *onceward.Claim) (int64, error) {
					return runs.Add(1), nil
				})
				return err
			})
		}
	}
	d.NoError(callers.Wait())
	d.EqualValues(keys, runs.Load())
	for _, got := range values {
		for _, v := range got {
			d.Equal(got[0], v)
		}
	}
}

func TestAWaiterWakesWhenTheWorkEndsOrItsReplicaIsLost(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	b, relay := d.relayed(Options{})
	waitFor := func(key string) func() error {
		req := request(key)
		req.Wait = patience
		caught := relay.Catch("IS NOT TRUE") // a new connection prepares the watcher's query
		b.backend.pool.Reset()
		wait := background(func() error {
			_, _, err := b.Reserve(d.ctx, req)
			return err
		})
		(<-caught).HangUp()
		return wait
	}

	claim := d.reserve(a, request("ends"))
	wait := waitFor("ends")
	d.NoError(claim.Complete(d.ctx, response))
	d.NoError(wait())

	d.reserve(a, request("lost"))
	wait = waitFor("lost")
	d.lapse(a)
	d.ErrorIs(wait(), onceward.ErrOutcomeUnknown)
}

func TestOneReplicaAsksAReconcilerAtEachPointOfTheSchedule(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	var calls atomic.Int64
	opts := Options{Store: onceward.Options{Reconcilers: map[string]onceward.Reconciler{
		"pay": func(context.Context, *onceward.Record) (onceward.Verdict, error) {
			calls.Add(1)
			return onceward.Verdict{}, nil
		},
	}}}
	all := []replica{d.replica(opts), d.replica(opts), d.replica(opts)}
	const records = 10
	for i := range records {
		req := request(strconv.Itoa(i))
		req.Kind = "pay"
		d.NoError(d.reserve(all[0], req).Abandon(d.ctx, onceward.Response{}, nil))
	}
	for round := range 2 {
		d.advance(time.Hour+time.Minute, all...)
		var ticks sync.WaitGroup
		ticks.Go(all[1].tick)
		ticks.Go(all[2].tick)
		ticks.Wait()
		all[0].tick()
		d.EqualValues((round+1)*records, calls.Load())
	}
}

func TestAReconcilerWithoutAKindIsWarnedOfAndAskedOnlyOnARetry(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	var log strings.Builder
	a := d.replica(Options{Store: onceward.Options{
		Logger: slog.New(slog.NewTextHandler(&log, nil)), Reconcilers: map[string]onceward.Reconciler{"": onceward.Rerun},
	}})
	d.Contains(log.String(), "give the requests a Kind")
	d.NoError(d.reserve(a, request("k")).Abandon(d.ctx, onceward.Response{}, nil))
	d.advance(time.Hour, a)
	a.tick()
	d.is(a, "k", onceward.StateUnknown)
	d.Equal(2, d.reserve(a, request("k")).Attempt())
}

func TestOneReplicaSweepsAtATimeAndAnotherTakesOverWhenItIsLost(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, b := d.replica(Options{}), d.replica(Options{})
	d.NoError(d.reserve(a, request("k")).Complete(d.ctx, response))
	d.advance(25*time.Hour, a, b)
	lock, err := a.backend.TryLock(d.ctx, driver.ID{Key: "sweep"}, driver.Never)
	d.NoError(err)
	d.NotNil(lock)

	b.tick()
	d.Equal(1, d.count(`onceward.records`))
	d.lapse(a)
	b.tick()
	d.Zero(d.count(`onceward.records`))
}

func TestWhatReplicasLeaveBehindIsDeleted(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, b := d.replica(Options{}), d.replica(Options{})
	for i := range 10 {
		d.NoError(d.reserve(a, request(strconv.Itoa(i))).Complete(d.ctx, response))
	}
	a.tick()
	a.backend.Swap(d.ctx, swapsOf("a", "b")...)
	d.Equal(1, d.count(`onceward.receipts`), "a group of writes deletes the receipts before it")

	d.lapse(a)
	d.exec(`UPDATE onceward.receipts SET written = written - interval '8 days'`)
	d.advance(2*lockRetention, b)
	d.NoError(b.backend.deleteGarbage())
	d.NoError(b.Close())
	for _, table := range []string{"receipts", "turns", "leases"} {
		d.Zero(d.count(`onceward.`+table), table)
	}
}
