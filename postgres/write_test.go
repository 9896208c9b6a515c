package postgres

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// marked has a kind that a relay can see in its writes, and not in its reads.
func marked(key string) onceward.Request {
	req := request(key)
	req.Kind = marker
	return req
}

const marker = "caught-by-the-relay"

func TestACommitWhoseAnswerIsLostIsLookedUp(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, relay := d.relayed(Options{})
	loseAnswer := func(write func() error) error {
		caught, wait := relay.Catch(marker), background(write)
		link := <-caught
		link.Deliver()
		link.HangUp()
		return wait()
	}

	var claim *onceward.Claim
	d.NoError(loseAnswer(func() (err error) {
		claim, _, err = a.Reserve(d.ctx, marked("k"))
		return err
	}))
	d.Equal(1, claim.Attempt())
	d.NoError(loseAnswer(func() error { return claim.Complete(d.ctx, response) }))
	d.Equal(response, d.is(a, "k", onceward.StateCompleted).Response)
}

func TestACommitThatArrivesAfterItsLookUpIsRefused(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, relay := d.relayed(Options{})
	var claim *onceward.Claim
	caught, wait := relay.Catch(marker), background(func() (err error) {
		claim, _, err = a.Reserve(d.ctx, marked("k"))
		return err
	})
	link := <-caught
	link.HangUp()
	d.NoError(wait(), "what is known not to have committed is sent again")
	d.NoError(claim.Discard(d.ctx))

	link.Deliver()
	d.Zero(d.count(`onceward.records`), "a reservation that nobody owns")
}

func TestAReservationThatCannotBeLookedUpRunsNothingAndIsNotLeftRunning(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, relay := d.relayed(Options{Timeout: 4 * time.Second})
	caught, wait := relay.Catch(marker), background(func() error {
		_, _, err := a.Reserve(d.ctx, marked("k"))
		return err
	})
	(<-caught).Deliver()
	relay.SetDown(true)
	d.ErrorIs(wait(), onceward.ErrUnavailable)

	// The lease that it landed under is given up, and so lapses.
	_, err := a.backend.Lease()
	d.ErrorIs(err, errLeaseLost)
	d.Equal(1, d.count(`onceward.records WHERE state = 1 AND lease = $1`, a.backend.leases.current.Load().id))
}

func swapsOf(keys ...string) (swaps []*driver.Swap) {
	for _, key := range keys {
		swaps = append(swaps, &driver.Swap{Row: driver.Row{
			ID: driver.ID{Scope: scope, Key: key}, State: driver.Completed, Due: driver.Never, Data: []byte(key),
		}})
	}
	return swaps
}

func TestWritesThatWaitGoInOneCommit(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	// The first write to arrive keeps the writer until all the callers are under way.
	const callers = 64
	var started atomic.Int64
	flush := a.backend.writes.Flush
	a.backend.writes.Flush = func(group [][]*driver.Swap) {
		for started.Load() < callers {
			time.Sleep(poll)
		}
		flush(group)
	}
	var all errgroup.Group
	for i := range callers {
		all.Go(func() error {
			swaps := swapsOf(strconv.Itoa(i))
			started.Add(1)
			a.backend.Swap(d.ctx, swaps...)
			return swaps[0].Err
		})
	}
	d.NoError(all.Wait())
	d.Equal(callers, d.count(`onceward.records`))
	d.LessOrEqual(d.count(`(SELECT DISTINCT xmin::text FROM onceward.records) commits`), 4)
}

func TestAStormOfDuplicatesIsAnsweredByOneCommit(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	swaps := swapsOf(slices.Repeat([]string{"k"}, 500)...)
	a.backend.Swap(d.ctx, swaps...)
	d.NoError(swaps[0].Err)
	for _, s := range swaps[1:] {
		d.ErrorIs(s.Err, driver.ErrConflict)
	}
	d.EqualValues(1, a.backend.receipts.last.Load())
}

func TestAWriteThatTheServerRefusesFailsAlone(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	d.exec(`ALTER TABLE onceward.records ADD CHECK (key <> 'bad')`)
	swaps := swapsOf("a", "b", "bad", "c", "d")
	a.backend.Swap(d.ctx, swaps...)
	for _, s := range swaps {
		d.Equal(s.Row.Key == "bad", s.Err != nil, "%s: %v", s.Row.Key, s.Err)
	}
	d.Equal(4, d.count(`onceward.records`))
}

func TestALockedRowHoldsUpNoOtherWrite(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{Timeout: patience})
	claim := d.reserve(a, request("locked"))
	unlock, commits := d.lockRow("locked"), a.backend.receipts.last.Load()
	wait := background(func() error { return claim.Complete(d.ctx, response) })
	d.Eventually(func() bool { return a.backend.receipts.last.Load() > commits }, patience, poll)

	d.NoError(d.reserve(a, request("free")).Complete(d.ctx, response))
	d.is(a, "locked", onceward.StateRunning)
	unlock()
	d.NoError(wait())
}

