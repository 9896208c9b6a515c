package driver

import (
	"context"
	"time"
)

// Exclusive is a Driver that one store holds at a time, under a lock. So whatever is
// running when it is opened has no owner.
type Exclusive interface {
	// Path returns the absolute name of the file that is locked.
	Path() string
	// Revision returns the last revision that was given out.
	Revision() uint64
	// Superseded returns, by ID, the later rows that old copies of running rows were hiding when
	// the driver was opened. Only a disk that has dropped a write leaves any.
	Superseded() map[ID]Row
}

// Limiter is a Driver that can refuse work while it still takes writes.
type Limiter interface {
	// Admit returns why no attempt may start now, or nil. newKey is false for a later
	// attempt on a row that is there.
	Admit(newKey bool) error
}

// Expirer is a Driver that can drop rows in bulk.
type Expirer interface {
	// Expire drops rows that have Expires set and are due by now, unless there has been downtime
	// since they were written. It returns how many. The store sweeps those that it leaves.
	Expire(ctx context.Context, now Time) (int, error)
}

// Guesser is a Driver for which a read costs about as much as a write. The store saves the read
// of a key that is probably new: it writes the reservation at once, in a swap that is Guessed. If that
// fails in any way, the store reads the row and goes on as usual. The request may be a replay,
// so the driver should fail such a swap rather than keep it waiting.
type Guesser interface {
	// ExpectsNewKey reports whether the next request's key is probably new.
	ExpectsNewKey() bool
}

// Housekeeper is a Driver with background work of its own.
type Housekeeper interface {
	// Tasks returns what the store runs once a second, each in its own goroutine.
	Tasks() []func(context.Context)
}

// Scheduler is a Driver whose clock a test moves. It runs the store's background work
// itself, and the store starts none.
type Scheduler interface {
	// Schedule is called once for each task, in the order in which they should run.
	Schedule(task func())
}

// Progress is told how far a long job has come. It may be nil. A total of zero is not known.
type Progress func(done, total int64)

// Maintainer is a Driver that looks after its own storage. The methods of onceward.Store
// that have the same names describe these. The store runs one at a time.
type Maintainer interface {
	Check(context.Context, Progress) ([]Damage, error)
	Backup(ctx context.Context, path string, p Progress) error
	Compact(context.Context, Progress) error
	// Repair writes its own audit entry, if the driver is an [Auditor].
	Repair(context.Context, Progress) (lost []Damage, err error)
	// Gap returns the zero Gap if there is none.
	Gap() Gap
	// ClearGap writes entry, unless it is nil, in the same commit.
	ClearGap(ctx context.Context, entry *AuditEntry) error
	// Wrecked reports whether only Config.Salvage let the driver be opened.
	Wrecked() bool
}

// Records is what the store tells a driver about the data in rows, for a check, a repair or a failover.
type Records interface {
	// Valid reports whether the row holds a record, which may be of a later release.
	Valid(*Row) bool
	// Later reports whether a is a later version of a key's record than b.
	Later(a, b *Row) bool
	// Live returns the rows whose work is running in this process.
	Live() []ID
	// StandIn returns the row that keeps a lost record's work from running again, if one is
	// needed. kept is what is left under its key: an old copy, or an absent row. longestTTL is
	// the longest retention among the rows that are left.
	StandIn(kept Row, longestTTL time.Duration, now Time) (row Row, needed bool)
	// ReportDamage logs and counts an ErrDamaged.
	ReportDamage(error)
	// Doubt returns a row that is not final as it must be stored once its later versions may be lost.
	// It may be called before the Connector has returned.
	Doubt(row Row, now Time) (Row, error)
	// ReportFailover logs and counts a failover. It may be called before the Connector has returned.
	ReportFailover(Failover)
}

// Damage is one thing that is wrong with a store. See onceward.Damage.
type Damage struct {
	Scope, Key        string
	What              string
	Lost, Irreparable bool
}

// ID is zero if the damage cannot be put down to one row.
func (d Damage) ID() ID { return ID{Scope: d.Scope, Key: d.Key} }

// Gap is work that a store may have forgotten. See onceward.Gap.
type Gap struct {
	Since                            time.Time
	Backup, LostJournal, LostRecords bool
}

// String says what is forgotten, and why.
func (g Gap) String() string {
	switch {
	case g.Backup && !g.Since.IsZero():
		return "it is a backup, and lacks all work since " + g.Since.UTC().Format(time.RFC3339)
	case g.LostRecords:
		return "it has lost records whose keys are not known, and which may be of any age"
	case g.LostJournal:
		return "it has lost its journal, and with it the latest work"
	}
	return "it is a backup, and lacks all work since it was taken"
}

// With returns the gap that covers both. Either may be the zero Gap, which is none.
func (g Gap) With(other Gap) Gap {
	if g == (Gap{}) || other != (Gap{}) && other.Since.Before(g.Since) {
		g.Since = other.Since
	}
	g.Backup = g.Backup || other.Backup
	g.LostJournal = g.LostJournal || other.LostJournal
	g.LostRecords = g.LostRecords || other.LostRecords
	return g
}

// MissingRecord returns the damage of a row that cannot be read.
func MissingRecord(id ID) Damage {
	return Damage{Scope: id.Scope, Key: id.Key, What: "the record is missing or fails its checksum", Lost: true}
}
