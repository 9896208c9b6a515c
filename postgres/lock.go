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
	// lockRetention is how long the row of a released lock is kept. TryLock reads from it when the
	// lock was last taken, so it must outlast the longest backoff between calls of a reconciler.
	lockRetention = time.Hour
	// deleteGarbageEvery is how often rows that nobody needs any more are deleted.
	deleteGarbageEvery = time.Minute
)

// locks numbers the locks that this replica takes, and knows which it still holds.
// Each lock is a row of the table onceward.turns.
type locks struct {
	mu   sync.Mutex
	last int64
	held map[int64]struct{}
}

func (t *locks) acquire() int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.last++
	t.held[t.last] = struct{}{}
	return t.last
}

func (t *locks) release(number int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.held, number)
}

func (t *locks) list() (last int64, held []int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.last, slices.AppendSeq([]int64{}, maps.Keys(t.held))
}

// The conflicting row can be newer than the statement's snapshot, which then lacks its holder's
// lease. So the holder counts as dead only if the snapshot shows the same holder.
const tryLockSQL = `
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
	scope, key, number := []byte(id.Scope), []byte(id.Key), b.locks.acquire()
	var taken bool
	err = b.fetch(ctx, statement{
		sql: tryLockSQL, args: []any{scope, key, lease.ID, number, int64(b.Now()), int64(unless)}, rows: into(&taken),
	})
	if err != nil || !taken {
		b.locks.release(number)
		return nil, err
	}
	return &driver.Lock{Lease: lease, Unlock: func() {
		b.locks.release(number)
		_ = b.fetch(lease.Held, statement{ // if this fails, releaseStaleLocks does it later
			sql:  `UPDATE onceward.turns SET lease = NULL WHERE scope = $1 AND key = $2 AND lease = $3 AND number = $4`,
			args: []any{scope, key, lease.ID, number},
		})
	}}, nil
}

// releaseStaleLocks releases the locks that the table shows as this replica's, and that it no longer
// holds. It also deletes the receipts of a replica that only commits in transactions.
func (b *backend) releaseStaleLocks() error {
	last, held := b.locks.list()
	return b.fetch(b.open, statement{sql: `
		WITH spent AS (DELETE FROM onceward.receipts WHERE writer = $4 AND number = ANY ($5))
		UPDATE onceward.turns SET lease = NULL WHERE lease = $1 AND number <= $2 AND number <> ALL ($3)`,
		args: []any{b.leases.current.Load().id, last, held, b.receipts.writer, b.receipts.takeSpent()}})
}

// deleteGarbage deletes lapsed leases, old receipts, and the rows of old locks and of replicas that died long ago.
func (b *backend) deleteGarbage() error {
	return b.fetch(b.open, statement{sql: `
		WITH lapsed AS (
			DELETE FROM onceward.leases WHERE id IN (SELECT id FROM onceward.leases WHERE NOT (` + live + `) FOR UPDATE SKIP LOCKED)
		), dead AS (
			DELETE FROM onceward.replicas WHERE id IN (SELECT id FROM onceward.replicas WHERE renewed < now() - interval '30 days' FOR UPDATE SKIP LOCKED)
		), old AS (
			DELETE FROM onceward.receipts WHERE ctid = ANY (ARRAY(
				SELECT ctid FROM onceward.receipts WHERE written < now() - interval '7 days' FOR UPDATE SKIP LOCKED))
		)
		DELETE FROM onceward.turns WHERE ctid = ANY (ARRAY(
			SELECT ctid FROM onceward.turns r WHERE began < $1 AND NOT ` + leased + ` FOR UPDATE SKIP LOCKED))`,
		args: []any{int64(b.Now().Add(-lockRetention))}})
}

// cleanupLoop reports no failure: each round makes up for those before it, and
// heartbeatLoop says when the database is out of reach.
func (b *backend) cleanupLoop() {
	var lastDeleted time.Time
	for sleep(b.open, b.opts.Lease/10) {
		if err := b.releaseStaleLocks(); err != nil || time.Since(lastDeleted) < deleteGarbageEvery {
			continue
		}
		if err := b.deleteGarbage(); err == nil {
			lastDeleted = time.Now()
		}
	}
}