func TestReplicasThatWriteTheSameKeysInOppositeOrdersHaveOneWinnerEach(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	all := []replica{d.replica(Options{Timeout: patience}), d.replica(Options{Timeout: patience})}
	keys := make([]string, 200)
	for i := range keys {
		keys[i] = strconv.Itoa(i)
	}
	revisions := map[string]uint64{}
	for range 4 { // an insert, and then updates
		var writers errgroup.Group
		batches := [][]*driver.Swap{swapsOf(keys...), swapsOf(keys...)}
		slices.Reverse(batches[1])
		for i, swaps := range batches {
			for _, s := range swaps {
				s.From = revisions[s.Row.Key]
			}
			writers.Go(func() error { all[i].backend.Swap(d.ctx, swaps...); return nil })
		}
		d.NoError(writers.Wait())
		won := map[string]uint64{}
		for _, s := range slices.Concat(batches...) {
			if !errors.Is(s.Err, driver.ErrConflict) {
				d.NoError(s.Err)
				d.NotContains(won, s.Row.Key)
				won[s.Row.Key] = s.Row.Revision
			}
		}
		d.Len(won, len(keys))
		revisions = won
	}
}

func TestAnyBytesAndTheLongestKeysAreKeptInEveryQueryMode(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	// Random bytes do not compress, so the index has to hold them all.
	random := func(n int) string {
		b := make([]byte, n)
		_, _ = rand.Read(b)
		return string(b)
	}
	for _, mode := range []pgx.QueryExecMode{
		pgx.QueryExecModeCacheStatement, pgx.QueryExecModeCacheDescribe, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol,
	} {
		a := d.replicaOn(d.pool(d.url, func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode }), Options{
			Store: onceward.Options{Reconcilers: map[string]onceward.Reconciler{"": onceward.Rerun}},
		})
		req := request("")
		req.Scope = random(onceward.MaxScopeBytes)
		keys := []string{"a", "a\x00", "a\x00b", "\xff", "\xfe", `'); DELETE FROM onceward.records; --`, `\x61`, `{"a",NULL}`, random(onceward.MaxKeyBytes)}
		for _, req.Key = range keys {
			d.NoError(d.reserve(a, req).Abandon(d.ctx, onceward.Response{}, nil), mode)
			_, replayed, err := DoTx(d.ctx, a.Store, req, func(context.Context, pgx.Tx, *onceward.Claim) (int, error) { return 1, nil })
			d.NoError(err, mode)
			d.False(replayed)
		}
		var listed []string
		for rec, err := range a.List(d.ctx, onceward.Filter{Scope: req.Scope, State: onceward.StateCompleted}) {
			d.NoError(err, mode)
			listed = append(listed, rec.Key)
		}
		d.Equal(slices.Sorted(slices.Values(keys)), listed)
		a.crowd()
		for _, key := range keys {
			rec, err := a.Get(d.ctx, req.Scope, key)
			d.NoError(err, mode)
			d.Equal(key, rec.Key)
		}
		_, err := a.Stats(d.ctx)
		d.NoError(errors.Join(err, a.backend.heartbeat(), a.backend.releaseStaleLocks(), a.backend.deleteGarbage()), fmt.Sprint(mode))
	}
}

func TestAnEditedRowIsDamageAndNeverAReplay(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	d.NoError(d.reserve(a, request("k")).Complete(d.ctx, response))
	d.exec(`UPDATE onceward.records SET state = 4`)
	d.refused(a, request("k"), onceward.ErrDamaged)
	a.crowd()
	d.refused(a, request("k"), onceward.ErrDamaged)
}

func TestRepairLeavesADamagedRowWhoseWorkIsRunning(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, b := d.replica(Options{}), d.replica(Options{})
	d.reserve(a, request("k"))
	d.exec(`UPDATE onceward.records SET checksum = ~checksum`)
	_, err := b.Repair(d.ctx, nil)
	d.ErrorIs(err, onceward.ErrInProgress)
	d.refused(b, request("k"), onceward.ErrDamaged)

	d.lapse(a)
	removed, err := b.Repair(d.ctx, nil)
	d.NoError(err)
	d.Len(removed, 1)
	d.refused(b, request("k"), onceward.ErrOutcomeUnknown)
}

func TestALostRecordIsKeptAsLongAsAnyThatIsLeft(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	for _, key := range []string{"lost", "sound"} {
		req := request(key)
		req.TTL = 14 * 24 * time.Hour
		d.NoError(d.reserve(a, req).Complete(d.ctx, response))
	}
	d.exec(`UPDATE onceward.records SET checksum = ~checksum WHERE key = 'lost'`)
	_, err := a.Repair(d.ctx, nil)
	d.NoError(err)
	rec, err := a.Get(d.ctx, request("lost").Scope, "lost")
	d.NoError(err)
	d.Equal(14*24*time.Hour, rec.TTL)
}

func TestAWriteGetsPastAConnectionThatHasGoneSilent(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, relay := d.relayed(Options{Timeout: 6 * time.Second})
	claim := d.reserve(a, request("k"))
	relay.Silence()
	d.NoError(claim.Complete(d.ctx, response))
	d.Equal(1, d.count(`onceward.records WHERE state = 2`))
}
