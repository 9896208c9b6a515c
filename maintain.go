package onceward

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/encryption"
)

// Damage is one thing that is wrong with a store.
type Damage struct {
	// Scope and Key name the record. Both are empty if the damage cannot be put down to one.
	Scope, Key string
	// What is wrong. Users' text in it is quoted.
	What string
	// Lost means that [Store.Repair] cannot bring back what this names.
	Lost bool
	// Irreparable means that Repair refuses the file because of this. Only a backup helps.
	Irreparable bool
}

// String is safe to print.
func (d Damage) String() string {
	if d.Scope == "" && d.Key == "" {
		return d.What
	}
	return fmt.Sprintf("scope %q, key %q: %s", d.Scope, d.Key, d.What)
}

// maintain runs job once no other is under way: one that replaces the file would wait, with
// writers held, for one that reads it. Close cancels the job, and waits for it.
func (s *Store) maintain(ctx context.Context, what string, job func(context.Context) error) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("%s: %w", what, err)
		}
	}()
	if err := s.outsideTx(ctx); err != nil {
		return err
	}
	if !s.life.Hold(false) {
		return ErrClosed
	}
	defer s.life.Release(false)
	ctx, cancel := s.life.UntilClose(ctx)
	defer cancel()
	if s.maintaining.Lock(ctx) != nil {
		return context.Cause(ctx)
	}
	defer s.maintaining.Unlock()
	return job(ctx)
}

// Check reads the whole store, and yields all that is wrong with it, which for a sound
// store is nothing. It covers every page, record, index, value, constraint, message and audit entry.
// On PostgreSQL it reads every record, audit entry and message. Without the keys of an encrypted
// store it checks all but what is inside the records.
//
// It writes nothing of its own, holds up no caller, and holds nothing while it yields.
// An error means that the check could not be finished, and ends it. progress may be nil,
// and must not wait or call the store; a total of zero is not known.
func (s *Store) Check(ctx context.Context, progress func(done, total int64)) iter.Seq2[Damage, error] {
	return func(yield func(Damage, error) bool) {
		var found []driver.Damage
		err := s.maintain(ctx, "checking", func(ctx context.Context) (err error) {
			found, err = s.maintainer.Check(ctx, progress)
			return err
		})
		for _, d := range found {
			s.notify(ctx, EventDamage, &record{id: d.ID()}, driver.Damaged(d.ID(), d.What))
			if !yield(Damage(d), nil) {
				return
			}
		}
		if err != nil {
			yield(Damage{}, err)
		}
	}
}

// Backup writes the store, as of one moment, to a new file for [Restore].
// It holds every write that was acknowledged before the call, needs no journal, and has
// no free pages. The store goes on working meanwhile, and its file grows by what is written.
//
// The backup knows when it was taken. [Open] takes it as it is, with a [Gap]: it serves
// replays, and starts no work.
//
// The file gets its name, with mode 0600, only once it is whole and flushed. If path
// exists, the error matches fs.ErrExist. Everything is checked as it is copied, and a
// damaged store gets [ErrDamaged] and no backup. progress is as for [Store.Check].
func (s *Store) Backup(ctx context.Context, path string, progress func(done, total int64)) error {
	if path == "" {
		return invalid("the path is empty; name a new file for the backup")
	}
	return s.maintain(ctx, fmt.Sprintf("backing up to %q", path), func(ctx context.Context) error {
		return s.maintainer.Backup(ctx, path, progress)
	})
}

// Compact gives the file's free pages back to the disk, and with them the last traces of
// what was deleted. It needs room for a second copy of the data. Reads and writes go on
// meanwhile, and what they delete may leave traces until the next compaction.
//
// The copy takes the file's name, mode and owner in one step, so a crash or an error
// leaves the old file or the new, whole. A damaged store gets [ErrDamaged], and stays as
// it is. On Windows the error matches errors.ErrUnsupported. progress is as for [Store.Check].
func (s *Store) Compact(ctx context.Context, progress func(done, total int64)) error {
	return s.maintain(ctx, "compacting", func(ctx context.Context) error { return s.maintainer.Compact(ctx, progress) })
}

