package postgres

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward/driver"
)

const (
	// readers is how many queries for records are under way at most. Reads that arrive
	// meanwhile go together in the next, and one large response holds up no others.
	readers     = 2
	maxReadRows = 256
)

// visibleRow is a row as the primary shows it.
type visibleRow struct {
	driver.Row
	// xid is the value of outcomeXID.
	xid uint32
}

// eachVisibleRow is eachRow for a statement that selects columns and outcomeXID.
func eachVisibleRow(rows pgx.Rows, each func(visibleRow)) error {
	var xid int64
	return eachRow(rows, func(row driver.Row) { each(visibleRow{row, uint32(xid)}) }, &xid)
}

func absent(id driver.ID) visibleRow { return visibleRow{Row: driver.Row{ID: id}} }

// read is one caller's Get. row is set before done is closed.
type read struct {
	row  visibleRow
	done chan struct{}
}

// Get returns an outcome only once the synchronous standbys have it.
func (b *backend) Get(ctx context.Context, id driver.ID) (driver.Row, error) {
	row, err := b.getVisible(ctx, id)
	b.countNewKey(err == nil && row.State == driver.Absent)
	if err == nil && b.orphanIfRolledBack(ctx, &row.Row) {
		row.Orphaned = true
	}
	for err == nil && b.needsConfirmation(row.xid) {
		if err := b.awaitStandbys(ctx); err != nil {
			return driver.Row{}, err
		}
		// After a failover, it was another server's standbys that answered.
		before := row
		row, err = b.getVisible(ctx, id)
		if row.Revision == before.Revision {
			break
		}
	}
	return row.Row, err
}

func (b *backend) getVisible(ctx context.Context, id driver.ID) (visibleRow, error) {
	if err := ctx.Err(); err != nil {
		return visibleRow{}, err
	}
	defer b.reading.Add(-1)
	if b.reading.Add(1) == 1 {
		return b.readAlone(ctx, id)
	}
	r := &read{row: absent(id), done: make(chan struct{})}
	limit := time.NewTimer(b.opts.Timeout)
	defer limit.Stop()
	for queue := b.reads; ; {
		select {
		case queue <- r:
			queue = nil
		case <-r.done:
			return r.row, r.row.Damage
		case <-limit.C:
			return visibleRow{}, b.noAnswer()
		case <-ctx.Done():
			return visibleRow{}, ctx.Err()
		case <-b.open.Done():
			return visibleRow{}, context.Cause(b.open)
		}
	}
}

const selectRow = `SELECT ` + columns + `, ` + outcomeXID + ` FROM onceward.records r WHERE scope = $1 AND key = $2`

// readAlone queries in the caller's goroutine, for when no other Get is under way.
// Handing it to a reader and
// back would take longer than the query.
func (b *backend) readAlone(ctx context.Context, id driver.ID) (found visibleRow, err error) {
	err = b.fetch(ctx, statement{sql: selectRow, under: byKey, args: []any{[]byte(id.Scope), []byte(id.Key)}, rows: func(rows pgx.Rows) error {
		found = absent(id)
		return eachVisibleRow(rows, func(row visibleRow) { found = row })
	}})
	if err != nil {
		return visibleRow{}, err
	}
	return found, found.Damage
}

func (b *backend) readLoop() {
	for {
		var group []*read
		select {
		case r := <-b.reads:
			group = append(group, r)
		case <-b.open.Done():
			return
		}
		for more := true; more && len(group) < maxReadRows; {
			select {
			case r := <-b.reads:
				group = append(group, r)
			default:
				more = false
			}
		}
		b.readGroup(group)
	}
}

// readGroup reads a key once, however many ask for it.
func (b *backend) readGroup(group []*read) {
	found := make(map[driver.ID]visibleRow, len(group))
	ids := make([]driver.ID, 0, len(group))
	for _, r := range group {
		if _, listed := found[r.row.ID]; !listed {
			found[r.row.ID], ids = r.row, append(ids, r.row.ID)
		}
	}
	scopes, keys := keysOf(ids)
	err := b.fetch(b.open, statement{sql: `
		SELECT ` + columns + `, ` + outcomeXID + ` FROM unnest($1::bytea[], $2::bytea[]) w (scope, key) JOIN onceward.records r USING (scope, key)`,
		args: []any{scopes, keys},
		rows: func(rows pgx.Rows) error {
			for _, id := range ids {
				found[id] = absent(id)
			}
			return eachVisibleRow(rows, func(row visibleRow) { found[row.ID] = row })
		},
	})
	if abortCode(err) != "" && len(ids) > 1 {
		// A row that the server cannot read must fail its own callers only.
		b.readGroup(group[:len(group)/2])
		b.readGroup(group[len(group)/2:])
		return
	}
	for _, r := range group {
		r.row = found[r.row.ID]
		if err != nil {
			r.row.Damage = err
		}
		close(r.done)
	}
}

func (b *backend) Ended(ctx context.Context, ids []driver.ID) (ended []driver.ID, err error) {
	scopes, keys := keysOf(ids)
	var places []int64
	err = b.fetch(ctx, statement{sql: `
		SELECT ARRAY(
			SELECT n FROM unnest($1::bytea[], $2::bytea[]) WITH ORDINALITY w (scope, key, n)
			WHERE (SELECT ` + leased + ` FROM onceward.records r WHERE r.scope = w.scope AND r.key = w.key) IS NOT TRUE)`,
		args: []any{scopes, keys}, rows: into(&places)})
	for _, n := range places {
		ended = append(ended, ids[n-1])
	}
	return ended, err
}
