package onceward

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"strconv"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/encryption"
	"github.com/onceward/onceward/oncekey"
)

// Options configures a store. The zero value is safe and durable.
type Options struct {
	// TTL is the retention of a request that names none. The default is 24 hours.
	// A retry that comes after it runs again; a longer one takes more disk.
	TTL time.Duration
	// UnknownTTL is how long an unknown record waits for a verdict. The default is
	// [Forever]. Any other is your policy that its work may then run again.
	UnknownTTL time.Duration
	// AuditTTL is how long the entries of [Store.Audit] are kept, and may be [Forever]. The
	// store remembers it, so that a command which opens the store without this option sweeps
	// nothing early. The default is what the store was last given, or else 400 days.
	AuditTTL time.Duration
	// WorkTimeout is the time limit or lease of a request that names none. The
	// default is 5 minutes. Work that it cuts short is likely to become unknown.
	WorkTimeout time.Duration

	// LockWait is how long Open waits for another process to let go of the file, as
	// in an upgrade. The default is half a second, and ten seconds more if the file is
	// only being read, as by a command or the console.
	LockWait time.Duration
	// readerWait is that extra time.
	readerWait time.Duration
	// MustExist refuses to create the file, so that a missing volume or a wrong path
	// is not taken for a store in which nothing has happened.
	MustExist bool
	// ReadOnly never writes or creates a file. Records show as a writable Open would
	// leave them. While it is open, no writer can open the file.
	ReadOnly bool
	// Salvage opens a file that is otherwise refused for its broken pages or missing
	// journal, as long as its list of buckets can be read. [Store.Check] and
	// [Store.Repair] then work, and all else gets [ErrDamaged]. It is for tools: a
	// writable Open reads every page.
	Salvage bool
	// Journal makes Open fail where the store cannot have a journal. By default a write is
	// acknowledged once it is in a log beside the file, named with "-journal" added, which
	// must stay with the file until a clean shutdown. If the file is mounted alone or its
	// folder is read-only, the default is to log a warning and do as with SingleFile.
	Journal bool
	// SingleFile keeps the store to one file, and writes straight to it. Writes are as
	// durable, but slower, and put several times as many bytes on the device. A journal
	// that a crash has left is still replayed. It is an error to set Journal too.
	SingleFile bool

	// Keys encrypts what the store keeps, but for names, states, times and sizes. From then on Open fails
	// with [ErrKeyNeeded] without them. In a store that has been in use, what is there already is
	// encrypted in the background. On PostgreSQL encryption starts once every live replica has the key.
	// A key that is added to the source is put to use by [Store.Rekey].
	Keys oncekey.Source
	// AllowMissingKeys opens an encrypted store without its keys, and needs ReadOnly. [Store.Backup],
	// [Store.Check] and [Store.Stats] then work, and to read a value gives [ErrKeyNeeded].
	AllowMissingKeys bool

	// MaxBytes is the quota. New keys are refused while the data in the file takes
	// this much; nothing is evicted, and work under way still settles. The default
	// is 64 GiB, or 512 MiB in a 32-bit program.
	MaxBytes int64
	// MaxResponseBytes is the largest body that is stored. A larger one leaves only
	// a reference. The default is 10 MiB, and the most is 256 MiB. It also bounds the
	// values of an operation's steps, together.
	MaxResponseBytes int
	// MaxRunning bounds the attempts under way, and separately the duplicates that
	// wait for them. Past it, requests get [ErrBusy]. The default is 65,536.
	MaxRunning int

	// Reconcilers find out what became of unknown records, by Request.Kind. "order/charge"
	// judges the step "charge" of the kind "order", and "order/*" its steps that have no other.
	Reconcilers map[string]Reconciler
	// Resumers finish operations that have an Input and whose client has gone, by Request.Kind.
	Resumers map[string]Resumer
	// QuietPeriod is how long after a record became unknown a reconciler must start
	// looking for "it did not happen" to count. It has to outlast any call that could
	// still land. The default is the attempt's own time limit and 30 seconds more. A
	// verdict that is Certain does not wait for it.
	QuietPeriod time.Duration
	// ReconcileTimeout is the deadline of one look-up. The default is 30 seconds.
	ReconcileTimeout time.Duration
	// ReconcileConcurrency bounds the look-ups made in the background, and separately the
	// resumers. The default is 16. More drains a backlog sooner, and loads the system that is asked.
	ReconcileConcurrency int

	// Logger gets what an operator should know of. The default is slog.Default().
	Logger *slog.Logger
	// Observer, if set, is told of each [Event]. It may also be a [Tracer].
	Observer Observer
}

const maxResponseLimit = 256 << 20

// prepare checks the options and fills in their defaults.
func (o *Options) prepare() error {
	o.Logger = cmp.Or(o.Logger, slog.Default())
	o.Reconcilers = maps.Clone(o.Reconcilers)
	for kind, reconciler := range o.Reconcilers {
		if reconciler == nil {
			return invalid("the reconciler for kind %q is nil; leave it out", kind)
		}
	}
	o.Resumers = maps.Clone(o.Resumers)
	for kind, resumer := range o.Resumers {
		if resumer == nil || kind == "" {
			return invalid("the resumer for kind %q is nil or has no kind; give the requests a Kind, and register a function under it", kind)
		}
	}
	if o.Journal && o.SingleFile {
		return invalid("Journal and SingleFile contradict each other; set one of them, or neither")
	}
	if o.AllowMissingKeys && !o.ReadOnly {
		return invalid("a store cannot write without its keys; set ReadOnly with AllowMissingKeys")
	}
	if o.MaxResponseBytes > maxResponseLimit {
		return invalid("MaxResponseBytes is %d, and the most is %d", o.MaxResponseBytes, maxResponseLimit)
	}
	if o.LockWait == 0 {
		o.readerWait = 10 * time.Second
	}
	quota := int64(64 << 30)
	if strconv.IntSize == 32 {
		quota = 512 << 20 // the whole file is mapped, and a mapping over 1 GiB rarely fits
	}
	return errors.Join(
		orDefault("TTL", &o.TTL, 24*time.Hour),
		orDefault("UnknownTTL", &o.UnknownTTL, Forever),
		orDefault("AuditTTL", &o.AuditTTL, 0),
		orDefault("WorkTimeout", &o.WorkTimeout, 5*time.Minute),
		orDefault("LockWait", &o.LockWait, 500*time.Millisecond),
		orDefault("MaxBytes", &o.MaxBytes, quota),
		orDefault("MaxResponseBytes", &o.MaxResponseBytes, 10<<20),
		orDefault("MaxRunning", &o.MaxRunning, 1<<16),
		orDefault("QuietPeriod", &o.QuietPeriod, 0),
		orDefault("ReconcileTimeout", &o.ReconcileTimeout, 30*time.Second),
		orDefault("ReconcileConcurrency", &o.ReconcileConcurrency, 16),
	)
}

func (o *Options) loadKeys(ctx context.Context) (*encryption.Keys, error) {
	return encryption.New(ctx, encryption.Options{Source: o.Keys, AllowMissing: o.AllowMissingKeys, Logger: o.Logger})
}

func (o *Options) driverConfig(records records) driver.Config {
	return driver.Config{
		ReadOnly: o.ReadOnly, MustExist: o.MustExist, Salvage: o.Salvage,
		Journal: o.Journal, SingleFile: o.SingleFile,
		LockWait: o.LockWait, ReaderWait: o.readerWait, MaxBytes: o.MaxBytes, Logger: o.Logger, Records: records, Keys: records.keys,
	}
}