// Repair makes the file anew from all that is sound in it, and returns what it had to
// leave out. That is what [Store.Check] reports as lost, less what a journal brings back,
// and with the records counted anew. A sound file is left alone. Any other gets an entry in [Store.Audit].
//
// A lost record becomes unknown, so that its retry waits for a verdict. If the key of any
// lost record is not known for sure, or the journal is lost, the store is left with a [Gap],
// and starts no work until that is accepted. A lost constraint is free.
//
// It replaces the file as [Store.Compact] does, but writes wait until it ends. It changes nothing if work that is still
// running would lose its record ([ErrInProgress]), or if the damage is in the application's
// data ([ErrDamaged]), of which it cannot tell what is missing.
//
// If only Options.Salvage let the file be opened, Repair shuts the store down. Close it,
// and open the file again.
func (s *Store) Repair(ctx context.Context, progress func(done, total int64)) (removed []Damage, err error) {
	var lost []driver.Damage
	err = s.maintain(ctx, "repairing", func(ctx context.Context) (err error) {
		if s.opts.ReadOnly {
			return ErrReadOnly
		}
		wrecked := s.maintainer.Wrecked()
		lost, err = s.maintainer.Repair(ctx, progress)
		if wrecked && (err == nil || len(lost) > 0) {
			s.life.Stop()
		}
		return err
	})
	for _, d := range lost {
		s.opts.Logger.Info("onceward: damaged data was removed", "scope", d.Scope, "key", d.Key, "what", d.What)
		s.watchers.wake(d.ID())
		removed = append(removed, Damage(d))
	}
	if len(lost) > 0 {
		s.logGap()
	}
	s.lookups.fresh.Store(true) // damage may have hidden an unknown record
	return removed, err
}

// Encryption says how a store is encrypted. Keys are named by their IDs.
type Encryption struct {
	// Key encrypts new values. It is empty if the store is not encrypted.
	Key string
	// Needed has every key without which Open refuses the store.
	Needed []string
	// Plaintext means that some values may not be encrypted.
	Plaintext bool
	// Unfinished means that a rekey, or the start of encryption, has steps left. A store with keys takes them by itself.
	Unfinished bool
}

// Rekeyed is what [Store.Rekey] has done, and how it has left the store.
type Rekeyed struct {
	Encryption
	// Rewritten counts the records and other values that this call encrypted anew.
	Rewritten int64
	// Retired has the last 64 keys that the store once used and needs no more. A backup still needs those of its time.
	Retired []string
	// Remains tells an operator where this call could not erase earlier versions of the values. It may be empty.
	Remains string
}

// Rekey asks Options.Keys again, makes its newest key the one that encrypts, and encrypts anew all
// that has another key or none. It then retires the other keys, and erases the earlier versions as
// [Store.Compact] does, for which it needs the same room. On Windows it overwrites them in place.
// A key that the store has used before is not taken up again.
//
// The store goes on working meanwhile. Claims and retentions are kept, and revisions change. Rekey is safe to
// interrupt at any point, and a store with keys goes on with it in the background. The result is filled in
// with an error too. A damaged value gives [ErrDamaged], and keeps the earlier keys needed until it is removed.
//
// On PostgreSQL one replica's call serves for all. Each is made to ask its own source for the key, and if
// one lacks it the error matches [ErrKeyNeeded] and nothing changes. progress is as for [Store.Check].
func (s *Store) Rekey(ctx context.Context, progress func(done, total int64)) (Rekeyed, error) {
	ctx, cancel := s.life.UntilClose(ctx)
	defer cancel()
	result, err := s.rekey(ctx, encryption.Job{Rotate: true, Progress: progress})
	if err != nil {
		err = fmt.Errorf("rekeying: %w", err)
	}
	return Rekeyed{Encryption: Encryption(result.Status), Rewritten: result.Rewritten, Retired: result.Retired, Remains: result.Remains}, err
}

