package postgres

import (
	"context"
	"math"

	"github.com/onceward/onceward/driver"
)

const (
	// minExpired is the fewest rows that are deleted unread. The store sweeps fewer one by one.
	minExpired = 64
	// maxExpired bounds one statement, and so the time for which it holds its rows.
	maxExpired = 2048
)

// expireSQL deletes up to $3 rows that fell due from $1 to $2, unless there are fewer than $4. It
// returns how many it found and deleted, and when the last fell due. A row that has changed since
// it was found is judged again by its new version.
const expireSQL = `
WITH found AS MATERIALIZED (
	SELECT ctid, due FROM onceward.records WHERE ` + settled + ` AND due BETWEEN $1 AND $2 AND expires AND $5 = ` + timelineBase + `
	ORDER BY due LIMIT $3
), deleted AS (
	DELETE FROM onceward.records
	WHERE ctid = ANY (ARRAY(SELECT ctid FROM found)) AND expires AND due <= $2 AND (SELECT count(*) FROM found) >= $4
	RETURNING 1
)
SELECT count(*), (SELECT count(*) FROM deleted), coalesce(max(due), 0) FROM found`

// Expire implements driver.Expirer. It uses the pool, so that no caller's write waits behind it.
func (b *backend) Expire(ctx context.Context, now driver.Time) (total int, err error) {
	for from := int64(math.MinInt64); ; {
		var found, deleted int
		limited, cancel := context.WithTimeout(ctx, b.opts.Timeout)
		base, done := b.timeline.beginWrite(nil)
		err := b.send(limited, b.pool, statement{
			sql: expireSQL, args: []any{from, int64(now), maxExpired, minExpired, base}, rows: into(&found, &deleted, &from),
		})
		done()
		cancel()
		if isTransient(err) {
			// The store sweeps what is left. That passes over a locked row, and reports a lasting failure.
			return total, nil
		}
		if err != nil {
			return total, err
		}
		total += deleted
		if found < maxExpired {
			return total, nil
		}
	}
}
