package postgres

// A pending change is concluded once the replicas have reported, or have had time to. Nothing was lost
// if every replica that was in service has reported so. Settings prove nothing: the server that was
// promoted need not be the synchronous standby, and a recovery to an earlier time keeps them too.
//
// Any other change is a restore, with the effects that it has on a file: every record that is not final
// becomes unknown, and so does a request without a record that was first sent before it.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward/driver"
)

// restoreLimit bounds the reading and rewriting of the records that are not final. It takes one scan of the table.
const restoreLimit = 10 * time.Minute

var errRestored = fmt.Errorf("%w: the database may have lost commits, in a failover or a restore", errLeaseLost)

// reports describes the replicas that were in service when the database's history ends.
type reports struct {
	expected, missing int
	// due means that no more are waited for.
	due bool
}

// readReports waits half a lease for a replica that has not reported. Unless commits waited for a
// standby, a replica may have started whose row is lost. It gets two of its heartbeats to report.
func (b *backend) readReports(ctx context.Context, base int64) (r reports, err error) {
	err = b.send(ctx, b.leasePool, statement{sql: `
		SELECT count(*), count(*) FILTER (WHERE reported <> $1),
			(SELECT clock_timestamp() - noticed FROM onceward.timeline) >= coalesce(max(length), $2::bigint * interval '1 microsecond') *
				CASE WHEN bool_or(reported <> $1) THEN 0.5 WHEN bool_and(synchronous) THEN 0 ELSE 0.2 END
		FROM onceward.replicas
		WHERE length IS NOT NULL AND renewed + length > (SELECT max(renewed) FROM onceward.replicas WHERE length IS NOT NULL)`,
		args: []any{base, b.opts.Lease.Microseconds()}, rows: into(&r.expected, &r.missing, &r.due)})
	return r, err
}

// conclude takes a step towards ending the pending change.
func (b *backend) conclude(ctx context.Context, s *status) error {
	if s.lost {
		b.endLease(errRestored)
	}
	r, err := b.readReports(ctx, s.base)
	if err != nil {
		return err
	}
	if !r.due {
		return errAwaitsReports
	}
	complete := r.expected > 0 && r.missing == 0
	if !complete && !s.lost {
		return b.send(ctx, b.leasePool, statement{
			sql:  `UPDATE onceward.timeline t SET ` + markWritten + `, lost = true WHERE base = $1 AND pending AND ` + sameServer,
			args: []any{s.base},
		})
	}
	if !s.lost {
		return b.recordConclusion(ctx, s, driver.AuditFailover, "every replica found all its commits")
	}

	finding := "it has lost commits"
	until := b.Now()
	switch {
	case complete:
		until = min(until, s.until)
	case r.expected == 0:
		finding = "it may have lost commits, and no replica was in service to tell"
	default:
		finding = fmt.Sprintf("it may have lost commits, and %d of %d replicas did not report", r.missing, r.expected)
	}
	s.restored = max(s.restored, until)
	ctx, cancel := context.WithTimeout(b.open, restoreLimit)
	defer cancel()
	for again := true; again; {
		if again, err = b.doubtOpenRows(ctx, s.base); err != nil {
			return fmt.Errorf("holding as unknown what the database may have lost: %w", err)
		}
	}
	return b.recordConclusion(ctx, s, driver.AuditRestore, finding)
}

