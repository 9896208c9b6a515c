package postgres

import (
	"context"
	"errors"
	"path/filepath"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward"
)

var errBoom = errors.New("boom")

func newShop(t *testing.T) *database {
	t.Parallel()
	d := newDatabase(t)
	d.exec(`CREATE TABLE orders (id serial, item text UNIQUE DEFERRABLE INITIALLY DEFERRED)`)
	return d
}

// order inserts a row under DoTx, and then calls after.
func (d *database) order(r replica, key string, after func(pgx.Tx) error) (id int, replayed bool, err error) {
	return DoTx(d.ctx, r.Store, request(key), func(ctx context.Context, tx pgx.Tx, _ *onceward.Claim) (id int, err error) {
		if err = tx.QueryRow(ctx, `INSERT INTO orders (item) VALUES ($1) RETURNING id`, key).Scan(&id); err != nil || after == nil {
			return id, err
		}
		return id, after(tx)
	})
}

func (d *database) tx(r replica, opts pgx.TxOptions) pgx.Tx {
	tx, err := r.backend.pool.BeginTx(d.ctx, opts)
	d.NoError(err)
	d.t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	_, err = tx.Exec(d.ctx, `INSERT INTO orders DEFAULT VALUES`)
	d.NoError(err)
	return tx
}

func TestDoTxCommitsTheEffectWithTheRecordOrNeither(t *testing.T) {
	d := newShop(t)
	a := d.replica(Options{})
	for name, fail := range map[string]func(pgx.Tx) error{
		"an error":          func(pgx.Tx) error { return errBoom },
		"its own commit":    func(tx pgx.Tx) error { return tx.Commit(d.ctx) },
		"its own rollback":  func(tx pgx.Tx) error { return tx.Rollback(d.ctx) },
		"a swallowed error": func(tx pgx.Tx) error { _, _ = tx.Exec(d.ctx, `SELECT 1/0`); return nil },
		"a deferred check": func(tx pgx.Tx) error {
			_, err := tx.Exec(d.ctx, `INSERT INTO orders (item) VALUES ('k')`)
			return err
		},
	} {
		_, _, err := d.order(a, "k", fail)
		d.Error(err, name)
		d.is(a, "k", onceward.StateRetryable)
	}
	d.Panics(func() { _, _, _ = d.order(a, "k", func(pgx.Tx) error { panic(errBoom) }) })
	_, _, err := d.order(a, "refused", func(pgx.Tx) error { return onceward.Final(errBoom) })
	d.ErrorAs(err, new(*onceward.FailedError))
	d.Zero(d.count(`orders`))

	first, _, err := d.order(a, "k", nil)
	d.NoError(err)
	again, replayed, err := d.order(d.replica(Options{}), "k", nil)
	d.NoError(err)
	d.True(replayed)
	d.Equal(first, again)
	d.Equal(1, d.count(`orders`))
}

func TestAnOwnerPausedInDoTxCannotCommitAfterAnotherHasRun(t *testing.T) {
	d := newShop(t)
	a, b := d.replica(Options{}), d.replica(Options{})
	_, _, err := d.order(a, "k", func(pgx.Tx) error {
		d.lapse(a)
		_, _, err := DoTx(d.ctx, b.Store, request("k"), func(ctx context.Context, tx pgx.Tx, _ *onceward.Claim) (int, error) {
			_, err := tx.Exec(ctx, `INSERT INTO orders (item) VALUES ('by b')`)
			return 0, err
		})
		d.NoError(err, "no verdict is needed")
		return nil
	})
	d.ErrorIs(err, onceward.ErrClaimLost)
	d.Zero(d.count(`orders WHERE item <> 'by b'`))
}

func TestATransactionWhoseCommitGoesUnansweredIsLookedUp(t *testing.T) {
	d := newShop(t)
	a, relay := d.relayed(Options{Timeout: 4 * time.Second})
	for _, delivered := range []bool{true, false} {
		key := map[bool]string{true: "arrived", false: "never arrived"}[delivered]
		caught, wait := relay.Catch("Q\x00\x00\x00\x0bcommit"), background(func() error {
			_, _, err := d.order(a, key, nil)
			return err
		})
		link := <-caught
		if delivered {
			link.Deliver()
		}
		link.HangUp() // the server goes on holding an undelivered transaction's locks
		err := wait()
		d.Equal(delivered, err == nil, "%v", err)
		d.NotErrorIs(err, onceward.ErrNotRecorded)

		_, replayed, err := d.order(a, key, nil)
		d.NoError(err)
		d.Equal(delivered, replayed)
		d.Equal(1, d.count(`orders WHERE item = $1`, key))
	}
}

