package postgres

// A database can go back in time: a standby that was behind is promoted, or a backup is restored.
// The one row of the table timeline names the server that the store was last seen on. The invariants:
//
//   - Every write of a record or a lease names the row's base, and is applied only if the row has
//     that base and names the server that runs the statement. So a change of server stops all writes.
//   - Whoever notices the change gives the row a new base. A revision is the base plus a number from
//     the sequence, so no revision of a lost history is given out again.
//   - A replica writes with a new base only after it has reported whether the database has what it
//     acknowledged to that replica (timeline_witness.go), and only once no change is pending.
//   - A change that may have lost commits is pending until it is concluded (timeline_restore.go).
//     A restart and an upgrade lose none, so they are never pending, unless a replica reports a loss.

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/onceward/onceward/driver"
)

// sameServer is true if the row t of timeline was written on this server since it last started, and in this
// table. The path of the table's file changes with a copy of the database, and with a restore of the table.
const sameServer = `t.started = pg_postmaster_start_time() AND t.file = pg_relation_filepath(t.tableoid)`

// timelineBase is the row's base, or null if the row names another server. A write is applied only
// if that is the base with which it was sent.
const timelineBase = `(SELECT t.base FROM onceward.timeline t WHERE ` + sameServer + `)`

// markWritten belongs in every update of the row. A dump keeps the column and not the row's xmin, so
// the two differ once it is restored. Physical backups, standbys and pg_upgrade keep both.
const markWritten = `written = pg_current_xact_id()`

// noBase is the base of a replica that may not write.
const noBase = -1

var (
	errServerChanged = errors.New("the database has restarted, failed over or been restored, and takes writes again once the replicas have checked what it has kept")
	errAwaitsReports = fmt.Errorf("%w; not all of them have reported yet", errServerChanged)
)

// timeline is what this replica knows of the database's history.
type timeline struct {
	// writing is shared by each write, from before it is sent until the witness has its result.
	writing sync.RWMutex
	// base is written under writing, and only by the goroutine that renews the lease.
	base    int64
	witness witness
	// recheck gets a signal when a write is refused.
	recheck chan struct{}

	// These are the status's when it was last acted on. They belong to the goroutine that renews the lease.
	known     bool
	concluded int64
	restored  driver.Time
}

// beginWrite returns the base with which to send swaps. Call done once they have their results.
func (t *timeline) beginWrite(swaps []*driver.Swap) (base int64, done func()) {
	t.writing.RLock()
	t.witness.forgetDeleted(swaps)
	return t.base, func() {
		t.witness.remember(swaps)
		t.writing.RUnlock()
	}
}

// refused returns the error of a write whose base was not timelineBase, and has the heartbeat look into it.
func (t *timeline) refused() error {
	select {
	case t.recheck <- struct{}{}:
	default:
	}
	return errServerChanged
}

// setBase waits for the writes that are under way. After noBase, a former primary that is still
// running acknowledges nothing more to this replica.
func (t *timeline) setBase(base int64) {
	t.writing.Lock()
	defer t.writing.Unlock()
	t.base = base
}

// location is where the store's tables are.
type location struct {
	// cluster is the system identifier, and number the ID of the WAL timeline. Both are empty
	// if the server does not show them.
	cluster, number string
	major           int
	// database and table are OIDs.
	database, table int64
}

// changeFrom says why commits may have been lost since the store was at old, or returns "" if none were.
func (l location) changeFrom(old location, reloaded bool) string {
	switch {
	case reloaded || l.table != old.table:
		return "the store was restored from a dump, or copied by logical replication"
	case l.cluster == "" || old.cluster == "":
		return "the server has restarted or been replaced, and does not show its timeline"
	case l.cluster != old.cluster && l.major > old.major:
		return "" // pg_upgrade moves the files of a server that was shut down into a new cluster
	case l.cluster != old.cluster || l.database != old.database:
		return "the store is in a copy of its database"
	case l.number != old.number:
		return fmt.Sprintf("a promotion or a point-in-time recovery took the database from timeline %s to %s", old.number, l.number)
	}
	return ""
}

