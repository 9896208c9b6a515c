package postgres

// Writes that wait while one commit is under way go together in the next, as one
// statement. No two replicas can deadlock over it: it inserts first, in the order of
// the keys, and then passes over any row that is locked instead of waiting for it.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// A group holds at most maxGroupBytes, where a swap weighs its data and rowBytes.
// That keeps its results small enough for the server to send without waiting.
const (
	maxGroupBytes = 8 << 20
	rowBytes      = 8 << 10
)

// A swap's result is its revision, or one of these.
const (
	resultConflict = -1
	resultLocked   = -2
	resultLapsed   = -3
	// resultServerChanged means that the base was not timelineBase.
	resultServerChanged = -4
	// resultPassedOver means that writePlain did not apply the swap.
	resultPassedOver = -5
)

// lag is how far the replica's clock, $1, is behind, if it has missed some time as
// on a machine that was suspended. Retention must not start that much too early.
const lag = `(SELECT CASE WHEN behind > ` + maxLag + ` THEN behind ELSE 0 END AS lag
	FROM (SELECT ` + serverTime + ` + clock_offset - $1 AS behind FROM onceward.store OFFSET 0) s)`

// maxLag is the most nanoseconds of lag that are ignored.
const maxLag = `5000000000`

const lockRow = `LATERAL (SELECT ctid FROM onceward.records
	WHERE scope = w.scope AND key = w.key AND revision = w.was FOR UPDATE SKIP LOCKED) locked`

// applied is true of a swap in w that has changed a row.
const applied = `revision IN (TABLE inserted UNION ALL TABLE updated UNION ALL TABLE deleted)`

const (
	writeSQL        = applySwaps + storeResults
	auditedWriteSQL = applySwaps + auditSwaps + storeResults
)

const applySwaps = `
WITH w AS MATERIALIZED (
	SELECT n, scope, key, was, state, checksum, data, expires, nullif(lease, 0) AS lease,
		$15 + nextval('onceward.revisions') AS revision, same_server,
		CASE state WHEN 1 THEN since ELSE since + lag END AS since,
		CASE state WHEN 1 THEN due ELSE least(due, 9223372036854775807 - lag) + lag END AS due,
		same_server AND (lease = 0 OR lease = ANY (ARRAY(SELECT id FROM onceward.leases WHERE ` + live + `))) AS allowed
	FROM ` + lag + ` clock, (SELECT ($15 = ` + timelineBase + `) IS TRUE AS same_server OFFSET 0) server,
		unnest($5::bytea[], $6::bytea[], $7::bigint[], $8::smallint[], $9::bigint[], $10::bigint[], $11::bigint[], $12::integer[], $13::bytea[], $14::boolean[])
		WITH ORDINALITY u (scope, key, was, state, since, due, lease, checksum, data, expires, n)
), inserted AS (
	INSERT INTO onceward.records (revision, since, due, lease, checksum, state, scope, key, data, expires)
	SELECT revision, since, due, lease, checksum, state, scope, key, data, expires FROM w
	WHERE allowed AND was = 0 AND state <> 0
		AND NOT EXISTS (SELECT FROM onceward.records r WHERE r.scope = w.scope AND r.key = w.key OFFSET 0)
	ON CONFLICT (scope, key) DO NOTHING
	RETURNING revision
), updated AS (
	UPDATE onceward.records r SET revision = w.revision, since = w.since, due = w.due, checksum = w.checksum,
		state = w.state, data = w.data, expires = w.expires, lease = CASE w.state WHEN 1 THEN coalesce(w.lease, abs(r.lease)) END
	FROM w, ` + lockRow + ` WHERE w.allowed AND w.was <> 0 AND w.state <> 0 AND r.ctid = locked.ctid
	RETURNING w.revision
), deleted AS (
	DELETE FROM onceward.records r USING w, ` + lockRow + ` WHERE w.same_server AND w.was <> 0 AND w.state = 0 AND r.ctid = locked.ctid
	RETURNING w.revision
), spent AS (
	DELETE FROM onceward.receipts WHERE writer = $2 AND number = ANY ($4)
)`

const storeResults = `
INSERT INTO onceward.receipts (writer, number, results) VALUES ($2, $3, ARRAY(
	SELECT CASE
		WHEN ` + applied + ` THEN revision
		WHEN NOT same_server THEN -4
		WHEN NOT allowed THEN -3
		WHEN was <> coalesce((SELECT revision FROM onceward.records r WHERE r.scope = w.scope AND r.key = w.key), 0) THEN -1
		WHEN was = 0 AND state = 0 THEN revision
		ELSE -2 END
	FROM w ORDER BY n))
RETURNING results, ` + durable

// transientError is the error of a swap that was not applied, and is worth another try.
type transientError struct{ error }

var errLocked = transientError{errors.New("another transaction holds the record's row")}

func (b *backend) Swap(ctx context.Context, swaps ...*driver.Swap) {
	if b.opts.Store.ReadOnly {
		driver.Fail(swaps, onceward.ErrReadOnly)
		return
	}
	defer b.followAttempt(ctx, swaps)
	if len(swaps) == 1 && swaps[0].Guessed {
		b.swapGuess(ctx, swaps)
		return
	}
	for len(swaps) > 0 {
		n, total := 1, weight(swaps[:1])
		for ; n < len(swaps); n++ {
			total += weight(swaps[n : n+1])
			if total > maxGroupBytes {
				break
			}
		}
		b.swapWithRetry(ctx, swaps[:n])
		swaps = swaps[n:]
	}
}