// recordConclusion ends the change and writes its audit entry, unless another replica has done so, or has
// reported since s was read. A restore ends every lease, so that no reservation lands that was decided before it.
func (b *backend) recordConclusion(ctx context.Context, s *status, action, finding string) error {
	entry := driver.NewAuditEntry(context.Background(), action, b.Epoch(), b.Now())
	entry.Detail = s.cause + "; " + finding
	var c auditColumns
	c.add(b.keys.Cipher(), entry)
	return b.send(ctx, b.leasePool, statement{sql: `
		WITH ended AS (
			UPDATE onceward.timeline t SET ` + markWritten + `, pending = false, concluded = base, cause = $4
			WHERE base = $1 AND pending AND lost = $2 AND until = $3 AND ` + sameServer + ` RETURNING lost
		), restored AS (
			INSERT INTO onceward.settings (name, value) SELECT $5::bytea, $6::bytea FROM ended WHERE lost
			ON CONFLICT (name) DO UPDATE SET value = excluded.value
		), lapsed AS (
			DELETE FROM onceward.leases WHERE (SELECT lost FROM ended)
		), silent AS (
			UPDATE onceward.replicas SET length = NULL WHERE reported <> $1 AND EXISTS (TABLE ended)
		)
		INSERT INTO onceward.audit (id, since, count, checksum, data)
		SELECT $7::bytea, $8::bigint, (SELECT count(*) FROM onceward.records WHERE ` + unknown + ` AND revision > $1), $9::integer, $10::bytea FROM ended`,
		args: []any{
			s.base, s.lost, int64(s.until), entry.Detail, []byte(driver.RestoredSetting), strconv.AppendInt(nil, int64(s.restored), 10),
			c.ids[0], c.since[0], c.sums[0], c.data[0],
		}})
}

// doubtOpenRows makes unknown the rows that are not final, and were written before this base. It
// reports whether some had changed meanwhile.
func (b *backend) doubtOpenRows(ctx context.Context, base int64) (conflicts bool, err error) {
	const open = `state IN (1, 4, 5) AND revision < $1`
	var groups [][]driver.ID
	err = b.send(ctx, b.leasePool, statement{
		sql: `SELECT scope, key, octet_length(data) FROM onceward.records WHERE ` + open, args: []any{base},
		rows: func(rows pgx.Rows) error {
			var scope, key []byte
			size, total := 0, maxGroupBytes
			_, err := pgx.ForEachRow(rows, []any{&scope, &key, &size}, func() error {
				if total += size + rowBytes; total > maxGroupBytes {
					groups, total = append(groups, nil), size+rowBytes
				}
				groups[len(groups)-1] = append(groups[len(groups)-1], driver.ID{Scope: string(scope), Key: string(key)})
				return nil
			})
			return err
		},
	})
	if err != nil {
		return false, err
	}
	for _, ids := range groups {
		var found []driver.Row
		scopes, keys := keysOf(ids)
		err := b.send(ctx, b.leasePool, statement{sql: `
			SELECT ` + columns + ` FROM unnest($2::bytea[], $3::bytea[]) w (scope, key) JOIN onceward.records r USING (scope, key) WHERE ` + open,
			args: []any{base, scopes, keys},
			rows: func(rows pgx.Rows) error { return eachRow(rows, func(row driver.Row) { found = append(found, row) }) }})
		if err != nil {
			return false, err
		}
		var swaps []*driver.Swap
		for _, row := range found {
			doubted, err := b.records.Doubt(row, b.Now())
			if errors.Is(err, driver.ErrDamaged) {
				continue // its key is refused, and a repair makes it unknown
			}
			if err != nil {
				return false, err
			}
			swaps = append(swaps, &driver.Swap{Row: doubted, From: row.Revision})
		}
		changed, err := b.writeDoubted(swaps, base)
		if err != nil {
			return false, err
		}
		conflicts = conflicts || changed
	}
	return conflicts, nil
}

// writeDoubted applies swaps of different rows with a base that no other write has yet. It reports
// whether another replica was writing some of those rows.
func (b *backend) writeDoubted(swaps []*driver.Swap, base int64) (conflicts bool, err error) {
	slices.SortFunc(swaps, func(x, y *driver.Swap) int { return x.Row.Compare(y.Row.ID) })
	for group := range slices.Chunk(swaps, maxGroupBytes/rowBytes) {
		b.commit(group, base, time.Now().Add(b.opts.Timeout))
		for _, s := range group {
			switch {
			case errors.Is(s.Err, driver.ErrConflict):
				conflicts = true
			case s.Err != nil:
				return false, s.Err
			}
		}
	}
	return conflicts, nil
}
