package postgres

// The statement for a group can apply any swaps, and the server takes longer to start it than to
// write one row. A lone reservation or outcome has a small statement of its own. That inserts a
// receipt only if it applies the swap. Otherwise it writes nothing, and the statement for a
// group finds out why.

import (
	"github.com/onceward/onceward/driver"
)

// receiptOfOne ends a statement that returns the swap's revision from changed.
const receiptOfOne = `
INSERT INTO onceward.receipts (writer, number, results) SELECT $2, $3, ARRAY[revision] FROM changed
RETURNING results, ` + durable

// insertOneSQL reserves a key under the lease $1. It looks before it inserts, so that
// a replay neither takes a revision, which is a write, nor waits for a row that is locked.
const insertOneSQL = `
WITH changed AS (
	INSERT INTO onceward.records (revision, lease, scope, key, since, due, checksum, data, state, expires)
	SELECT $10 + nextval('onceward.revisions'), id, $4::bytea, $5::bytea, $6, $7, $8, $9, 1, false
	FROM onceward.leases WHERE id = $1 AND ` + live + ` AND $10 = ` + timelineBase + `
		AND NOT EXISTS (SELECT FROM onceward.records WHERE scope = $4 AND key = $5)
	ON CONFLICT (scope, key) DO NOTHING
	RETURNING revision
)` + receiptOfOne

// updateOneSQL changes a row whose revision is $12, and starts no attempt.
const updateOneSQL = `
WITH changed AS (
	UPDATE onceward.records SET revision = $10 + nextval('onceward.revisions'), state = $13, checksum = $8, data = $9, expires = $11,
		lease = CASE $13::smallint WHEN 1 THEN abs(lease) END,
		since = CASE $13::smallint WHEN 1 THEN $6::bigint ELSE $6 + lag END,
		due = CASE $13::smallint WHEN 1 THEN $7::bigint ELSE least($7, 9223372036854775807 - lag) + lag END
	FROM ` + lag + ` clock WHERE scope = $4 AND key = $5 AND revision = $12 AND $10 = ` + timelineBase + `
	RETURNING revision
)` + receiptOfOne

// writeOne is write for a lone swap. Unless it is done, nothing has been applied or ever will be.
func (b *backend) writeOne(swaps []*driver.Swap, base int64) (results []int64, done bool, err error) {
	s := swaps[0]
	// An update waits for a locked row, and other writes wait behind it. So only a first try goes this way.
	updates := isPlainUpdate(s)
	if !updates && !isPlainReservation(s) {
		return nil, false, nil
	}
	number := b.receipts.last.Add(1)
	sql, args := insertOneSQL, append(make([]any, 0, 13), s.Lease, b.receipts.writer, number,
		[]byte(s.Row.Scope), []byte(s.Row.Key), int64(s.Row.Since), int64(s.Row.Due), checksum(&s.Row), s.Row.Data, base)
	if updates {
		sql, args[0] = updateOneSQL, int64(b.Now())
		args = append(args, s.Row.Expires, int64(s.From), int16(s.Row.State))
	}
	results, err = b.sendWrite(number, sql, args...)
	if err == nil && results == nil && s.Guessed {
		return []int64{resultConflict}, true, nil // the store reads the row next, whatever the reason
	}
	return results, err != nil || results != nil, err
}