func weight(swaps []*driver.Swap) (total int) {
	for _, s := range swaps {
		total += len(s.Row.Data) + rowBytes
	}
	return total
}

// swapWithRetry queues swaps until each has its result, or the time is up. It waits
// outside the queue, so that a locked row holds up nobody else.
func (b *backend) swapWithRetry(ctx context.Context, swaps []*driver.Swap) {
	limited, cancel := context.WithTimeout(ctx, b.opts.Timeout)
	defer cancel()
	cause := errors.New("earlier writes are still waiting for the database")
	for wait := backoff(0); b.open.Err() == nil && b.writes.Submit(limited, swaps, weight(swaps)) == nil; {
		var left []*driver.Swap
		for _, s := range swaps {
			if a, ok := errors.AsType[transientError](s.Err); ok {
				left, cause = append(left, s), a.error
			}
		}
		if len(left) == 0 {
			return
		}
		swaps = left
		wait.next(limited)
	}
	driver.Fail(swaps, b.whyStopped(ctx, fmt.Errorf("not written in %v: %w", b.opts.Timeout, cause)))
}

func (b *backend) flush(group [][]*driver.Swap) {
	swaps := slices.Concat(group...)
	slices.SortStableFunc(swaps, func(x, y *driver.Swap) int { return x.Row.Compare(y.Row.ID) })
	// A statement can change a row only once, so only the first swap of each goes.
	firsts := slices.CompactFunc(slices.Clone(swaps), func(x, y *driver.Swap) bool { return x.Row.ID == y.Row.ID })
	base, done := b.timeline.beginWrite(firsts)
	b.commit(firsts, base, time.Now().Add(b.opts.Timeout))
	done()
	var first *driver.Swap
	for _, s := range swaps {
		switch {
		case first == nil || s.Row.ID != first.Row.ID:
			first = s
		case s.From == first.From && (first.Err == nil || errors.Is(first.Err, driver.ErrConflict)):
			// That revision is gone. A storm of duplicates must not need a commit for each.
			s.Err = driver.ErrConflict
		default:
			s.Err = errLocked
		}
	}
}

// commit applies swaps in one transaction. If the server refuses it, commit halves
// them until it has the ones at fault, so that they cost nobody else their write.
func (b *backend) commit(swaps []*driver.Swap, base int64, splitUntil time.Time) {
	results, err := b.write(swaps, base)
	switch {
	case err == nil:
		// After a pause, work must not start under a lease whose timer has yet to fire.
		_ = b.leases.current.Load().check()
		for i, s := range swaps {
			b.setResult(s, results[i])
		}
	case errors.Is(err, driver.ErrInDoubt):
		// A reservation that landed after all would run for as long as its lease does.
		for _, s := range swaps {
			b.abandonLease(s.Lease, fmt.Errorf("%w: it was given up when a commit was left in doubt", errLeaseLost))
		}
		driver.Fail(swaps, err)
	case abortCode(err) != "" && len(swaps) > 1 && time.Now().Before(splitUntil):
		b.commit(swaps[:len(swaps)/2], base, splitUntil)
		b.commit(swaps[len(swaps)/2:], base, splitUntil)
	case isTransient(err):
		driver.Fail(swaps, transientError{err})
	default:
		driver.Fail(swaps, err)
	}
}

func (b *backend) setResult(s *driver.Swap, result int64) {
	s.Err, s.Row.Revision = nil, 0
	switch {
	case result == resultConflict:
		s.Err = driver.ErrConflict
	case result == resultPassedOver:
		s.Err = errPassedOver
	case result == resultLocked:
		s.Err = errLocked
	case result == resultServerChanged:
		s.Err = transientError{b.timeline.refused()}
	case result == resultLapsed:
		b.abandonLease(s.Lease, errLapsed)
		s.Err = errLapsed
	case s.Row.State != driver.Absent:
		s.Row.Revision = uint64(result)
	}
}

// write returns a result for each swap. With any error but ErrInDoubt, none is ever applied.
func (b *backend) write(swaps []*driver.Swap, base int64) (results []int64, err error) {
	if !b.receipts.tooManySpent() {
		shortcut := b.writePlain
		if len(swaps) == 1 {
			shortcut = b.writeOne
		}
		if results, done, err := shortcut(swaps, base); done {
			return results, err
		}
	}
	c := columnsOf(swaps)
	number := b.receipts.last.Add(1)
	sql, args := writeSQL, []any{
		int64(b.Now()), b.receipts.writer, number, b.receipts.takeSpent(),
		c.scopes, c.keys, c.was, c.states, c.since, c.due, c.lease, c.sums, c.data, c.expires, base,
	}
	if audit := auditArgs(b.keys.Cipher(), swaps); audit != nil {
		sql, args = auditedWriteSQL, append(args, audit...)
	}
	return b.sendWrite(number, sql, args...)
}

// sendWrite runs a statement that inserts the receipt with this number if it changes anything, and
// returns the receipt's results and durable. The results are nil if it inserted none.
func (b *backend) sendWrite(number int64, sql string, args ...any) (results []int64, err error) {
	// This takes half of the timeout, and leaves the rest to send the swaps again, if this connection has gone silent.
	ctx, cancel := context.WithTimeout(context.Background(), b.opts.Timeout/2)
	defer cancel()
	err = b.send(ctx, b.writer, statement{sql: sql, args: args, rows: into(&results, nil), selfContained: true})
	if inDoubt(err) {
		results, err = b.commitResult(b.writer, number, err)
	}
	if err == nil && results != nil {
		b.receipts.spend(number)
	}
	return results, err
}