// status is the row of timeline, and what goes with it.
type status struct {
	exists bool
	base   int64
	// current is sameServer, and reloaded means that the row has come from a dump.
	current, reloaded bool
	recorded, actual  location
	// started is the server's start, which tells it from any other that a later statement may reach.
	started time.Time
	standby bool

	// cause and lost describe the change that is pending, or else the last, whose base was concluded.
	pending, lost bool
	cause         string
	concluded     int64
	// until is the latest time at which a replica thinks that the former primary took writes.
	until    driver.Time
	restored driver.Time

	// beat and reported are from this replica's row of replicas. They are -1 if it has none.
	beat, reported int64
}

const (
	majorVersion = `current_setting('server_version_num')::integer / 10000`
	databaseOID  = `(SELECT oid::bigint FROM pg_database WHERE datname = current_database())`
)

func (b *backend) readStatus(ctx context.Context) (s status, err error) {
	var restored []byte
	err = b.send(ctx, b.leasePool, statement{sql: `
		SELECT true, t.base, coalesce(` + sameServer + `, false), t.xmin <> t.written::xid,
			t.cluster, t.number, t.major, t.database, t.relation,
			` + majorVersion + `, ` + databaseOID + `, t.tableoid::bigint, pg_postmaster_start_time(), pg_is_in_recovery(),
			t.pending, t.lost, t.cause, t.concluded, t.until, (SELECT value FROM onceward.settings WHERE name = $2),
			coalesce(r.beat, -1), coalesce(r.reported, -1)
		FROM onceward.timeline t LEFT JOIN onceward.replicas r ON r.id = $1`,
		args: []any{b.receipts.writer, []byte(driver.RestoredSetting)},
		rows: into(&s.exists, &s.base, &s.current, &s.reloaded,
			&s.recorded.cluster, &s.recorded.number, &s.recorded.major, &s.recorded.database, &s.recorded.table,
			&s.actual.major, &s.actual.database, &s.actual.table, &s.started, &s.standby,
			&s.pending, &s.lost, &s.cause, &s.concluded, &s.until, &restored, &s.beat, &s.reported)})
	if err != nil || restored == nil {
		return s, err
	}
	at, err := strconv.ParseInt(string(restored), 10, 64)
	s.restored = driver.Time(at)
	return s, err
}

// findChange completes s.actual, and returns why commits may have been lost, or "".
func (b *backend) findChange(ctx context.Context, s *status) (cause string, err error) {
	// The timeline in pg_control_checkpoint lags behind a promotion. That in the name of the current WAL file does not.
	err = b.send(ctx, b.leasePool, statement{sql: `
		SELECT system_identifier::text, ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::bigint::text
		FROM pg_control_system()`,
		rows: into(&s.actual.cluster, &s.actual.number)})
	switch code := abortCode(err); {
	case err == nil, s.standby:
	case code == notPermitted || code == undefinedFunction || code == notSupported || code == notPossibleNow:
		b.log.Warn("onceward: the server does not show its timeline, so each of its restarts is checked as a failover is", "error", err.Error())
	default:
		return "", err
	}
	if s.recorded.major == 0 {
		return "", nil // this is the store's first server
	}
	return s.actual.changeFrom(s.recorded, s.reloaded), nil
}

// The SQLSTATE codes with which a server declines to show its timeline.
const (
	notSupported      = "0A000"
	undefinedFunction = "42883"
	notPossibleNow    = "55000"
)

// recordChange gives the row a new base and the server's location, unless another replica has done so first.
// With a cause, the change is pending.
//
// The base is at least the time in microseconds. A lost history has reached that only if it made
// a million writes a second, and a revision stays within the integers that JSON keeps exact.
func (b *backend) recordChange(ctx context.Context, s *status, cause string) error {
	at := s.actual
	return b.send(ctx, b.leasePool, statement{sql: `
		UPDATE onceward.timeline t SET ` + markWritten + `,
			base = CASE major WHEN 0 THEN base ELSE greatest(base + nextval('onceward.revisions') + 1000000, ` + serverTime + ` / 1000) END,
			started = pg_postmaster_start_time(), file = pg_relation_filepath(t.tableoid),
			cluster = $4, number = $5, major = $6, database = $7, relation = $8,
			noticed = clock_timestamp(), pending = pending OR $3::text <> '',
			lost = lost AND (pending OR $3::text = ''), cause = coalesce(nullif($3::text, ''), cause)
		WHERE base = $1 AND major = $9 AND pg_postmaster_start_time() = $2`,
		args: []any{s.base, s.started, cause, at.cluster, at.number, at.major, at.database, at.table, s.recorded.major}})
}