func (s *Store) rekey(ctx context.Context, job encryption.Job) (encryption.Result, error) {
	if err := s.outsideTx(ctx); err != nil {
		return encryption.Result{}, err
	}
	if s.opts.ReadOnly {
		return encryption.Result{}, ErrReadOnly
	}
	job.Exclusively = func(ctx context.Context, fn func(context.Context) error) error {
		return s.maintain(ctx, "finishing", fn)
	}
	job.KeepClaim = func(plain *driver.Row) ([]byte, error) {
		var rec record // encoding it again stores the fence, for which its revision may have stood
		err := rec.decode(plain, driver.NoKeys{})
		return rec.row(driver.NoKeys{}).Data, err
	}
	// A reconciler's verdict or a resumer may have met a new revision.
	defer s.lookups.fresh.Store(true)
	defer s.resumes.fresh.Store(true)
	return s.keys.Rekey(ctx, job)
}

// startKeys comes before the store's first write. A tool that repairs leaves encryption as it finds it.
func (s *Store) startKeys(ctx context.Context) error {
	if err := s.keys.Start(ctx, s.driver); err != nil || s.opts.ReadOnly || s.opts.Salvage {
		return err
	}
	return s.keys.TurnOn(ctx)
}

func (s *Store) followKeys(ctx context.Context) {
	if err := s.keys.Follow(ctx); err != nil {
		s.taskFailed(ctx, "following the other replicas' keys", err)
	}
}

// rekeys spaces out the tries of rekeyInBackground after a failure, since each may read the whole store.
type rekeys struct {
	mu    sync.Mutex
	next  driver.Time
	delay time.Duration
}

// rekeyTask has no scope, so it is no record's.
var rekeyTask = driver.ID{Key: "rekey"}

// rekeyInBackground takes the steps that are left of a rekey, or of the start of encryption.
func (s *Store) rekeyInBackground(ctx context.Context) {
	r := &s.rekeys
	r.mu.Lock()
	defer r.mu.Unlock()
	if !s.keys.Unfinished() || s.driver.Now() < r.next {
		return
	}
	var (
		result   encryption.Result
		rekeyErr error
	)
	took, lockErr := s.withLock(ctx, rekeyTask, driver.Never, func(ctx context.Context) { result, rekeyErr = s.rekey(ctx, encryption.Job{}) })
	switch err := errors.Join(lockErr, rekeyErr); {
	case errors.Is(err, ErrClosed):
	case err != nil:
		r.delay = min(max(2*r.delay, time.Minute), time.Hour)
		r.next = s.driver.Now().Add(r.delay)
		s.taskFailed(ctx, "encrypting what is stored", err)
	case took && !result.Unfinished:
		r.delay = 0
		s.opts.Logger.Info("onceward: every value is encrypted with one key", "key", result.Key, "rewritten", result.Rewritten)
		if result.Remains != "" {
			s.opts.Logger.Warn("onceward: " + result.Remains)
		}
	}
}

// Encrypt protects a value that is kept outside the store as the store protects its own. place names where
// the value belongs, and [Store.Decrypt] needs the same. The result is binary. If the store is not encrypted,
// it is one byte and the value. It can be decrypted after a restore, a [Copy] and up to 64 rotations.
func (s *Store) Encrypt(ctx context.Context, value []byte, place ...string) ([]byte, error) {
	return s.keys.EncryptExternal(ctx, value, place)
}

// Decrypt reverses [Store.Encrypt]. It fails with [ErrKeyNeeded], or with [ErrDamaged] if the value was altered
// or belongs elsewhere. Only a store that was in use before it was encrypted accepts a value that is not.
func (s *Store) Decrypt(ctx context.Context, stored []byte, place ...string) ([]byte, error) {
	return s.keys.DecryptExternal(ctx, stored, place)
}

// digestSecrets returns the secrets for keyed hashes, the store's own first. It has none if it is not encrypted.
func (s *Store) digestSecrets(ctx context.Context) ([][]byte, error) {
	return s.keys.DigestSecrets(ctx)
}

const causeHistoryLost = "the store lost the record's later history, in which the work may have run"

// records tells a driver what its rows mean. It implements driver.Records.
type records struct {
	store *Store
	keys  driver.Keys
}

