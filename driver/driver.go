// Package driver is what a store needs of the thing that keeps its records: get a row, swap
// it if its revision is still the one read, and scan. A driver knows a row's state and times,
// and nothing of what they mean. Programs that use a store do not need this package.
//
// Every driver implements [Driver], and either [Exclusive] or [Shared]. The other
// interfaces are optional. Pass a [Connector] to onceward.OpenDriver.
package driver

import (
	"context"
	"log/slog"
	"math"
	"strings"
	"time"
)

// The longest scope and key, in bytes.
const (
	MaxScopeBytes = 1024
	MaxKeyBytes   = 1024
)

// Connector opens a driver. The store closes it.
type Connector func(Config) (Driver, error)

// Config has the store's options that concern a driver, with their defaults filled in.
// onceward.Options describes them.
type Config struct {
	ReadOnly, MustExist, Salvage bool
	Journal, SingleFile          bool
	// ReaderWait is added to LockWait while only readers hold the lock.
	LockWait, ReaderWait time.Duration
	MaxBytes             int64
	Logger               *slog.Logger
	// Records answers what a check or a repair needs to know about the data in rows.
	Records Records
	// Keys is for an [Encrypter].
	Keys Keys
}

// ID names a row. Both parts are opaque and not empty.
type ID struct{ Scope, Key string }

// Clone is for an ID that is kept, because a caller's strings may be parts of something large.
func (id ID) Clone() ID {
	both := id.Scope + id.Key
	return ID{Scope: both[:len(id.Scope)], Key: both[len(id.Scope):]}
}

// Valid reports whether both parts are there, and within their limits.
func (id ID) Valid() bool {
	return id.Scope != "" && id.Key != "" && len(id.Scope) <= MaxScopeBytes && len(id.Key) <= MaxKeyBytes
}

// Compare orders IDs by scope and then by key, bytewise.
func (id ID) Compare(other ID) int {
	if id.Scope != other.Scope {
		return strings.Compare(id.Scope, other.Scope)
	}
	return strings.Compare(id.Key, other.Key)
}

// State is a record's state. The numbers are part of the stored format.
type State uint8

// Absent is zero so that zeroed or missing data never reads as a record.
const (
	Absent State = iota
	Running
	Completed
	Failed
	Retryable
	Unknown
)

// Time is store time in nanoseconds. It does not follow steps of the wall clock,
// and means nothing outside its own store. It is negative only in the past of a
// record that was copied from an older store.
type Time int64

// Never is later than every other Time.
const Never Time = math.MaxInt64

// Add returns t+d, or Never if d is the longest duration or the sum would overflow.
func (t Time) Add(d time.Duration) Time {
	if d > 0 && max(t, 0) >= Never-Time(d) {
		return Never
	}
	return t + Time(d)
}

// Sub returns t-u.
func (t Time) Sub(u Time) time.Duration { return time.Duration(t - u) }

// Downtime is store time that has passed without counting towards retention, because
// only a wall clock says that it did.
type Downtime struct {
	Uncounted time.Duration
	// Disproved is the part of Uncounted that is known never to have happened.
	Disproved time.Duration
}

// Row is a record as a driver sees it. Data is never modified once it is in a Row.
type Row struct {
	ID
	// Revision is given by the driver on each write, and never used again in
	// that store. It is zero for a row that is absent.
	Revision uint64
	State    State
	// Since is when the row entered its state.
	Since Time
	// Due is when the row next needs attention: the deadline of a running row,
	// and for any other the time at which the sweeper must look at it.
	Due Time
	// Expires means that nothing is left of the record at Due, unless there has been downtime
	// since. An [Expirer] may then drop the row unread. No other driver needs to keep this.
	Expires bool
	Data    []byte
	// Orphaned is set by a Shared driver on a running row whose lease has lapsed.
	Orphaned bool
	// Damage is set by Scan on a row that could not be read, so that one bad
	// row does not hide those after it. The other fields may then be empty.
	Damage error
}

