package postgres

import (
	"testing"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
)

func TestAPoolerThatDropsPreparedStatementsIsRefusedAtTheStartWithARemedyThatWorks(t *testing.T) {
	t.Parallel()
	for code, order := range map[string]string{duplicateStatement: "server_round_robin = 0", undefinedStatement: "server_round_robin = 1"} {
		t.Run(code, func(t *testing.T) {
			t.Parallel()
			d := newDatabase(t)
			url := pgtest.Pooler(t, d.url, "pool_mode = transaction", order)
			a := d.replicaOn(d.pool(url+"&default_query_exec_mode=exec"), Options{})
			d.NoError(d.reserve(a, request("k")).Complete(d.ctx, response))
			// This leaves the pooler with two sessions of the server.
			tx, err := a.backend.pool.Begin(d.ctx)
			d.NoError(err)
			d.is(a, "k", onceward.StateCompleted)
			d.NoError(tx.Rollback(d.ctx))

			for _, readOnly := range []bool{true, false} {
				_, err := Connect(d.ctx, url, Options{Store: onceward.Options{ReadOnly: readOnly}})
				d.ErrorContains(err, "default_query_exec_mode=exec")
				d.Equal(code, abortCode(err))
				d.NotErrorIs(err, onceward.ErrDamaged)
			}
		})
	}
}

func TestAPoolerThatKeepsSessionsIsAccepted(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replicaOn(d.pool(pgtest.Pooler(t, d.url, "pool_mode = session")+"&pool_max_conns=1"), Options{})
	d.NoError(d.reserve(a, request("k")).Complete(d.ctx, response))
}
