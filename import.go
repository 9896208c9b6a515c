package onceward

// This file brings records in from elsewhere: from a backup, or from another store.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/lifecycle"
	"github.com/onceward/onceward/internal/message"
	"github.com/onceward/onceward/internal/ownerlock"
	"github.com/onceward/onceward/internal/uuid"
	"github.com/onceward/onceward/oncekey"
)

// Gap is work that a store may have forgotten, and whose keys it does not know. A backup
// has one, and [Store.Repair] leaves one if it cannot name all that is lost.
//
// A store with a gap serves replays. It starts no work, asks no reconciler and delivers
// no message, and [Store.Health] fails with [ErrGap], until [Store.AcceptGap] or [Restore].
type Gap struct {
	// Since is when the forgotten period begins. It is zero if that is not known.
	Since time.Time
	// Backup means that the file is a backup, LostJournal that a repair gave up its
	// journal, and LostRecords that a repair lost records without their keys.
	Backup, LostJournal, LostRecords bool
}

// String says what is forgotten, and why.
func (g Gap) String() string { return driver.Gap(g).String() }

// Gap returns the store's gap, if it has one.
func (s *Store) Gap() (Gap, bool) {
	gap := Gap(s.maintainer.Gap())
	return gap, gap != Gap{}
}

func (s *Store) logGap() {
	if err := s.limiter.Admit(false); err != nil {
		s.opts.Logger.Error("onceward: the store serves replays, and starts no work", "error", err.Error())
	}
}

// AcceptGap lets a store that has a [Gap] start work again. The caller accepts that a
// retry of forgotten work runs again unless it has Request.FirstSent or Age, so a program must not call it at every start.
//
// What the store does know stays protected. In a backup, or after a lost journal, a retryable
// record may have run since, so it becomes unknown; AcceptGap returns how many did. The quiet
// period of each unknown record starts anew. After an error the gap remains.
func (s *Store) AcceptGap(ctx context.Context) (unknown int, err error) {
	return s.acceptGap(ctx, Gap{})
}

// acceptGap accepts the store's gap or, if it has none, one that it is assumed to have.
func (s *Store) acceptGap(ctx context.Context, assumed Gap) (unknown int, err error) {
	err = s.maintain(ctx, "accepting the gap", func(ctx context.Context) (err error) {
		gap := cmp.Or(Gap(s.maintainer.Gap()), assumed)
		if gap == (Gap{}) {
			return nil
		}
		if gap.Backup || gap.LostJournal {
			if unknown, err = s.doubtOpenRecords(ctx); err != nil {
				return err
			}
		}
		if err := s.saveRestored(ctx, s.driver.Now()); err != nil {
			return err
		}
		entry := s.newAuditEntry(ctx, AuditAcceptGap)
		entry.Count, entry.Detail = int64(unknown), gap.String()
		if err := s.maintainer.ClearGap(ctx, entry); err != nil {
			return err
		}
		s.opts.Logger.Info("onceward: a gap was accepted, and the store starts work again", "gap", gap.String(), "unknown", unknown)
		s.lookups.fresh.Store(true)
		return nil
	})
	return unknown, err
}

func (s *Store) saveRestored(ctx context.Context, at driver.Time) error {
	at = cmp.Or(at, 1) // zero means never
	if err := s.driver.SetSetting(ctx, driver.RestoredSetting, strconv.FormatInt(int64(at), 10)); err != nil {
		return err
	}
	s.restored.Store(int64(at))
	return nil
}

// loadRestored reads what saveRestored wrote. If that is damaged, any moment until now could be the one.
func (s *Store) loadRestored(ctx context.Context) error {
	if s.maintainer.Wrecked() {
		return nil
	}
	text, err := s.driver.Setting(ctx, driver.RestoredSetting)
	if errors.Is(err, ErrDamaged) {
		s.reportDamage(err)
		s.restored.Store(int64(s.driver.Now()))
		return nil
	}
	if err != nil || text == "" {
		return err
	}
	at, err := strconv.ParseInt(text, 10, 64)
	s.advanceRestored(driver.Time(at))
	return err
}

// advanceRestored sets Store.restored, unless that is later already.
func (s *Store) advanceRestored(at driver.Time) {
	for {
		old := s.restored.Load()
		if at == 0 || old != 0 && old >= int64(at) || s.restored.CompareAndSwap(old, int64(at)) {
			return
		}
	}
}