// Swap replaces the row whose revision is From (zero for none) with Row, or
// deletes it if Row.State is Absent. The driver sets Row.Revision or Err.
type Swap struct {
	Row  Row
	From uint64
	// Lease, if not zero, starts an attempt under that lease of a Shared driver,
	// and fails if it has lapsed. A running row otherwise keeps the lease it has.
	Lease int64
	// Audit, if not nil, is written by an [Auditor] in the commit that applies the swap, and only
	// then. Swaps may share an entry, whose stored Count is how many of them have been applied.
	// The driver may change the entry.
	Audit *AuditEntry
	// Guessed means that the row was taken to be absent without a read. See [Guesser].
	Guessed bool
	// Repeatable means that the row is running, and would be retryable if its attempt were
	// interrupted now. A driver may then call it an orphan although its owner lives.
	Repeatable bool
	Err        error
}

// Fail gives every swap the same error.
func Fail(swaps []*Swap, err error) {
	for _, s := range swaps {
		s.Err = err
	}
}

// Set selects the rows of a scan, and their order.
type Set uint8

const (
	// AllRunning is the running rows, in an order that their IDs alone decide.
	AllRunning Set = iota + 1
	// UnknownByDue is the unknown rows, by due time and then revision.
	UnknownByDue
	// SettledByDue is the completed, failed and retryable rows, in that same order.
	SettledByDue
	// RestByKey is every row that is not running, by scope and then key, bytewise.
	RestByKey
	// AllOrphaned is the part of AllRunning that is Orphaned.
	AllOrphaned
)

const (
	// PageRows is how many rows the store asks for at a time.
	PageRows = 512
	// MaxPageBytes ends a page early, so that large responses do not pile up in memory.
	MaxPageBytes = 4 << 20
)

// Query asks for one page of a scan.
type Query struct {
	Set Set
	// Scope, if not empty, keeps RestByKey to one scope.
	Scope string
	// DueBy, if not zero, ends a scan by due time after the rows due by then.
	DueBy Time
	// DueFrom, if not zero, starts a scan by due time at the rows due then.
	DueFrom Time
	// After is the Next of the page before, or nil for the first page.
	After []byte
	Limit int
}

// Page is part of a scan. It may be short, or empty, without being the last.
type Page struct {
	Rows []Row
	// Next is nil on the last page.
	Next []byte
}

// MaxBacklog is as far as Usage counts rows that are due.
const MaxBacklog = 1_000_000

// Usage is what a driver holds.
type Usage struct {
	Rows [Unknown + 1]int64
	// Backlog is the number of rows, other than running ones, that are due.
	Backlog int64
	// Bytes is the size on disk, and UsedBytes that less the space free for reuse.
	// QuotaBytes limits UsedBytes, unless it is zero.
	Bytes, UsedBytes, QuotaBytes int64
}

// Driver keeps rows. It is safe for concurrent use, also beside and after
// Close, when its methods return ErrClosed.
type Driver interface {
	// Now returns store time, and Epoch the wall time at which it was zero.
	Now() Time
	Epoch() time.Time
	// Downtime returns the part of the time since a moment that does not count towards retention.
	Downtime(since Time) Downtime

	// Get returns the row, which is durable, or one whose State is Absent.
	// Damage is an error, never an absent row. See also [CheckRowSize].
	Get(ctx context.Context, id ID) (Row, error)

	// Swap applies each swap by itself, in order, and returns once those with a
	// nil Err are durable. A swap whose From is stale gets ErrConflict. If ctx
	// ends, a swap gets its error only if it is sure never to be applied.
	Swap(ctx context.Context, swaps ...*Swap)

	// Scan returns a page of durable rows. Pages share no snapshot.
	Scan(ctx context.Context, q Query) (Page, error)

	Usage(ctx context.Context) (Usage, error)

	// Setting returns the small value that is kept under a name, or "" if there is none.
	// SetSetting returns once the value is durable.
	Setting(ctx context.Context, name string) (string, error)
	SetSetting(ctx context.Context, name, value string) error

	// Health returns nil if the driver takes writes.
	Health(ctx context.Context) error

	Close() error
}
