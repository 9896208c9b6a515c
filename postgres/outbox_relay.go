package postgres

// A relay claims a lane under its replica's lease, delivers the head, and lets go in the commit that
// records the result. The invariants:
//
//   - Only a claim whose commit was answered leads to a delivery. That commit comes after the
//     message's, so the synchronous standbys have both.
//   - Others take a held lane only when its lease has lapsed, and by then the delivery is cancelled.
//   - Each round has a number. It lets go of the lanes that earlier rounds of this replica claimed and
//     that the relay is not using, so a claim whose answer was lost holds nothing for long. A statement
//     that reaches the server late cannot undo a later claim.

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/logonce"
	"github.com/onceward/onceward/internal/redact"
)

const (
	// A relay asks for work soon after this process has seen some, and then less and less often.
	// Notifications would make all senders' commits queue, and do not pass through a pooler.
	shortestPoll = 2 * time.Millisecond
	longestPoll  = 250 * time.Millisecond
	// roundRows bounds what each statement of a round changes, and so how long it has the lock.
	roundRows = 1000
	// rereadAfter is how long a lane whose head cannot be read is left alone.
	rereadAfter = 10 * time.Second
)

// outboxState is what a replica knows of its relay.
type outboxState struct {
	records driver.Records
	faults  logonce.Faults
	changed chan struct{}
	// active is when work was last seen or expected, since origin.
	active   atomic.Int64
	attached atomic.Bool
	rounds   atomic.Int64

	// These belong to the relay. held has its lanes by their heads, and unsettled
	// means that the next round is known to have something to do.
	held      map[int64]heldLane
	unsettled bool
}

type heldLane struct {
	head, lease, claim int64
	topic, key         string
}

// expectWork makes the relay look now, and often for a while, since a commit may be yet to come.
func (o *outboxState) expectWork() {
	o.active.Store(int64(time.Since(origin)))
	select {
	case o.changed <- struct{}{}:
	default:
	}
}

func (o *outboxState) pollInterval() time.Duration {
	idle := time.Since(origin) - time.Duration(o.active.Load())
	return min(max(idle/2, shortestPoll), longestPoll)
}

// Attach implements driver.Outbox. It makes a round that claims nothing, so that a lack of rights shows at the start.
func (b *backend) Attach() (<-chan struct{}, error) {
	if b.opts.Store.ReadOnly {
		return nil, onceward.ErrReadOnly
	}
	if !b.outbox.attached.CompareAndSwap(false, true) {
		return nil, fmt.Errorf("%w: the store already has a relay in this process; let one Deliver choose by topic", onceward.ErrInvalid)
	}
	b.outbox.held = map[int64]heldLane{}
	if _, err := b.claimLanes(b.open, b.newRound(), 0); abortCode(err) == notPermitted {
		b.outbox.attached.Store(false)
		return nil, fmt.Errorf("the relay cannot start: %w; grant this role SELECT, INSERT, UPDATE and DELETE on all tables of the store's schema", err)
	}
	return b.outbox.changed, nil
}

// Detach implements driver.Outbox. It goes on letting go in the background, in case the
// database is out of reach or a claim is still on its way, until another relay does that.
func (b *backend) Detach() {
	clear(b.outbox.held)
	last := b.newRound()
	letGo := func() { _ = b.writeOutbox(b.open, b.lockOutbox(), statement{sql: releaseSQL, args: last.args()}) }
	letGo()
	b.outbox.attached.Store(false)
	go func() {
		for sleep(b.open, b.opts.Lease/3) && b.outbox.rounds.Load() == last.number {
			letGo()
		}
	}()
}

// round is one look for work.
type round struct {
	lease, number int64
	held          []heldLane
}

func (b *backend) newRound() round {
	return round{lease: b.leases.current.Load().id, number: b.outbox.rounds.Add(1), held: slices.Collect(maps.Values(b.outbox.held))}
}

// args returns the values of abandoned.
func (r round) args() []any {
	return []any{r.lease, r.number, column(r.held, func(l *heldLane) int64 { return l.head })}
}