// Doubt uses no driver, since the store may have none yet.
func (r records) Doubt(row driver.Row, now driver.Time) (driver.Row, error) {
	var rec record
	c := r.keys.Cipher()
	if err := rec.decode(&row, c); err != nil {
		return row, err
	}
	rec, err := rec.doubt(causeHistoryLost, now)
	return rec.row(c), err
}

func (r records) ReportFailover(f driver.Failover) {
	s := r.store
	s.advanceRestored(f.Restored)
	if !f.Lost {
		s.opts.Logger.Warn("onceward: the database failed over, and has lost nothing", "cause", f.Cause)
		s.notify(context.Background(), EventFailover, &record{}, nil)
		return
	}
	s.lookups.fresh.Store(true)
	s.opts.Logger.Error("onceward: the database may have forgotten work that ran; what is in doubt is held as unknown, "+
		"but a forgotten key that no replica remembers runs again unless its retry says its age", "cause", f.Cause)
	s.notify(context.Background(), EventRestored, &record{}, errors.New(f.Cause))
}

// doubtOpenRecords makes every record that is not final unknown as of now, and returns how
// many were not unknown before. No work may be running.
func (s *Store) doubtOpenRecords(ctx context.Context) (unknown int, err error) {
	var doubted []*record
	doubt := func(rec record, now driver.Time) (record, error) { return rec.doubt(causeHistoryLost, now) }
	flush := func() error {
		for _, swap := range s.writeAll(ctx, doubted...) {
			if errors.Is(swap.Err, driver.ErrConflict) { // the sweeper can rewrite a record and leave it retryable
				_, swap.Err = s.updateKey(ctx, swap.Row.ID, doubt)
			}
			if swap.Err != nil && !errors.Is(swap.Err, errWrongState) {
				return swap.Err
			}
		}
		doubted = doubted[:0]
		return nil
	}
	// An unknown record with a later revision is one that this has written already.
	last := s.driver.(driver.Exclusive).Revision()
	for _, set := range []driver.Set{driver.UnknownByDue, driver.AllRunning, driver.SettledByDue} {
		for row, err := range driver.Rows(ctx, s.driver, driver.Query{Set: set, Limit: driver.PageRows}) {
			if err != nil {
				return unknown, err
			}
			rec, err := s.decode(&row)
			if err != nil {
				return unknown, fmt.Errorf("%w; repair the store first", err)
			}
			if next, err := doubt(rec, s.driver.Now()); err == nil && (rec.state != StateUnknown || rec.revision <= last) {
				doubted = append(doubted, &next)
				if rec.state != StateUnknown {
					unknown++
				}
			}
			if len(doubted) == driver.PageRows {
				if err := flush(); err != nil {
					return unknown, err
				}
			}
		}
	}
	return unknown, flush()
}

// RestoreOptions adjusts [Restore]. The zero value is ready to use.
type RestoreOptions struct {
	// DryRun checks the backup and returns the period that would be lost. It changes
	// nothing, and the service may be running, unless the backup is its own file.
	DryRun bool
	// LockWait and Logger are as in [Options].
	LockWait time.Duration
	Logger   *slog.Logger
	// Keys must have those that the backup needs, except for a dry run. The audit entries since
	// the backup are kept if it has their keys too.
	Keys oncekey.Source
	// Progress is as for [Store.Check].
	Progress func(done, total int64)
}

// Restored says what a restore gave up.
type Restored struct {
	// Gap is what was accepted. Work that began between Gap.Since and Until runs again if it is retried.
	Gap   Gap
	Until time.Time
	// Kept is the new name of the file that was at the path, whose journal is beside it.
	// If there was only a journal, it names that. It is empty if there was neither.
	Kept string
	// Unknown counts the records that became unknown, because they may have run in that period.
	Unknown int
}

