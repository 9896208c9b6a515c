package postgres

// A replica is a witness of the commits that the database has acknowledged to it. What a database
// loses is always its latest commits, so the latest ones tell whether it has lost any.
//
// Each renewal of the lease stores a number, the beat, in the replica's row of the table replicas. A
// database that has a beat has every write that was acknowledged before that beat was sent. The
// replica looks up its later writes one by one.

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward/driver"
)

const (
	// generationBytes bounds each of a witness's two generations. A write weighs its ID, its
	// reservation's data and writeBytes, so a replica remembers at least its last 8,000 or so small records.
	generationBytes = 4 << 20
	writeBytes      = 300
)

// acknowledgedWrite is a replica's last write of a record.
type acknowledgedWrite struct {
	revision uint64
	state    driver.State
	due      driver.Time
	// beat is the last that had been sent when the write was acknowledged.
	beat int64
	// reservation is the row with which this replica began the operation, or nil if it did not.
	reservation *driver.Row
}

// witness remembers the latest writes. When the newer generation is full, the older is dropped.
type witness struct {
	mu           sync.Mutex
	newer, older map[driver.ID]acknowledgedWrite
	newerBytes   int
	sentBeat     int64
	// heard is when the database last acknowledged a write or a renewal, measured from origin.
	heard time.Duration

	// confirmedBeat is the last that the database has acknowledged. It belongs to the goroutine that renews the lease.
	confirmedBeat int64
}

// forgetDeleted is called before swaps are sent, since a deletion may land without being acknowledged.
// A lost deletion does no harm.
func (w *witness) forgetDeleted(swaps []*driver.Swap) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range swaps {
		if s.Row.State == driver.Absent {
			delete(w.newer, s.Row.ID)
			delete(w.older, s.Row.ID)
		}
	}
}

func (w *witness) remember(swaps []*driver.Swap) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Since(origin)
	for _, s := range swaps {
		if s.Err != nil || s.Row.State == driver.Absent {
			continue
		}
		w.heard = now
		if w.newer == nil || w.newerBytes >= generationBytes {
			w.older, w.newer, w.newerBytes = w.newer, make(map[driver.ID]acknowledgedWrite, len(w.newer)), 0
		}
		id := s.Row.Clone()
		last, inNewer := w.newer[id]
		if !inNewer {
			last = w.older[id]
			w.newerBytes += writeBytes + len(id.Scope) + len(id.Key)
		}
		// The first reservation is kept. A later one can show steps whose transactions are lost with it.
		reservation := last.reservation
		if s.Lease != 0 && (reservation == nil || s.From == 0 || isFinal(last.state)) {
			reservation = new(s.Row)
			reservation.ID = id
		}
		if reservation != nil && (!inNewer || reservation != last.reservation) {
			w.newerBytes += cap(reservation.Data)
		}
		w.newer[id] = acknowledgedWrite{s.Row.Revision, s.Row.State, s.Row.Due, w.sentBeat, reservation}
	}
}

func isFinal(state driver.State) bool { return state == driver.Completed || state == driver.Failed }

// nextBeat returns the beat to send now.
func (w *witness) nextBeat() int64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.sentBeat++
	return w.sentBeat
}

// confirmRenewal follows a beat that was stored with a lease.
func (w *witness) confirmRenewal(beat int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.confirmedBeat, w.heard = beat, time.Since(origin)
}

// since returns the writes that a database with this beat may lack, and how long ago the last answer came.
func (w *witness) since(beat int64) (writes map[driver.ID]acknowledgedWrite, silence time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	writes = map[driver.ID]acknowledgedWrite{}
	maps.Copy(writes, w.older)
	maps.Copy(writes, w.newer)
	maps.DeleteFunc(writes, func(_ driver.ID, write acknowledgedWrite) bool { return write.beat < beat })
	return writes, time.Since(origin) - w.heard
}

// storedVersion is the revision and state of a row. Both are zero if it is absent.
type storedVersion struct {
	revision uint64
	state    driver.State
}