// abandoned is true of a row r of lanes that is held, and that no live relay is using.
const abandoned = `r.lease IS NOT NULL AND (NOT ` + leased + ` OR r.lease = $1 AND r.claim < $2 AND r.head <> ALL ($3::bigint[]))`

const (
	// lookSQL selects whether a round has lanes to put in order, and when the next is due. It writes nothing.
	lookSQL = `SELECT
		(SELECT true FROM onceward.messages WHERE NOT queued ORDER BY number LIMIT 1) IS NOT NULL
			OR (SELECT true FROM onceward.lanes WHERE lease IS NULL AND due IS NULL LIMIT 1) IS NOT NULL
			OR EXISTS (SELECT FROM onceward.lanes r WHERE ` + abandoned + `),
		coalesce((SELECT due FROM onceward.lanes WHERE lease IS NULL ORDER BY due, head LIMIT 1), 9223372036854775807)`

	releaseSQL = `UPDATE onceward.lanes r SET lease = NULL, due = NULL WHERE ` + abandoned

	queueSQL = `
		WITH queued AS (
			UPDATE onceward.messages SET queued = true
			WHERE number = ANY (ARRAY(SELECT number FROM onceward.messages WHERE NOT queued ORDER BY number LIMIT $1))
			RETURNING topic, key
		)
		INSERT INTO onceward.lanes (head, topic, key) SELECT DISTINCT 0, topic, key FROM queued ON CONFLICT (topic, key) DO NOTHING`

	// advanceSQL looks up the heads of the lanes whose due is null, and deletes those that are empty.
	advanceSQL = `
		WITH found AS MATERIALIZED (
			SELECT l.ctid AS place, m.number, CASE WHEN m.parked THEN 9223372036854775807 ELSE m.due END AS due
			FROM (SELECT ctid, head, topic, key FROM onceward.lanes WHERE lease IS NULL AND due IS NULL ORDER BY due, head LIMIT $1) l
			LEFT JOIN LATERAL (
				(SELECT number, due, parked FROM onceward.messages WHERE number = l.head)
				UNION ALL
				(SELECT number, due, parked FROM onceward.messages WHERE topic <> '' AND (topic, key) = (l.topic, l.key) ORDER BY topic, key, number LIMIT 1)
				LIMIT 1
			) m ON true
		), emptied AS (
			DELETE FROM onceward.lanes WHERE ctid = ANY (ARRAY(SELECT place FROM found WHERE number IS NULL))
		)
		UPDATE onceward.lanes l SET head = f.number, due = f.due FROM found f WHERE l.ctid = f.place AND f.number IS NOT NULL`

	// claimSQL passes over the lanes in $5 and $6. The relay may still be in them under a lease that has lapsed.
	claimSQL = `
		UPDATE onceward.lanes r SET lease = $1, claim = $2
		WHERE ctid = ANY (ARRAY(
			SELECT ctid FROM onceward.lanes
			WHERE lease IS NULL AND due <= $3 AND (topic, key) NOT IN (SELECT * FROM unnest($5::bytea[], $6::bytea[]))
			ORDER BY due, head LIMIT $4
		)) AND EXISTS (SELECT FROM onceward.leases WHERE id = $1 AND ` + live + `)
		RETURNING head`

	headsSQL = `SELECT ` + messageColumns + `, m.number FROM onceward.messages m WHERE number = ANY ($1::bigint[]) ORDER BY due, number`

	postponeSQL = `UPDATE onceward.lanes SET lease = NULL, due = $4 WHERE lease = $1 AND claim = $2 AND head = ANY ($3::bigint[])`
)

// Due implements driver.Outbox.
func (b *backend) Due(ctx context.Context, limit int, busy func(topic, key string) bool) (due []driver.Message, next time.Duration, err error) {
	o := &b.outbox
	maps.DeleteFunc(o.held, func(_ int64, l heldLane) bool { return !busy(l.topic, l.key) })
	due, next, err = b.takeDue(ctx, min(limit, roundRows))
	if err != nil && b.open.Err() == nil {
		b.outboxLog().StoreFailed(ctx, "reading the outbox", err)
	}
	return due, next, err
}