// Restore checks a backup, puts a copy of it at path, and accepts its [Gap] as
// [Store.AcceptGap] does. It fails with [ErrLocked] while a store has either file open
// or a job of 'onceward run' is running at path, and with [ErrDamaged] if the backup is not sound.
//
// What was at path may be damaged or missing. It is kept, with its journal, under a new
// name. The copy gets its mode and owner, and the backup is not changed. A crash leaves the
// old file, or a copy that starts no work until Restore is called again.
//
// The audit trail keeps the entries since the backup, as far as the old file can be read, and gets
// one for the restore.
//
// If backup is the file at path, Restore accepts its gap in place. A file that does not
// say that it is a backup, such as a copy of a closed store, counts as one that was taken
// at its last write.
func Restore(ctx context.Context, backup, path string, opts RestoreOptions) (Restored, error) {
	if backup == "" || path == "" {
		return Restored{}, invalid("a path is empty; name the backup, and the file that keeps the records")
	}
	storeOpts := Options{MustExist: true, LockWait: opts.LockWait, Logger: opts.Logger, Keys: opts.Keys, ReadOnly: opts.DryRun, AllowMissingKeys: opts.DryRun}
	if err := storeOpts.prepare(); err != nil {
		return Restored{}, err
	}
	if !opts.DryRun && ownerlock.AnyHeld(path) {
		return Restored{}, fmt.Errorf("%w: a job of 'onceward run' is running on %q, and would lose its record; let it end, or stop it", ErrLocked, path)
	}
	keys, err := storeOpts.loadKeys(ctx)
	if err != nil {
		return Restored{}, err
	}
	job := filestore.Restore{Backup: backup, Path: path, DryRun: opts.DryRun, Config: storeOpts.driverConfig(records{keys: keys}), Progress: opts.Progress}
	err = job.Run(ctx)
	result := Restored{Gap: Gap(job.Gap), Until: time.Now(), Kept: job.Kept}
	if err != nil {
		return result, fmt.Errorf("restoring %q: %w", backup, err)
	}
	if opts.DryRun {
		return result, nil
	}
	s, err := open(fileConnector(path), storeOpts)
	if err != nil {
		return result, fmt.Errorf("the backup %q is in place, but its gap is not accepted: %w", backup, err)
	}
	result.Unknown, err = s.acceptGap(ctx, result.Gap)
	return result, errors.Join(err, s.Close())
}

// ErrInService means that the source of a copy has a live replica.
var ErrInService = errors.New("the source is in service: a replica holds a lease there, or the destination is the same database. " +
	"Stop every replica, let the lease of any that was killed lapse, and copy again")

// CopyResult is what a copy did with one record or message.
type CopyResult uint8

// Only CopyAdded, CopyReplaced and CopyRemoved change anything.
const (
	CopyAdded CopyResult = iota
	// CopyReplaced means that the destination had an earlier state of the same operation.
	CopyReplaced
	// CopyPresent means that it has the same state, or a later one.
	CopyPresent
	// CopyConflict means that it has a different record.
	CopyConflict
	// CopyRemoved means that the destination still had a message which the source has delivered or dropped.
	CopyRemoved
	// CopyDamaged means that the record cannot be read, in one store or the other.
	CopyDamaged
)

// Copied is the account of one record or message.
type Copied struct {
	// Message is true of a message in the outbox. Scope is then its topic, and MessageID is set unless it is damaged.
	Message    bool
	MessageID  string
	Scope, Key string
	Result     CopyResult
	// State is that in the source.
	State State
	// Why explains a conflict or damage.
	Why string
}

// LeftBehind is what a file holds besides records and messages.
type LeftBehind struct {
	Data, Constraints bool
	// Sequence is that of the data bucket, which can be in use while the bucket is empty.
	Sequence uint64
}

// The records of a batch are copied side by side, and so share their reads and commits.
const (
	copyBatchRows  = 2048
	copyBatchBytes = 16 << 20
)