// maxTimelineSteps is well above the number of steps that one change takes.
const maxTimelineSteps = 16

// followTimeline returns nil once this replica may write. Each step is safe to repeat, and
// to take beside other replicas.
func (b *backend) followTimeline(ctx context.Context) error {
	// The keyring may have gone back in time too, and what is held as unknown must have a key that it lists.
	if err := b.acceptKeyring(ctx); err != nil {
		return err
	}
	for range maxTimelineSteps {
		s, reported, err := b.stepToReport(ctx)
		switch {
		case err != nil:
			return err
		case !reported:
			continue
		case !s.pending:
			b.adopt(&s)
			return nil
		}
		if err := b.conclude(ctx, &s); err != nil {
			return err
		}
	}
	return errServerChanged
}

// stepToReport reads the status. Unless this replica has reported on it, it takes the next step towards that.
func (b *backend) stepToReport(ctx context.Context) (s status, reported bool, err error) {
	t := &b.timeline
	if s, err = b.readStatus(ctx); err != nil {
		return s, false, err
	}
	if !t.known {
		t.known, t.concluded, t.restored = true, s.concluded, s.restored
	}
	t.setBase(noBase)
	switch {
	case !s.exists:
		err = b.send(ctx, b.leasePool, statement{sql: `INSERT INTO onceward.timeline DEFAULT VALUES ON CONFLICT DO NOTHING`})
	case !s.current || s.reloaded:
		var cause string
		if cause, err = b.findChange(ctx, &s); err == nil {
			err = b.recordChange(ctx, &s, cause)
		}
	case s.reported != s.base || s.beat < t.witness.confirmedBeat:
		err = b.report(ctx, &s)
	default:
		reported = true
	}
	return s, reported, err
}

// adopt lets this replica write again. The store hears of a restore first, and before the next lease begins.
func (b *backend) adopt(s *status) {
	t := &b.timeline
	if s.concluded != t.concluded {
		// A replica that was away may have missed a restore before the last change.
		lost := s.lost || s.restored != t.restored
		if lost {
			b.endLease(errRestored)
		}
		b.records.ReportFailover(driver.Failover{Cause: s.cause, Lost: lost, Restored: s.restored})
	}
	t.concluded, t.restored = s.concluded, s.restored
	t.setBase(s.base)
}

// leaveTimeline tells the other replicas not to wait for this one's report. If the server has
// changed, it reports first.
func (b *backend) leaveTimeline(ctx context.Context) error {
	var left bool
	err := b.send(ctx, b.leasePool, statement{
		sql:  `DELETE FROM onceward.replicas WHERE id = $1 AND $2 = ` + timelineBase + ` RETURNING true`,
		args: []any{b.receipts.writer, b.timeline.base}, rows: into(&left),
	})
	for step := 0; err == nil && !left && step < maxTimelineSteps; step++ {
		_, left, err = b.stepToReport(ctx)
	}
	return err
}

// checkConcluded fails if the database may have lost commits, and no replica has dealt with that yet.
func (b *backend) checkConcluded(ctx context.Context) error {
	s, err := b.readStatus(ctx)
	if abortCode(err) == undefinedTable {
		return nil // a read-only store leaves a schema of version 1 as it is
	}
	cause := ""
	switch {
	case err != nil || !s.exists:
	case s.pending:
		cause = s.cause
	case !s.standby && (!s.current || s.reloaded):
		cause, err = b.findChange(ctx, &s)
	}
	if cause != "" {
		return fmt.Errorf("%w: %s; start a replica on it and stop it again, so that it holds what is in doubt as unknown", driver.ErrGap, cause)
	}
	return err
}