func (b *backend) takeDue(ctx context.Context, limit int) (due []driver.Message, next time.Duration, err error) {
	o := &b.outbox
	lease, err := b.Lease()
	if err != nil {
		return nil, 0, err
	}
	r := b.newRound()
	r.lease = lease.ID
	if !o.unsettled {
		var soonest int64
		if err := b.repeat(ctx, b.confirmPool, statement{sql: lookSQL, args: r.args(), rows: into(&o.unsettled, &soonest)}); err != nil {
			return nil, 0, err
		}
		wait := driver.Time(soonest).Sub(b.Now())
		switch {
		case o.unsettled:
			o.active.Store(int64(time.Since(origin)))
		case limit == 0:
			return nil, longestPoll, nil
		case wait > 0:
			return nil, min(wait, o.pollInterval()), nil
		}
	}
	o.unsettled = false
	heads, err := b.claimLanes(ctx, r, limit)
	if err != nil || len(heads) == 0 {
		return nil, o.pollInterval(), err
	}
	if due, err = b.readHeads(ctx, r, heads); err != nil {
		return nil, 0, err
	}
	for i, m := range due {
		due[i].Held = lease.Held
		o.held[int64(m.Number)] = heldLane{head: int64(m.Number), lease: r.lease, claim: r.number, topic: m.Topic, key: m.Key}
	}
	// After a pause, a delivery must not start under a lease whose timer has yet to fire.
	if now, err := b.Lease(); err != nil || now.ID != lease.ID {
		return nil, shortestPoll, err
	}
	o.active.Store(int64(time.Since(origin)))
	return due, shortestPoll, nil
}

// claimLanes puts the lanes in order, claims some that are due, and returns their heads.
func (b *backend) claimLanes(ctx context.Context, r round, limit int) (heads []int64, err error) {
	err = b.writeOutbox(ctx, b.claimStatements(r, limit, &heads)...)
	return heads, err
}

func (b *backend) claimStatements(r round, limit int, heads *[]int64) []statement {
	topics := column(r.held, func(l *heldLane) []byte { return []byte(l.topic) })
	keys := column(r.held, func(l *heldLane) []byte { return []byte(l.key) })
	return []statement{
		b.lockOutbox(),
		{sql: releaseSQL, args: r.args()},
		{sql: queueSQL, args: []any{roundRows}},
		{sql: advanceSQL, args: []any{roundRows}},
		{sql: claimSQL, args: []any{r.lease, r.number, int64(b.Now()), limit, topics, keys}, rows: func(rows pgx.Rows) (err error) {
			*heads, err = pgx.CollectRows(rows, pgx.RowTo[int64])
			return err
		}},
	}
}

// readHeads returns the sound messages among heads. It is not part of the claim, because a replica
// that is paused while bodies are sent to it would keep the lock.
func (b *backend) readHeads(ctx context.Context, r round, heads []int64) (sound []driver.Message, err error) {
	var all []driver.Message
	cipher := b.keys.Cipher()
	err = b.repeat(ctx, b.confirmPool, statement{sql: headsSQL, args: []any{heads}, rows: func(rows pgx.Rows) (err error) {
		all, err = pgx.CollectRows(rows, b.scanMessage)
		return err
	}})
	var damaged []int64
	for _, m := range all {
		if m = b.decryptMessage(cipher, m); m.Damage != nil {
			damaged = append(damaged, int64(m.Number))
		} else {
			sound = append(sound, m)
		}
	}
	if err == nil && len(damaged) > 0 {
		err = b.writeOutbox(ctx, b.lockOutbox(), statement{sql: postponeSQL, args: []any{r.lease, r.number, damaged, int64(b.Now().Add(rereadAfter))}})
	}
	return sound, err
}