// Copy copies the records, the audit trail and the undelivered messages of one store into another, such as
// from a file to PostgreSQL. The source must be out of service, and the destination may be in service. Copy
// can be repeated: it replaces only an earlier version of the same operation. It calls note for each record
// and message, one at a time, and ends if that returns an error.
//
// Messages keep their IDs, order and state, and go behind those that the destination has. It remembers
// their IDs, so none is brought twice, even once it is delivered, and a copy in the other direction removes
// those that were delivered meanwhile. If the source itself delivers a message after it was copied,
// the next copy reports a conflict: nothing proves that it is the same store.
func Copy(ctx context.Context, from, to *Store, note func(Copied) error) (left LeftBehind, err error) {
	if err := from.CheckCopySource(ctx); err != nil {
		return left, err
	}
	if err := to.keys.Inherit(ctx, from.keys); err != nil {
		return left, err
	}
	// In this order, the time between the two readings lengthens retention.
	shift := -from.driver.Now()
	shift += to.driver.Now()

	if at := driver.Time(from.restored.Load()); at != 0 && (to.restored.Load() == 0 || at+shift > driver.Time(to.restored.Load())) {
		if err := to.saveRestored(ctx, at+shift); err != nil {
			return left, err
		}
	}

	wasHeir, err := to.isHeirOf(ctx, from)
	if err != nil {
		return left, err
	}

	var (
		batch []record
		size  int
		kinds = map[string]bool{}
	)
	for rec, err := range from.candidates(ctx, &Filter{}) {
		if err == nil {
			rec, err = from.readArchive(ctx, rec)
		}
		rec = rec.unarchived().at(from.driver.Now())
		switch {
		case copyPassesOver(err):
			err = note(Copied{Scope: rec.id.Scope, Key: rec.id.Key, Result: CopyDamaged, Why: "in the source: " + err.Error()})
		case err != nil, rec.absent():
		case rec.state == StateRunning:
			err = ErrInService
		default:
			if !kinds[rec.kind] {
				kinds[rec.kind] = true
				if err := copyKeying(ctx, from, to, rec.kind); err != nil {
					return left, err
				}
			}
			if wasHeir {
				rec = rec.withoutStaleReconcilers(from.driver.Now())
			}
			batch, size = append(batch, rec.moved(shift)), size+len(rec.response.Body)+len(rec.input)+rec.valueBytes()
			if len(batch) == copyBatchRows || size >= copyBatchBytes {
				err = to.receiveAll(ctx, batch, note)
				batch, size = batch[:0], 0
			}
		}
		if err != nil {
			return left, err
		}
	}
	if err := to.receiveAll(ctx, batch, note); err != nil {
		return left, err
	}
	if err := copyAudit(ctx, from, to, shift, note); err != nil {
		return left, fmt.Errorf("copying the audit trail: %w", err)
	}
	if err := copyMessages(ctx, from, to, note); err != nil {
		return left, fmt.Errorf("copying the outbox: %w", err)
	}
	// No lock keeps a replica from starting meanwhile.
	if err := from.CheckCopySource(ctx); err != nil {
		return left, err
	}
	// An heir in service cleans the receipts that none of its records needs, and forwards the
	// messages that are newer than the outbox's. So it must have those records and that outbox first.
	if err := copyIDs(ctx, from, to); err != nil {
		return left, err
	}
	return from.besidesRecords(ctx)
}

// copyPassesOver reports whether a copy goes on after err. A missing key is no damage, and ends it.
func copyPassesOver(err error) bool { return unreadable(err) && !errors.Is(err, ErrKeyNeeded) }

func copyMessages(ctx context.Context, from, to *Store, note func(Copied) error) error {
	results := [...]CopyResult{
		message.Added: CopyAdded, message.Replaced: CopyReplaced, message.Present: CopyPresent,
		message.Conflict: CopyConflict, message.Removed: CopyRemoved, message.Damaged: CopyDamaged,
	}
	return message.Copy(ctx, from.driver, to.driver, func(m *driver.Message, result message.Result, why string) error {
		return note(Copied{Message: true, MessageID: m.ID, Scope: m.Topic, Key: m.Key, Result: results[result], Why: why})
	})
}

// copyAudit adds the entries that the destination lacks, and their retention unless it has its own.
// It calls note for those that are damaged.
func copyAudit(ctx context.Context, from, to *Store, shift driver.Time, note func(Copied) error) error {
	if err := copySetting(ctx, from, to, auditTTLSetting); err != nil {
		return err
	}
	var batch []driver.AuditEntry
	flush := func() error {
		entries := batch
		batch = nil
		if len(entries) == 0 {
			return nil
		}
		auditor, ok := to.driver.(driver.Auditor)
		if !ok {
			return fmt.Errorf("the destination keeps none: %w", errors.ErrUnsupported)
		}
		return auditor.AddAudit(ctx, entries)
	}
	for e, err := range from.auditEntries(ctx, driver.AuditQuery{}) {
		switch {
		case copyPassesOver(e.Damage):
			err = note(Copied{Result: CopyDamaged, Why: "in the source: " + err.Error()})
		case err == nil:
			e.Since += shift + driver.Time(from.driver.Downtime(e.Since).Uncounted)
			batch = append(batch, e)
			if len(batch) == driver.PageRows {
				err = flush()
			}
		}
		if err != nil {
			return err
		}
	}
	return flush()
}

