package postgres

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
)

// effectLedger is kept outside the database, and alone decides what has run and what callers were told.
type effectLedger struct {
	t  *testing.T
	mu sync.Mutex
	// effects numbers each effect, and answers has the number that each operation's callers got.
	effects map[string]int
	answers map[int]int
	// unknown counts the requests that were refused as unknown.
	unknown atomic.Int64
}

func (l *effectLedger) effect(name string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.effects[name] != 0 {
		l.t.Errorf("duplicated effect: %s", name)
	}
	l.effects[name] = len(l.effects) + 1
	return l.effects[name]
}

func (l *effectLedger) answer(operation, value int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if first, told := l.answers[operation]; told && first != value {
		l.t.Errorf("lost outcome: operation %d was answered with %d, and then with %d", operation, first, value)
	}
	l.answers[operation] = value
}

func (l *effectLedger) answered() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.answers)
}

// perform sends an operation once. They take turns at being plain, marked, in steps and in a transaction.
func (l *effectLedger) perform(ctx context.Context, r replica, operation int) (value int, replayed bool, err error) {
	req := request(fmt.Sprint(operation))
	req.MarksNoReturn, req.InSteps = operation%4 == 1, operation%4 == 2
	if operation%4 == 3 {
		return DoTx(ctx, r.Store, req, func(ctx context.Context, tx pgx.Tx, _ *onceward.Claim) (id int, err error) {
			err = tx.QueryRow(ctx, `INSERT INTO orders (operation) VALUES ($1) RETURNING id`, operation).Scan(&id)
			return id, err
		})
	}
	return onceward.Do(ctx, r.Store, req, func(ctx context.Context, c *onceward.Claim) (int, error) {
		if req.MarksNoReturn {
			if err := c.MarkNoReturn(ctx); err != nil {
				return 0, err
			}
		}
		if !req.InSteps {
			return l.effect(req.Key), nil
		}
		if _, err := onceward.Step(ctx, c, "first", func(context.Context, string) (int, error) { return l.effect(req.Key + " first"), nil }); err != nil {
			return 0, err
		}
		return onceward.Step(ctx, c, "second", func(context.Context, string) (int, error) { return l.effect(req.Key), nil })
	})
}

// send retries an operation until it is answered or unknown.
func (l *effectLedger) send(ctx context.Context, r replica, operation int) {
	for ctx.Err() == nil {
		value, _, err := l.perform(ctx, r, operation)
		switch {
		case err == nil:
			l.answer(operation, value)
			return
		case errors.Is(err, onceward.ErrOutcomeUnknown):
			l.unknown.Add(1)
			return
		}
		sleep(ctx, 4*poll)
	}
}

// loadedFleet is three replicas of a service, whose callers send operations until stop is called.
type loadedFleet struct {
	*service
	replicas []replica
	ledger   *effectLedger
	// last is the highest operation that has been sent, times two.
	last atomic.Int64
	stop func()
}

func startLoadedFleet(d *database) *loadedFleet {
	const replicas, callersEach = 3, 3
	f := &loadedFleet{service: newService(d, "shop"), ledger: &effectLedger{t: d.t, effects: map[string]int{}, answers: map[int]int{}}}
	f.exec(`CREATE TABLE orders (id integer GENERATED ALWAYS AS IDENTITY, operation integer); GRANT ALL ON orders TO shop`)
	for range replicas {
		f.replicas = append(f.replicas, f.start(Options{Lease: 2 * patience}))
	}
	var (
		callers  sync.WaitGroup
		stopping atomic.Bool
	)
	for i := range replicas * callersEach {
		callers.Go(func() {
			for !stopping.Load() && d.ctx.Err() == nil {
				// Each operation is sent twice, mostly at the same time and to different replicas.
				f.ledger.send(d.ctx, f.replicas[i%replicas], int(f.last.Add(1)/2))
			}
		})
	}
	f.stop = func() { stopping.Store(true); callers.Wait() }
	d.t.Cleanup(f.stop)
	return f
}

// awaitAnswers returns once every replica has dealt with this many failovers, and more operations have been answered since.
func (f *loadedFleet) awaitAnswers(failovers int) {
	for _, r := range f.replicas {
		f.Eventually(func() bool {
			stats, _ := r.Stats(f.ctx) // the counters come even with an error
			if int(stats.Failovers+stats.Restores) >= failovers {
				return true
			}
			_ = r.backend.timeline.refused() // its callers may all be waiting for another's work
			return false
		}, 2*patience, 4*poll)
	}
	enough := f.ledger.answered() + 60
	f.Eventually(func() bool { return f.ledger.answered() >= enough }, 2*patience, poll)
}

