package postgres

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/storetest"
)

func TestBehaviour(t *testing.T) {
	t.Parallel()
	// A behaviour borrows a database, since a new schema and connections cost more than it does.
	spare := make(chan *database, 4)
	for range cap(spare) {
		d := newDatabase(t)
		d.sidePool = d.pool(d.url, watchCancelledWaits)
		spare <- d
	}
	storetest.Run(t, func(t *testing.T, opts onceward.Options) storetest.Env {
		lent := <-spare
		t.Cleanup(func() {
			_, err := lent.admin.Exec(lent.ctx, `DELETE FROM onceward.records; DELETE FROM onceward.turns;
				DELETE FROM onceward.leases; DELETE FROM onceward.receipts; DELETE FROM onceward.audit;
				DELETE FROM onceward.settings; UPDATE onceward.store SET clock_offset = 0`)
			spare <- lent
			require.NoError(t, err)
		})
		e := &env{opts: Options{Store: opts}, database: &database{
			Assertions: require.New(t), t: t, ctx: t.Context(), url: lent.url, admin: lent.admin, sidePool: lent.sidePool, alwaysGuesses: true,
		}}
		e.current = e.replica(e.opts)
		return e
	})
}

type env struct {
	*database
	opts    Options
	current replica
}

func (e *env) Store() *onceward.Store { return e.current.Store }

func (e *env) Advance(d time.Duration) {
	e.advance(d, e.current)
	e.current.tick()
}

func (e *env) Crash() {
	e.current.backend.stop(onceward.ErrClosed)
	e.lapse(e.current)
	e.current = e.replica(e.opts)
	e.current.tick()
}