// copySetting leaves a value that the destination has.
func copySetting(ctx context.Context, from, to *Store, name string) error {
	value, err := from.driver.Setting(ctx, name)
	if err != nil || value == "" {
		return err
	}
	if own, err := to.driver.Setting(ctx, name); err != nil || own != "" {
		return err
	}
	return to.driver.SetSetting(ctx, name, value)
}

// idsSetting keeps [Store.IDs], with spaces between them.
const idsSetting = "ids"

// IDs returns the store's random ID, and then those of the stores that [Copy] has brought into it.
// A package that keeps rows in another database marks them with the first, and looks after those
// that have any. The first call makes the ID.
func (s *Store) IDs(ctx context.Context) ([]string, error) {
	ids, err := s.storedIDs(ctx)
	if err != nil || len(ids) > 0 {
		return ids, err
	}
	return s.changeIDs(ctx, func(ids []string) []string {
		if len(ids) == 0 {
			return []string{uuid.New().String()}
		}
		return ids
	})
}

func (s *Store) storedIDs(ctx context.Context) ([]string, error) {
	if err := s.outsideTx(ctx); err != nil {
		return nil, err
	}
	text, err := s.driver.Setting(ctx, idsSetting)
	return strings.Fields(text), err
}

// changeIDs applies a change while no other caller or replica does.
func (s *Store) changeIDs(ctx context.Context, change func([]string) []string) (ids []string, err error) {
	s.changingIDs.Lock()
	defer s.changingIDs.Unlock()
	for {
		took, lockErr := s.withLock(ctx, driver.ID{Key: idsSetting}, driver.Never, func(ctx context.Context) {
			ids, err = s.storedIDs(ctx)
			if err == nil {
				ids = change(ids)
				err = s.driver.SetSetting(ctx, idsSetting, strings.Join(ids, " "))
			}
		})
		if took || lockErr != nil {
			return ids, errors.Join(lockErr, err)
		}
		if !lifecycle.Pause(ctx, lockRetry) {
			return nil, ctx.Err()
		}
	}
}

// isHeirOf reports whether the store already looks after rows that the other has marked.
func (s *Store) isHeirOf(ctx context.Context, other *Store) (bool, error) {
	own, err := s.storedIDs(ctx)
	if err != nil {
		return false, err
	}
	theirs, err := other.storedIDs(ctx)
	return slices.ContainsFunc(theirs, func(id string) bool { return slices.Contains(own, id) }), err
}

// copyIDs makes the destination the heir of what the source has marked in other databases.
func copyIDs(ctx context.Context, from, to *Store) error {
	inherited, err := from.storedIDs(ctx)
	if err != nil || len(inherited) == 0 {
		return err
	}
	_, err = to.changeIDs(ctx, func(ids []string) []string {
		for _, id := range inherited {
			if !slices.Contains(ids, id) {
				ids = append(ids, id)
			}
		}
		return ids
	})
	return err
}

// copyKeying lets the destination refuse a program that would not find the copied records.
func copyKeying(ctx context.Context, from, to *Store, kind string) error {
	description, err := from.DeclaredKeying(ctx, kind)
	if err != nil || description == "" {
		return err
	}
	declared, err := to.DeclaredKeying(ctx, kind)
	if err != nil {
		return err
	}
	if err := to.DeclareKeying(ctx, Keying{Kind: kind, Description: description, Replace: declared == ""}); err != nil {
		return fmt.Errorf("the destination, for the kind %q: %w", kind, err)
	}
	return nil
}

// CheckCopySource returns why [Copy] would refuse the store as its source, or nil.
func (s *Store) CheckCopySource(ctx context.Context) error {
	if gap, ok := s.Gap(); ok { // the destination would not know that the records are incomplete
		return fmt.Errorf("the source cannot be copied as it is: %v. To accept that loss, restore it to a new file, and copy that", gap)
	}
	serving, err := s.shared.InService(ctx)
	if serving {
		return ErrInService
	}
	return err
}