// recordSQL counts a delivery whoever holds the lane, and a failure only under its own claim. It names a
// message by its ID too, because a number can be given again after a failover. It selects the failures that count.
// A plan that was made while the outbox was nearly empty would read the whole backlog for a plain join. So lanes
// are joined by ctid alone, and the conditions with ANY repeat the joins of messages.
const recordSQL = `
	WITH r AS MATERIALIZED (
		SELECT *, (SELECT ctid FROM onceward.lanes l WHERE l.topic = u.topic AND l.key = u.key) AS place
		FROM unnest($1::bigint[], $2::bigint[], $3::bigint[], $4::bytea[], $5::bytea[], $6::text[], $7::boolean[], $8::integer[], $9::boolean[], $10::bigint[], $11::bytea[])
			u (head, lease, claim, topic, key, id, delivered, attempts, park, due, error)
	), released AS (
		UPDATE onceward.lanes l SET lease = NULL, due = NULL FROM r
		WHERE l.ctid = r.place AND (l.lease = r.lease AND l.claim = r.claim OR l.lease IS NULL AND r.delivered)
		RETURNING r.*
	), deleted AS (
		DELETE FROM onceward.messages m USING r WHERE m.number = ANY ($1) AND m.number = r.head AND m.id = r.id AND r.delivered
	), retried AS (
		UPDATE onceward.messages m SET error = f.error FROM released f
		WHERE m.number = ANY ($1) AND m.number = f.head AND m.id = f.id AND NOT f.delivered AND m.attempts <> f.attempts
	)
	UPDATE onceward.messages m SET error = f.error, attempts = least(m.attempts + 1, 2147483646), parked = f.park, due = f.due FROM released f
	WHERE m.number = ANY ($1) AND m.number = f.head AND m.id = f.id AND NOT f.delivered AND m.attempts = f.attempts
	RETURNING m.number`

// Record implements driver.Outbox. It is safe to repeat.
func (b *backend) Record(ctx context.Context, results []driver.DeliveryResult) error {
	o := &b.outbox
	lanes := column(results, func(r *driver.DeliveryResult) heldLane { return o.held[int64(r.Number)] })
	cipher, release, err := b.keys.Hold(ctx)
	if err != nil {
		b.outboxLog().StoreFailed(ctx, "recording deliveries", err)
		return err
	}
	defer release()
	var counted []int64
	err = b.writeOutbox(ctx, b.lockOutbox(), recordStatement(results, lanes, cipher, b.Now(), &counted))
	if err != nil {
		b.outboxLog().StoreFailed(ctx, "recording deliveries", err)
		return err
	}
	var failed []driver.Message
	for i, r := range results {
		delete(o.held, lanes[i].head)
		if slices.Contains(counted, lanes[i].head) {
			failed = append(failed, driver.Message{ID: r.ID, Topic: lanes[i].topic, Key: lanes[i].key, Attempts: r.Attempts + 1, Parked: r.Park, Error: redact.Error(r.Err)})
		}
	}
	b.outboxLog().DeliveriesFailed(failed)
	o.unsettled = true
	return nil
}

// recordStatement is recordSQL for results, and for the lane of each.
func recordStatement(results []driver.DeliveryResult, lanes []heldLane, cipher driver.Cipher, now driver.Time, counted *[]int64) statement {
	type result = driver.DeliveryResult
	return statement{sql: recordSQL, args: []any{
		column(lanes, func(l *heldLane) int64 { return l.head }),
		column(lanes, func(l *heldLane) int64 { return l.lease }),
		column(lanes, func(l *heldLane) int64 { return l.claim }),
		column(lanes, func(l *heldLane) []byte { return []byte(l.topic) }),
		column(lanes, func(l *heldLane) []byte { return []byte(l.key) }),
		column(results, func(r *result) string { return r.ID }),
		column(results, func(r *result) bool { return r.Err == nil }),
		column(results, func(r *result) int32 { return int32(min(r.Attempts, math.MaxInt32)) }),
		column(results, func(r *result) bool { return r.Park }),
		column(results, func(r *result) int64 { return int64(now.Add(r.Delay)) }),
		column(results, func(r *result) []byte { return storedFailure(cipher, r) }),
	}, rows: func(rows pgx.Rows) (err error) {
		*counted, err = pgx.CollectRows(rows, pgx.RowTo[int64])
		return err
	}}
}

// storedFailure returns what the column error gets for a result.
func storedFailure(cipher driver.Cipher, r *driver.DeliveryResult) []byte {
	if r.Err == nil {
		return []byte{}
	}
	return []byte(driver.EncryptDeliveryError(cipher, r.ID, redact.Error(r.Err)))
}
