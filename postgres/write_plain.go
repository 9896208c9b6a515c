package postgres

// Nearly all writes are plain: they reserve a new key, or change a row that nobody else has changed.
// A group of those has a statement that does nothing else, and so takes the server about a third
// less time. It does not say why it passed over a swap. That swap is tried again, with the
// statement for any group.

import (
	"errors"
	"strconv"
	"strings"

	"github.com/onceward/onceward/driver"
)

var errPassedOver = transientError{errors.New("the record or the server had changed")}

// isPlainReservation reports whether s is the first try to reserve a new key.
func isPlainReservation(s *driver.Swap) bool {
	return s.Err == nil && s.Audit == nil && s.From == 0 && s.Lease != 0 && s.Row.State == driver.Running
}

// isPlainUpdate reports whether s is the first try to change a row, and starts no attempt.
func isPlainUpdate(s *driver.Swap) bool {
	return s.Err == nil && s.Audit == nil && s.From != 0 && s.Lease == 0 && s.Row.State != driver.Absent
}

// In these parts of a statement, $1 is the timeline's base, $2 and $3 name the receipt, and each
// question mark is the next argument. They lock rows in the same order as applySwaps.
const (
	plainReservations = `reserved AS (
	INSERT INTO onceward.records (revision, lease, scope, key, since, due, checksum, data, state, expires)
	SELECT $1 + nextval('onceward.revisions'), held.id, scope, key, since, due, checksum, data, 1, false
	FROM (SELECT id FROM onceward.leases WHERE id = ? AND ` + live + ` AND $1 = ` + timelineBase + `) held,
		(SELECT ` + plainColumns + `) w
	WHERE NOT EXISTS (SELECT FROM onceward.records r WHERE r.scope = w.scope AND r.key = w.key OFFSET 0)
	ON CONFLICT (scope, key) DO NOTHING
	RETURNING checksum, revision
)`
	plainUpdates = `updated AS (
	UPDATE onceward.records r SET revision = $1 + nextval('onceward.revisions'), since = w.since, due = w.due, checksum = w.checksum,
		state = w.state, data = w.data, expires = w.expires, lease = CASE w.state WHEN 1 THEN abs(r.lease) END
	FROM (SELECT ` + plainColumns + `,
		unnest(?::bigint[]) AS was, unnest(?::smallint[]) AS state, unnest(?::boolean[]) AS expires) w, ` + lockRow + `
	WHERE r.ctid = locked.ctid AND $1 = ` + timelineBase + `
		AND (SELECT ` + serverTime + ` + clock_offset - ? <= ` + maxLag + ` FROM onceward.store)
	RETURNING r.checksum, r.revision
)`
	plainColumns = `unnest(?::bytea[]) AS scope, unnest(?::bytea[]) AS key, unnest(?::bigint[]) AS since,
		unnest(?::bigint[]) AS due, unnest(?::integer[]) AS checksum, unnest(?::bytea[]) AS data`
)

var (
	reservePlainSQL = plainSQL(plainReservations, `reserved`)
	updatePlainSQL  = plainSQL(plainUpdates, `updated`)
	mixedPlainSQL   = plainSQL(plainReservations+`, `+plainUpdates, `(TABLE reserved UNION ALL TABLE updated) changed`)
)

// plainSQL makes a statement of parts. If they change any rows, its receipt has the checksums of
// those, and then their revisions. An insert can return only its own columns, so the checksum
// is what tells the swaps apart.
func plainSQL(parts, changed string) string {
	pieces := strings.Split(parts, "?")
	for i := range len(pieces) - 1 {
		pieces[i] += "$" + strconv.Itoa(4+i)
	}
	return `WITH ` + strings.Join(pieces, "") + `
INSERT INTO onceward.receipts (writer, number, results)
SELECT $2, $3, array_agg(checksum::bigint) || array_agg(revision) FROM ` + changed + ` HAVING count(*) > 0
RETURNING results, ` + durable
}

// swapColumns has swaps as an array for each column.
type swapColumns struct {
	scopes, keys, data     [][]byte
	was, since, due, lease []int64
	states                 []int16
	sums                   []int32
	expires                []bool
}

func columnsOf(swaps []*driver.Swap) swapColumns {
	n := len(swaps)
	c := swapColumns{
		scopes: make([][]byte, n), keys: make([][]byte, n), data: make([][]byte, n),
		was: make([]int64, n), since: make([]int64, n), due: make([]int64, n), lease: make([]int64, n),
		states: make([]int16, n), sums: make([]int32, n), expires: make([]bool, n),
	}
	for i, s := range swaps {
		c.scopes[i], c.keys[i], c.data[i] = []byte(s.Row.Scope), []byte(s.Row.Key), s.Row.Data
		c.was[i], c.since[i], c.due[i], c.lease[i] = int64(s.From), int64(s.Row.Since), int64(s.Row.Due), s.Lease
		c.states[i], c.sums[i], c.expires[i] = int16(s.Row.State), checksum(&s.Row), s.Row.Expires
	}
	return c
}

// writePlain is write for a group of plain swaps. Unless it is done, it has sent nothing.
func (b *backend) writePlain(swaps []*driver.Swap, base int64) (results []int64, done bool, err error) {
	var reservations, updates []*driver.Swap
	places := make(map[int64]int, len(swaps)) // by checksum
	for i, s := range swaps {
		switch {
		case isPlainReservation(s) && (len(reservations) == 0 || s.Lease == reservations[0].Lease):
			reservations = append(reservations, s)
		case isPlainUpdate(s):
			updates = append(updates, s)
		default:
			return nil, false, nil
		}
		places[int64(checksum(&s.Row))] = i
	}
	if len(places) < len(swaps) {
		return nil, false, nil // two swaps have the same checksum
	}

	number := b.receipts.last.Add(1)
	sql, args := mixedPlainSQL, []any{base, b.receipts.writer, number}
	if c := columnsOf(reservations); len(reservations) > 0 {
		args = append(args, c.lease[0], c.scopes, c.keys, c.since, c.due, c.sums, c.data)
	} else {
		sql = updatePlainSQL
	}
	if c := columnsOf(updates); len(updates) > 0 {
		args = append(args, c.scopes, c.keys, c.since, c.due, c.sums, c.data, c.was, c.states, c.expires, int64(b.Now()))
	} else {
		sql = reservePlainSQL
	}
	receipt, err := b.sendWrite(number, sql, args...)
	if err != nil {
		return nil, true, err
	}

	results = make([]int64, len(swaps))
	for i, s := range swaps {
		results[i] = resultPassedOver
		if s.Guessed {
			results[i] = resultConflict // the store reads the row next, whatever the reason
		}
	}
	sums, revisions := receipt[:len(receipt)/2], receipt[len(receipt)/2:]
	for i, sum := range sums {
		results[places[sum]] = revisions[i]
	}
	return results, true, nil
}