func (s *Store) besidesRecords(ctx context.Context) (left LeftBehind, err error) {
	if _, lacking := s.transactor.(noTransactions); lacking {
		return left, nil
	}
	err = s.View(ctx, func(_ context.Context, tx *Tx) error {
		first, _ := tx.Data().Cursor().First()
		left = LeftBehind{Data: first != nil, Sequence: tx.Data().Sequence(), Constraints: tx.file.HasConstraints()}
		return nil
	})
	return left, err
}

func (s *Store) receiveAll(ctx context.Context, recs []record, note func(Copied) error) error {
	accounts, errs := make([]Copied, len(recs)), make([]error, len(recs))
	var workers sync.WaitGroup
	for i, rec := range recs {
		workers.Go(func() {
			c := &accounts[i]
			c.Scope, c.Key, c.State = rec.id.Scope, rec.id.Key, rec.state
			c.Result, c.Why, errs[i] = s.receive(ctx, rec)
			if copyPassesOver(errs[i]) {
				c.Result, c.Why, errs[i] = CopyDamaged, "in the destination: "+errs[i].Error(), nil
			}
		})
	}
	workers.Wait()
	for i, account := range accounts {
		if errs[i] == nil {
			errs[i] = note(account)
		}
	}
	return cmp.Or(errs...)
}

// receive writes on the revision that it judged, so this store may be in service.
func (s *Store) receive(ctx context.Context, rec record) (result CopyResult, why string, err error) {
	read := func() (record, error) { return s.loadWhole(ctx, rec.id) }
	_, err = s.update(ctx, read, func(here record, _ driver.Time) (record, error) {
		result, why = judgeCopy(&rec, &here)
		if result != CopyAdded && result != CopyReplaced {
			return here, errWrongState
		}
		rec.revision = here.revision
		return rec, s.limiter.Admit(here.absent())
	}, s.writer(ctx))
	if errors.Is(err, errWrongState) {
		err = nil
	}
	return result, why, err
}

// moved returns the record for a store whose time is ahead by shift. Its fence is a
// revision of the old store, and could be some other claim's in the new. Downtime that
// does not count in the old store must not count in the new.
func (r record) moved(shift driver.Time) record {
	shift += driver.Time(r.downtime.Uncounted)
	r.since, r.fence, r.downtime = r.since+shift, 0, driver.Downtime{}
	for _, t := range []*driver.Time{&r.created, &r.failedAt, &r.resolvedAt} {
		if *t != 0 {
			*t += shift
		}
	}
	return r
}

// judgeCopy says what becomes of rec in a store that has here. It compares no times,
// which two stores do not share.
func judgeCopy(rec, here *record) (result CopyResult, why string) {
	// An attempt after an upgrade stores the same request's fingerprint under newer rules.
	reran := !here.fingerprint.sameRules(rec.fingerprint) && here.attempt != rec.attempt && here.operationID == rec.operationID
	switch {
	case here.absent():
		return CopyAdded, ""
	case here.kind != rec.kind, !reran && !here.fingerprint.Equal(rec.fingerprint):
		why = "another request"
	case here.operationID != rec.operationID:
		why = "another operation"
	case (here.sameOutcome(rec) || here.follows(rec)) && here.coversSteps(rec):
		return CopyPresent, ""
	case here.state != StateRunning && rec.follows(here) && rec.coversSteps(here):
		return CopyReplaced, ""
	default:
		why = "another outcome of the operation"
	}
	return CopyConflict, fmt.Sprintf("the destination has %s (%v, attempt %d)", why, here.state, here.attempt)
}

func (r *record) sameOutcome(other *record) bool {
	return r.state == other.state && r.attempt == other.attempt && r.stepChanges == other.stepChanges &&
		(!r.final() || r.responseDropped || other.responseDropped || reflect.DeepEqual(r.response, other.response))
}

// coversSteps reports whether r keeps every step that other has finished from running again. It may
// not if both stores have been in service. Their archives have been read.
func (r *record) coversSteps(other *record) bool {
	if r.final() {
		return true
	}
	whole := r.unarchived()
	for _, theirs := range other.unarchived().steps {
		if ours, _ := whole.step(theirs.name); theirs.finished() && ours.state != theirs.state {
			return false
		}
	}
	return true
}
