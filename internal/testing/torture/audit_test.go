package torture

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward"
)

// Where a workload keeps its files, within its folder.
const (
	storeName    = "once.db"
	backupFolder = "backups"
	backupName   = backupFolder + "/copy.db"
)

// audit opens a folder that a crash has left, first read-only and then to write,
// and compares it with the ledger. It changes the folder.
func (l *ledger) audit(dir string, m mode) error {
	opts := m.options()
	opts.MustExist, opts.Keys = l.opened, l.keyring.source()
	path := filepath.Join(dir, storeName)
	if l.neverPlain {
		if err := errors.Join(showsNoPlaintext(dir), showsNoPlaintext(filepath.Join(dir, backupFolder))); err != nil {
			return err
		}
	}
	if l.opened {
		readOnly := opts
		readOnly.ReadOnly = true
		if err := withStore(path, readOnly, l.auditRecords); err != nil {
			return fmt.Errorf("read-only: %w", err)
		}
	}
	err := withStore(path, opts, func(s *onceward.Store) error {
		return errors.Join(l.auditRecords(s), l.allSound(s), check(s), takesWork(s))
	})
	if err != nil {
		return err
	}
	if l.phases[phaseRekey] > 0 {
		if err := l.finishRekey(path, opts); err != nil {
			return fmt.Errorf("finishing the rekey: %w", err)
		}
	}
	if err := l.auditBackup(filepath.Join(dir, backupName)); err != nil {
		return fmt.Errorf("the backup: %w", err)
	}
	return nil
}

// phasesOf returns the phases that were under way when a folder was left as it is.
func (l *ledger) phasesOf(dir string) []string {
	phases := slices.Sorted(maps.Keys(l.phases))
	if l.mode == journaled && midCheckpoint(filepath.Join(dir, storeName)) {
		phases = append(phases, phaseCheckpoint)
	}
	return phases
}

// midCheckpoint reports whether a file holds some steps of a checkpoint and not all.
// Its journal entry ends with the last frame applied, and the last being applied.
func midCheckpoint(path string) (mid bool) {
	db, err := bbolt.Open(path, 0, &bbolt.Options{ReadOnly: true})
	if err != nil {
		return false // the audit says whether it should open
	}
	defer db.Close()
	defer func() { _ = recover() }() // and whether it is damaged
	_ = db.View(func(tx *bbolt.Tx) error {
		entry := tx.Bucket([]byte("onceward")).Get([]byte("journal"))
		n := len(entry)
		mid = n > 16 && !bytes.Equal(entry[n-16:n-8], entry[n-8:])
		return nil
	})
	return mid
}

func withStore(path string, opts onceward.Options, use func(*onceward.Store) error) error {
	s, err := openFile(path, opts, nil, nil)
	if err != nil {
		return err
	}
	return errors.Join(use(s), s.Shutdown(context.Background()))
}

func (l *ledger) auditRecords(s *onceward.Store) error {
	for key := range l.keys {
		rec, err := l.get(s, key)
		if err == nil {
			err = errors.Join(l.auditKey(key, rec), agrees(s, key, rec))
		}
		if err != nil {
			return fmt.Errorf("%s: %w", key, err)
		}
	}
	return nil
}

// auditKey compares a record, and each of its steps, with their accounts.
func (l *ledger) auditKey(key string, rec *onceward.Record) error {
	errs := []error{l.keys[key].audit(rec), holds(rec, l.finals[key]), keepsInput(key, rec)}
	for name, a := range l.keys[key].steps {
		step := asRecord(rec, name)
		if err := errors.Join(a.audit(step), holds(step, l.finals[event{Key: key, Step: name}.about()])); err != nil {
			errs = append(errs, fmt.Errorf("the step %s: %w", name, err))
		}
	}
	return errors.Join(errs...)
}

// stepOf returns the zero step for one that the record lacks.
func stepOf(rec *onceward.Record, name string) (step onceward.StepRecord) {
	if i := slices.IndexFunc(rec.Steps, func(s onceward.StepRecord) bool { return s.Name == name }); i >= 0 {
		step = rec.Steps[i]
	}
	return step
}

// asRecord returns a step as a record of its own, to be held to the same rules. With no name it returns rec.
func asRecord(rec *onceward.Record, name string) *onceward.Record {
	if name == "" {
		return rec
	}
	step := stepOf(rec, name)
	return &onceward.Record{OperationID: step.ID, Attempt: step.Attempt, State: step.State}
}

func isFinal(state onceward.State) bool {
	return state == onceward.StateCompleted || state == onceward.StateFailed
}

// keepsInput wants an operation that is not final to have what its resumer needs, and to wait for it.
func keepsInput(key string, rec *onceward.Record) error {
	want := inputOf(key)
	switch {
	case rec.State == 0 || isFinal(rec.State) || want == nil:
	case !bytes.Equal(rec.Input, want):
		return fmt.Errorf("lost input: %v has %.80q", lastRun(rec), rec.Input)
	case !rec.ExpiresAt.IsZero():
		return fmt.Errorf("lost input: %v is %v, and would expire", lastRun(rec), rec.State)
	}
	return nil
}

// get returns the zero record for one that is absent.
func (l *ledger) get(s *onceward.Store, key string) (*onceward.Record, error) {
	rec, err := s.Get(context.Background(), scopeOf(key), key)
	if errors.Is(err, onceward.ErrNotFound) {
		return &onceward.Record{}, nil
	} else if err != nil {
		return nil, err
	}
	return rec, sound(rec, l.wasFull)
}

