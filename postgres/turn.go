package postgres

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/onceward/onceward/driver"
)

const (
	// A turn that is over is kept for longer than the longest backoff between look-ups.
	keepTurns = time.Hour
	// collectEvery is how often rows that nobody needs any more are deleted.
	collectEvery = time.Minute
)

// turns numbers the turns of this replica, and knows which are not over.
type turns struct {
	mu   sync.Mutex
	last int64
	held map[int64]struct{}
}

func (t *turns) begin() int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.last++
	t.held[t.last] = struct{}{}
	return t.last
}

func (t *turns) end(number int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.held, number)
}

func (t *turns) list() (last int64, held []int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.last, slices.AppendSeq([]int64{}, maps.Keys(t.held))
}

// The row that conflicts can be newer than the statement's view of the leases, so
// its holder counts as dead only if that view has the same holder.
const takeTurnSQL = `
	INSERT INTO onceward.turns AS r (scope, key, lease, number, began) VALUES ($1, $2, $3, $4, $5)
	ON CONFLICT (scope, key) DO UPDATE SET lease = $3, number = $4, began = $5
	WHERE r.lease = $3 AND r.number = $4 OR r.began < $6 AND (r.lease IS NULL OR
		NOT ` + leased + ` AND r.lease = (SELECT lease FROM onceward.turns WHERE scope = $1 AND key = $2))
	RETURNING true`

func (b *backend) TryLock(ctx context.Context, id driver.ID, unless driver.Time) (*driver.Lock, error) {
	lease, err := b.Lease()
	if err != nil {
		return nil, err
	}
	scope, key, number := []byte(id.Scope), []byte(id.Key), b.turns.begin()
	var taken bool
	err = b.fetch(ctx, statement{
		sql: takeTurnSQL, args: []any{scope, key, lease.ID, number, int64(b.Now()), int64(unless)}, rows: into(&taken),
	})
	if err != nil || !taken {
		b.turns.end(number)
		return nil, err
	}
	return &driver.Lock{Lease: lease, Unlock: func() {
		b.turns.end(number)
		_ = b.fetch(lease.Held, statement{ // or else tidy ends it
			sql:  `UPDATE onceward.turns SET lease = NULL WHERE scope = $1 AND key = $2 AND lease = $3 AND number = $4`,
			args: []any{scope, key, lease.ID, number},
		})
	}}, nil
}

// tidy ends the turns that the table shows as this replica's, and that it does not
// have. It also deletes the receipts of a replica that only commits in transactions.
func (b *backend) tidy() error {
	last, held := b.turns.list()
	return b.fetch(b.open, statement{sql: `
		WITH spent AS (DELETE FROM onceward.receipts WHERE writer = $4 AND number = ANY ($5))
		UPDATE onceward.turns SET lease = NULL WHERE lease = $1 AND number <= $2 AND number <> ALL ($3)`,
		args: []any{b.leases.current.Load().id, last, held, b.receipts.writer, b.receipts.takeSpent()}})
}

// collect deletes what replicas leave behind.
func (b *backend) collect() error {
	return b.fetch(b.open, statement{sql: `
		WITH lapsed AS (
			DELETE FROM onceward.leases WHERE id IN (SELECT id FROM onceward.leases WHERE NOT (` + live + `) FOR UPDATE SKIP LOCKED)
		), old AS (
			DELETE FROM onceward.receipts WHERE ctid = ANY (ARRAY(
				SELECT ctid FROM onceward.receipts WHERE written < now() - interval '7 days' FOR UPDATE SKIP LOCKED))
		)
		DELETE FROM onceward.turns WHERE ctid = ANY (ARRAY(
			SELECT ctid FROM onceward.turns r WHERE began < $1 AND NOT ` + leased + ` FOR UPDATE SKIP LOCKED))`,
		args: []any{int64(b.Now().Add(-keepTurns))}})
}

// tidyLoop reports no failure: each round makes up for those before it, and
// keepLoop says when the database is out of reach.
func (b *backend) tidyLoop() {
	var collected time.Time
	for sleep(b.open, b.opts.Lease/10) {
		if b.tidy() == nil && time.Since(collected) >= collectEvery && b.collect() == nil {
			collected = time.Now()
		}
	}
}
