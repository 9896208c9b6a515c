package postgres

import (
	"cmp"
	"context"
	"encoding/binary"
	"math"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward/driver"
)

// The conditions of the partial indexes, exactly as schema.sql has them.
const (
	running = `state = 1`
	settled = `state BETWEEN 2 AND 4`
	unknown = `state = 5`
)

// page selects up to $1 rows, and stops after the one that reaches $2 bytes.
func page(where, order string) string {
	return `SELECT ` + columns + ` FROM (
		SELECT *, sum(octet_length(data)) OVER (ORDER BY ` + order + ` ROWS UNBOUNDED PRECEDING) - octet_length(data) AS before
		FROM (SELECT * FROM onceward.records r WHERE ` + where + ` ORDER BY ` + order + ` LIMIT $1) r
	) r WHERE before < $2 ORDER BY ` + order
}

// runningPage sorts the keys of all the running rows, which are few, and fetches
// only a page of them. The planner would walk the whole primary key instead.
func runningPage(where string) string {
	return `WITH open AS MATERIALIZED (SELECT scope, key FROM onceward.records r WHERE ` + where + `) ` +
		page(`ctid = ANY (ARRAY(
			SELECT (SELECT ctid FROM onceward.records r WHERE r.scope = o.scope AND r.key = o.key)
			FROM (SELECT * FROM open WHERE (scope, key) > ($3, $4) ORDER BY scope, key LIMIT $1) o))`, `scope, key`)
}

const dueRange = ` AND (due, revision) > ($3, $4) AND due <= $5`

var (
	scans = map[driver.Set]string{
		driver.AllRunning:   runningPage(running),
		driver.AllOrphaned:  runningPage(running + ` AND NOT ` + leased),
		driver.UnknownByDue: page(unknown+dueRange, `due, revision`),
		driver.SettledByDue: page(settled+dueRange, `due, revision`),
		driver.RestByKey:    page(`state <> 1 AND (scope, key) > ($3, $4)`, `scope, key`),
	}
	scanScope = page(`state <> 1 AND scope = $3 AND key > $4`, `key`)
)

// cursor is a row's place in every order: due, revision, the scope's length, scope, key.
func cursor(row *driver.Row) []byte {
	b := binary.BigEndian.AppendUint64(nil, uint64(row.Due))
	b = binary.BigEndian.AppendUint64(b, row.Revision)
	b = binary.BigEndian.AppendUint32(b, uint32(len(row.Scope)))
	return append(append(b, row.Scope...), row.Key...)
}

func parseCursor(b []byte) (due, revision int64, scope, key []byte) {
	if b == nil {
		return math.MinInt64, 0, []byte{}, []byte{}
	}
	end := 20 + binary.BigEndian.Uint32(b[16:])
	return int64(binary.BigEndian.Uint64(b)), int64(binary.BigEndian.Uint64(b[8:])), b[20:end], b[end:]
}

func (b *backend) Scan(ctx context.Context, q driver.Query) (p driver.Page, err error) {
	due, revision, scope, key := parseCursor(q.After)
	if q.After == nil && q.DueFrom != 0 {
		due = int64(q.DueFrom)
	}
	st := statement{sql: scans[q.Set], args: []any{q.Limit, driver.MaxPageBytes, scope, key}}
	switch {
	case q.Set == driver.UnknownByDue || q.Set == driver.SettledByDue:
		st.args = append(st.args[:2], due, revision, int64(cmp.Or(q.DueBy, driver.Never)))
	case q.Set == driver.RestByKey && q.Scope != "":
		st.sql, st.args[2] = scanScope, []byte(q.Scope)
	}
	var size int
	st.rows = func(rows pgx.Rows) error {
		p.Rows, size = nil, 0
		return eachRow(rows, func(row driver.Row) { p.Rows, size = append(p.Rows, row), size+len(row.Data) })
	}
	if err := b.fetch(ctx, st); err != nil {
		return driver.Page{}, err
	}
	if len(p.Rows) >= q.Limit || size >= driver.MaxPageBytes {
		p.Next = cursor(&p.Rows[len(p.Rows)-1])
	}
	return p, nil
}

func (b *backend) UnknownDigest(ctx context.Context) (digest int64, err error) {
	err = b.fetch(ctx, statement{
		sql:  `SELECT coalesce(sum(hashint8(revision)), 0) FROM onceward.records WHERE ` + unknown,
		rows: into(&digest),
	})
	return digest, err
}

// sampleBytes is how much of the table Usage reads. PostgreSQL keeps no count of
// rows, and one kept here would be a row for every replica to queue on.
const sampleBytes int64 = 128 << 20

// Usage counts running and unknown rows, and estimates the others from a sample
// once the table is larger than sampleBytes.
func (b *backend) Usage(ctx context.Context) (c driver.Usage, err error) {
	err = b.fetch(ctx, statement{sql: `
		WITH sample AS MATERIALIZED (SELECT least(1, $1::bigint::float8 / (pg_relation_size('onceward.records') + 1)) AS part)
		SELECT (SELECT count(*) FROM onceward.records WHERE ` + running + `),
			(count(*) FILTER (WHERE state = 2) / (SELECT part FROM sample))::bigint,
			(count(*) FILTER (WHERE state = 3) / (SELECT part FROM sample))::bigint,
			(count(*) FILTER (WHERE state = 4) / (SELECT part FROM sample))::bigint,
			(SELECT count(*) FROM onceward.records WHERE ` + unknown + `),
			(SELECT count(*) FROM (
				SELECT FROM onceward.records WHERE ` + unknown + ` AND due <= $2
				UNION ALL SELECT FROM onceward.records WHERE ` + settled + ` AND due <= $2 LIMIT $3) backlog),
			pg_total_relation_size('onceward.records')
		FROM onceward.records TABLESAMPLE SYSTEM ((SELECT 100 * part FROM sample)) REPEATABLE (0)`,
		args: []any{sampleBytes, int64(b.Now()), driver.MaxBacklog},
		rows: into(&c.Rows[driver.Running], &c.Rows[driver.Completed], &c.Rows[driver.Failed],
			&c.Rows[driver.Retryable], &c.Rows[driver.Unknown], &c.Backlog, &c.Bytes),
	})
	c.UsedBytes = c.Bytes
	return c, err
}