func (r records) Valid(row *driver.Row) bool {
	return !errors.Is(new(record).decode(row, r.keys.Cipher()), ErrDamaged)
}

func (r records) ReportDamage(err error) { r.store.reportDamage(err) }

// Later goes by revisions. The exception is what Open made of an attempt that an old page showed
// as running, which does not take the place of what really became of that attempt.
func (r records) Later(a, b *driver.Row) bool {
	newer, older := a, b
	if a.Revision < b.Revision {
		newer, older = b, a
	}
	var recovered, ended record
	_, _ = recovered.decode(newer, r.keys.Cipher()), ended.decode(older, r.keys.Cipher())
	if recovered.recovered && ended.state != StateRunning && ended.created == recovered.created && !recovered.follows(&ended) {
		return a == older
	}
	return a.Revision > b.Revision
}

func (r records) Live() (ids []driver.ID) {
	for _, c := range r.store.owners.list() {
		if c.deadline.Load() != 0 { // zero until its reservation is written
			ids = append(ids, c.id)
		}
	}
	return append(ids, r.store.owners.listLocked()...)
}

func (r records) StandIn(kept driver.Row, longestTTL time.Duration, now driver.Time) (driver.Row, bool) {
	var rec record
	c := r.keys.Cipher()
	err := rec.decode(&kept, c)
	switch {
	case kept.Scope == archiveScope:
		return kept, false // the operation that it belongs to cannot resume without it
	case err != nil:
	case rec.absent():
		// A command that repairs a closed file does not know the service's retention.
		rec = lostRecord(kept.ID, max(r.store.opts.TTL, longestTTL), now)
	case rec.state == StateRunning && rec.reconciler != "":
		rec = rec.withoutStaleReconcilers(now) // it has no point of no return
	case rec.state == StateRunning:
		rec, err = rec.withoutStaleReconcilers(now).passNoReturn(rec.fence) // it may still have an owner, and becomes unknown if not
	default:
		rec, err = rec.doubt(causeHistoryLost, now)
	}
	return rec.row(c), err == nil
}

var errNotAFile = fmt.Errorf("onceward: only a store in a file offers this, and docs/sql.md names the way to do it in SQL: %w", errors.ErrUnsupported)

// rowMaintainer stands in for driver.Maintainer where a database looks after its own pages and indexes.
type rowMaintainer struct{ store *Store }

func (rowMaintainer) Backup(context.Context, string, driver.Progress) error { return errNotAFile }
func (rowMaintainer) Compact(context.Context, driver.Progress) error        { return errNotAFile }
func (rowMaintainer) ClearGap(context.Context, *driver.AuditEntry) error    { return nil }
func (rowMaintainer) Gap() driver.Gap                                       { return driver.Gap{} }
func (rowMaintainer) Wrecked() bool                                         { return false }

func (m rowMaintainer) Check(ctx context.Context, progress driver.Progress) ([]driver.Damage, error) {
	found, err := m.eachDamaged(ctx, progress, func(*driver.Row) error { return nil })
	if err != nil {
		return found, err
	}
	entries, err := m.eachDamagedEntry(ctx, func(driver.AuditID) error { return nil })
	if err != nil {
		return append(found, entries...), err
	}
	messages, err := m.eachDamagedMessage(ctx, func(driver.Outbox, uint64) error { return nil })
	return slices.Concat(found, entries, messages), err
}