// roundsOf returns how many promotions a test makes.
func roundsOf(quick, long int) int {
	switch {
	case isLong():
		return long
	case testing.Short():
		return 1
	}
	return quick
}

// Each round ends the primary as a crash would, under load, and promotes its synchronous standby.
// Commits then wait until the new primary has a standby of its own.
func TestSynchronousPromotionsLoseNothingAndRunNothingTwice(t *testing.T) {
	t.Parallel()
	rounds := roundsOf(2, 100)
	d, primary := smallServer(t, map[string]string{"synchronous_standby_names": "*"})
	standby := pgtest.Standby(t, primary)
	f := startLoadedFleet(d)
	first := f.replicas[0]
	f.NoError(f.reserve(first, request("released")).Release(f.ctx, nil))

	began := time.Now()
	for round := 0; round < rounds && !t.Failed(); round++ {
		f.awaitAnswers(round)
		f.NoError(primary.Close())
		f.NoError(standby.Promote(f.ctx))
		f.relay.Redirect(standby)
		primary, standby = standby, pgtest.Standby(t, standby)
	}
	f.awaitAnswers(rounds)
	f.stop()

	d = databaseAt(t, primary.URL())
	for operation, told := range f.ledger.answers {
		value, replayed, err := f.ledger.perform(d.ctx, f.replicas[operation%len(f.replicas)], operation)
		d.NoError(err, "lost outcome")
		d.True(replayed && value == told, "lost outcome: operation %d", operation)
		if operation%4 == 3 {
			d.Equal(1, d.count(`orders WHERE operation = $1`, operation), "duplicated effect, or a lost one")
			d.Equal(1, d.count(`orders WHERE operation = $1 AND id = $2`, operation, told))
		}
	}
	d.Zero(f.ledger.unknown.Load())
	d.Zero(d.count(`shop.records WHERE state IN (1, 5)`))
	d.is(first, "released", onceward.StateRetryable)
	actions, _ := d.auditActions(first)
	d.Len(actions, rounds)
	d.NotContains(actions, "restore")
	t.Logf("count: %d synchronous promotions, %d operations and %d effects outside the database, in %v",
		rounds, len(f.ledger.answers), len(f.ledger.effects), time.Since(began).Round(time.Second))
	for _, r := range f.replicas {
		d.NoError(r.Close()) // while its commits still have a standby
	}
}

// Each round promotes a standby while the primary goes on answering, so that those answers are lost.
// No request says its age. Every operation is then sent again.
func TestAsynchronousPromotionsUnderLoadRunNothingTwice(t *testing.T) {
	t.Parallel()
	rounds := roundsOf(1, 20)
	d, primary := smallServer(t, map[string]string{})
	f := startLoadedFleet(d)
	for round := 0; round < rounds && !t.Failed(); round++ {
		standby := pgtest.Standby(t, primary)
		f.NoError(standby.Promote(f.ctx))
		f.awaitAnswers(round)
		f.NoError(primary.Close())
		primary = standby
		f.moveTo(databaseAt(t, primary.URL()), primary)

		// These retries reach the new primary before any replica has looked at it.
		sent := int(f.last.Load() / 2)
		var retries sync.WaitGroup
		t.Cleanup(retries.Wait)
		for operation := sent - 40; operation < sent; operation++ {
			retries.Go(func() { f.ledger.send(d.ctx, f.replicas[operation%len(f.replicas)], operation) })
		}
		f.Eventually(func() bool { return t.Failed() || f.count(`shop.timeline WHERE pending`) == 1 }, patience, poll)
		f.False(t.Failed())
		f.stopWaiting(f.replicas...)
		retries.Wait()
	}
	f.awaitAnswers(rounds)
	f.stop()

	f.ledger.unknown.Store(0)
	sent := int(f.last.Load() / 2)
	for operation := range sent {
		f.ledger.send(f.ctx, f.replicas[operation%len(f.replicas)], operation)
	}
	f.GreaterOrEqual(int(f.ledger.unknown.Load()), 40*rounds, "too little was lost to show anything")
	f.Zero(f.count(`(SELECT FROM orders GROUP BY operation HAVING count(*) > 1) twice`), "duplicated effect")
	f.EqualValues(rounds, f.stats(f.replicas[0]).Restores)
	t.Logf("count: %d asynchronous promotions, %d operations, %d of them held as unknown", rounds, sent, f.ledger.unknown.Load())
}