func TestCommitRefusesATransactionThatCouldNotKeepThePromise(t *testing.T) {
	d := newShop(t)
	a := d.replica(Options{})
	early := d.tx(a, pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
	claim := d.reserve(a, request("k"))
	d.ErrorContains(Commit(d.ctx, early, claim, response), "snapshot")

	outer := d.tx(a, pgx.TxOptions{})
	savepoint, err := outer.Begin(d.ctx)
	d.NoError(err)
	d.ErrorContains(Commit(d.ctx, savepoint, claim, response), "savepoint")
	d.NoError(outer.Rollback(d.ctx))
	d.Zero(d.count(`orders`))

	d.NoError(Commit(d.ctx, d.tx(a, pgx.TxOptions{IsoLevel: pgx.Serializable}), claim, response))
	d.Equal(response, d.is(a, "k", onceward.StateCompleted).Response)
	d.ErrorIs(Commit(d.ctx, d.tx(a, pgx.TxOptions{}), claim, response), onceward.ErrClaimLost)
	d.Equal(1, d.count(`orders`))

	d.NoError(Commit(d.ctx, d.tx(a, pgx.TxOptions{}), nil, response), "a request without a key")
	d.Equal(2, d.count(`orders`))
}

func TestCommitRefusesATransactionOnAnotherDatabaseAndTheClaimGoesOn(t *testing.T) {
	d, other := newShop(t), newDatabase(t)
	other.exec(`CREATE TABLE orders ()`)
	a, stranger := d.replica(Options{}), other.replica(Options{})
	claim := d.reserve(a, request("k"))
	other.reserve(stranger, request("k")) // at the same revision

	d.ErrorIs(Commit(d.ctx, other.tx(stranger, pgx.TxOptions{}), claim, response), onceward.ErrInvalid)
	other.is(stranger, "k", onceward.StateRunning)
	d.NoError(claim.Release(d.ctx, nil))
}

func TestAStoreInAFileCannotCommitWithATransaction(t *testing.T) {
	d := newShop(t)
	s, err := onceward.Open(filepath.Join(t.TempDir(), "keys.db"), onceward.Options{})
	d.NoError(err)
	defer s.Close()
	file := replica{Store: s}
	_, _, err = d.order(file, "k", nil)
	d.ErrorIs(err, errors.ErrUnsupported)
	d.ErrorIs(Commit(d.ctx, d.tx(d.replica(Options{}), pgx.TxOptions{}), d.reserve(file, request("k")), response), errors.ErrUnsupported)
	d.Zero(d.count(`orders`))
}

func TestWorkMayRollBackToASavepoint(t *testing.T) {
	d := newShop(t)
	a := d.replica(Options{})
	work := func(tx pgx.Tx) error {
		for _, ending := range []error{errBoom, nil, errBoom} {
			d.ErrorIs(pgx.BeginFunc(d.ctx, tx, func(savepoint pgx.Tx) error {
				_, err := savepoint.Exec(d.ctx, `INSERT INTO orders DEFAULT VALUES`)
				return errors.Join(err, ending)
			}), ending)
		}
		return nil
	}
	_, _, err := d.order(a, "k", work)
	d.NoError(err)
	req := request("steps")
	req.InSteps = true
	_, err = StepTx(d.ctx, d.reserve(a, req), "order", func(_ context.Context, tx pgx.Tx, _ string) (int, error) { return 0, work(tx) })
	d.NoError(err)
	d.Equal(2, d.count(`orders WHERE item IS NULL`))

	claim, own := d.reserve(a, request("own")), d.tx(a, pgx.TxOptions{})
	d.NoError(work(own))
	d.ErrorContains(Commit(d.ctx, own, claim, response), "one more nested transaction")
	own = d.tx(a, pgx.TxOptions{})
	d.NoError(pgx.BeginFunc(d.ctx, own, work))
	d.NoError(Commit(d.ctx, own, claim, response))
	d.Equal(4, d.count(`orders WHERE item IS NULL`))
}