// sound checks that a record's outcome is that of its own last run, and likewise each step's. Only
// a disk that was full excuses a missing response.
func sound(rec *onceward.Record, wasFull bool) error {
	r := lastRun(rec)
	excused := wasFull && rec.ResponseGone && len(rec.Response.Body) == 0
	if rec.State == onceward.StateCompleted && !excused && !bytes.Equal(rec.Response.Body, r.body(rec.Key)) ||
		rec.State == onceward.StateFailed && rec.Error != r.failure() {
		return fmt.Errorf("wrong response: %v is %v with %.80q and %q", r, rec.State, rec.Response.Body, rec.Error)
	}
	for _, step := range rec.Steps {
		r := run{step.ID, step.Attempt}
		switch {
		case step.State == onceward.StateCompleted && !isFinal(rec.State) && string(step.Value) != `"`+r.stepValue(rec.Key, step.Name)+`"`,
			step.State == onceward.StateFailed && step.Error != r.failure():
			return fmt.Errorf("wrong value: the step %s, as %v, is %v with %.80q and %q", step.Name, r, step.State, step.Value, step.Error)
		case step.State == onceward.StateUnknown && rec.State == onceward.StateRetryable:
			return fmt.Errorf("it would run again: the step %s is unknown, and its record is retryable", step.Name)
		}
	}
	return nil
}

func (a *account) audit(rec *onceward.Record) error {
	last := lastRun(rec)
	if rec.State == onceward.StateRunning {
		return fmt.Errorf("%v is stuck as running", last)
	}
	for _, r := range a.standing() {
		if last != r || rec.State == onceward.StateRetryable {
			return fmt.Errorf("it would run again: %v had its effect and no verdict, but the record is %v at %v", r, rec.State, last)
		}
	}
	if a.released.follows(last) || rec.State != 0 && last == a.released && rec.State != onceward.StateRetryable {
		return fmt.Errorf("lost outcome: %v was acknowledged as released, but the record is %v at %v", a.released, rec.State, last)
	}
	if rec.State != 0 && last == a.noted && rec.Notes[noteName] != last.failure() {
		return fmt.Errorf("lost note: %v has %v", last, rec.Notes)
	}
	return nil
}

// holds checks a record against its acknowledged outcome, if there is one.
func holds(rec *onceward.Record, final event) error {
	if final.State != 0 && (rec.State != final.State || lastRun(rec) != final.Run) {
		return fmt.Errorf("lost outcome: %v was acknowledged as %v, but the record is %v at %v", final.Run, final.State, rec.State, lastRun(rec))
	}
	return nil
}

// agrees wants the application's data and the record to have committed together.
func agrees(s *onceward.Store, key string, rec *onceward.Record) error {
	switch classOf(key) {
	case classTx:
	case classSteps:
		rec = asRecord(rec, stepTx)
	default:
		return nil
	}
	want := ""
	if rec.State == onceward.StateCompleted {
		want = rec.OperationID
	}
	return s.View(context.Background(), func(_ context.Context, tx *onceward.Tx) error {
		if got := string(tx.Data().Get([]byte(key))); got != want {
			return fmt.Errorf("half a transaction: the data has %q, and the record is %v at %v", got, rec.State, lastRun(rec))
		}
		return nil
	})
}

// check returns the first damage that Check finds.
func check(s *onceward.Store) error {
	for damage, err := range s.Check(context.Background(), nil) {
		return errors.Join(err, fmt.Errorf("check: %v", damage))
	}
	return nil
}

func (l *ledger) allSound(s *onceward.Store) error {
	for rec, err := range s.List(context.Background(), onceward.Filter{}) {
		if err != nil {
			return err
		}
		if err := sound(rec, l.wasFull); err != nil {
			return err
		}
	}
	return nil
}

func takesWork(s *onceward.Store) error {
	claim, _, err := s.Reserve(context.Background(), onceward.Request{Scope: "audit", Key: "new", Fingerprint: onceward.NoFingerprint})
	if claim == nil {
		return fmt.Errorf("a new key got no claim: %w", err)
	}
	return claim.Discard(context.Background())
}

// auditBackup wants a backup to be whole if it has its name, and to hold all that
// was acknowledged before it began if it was acknowledged itself.
func (l *ledger) auditBackup(path string) error {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) && l.backedUp == nil {
		return nil
	}
	// Most crashes leave the backup that the last one left. What it must hold only grows.
	if err == nil && l.soundBackup.data != nil && l.soundBackup.finals == len(l.backedUp) && bytes.Equal(data, l.soundBackup.data) {
		return nil
	}
	opts := plain.options()
	// A backup keeps the keys that it was taken under.
	opts.ReadOnly, opts.Keys = true, keyring{1, l.keyring.Newest}.source()
	err = withStore(path, opts, func(s *onceward.Store) error {
		for key, final := range l.backedUp {
			rec, err := l.get(s, final.Key)
			if err == nil {
				err = errors.Join(holds(asRecord(rec, final.Step), final), agrees(s, final.Key, rec))
			}
			if err != nil {
				return fmt.Errorf("%s: %w", key, err)
			}
		}
		return errors.Join(l.allSound(s), check(s))
	})
	if err == nil {
		l.soundBackup.data, l.soundBackup.finals = data, len(l.backedUp)
	}
	return err
}
