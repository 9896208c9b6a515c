package postgres

import (
	"context"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward"
)

// book inserts a row in a step, and then returns ending.
func (d *database) book(c *onceward.Claim, name string, ending func() error) (int, error) {
	return StepTx(d.ctx, c, name, func(ctx context.Context, tx pgx.Tx, _ string) (id int, err error) {
		if err := tx.QueryRow(ctx, `INSERT INTO orders DEFAULT VALUES RETURNING id`).Scan(&id); err != nil {
			return id, err
		}
		return id, ending()
	})
}

func succeed() error { return nil }

func TestAStepCommitsWithItsRowsAndAnotherReplicaResumes(t *testing.T) {
	d := newShop(t)
	a, b := d.replica(Options{}), d.replica(Options{})
	req := request("k")
	req.InSteps = true

	c := d.reserve(a, req)
	first, err := d.book(c, "kept", succeed)
	d.NoError(err)
	_, err = d.book(c, "flaky", func() error { return errBoom })
	d.ErrorIs(err, errBoom)
	_, err = d.book(c, "refused", func() error { return onceward.Final(errBoom) })
	d.ErrorAs(err, new(*onceward.FailedError))
	d.refused(b, req, onceward.ErrInProgress) // a step's commit leaves the record under its lease

	var resumed *onceward.Claim
	_, err = d.book(c, "late", func() error {
		d.lapse(a)
		resumed = d.reserve(b, req)
		return nil
	})
	d.ErrorIs(err, onceward.ErrClaimLost)
	d.Equal(1, d.count(`orders`))

	again, err := d.book(resumed, "kept", succeed)
	d.NoError(err)
	d.Equal(first, again)
	_, err = d.book(resumed, "refused", succeed)
	d.ErrorAs(err, new(*onceward.FailedError))
	var steps sync.WaitGroup
	errs := make([]error, 2)
	for i, name := range []string{"flaky", "late"} {
		steps.Go(func() { _, errs[i] = d.book(resumed, name, succeed) })
	}
	steps.Wait()
	d.Equal([]error{nil, nil}, errs)
	d.Equal(3, d.count(`orders`))
	d.NoError(resumed.Complete(d.ctx, onceward.Response{}))
}