func (m rowMaintainer) Repair(ctx context.Context, progress driver.Progress) ([]driver.Damage, error) {
	s := m.store
	retention := sync.OnceValues(func() (time.Duration, error) { return m.longestTTL(ctx) })
	lost, err := m.eachDamaged(ctx, progress, func(row *driver.Row) error {
		if row.State == driver.Running && !row.Orphaned {
			return fmt.Errorf("%w under scope %q, key %q, whose record is damaged; try again when its replica has stopped", ErrInProgress, row.Scope, row.Key)
		}
		ttl, err := retention()
		if err != nil {
			return err
		}
		standIn := lostRecord(row.ID, ttl, s.driver.Now())
		if row.Scope == archiveScope {
			standIn = standIn.removed()
		}
		standIn.revision = row.Revision
		entry := s.newAuditEntry(ctx, AuditRepair)
		entry.Scope, entry.Key, entry.Detail = row.Scope, row.Key, "lost: the record"
		return s.writeAudited(ctx, entry, &standIn)[0].Err
	})
	if err != nil {
		return lost, err
	}
	entries, err := m.eachDamagedEntry(ctx, func(id driver.AuditID) error {
		entry := s.newAuditEntry(ctx, AuditRepair)
		entry.Detail = "lost: audit entry " + id.String()
		return s.driver.(driver.Auditor).DropAudit(ctx, []driver.AuditID{id}, entry)
	})
	if err != nil {
		return append(lost, entries...), err
	}
	messages, err := m.eachDamagedMessage(ctx, func(box driver.Outbox, number uint64) error {
		entry := s.newAuditEntry(ctx, AuditRepair)
		entry.Detail = fmt.Sprintf("lost: outbox message %d", number)
		_, err := box.Drop(ctx, []uint64{number}, entry)
		return err
	})
	return slices.Concat(lost, entries, messages), err
}

// eachDamagedMessage is eachDamaged for the outbox.
func (m rowMaintainer) eachDamagedMessage(ctx context.Context, fn func(driver.Outbox, uint64) error) (found []driver.Damage, err error) {
	box, ok := m.store.driver.(driver.Outbox)
	if !ok {
		return nil, nil
	}
	for message, err := range driver.Messages(ctx, box) {
		if err != nil {
			return found, err
		}
		if !errors.Is(message.Damage, ErrDamaged) {
			continue
		}
		if err := fn(box, message.Number); err != nil {
			return found, err
		}
		found = append(found, driver.Damage{What: fmt.Sprintf("outbox message %d fails its checksum", message.Number), Lost: true})
	}
	return found, nil
}

// longestTTL returns the longest retention of the store and its sound records. A command that
// repairs does not know the service's.
func (m rowMaintainer) longestTTL(ctx context.Context) (time.Duration, error) {
	longest := m.store.opts.TTL
	for row, err := range driver.Rows(ctx, m.store.driver, driver.Query{Set: driver.RestByKey, Limit: driver.PageRows}) {
		if err != nil {
			return 0, err
		}
		var rec record
		if row.Scope != archiveScope && rec.decode(&row, m.store.keys.Cipher()) == nil {
			longest = max(longest, rec.ttl, rec.referenceTTL)
		}
	}
	return longest, nil
}

// eachDamagedEntry is eachDamaged for the audit trail.
func (m rowMaintainer) eachDamagedEntry(ctx context.Context, fn func(driver.AuditID) error) (found []driver.Damage, err error) {
	auditor, ok := m.store.driver.(driver.Auditor)
	if !ok {
		return nil, nil
	}
	for e, err := range driver.AuditEntries(ctx, auditor, driver.AuditQuery{}) {
		damaged := errors.Is(e.Damage, ErrDamaged)
		if damaged {
			err = fn(e.ID)
		}
		if err != nil {
			return found, err
		}
		if damaged {
			found = append(found, driver.DamagedAuditEntry(e.ID))
		}
	}
	return found, nil
}

// eachDamaged reads every row, and returns the damaged ones for which fn succeeds.
func (m rowMaintainer) eachDamaged(ctx context.Context, progress driver.Progress, fn func(*driver.Row) error) (found []driver.Damage, err error) {
	var read int64
	cipher := m.store.keys.Cipher() // from before the reads, so that it accepts all that is found
	for _, set := range []driver.Set{driver.AllRunning, driver.RestByKey} {
		for row, err := range driver.Rows(ctx, m.store.driver, driver.Query{Set: set, Limit: driver.PageRows}) {
			if err != nil {
				return found, err
			}
			read++
			if progress != nil {
				progress(read, 0)
			}
			if !errors.Is(new(record).decode(&row, cipher), ErrDamaged) {
				continue
			}
			if err := fn(&row); err != nil {
				return found, err
			}
			found = append(found, driver.MissingRecord(row.ID))
		}
	}
	return found, nil
}