func (b *backend) storedVersions(ctx context.Context, ids []driver.ID) (stored map[driver.ID]storedVersion, err error) {
	stored = map[driver.ID]storedVersion{}
	scopes, keys := keysOf(ids)
	err = b.send(ctx, b.leasePool, statement{sql: `
		SELECT scope, key, r.revision, r.state
		FROM unnest($1::bytea[], $2::bytea[]) w (scope, key) JOIN onceward.records r USING (scope, key)`,
		args: []any{scopes, keys},
		rows: func(rows pgx.Rows) error {
			var scope, key []byte
			var revision int64
			var state int16
			_, err := pgx.ForEachRow(rows, []any{&scope, &key, &revision, &state}, func() error {
				stored[driver.ID{Scope: string(scope), Key: string(key)}] = storedVersion{uint64(revision), driver.State(state)}
				return nil
			})
			return err
		}})
	return stored, err
}

// findLost counts the writes that the database lacks. It returns swaps that put back, as unknown, the
// operations of which it has no trace. Their outcomes are not put back: an effect in the same
// database is lost with its record.
func (b *backend) findLost(ctx context.Context, writes map[driver.ID]acknowledgedWrite) (lost int, putBack []*driver.Swap, err error) {
	stored, err := b.storedVersions(ctx, slices.Collect(maps.Keys(writes)))
	if err != nil {
		return 0, nil, err
	}
	now := b.Now()
	for id, write := range writes {
		found := stored[id]
		expired := found.state == driver.Absent && write.state != driver.Running && write.due <= now
		if found.revision >= write.revision || expired {
			continue
		}
		lost++
		stillOpen := found.state != driver.Absent && !isFinal(found.state) // the restore makes it unknown
		if write.reservation == nil || found.revision >= write.reservation.Revision || stillOpen {
			continue
		}
		row, err := b.records.Doubt(*write.reservation, now)
		if err != nil {
			// Its key may have been retired since. Failing would keep this replica from ever writing again.
			b.log.Error("onceward: a lost record cannot be put back", "scope", id.Scope, "key", id.Key, "error", err.Error())
			continue
		}
		putBack = append(putBack, &driver.Swap{Row: row, From: found.revision})
	}
	return lost, putBack, nil
}

// report takes a step towards recording whether the database has all that it acknowledged to this replica.
func (b *backend) report(ctx context.Context, s *status) error {
	w := &b.timeline.witness
	writes, silence := w.since(s.beat)
	lostWrites, putBack, err := b.findLost(ctx, writes)
	if err != nil {
		return err
	}
	// A lost renewal shows that commits are lost, which may be another replica's. A restore since then has dealt with those.
	lost := lostWrites > 0 || max(s.beat, 0) < w.confirmedBeat && (s.pending || s.restored == b.timeline.restored)
	if lost && !s.pending {
		s.actual = s.recorded
		return b.recordChange(ctx, s, "a replica found that the database lacks commits that it had acknowledged")
	}
	if s.pending && w.confirmedBeat > 0 {
		// The former primary was out of reach by the next renewal, or it would have answered that.
		until := b.Now().Add(2*b.heartbeatInterval() - silence)
		var recorded bool
		err := b.send(ctx, b.leasePool, statement{sql: `
			UPDATE onceward.timeline t SET ` + markWritten + `, lost = lost OR $2, until = greatest(until, $3)
			WHERE base = $1 AND pending AND ` + sameServer + ` RETURNING true`,
			args: []any{s.base, lost, int64(until)}, rows: into(&recorded)})
		if err != nil || !recorded {
			return err
		}
	}
	if lost {
		b.endLease(errRestored)
		if conflicts, err := b.writeDoubted(putBack, s.base); err != nil || conflicts {
			return err
		}
		b.log.Error("onceward: the database has lost commits that it acknowledged to this replica",
			"records_changed", lostWrites, "put_back_as_unknown", len(putBack))
	}
	beat, recorded := w.nextBeat(), false
	err = b.send(ctx, b.leasePool, statement{sql: `
		INSERT INTO onceward.replicas (id, beat, reported) SELECT $1::bigint, $2::bigint, $3::bigint WHERE $3 = ` + timelineBase + `
		ON CONFLICT (id) DO UPDATE SET beat = excluded.beat, reported = excluded.reported RETURNING true`,
		args: []any{b.receipts.writer, beat, s.base}, rows: into(&recorded)})
	if err == nil && recorded {
		w.confirmedBeat = beat
	}
	return err
}
