package postgres

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
)

// endSession closes the connection of tx under it, as a kill does, and waits for the server to notice.
func (d *database) endSession(tx pgx.Tx) {
	var pid int32
	d.NoError(tx.QueryRow(d.ctx, `SELECT pg_backend_pid()`).Scan(&pid))
	d.NoError(tx.Conn().PgConn().Conn().Close())
	d.Eventually(func() bool { return d.count(`pg_stat_activity WHERE pid = $1`, pid) == 0 }, patience, poll)
}

func TestDoTxFreesItsKeyOnceTheServerHasRolledBack(t *testing.T) {
	for name, through := range map[string]func(*database) string{
		"directly":         func(d *database) string { return d.url },
		"through a pooler": func(d *database) string { return pgtest.Pooler(d.t, d.url, "pool_mode = transaction") },
	} {
		t.Run(name, func(t *testing.T) {
			d := newShop(t)
			url := through(d)
			d.alwaysGuesses = url != d.url
			a, b := d.replicaOn(d.pool(url), Options{}), d.replicaOn(d.pool(url), Options{})
			_, _, err := d.order(a, "k", func(tx pgx.Tx) error {
				b.tick()
				_, _, err := d.order(b, "k", nil)
				d.ErrorIs(err, onceward.ErrInProgress, "the transaction is alive")
				d.endSession(tx)
				_, replayed, err := d.order(b, "k", nil)
				d.NoError(err, "the lease has an hour to go")
				d.False(replayed)
				return nil
			})
			d.Error(err)
			d.Equal(1, d.count(`orders`))
			d.Equal(2, d.is(a, "k", onceward.StateCompleted).Attempt)
		})
	}
}

func TestAnEndedSessionFreesNothingPastThePointOfNoReturn(t *testing.T) {
	d := newShop(t)
	a, b := d.replica(Options{}), d.replica(Options{})
	for key, want := range map[string]onceward.State{"plain": onceward.StateRetryable, "marked": onceward.StateRunning} {
		_, _, err := DoTx(d.ctx, a.Store, request(key), func(ctx context.Context, tx pgx.Tx, c *onceward.Claim) (int, error) {
			if key == "marked" {
				d.NoError(c.MarkNoReturn(ctx))
			}
			d.endSession(tx)
			b.tick()
			d.is(b, key, want)
			return 0, errBoom
		})
		d.ErrorIs(err, errBoom)
	}
	b.tick()
	d.Zero(d.count(`onceward.sessions`))
}

func TestDoTxFreesItsKeyAfterNotes(t *testing.T) {
	d := newShop(t)
	a, b := d.replica(Options{}), d.replica(Options{})
	for key, want := range map[string]onceward.State{"plain": onceward.StateRetryable, "marked": onceward.StateRunning} {
		_, _, err := DoTx(d.ctx, a.Store, request(key), func(ctx context.Context, tx pgx.Tx, c *onceward.Claim) (int, error) {
			if key == "marked" {
				d.NoError(c.MarkNoReturn(ctx))
			}
			d.NoError(c.Note(ctx, "order", "7"))
			d.NoError(c.Note(ctx, "item", "tea"))
			b.tick()
			d.is(b, key, onceward.StateRunning)
			d.endSession(tx)
			b.tick()
			d.is(b, key, want)
			d.Equal(want == onceward.StateRunning, c.MarkNoReturn(ctx) == nil, "whether the owner may act")
			return 0, errBoom
		})
		d.ErrorIs(err, errBoom)
	}
}

// If the record stayed an orphan, it would be unknown, and open to a verdict, while its owner acts.
func TestAnOwnerThatWritesAfterItsSessionHasEndedIsNoOrphan(t *testing.T) {
	d := newShop(t)
	a, b := d.replica(Options{}), d.replica(Options{})
	_, _, err := DoTx(d.ctx, a.Store, request("k"), func(ctx context.Context, tx pgx.Tx, c *onceward.Claim) (int, error) {
		d.endSession(tx)
		b.backend.orphanRolledBack(d.ctx)
		d.NoError(c.MarkNoReturn(ctx))
		b.tick()
		d.is(b, "k", onceward.StateRunning)
		return 0, errBoom
	})
	d.ErrorIs(err, errBoom)
}

func TestANoteOfAnotherReservationAtTheSameRevisionFreesNothing(t *testing.T) {
	d := newShop(t)
	a := d.replica(Options{})
	d.reserve(a, request("k"))
	d.exec(`INSERT INTO onceward.sessions SELECT revision, 0, ~checksum FROM onceward.records`) // as after a failover
	a.tick()
	d.is(a, "k", onceward.StateRunning)
}

func TestAnErrorInSQLLeavesTheOutcomeToItsOwner(t *testing.T) {
	d := newShop(t)
	a, b := d.replica(Options{}), d.replica(Options{})
	_, _, err := d.order(a, "k", func(tx pgx.Tx) error {
		_, failure := tx.Exec(d.ctx, `SELECT 1/0`)
		_, _, err := d.order(b, "k", nil)
		d.ErrorIs(err, onceward.ErrInProgress)
		return onceward.Final(failure)
	})
	d.ErrorAs(err, new(*onceward.FailedError))
}

func TestDoTxNeedsOneConnectionAndLeavesTheIsolationToItsWork(t *testing.T) {
	d := newShop(t)
	a := d.replicaOn(d.pool(d.url, func(c *pgxpool.Config) {
		c.MaxConns, c.ConnConfig.RuntimeParams["default_transaction_isolation"] = 1, "repeatable read"
	}), Options{})
	for _, again := range []bool{false, true} {
		durability, replayed, err := DoTx(d.ctx, a.Store, request("k'\\\x00"), func(ctx context.Context, tx pgx.Tx, _ *onceward.Claim) (setting string, err error) {
			if _, err := tx.Exec(ctx, `SET TRANSACTION ISOLATION LEVEL SERIALIZABLE`); err != nil {
				return "", err
			}
			err = tx.QueryRow(ctx, `SHOW synchronous_commit`).Scan(&setting)
			return setting, err
		})
		d.NoError(err)
		d.Equal(again, replayed)
		d.Equal("on", durability)
	}
}
