package onceward

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/bridge"
	"github.com/onceward/onceward/internal/storage"
)

// The records of a batch are copied side by side, and so share their reads and commits.
const (
	copyBatchRows  = 2048
	copyBatchBytes = 16 << 20
)

func init() {
	bridge.Provide(bridge.Copier[Store]{OutOfService: (*Store).outOfService, Copy: copyStore})
}

func copyStore(ctx context.Context, from, to *Store, note func(bridge.Copied) error) (left bridge.LeftBehind, err error) {
	if err := from.outOfService(ctx); err != nil {
		return left, err
	}
	// In this order, the time between the two readings lengthens retention.
	shift := -from.backend.Now()
	shift += to.backend.Now()

	var (
		batch []record
		size  int
		kinds = map[string]bool{}
	)
	for rec, err := range from.candidates(ctx, &Filter{}) {
		rec = rec.at(from.backend.Now())
		switch {
		case errors.Is(err, ErrDamaged):
			err = note(bridge.Copied{Scope: rec.id.Scope, Key: rec.id.Key, Result: bridge.CopyDamaged, Why: "in the source: " + err.Error()})
		case err != nil, rec.absent():
		case rec.state == StateRunning:
			err = bridge.ErrInService
		default:
			if !kinds[rec.kind] {
				kinds[rec.kind] = true
				if err := copyKeying(ctx, from, to, rec.kind); err != nil {
					return left, err
				}
			}
			batch, size = append(batch, rec.moved(shift)), size+len(rec.response.Body)
			if len(batch) == copyBatchRows || size >= copyBatchBytes {
				err = to.receiveAll(ctx, batch, note)
				batch, size = batch[:0], 0
			}
		}
		if err != nil {
			return left, err
		}
	}
	// No lock keeps a replica from starting meanwhile.
	if err := cmp.Or(to.receiveAll(ctx, batch, note), from.outOfService(ctx)); err != nil {
		return left, err
	}
	return from.besidesRecords(ctx)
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

// outOfService asks nothing of a file, whose lock keeps every writer out.
func (s *Store) outOfService(ctx context.Context) error {
	if s.replica == nil {
		return nil
	}
	serving, err := s.replica.InService(ctx)
	if serving {
		return bridge.ErrInService
	}
	return err
}

func (s *Store) besidesRecords(ctx context.Context) (left bridge.LeftBehind, err error) {
	if s.file == nil {
		return left, nil
	}
	err = s.view(ctx, func(tx *bbolt.Tx) error {
		var outbox tally
		err := getHeader(tx, tallyKey, &outbox)
		data := tx.Bucket(dataBucket)
		first, _ := data.Cursor().First()
		left = bridge.LeftBehind{
			Data:        first != nil,
			Sequence:    data.Sequence(),
			Constraints: !(&table{tx: tx}).chain(uniqueBucket).Empty(),
			Messages:    outbox.Messages,
		}
		return err
	})
	return left, err
}

func (s *Store) receiveAll(ctx context.Context, recs []record, note func(bridge.Copied) error) error {
	accounts, errs := make([]bridge.Copied, len(recs)), make([]error, len(recs))
	var workers sync.WaitGroup
	for i, rec := range recs {
		workers.Go(func() {
			c := &accounts[i]
			c.Scope, c.Key, c.State = rec.id.Scope, rec.id.Key, rec.state.String()
			if c.Result, c.Why, errs[i] = s.receive(ctx, rec); errors.Is(errs[i], ErrDamaged) {
				c.Result, c.Why, errs[i] = bridge.CopyDamaged, "in the destination: "+errs[i].Error(), nil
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
func (s *Store) receive(ctx context.Context, rec record) (result bridge.CopyResult, why string, err error) {
	for {
		stored, err := s.load(ctx, rec.id)
		if err != nil {
			return 0, "", err
		}
		here := stored.at(s.backend.Now())
		switch result, why = judgeCopy(&rec, &here); {
		case result == bridge.CopyPresent || result == bridge.CopyConflict:
			return result, why, nil
		case result == bridge.CopyAdded && s.overQuota():
			return 0, "", s.quotaError()
		}
		rec.revision = stored.revision
		if err = s.write(ctx, &rec); err == nil && here.absent() {
			s.dropped(&stored)
		}
		if !errors.Is(err, storage.ErrConflict) {
			return result, "", err
		}
	}
}

// moved returns the record for a store whose time is ahead by shift. Its fence is a
// revision of the old store, and could be some other claim's in the new. Downtime that
// does not count in the old store must not count in the new.
func (r record) moved(shift storage.Time) record {
	shift += storage.Time(r.downtime.Uncounted)
	r.since, r.fence, r.downtime = r.since+shift, 0, storage.Downtime{}
	for _, t := range []*storage.Time{&r.created, &r.failedAt, &r.resolvedAt} {
		if *t != 0 {
			*t += shift
		}
	}
	return r
}

// judgeCopy says what becomes of rec in a store that has here. It compares no times,
// which two stores do not share.
func judgeCopy(rec, here *record) (result bridge.CopyResult, why string) {
	// An attempt after an upgrade stores the same request's fingerprint under newer rules.
	reran := !here.fingerprint.sameRules(rec.fingerprint) && here.attempt != rec.attempt && here.operationID == rec.operationID
	switch {
	case here.absent():
		return bridge.CopyAdded, ""
	case here.kind != rec.kind, !reran && !here.fingerprint.Equal(rec.fingerprint):
		why = "another request"
	case here.operationID != rec.operationID:
		why = "another operation"
	case here.sameOutcome(rec), here.follows(rec):
		return bridge.CopyPresent, ""
	case here.state != StateRunning && rec.follows(here):
		return bridge.CopyReplaced, ""
	default:
		why = "another outcome of the operation"
	}
	return bridge.CopyConflict, fmt.Sprintf("the destination has %s (%v, attempt %d)", why, here.state, here.attempt)
}

func (r *record) sameOutcome(other *record) bool {
	return r.state == other.state && r.attempt == other.attempt &&
		(!r.final() || r.gone || other.gone || reflect.DeepEqual(r.response, other.response))
}

// stage orders what one attempt can pass through.
func (r *record) stage() int {
	switch {
	case r.final():
		return 4
	case r.state == StateRunning:
		return 0
	case r.unmarked: // a backup shows this of work that may since have reached its mark
		return 1
	case r.state == StateUnknown:
		return 2
	}
	return 3
}

// follows reports whether r is a later state than earlier. What is unknown may have been
// running in a backup, so a final state always follows it. Any other that was never
// unknown itself does not: it would let the work run again without a verdict.
func (r *record) follows(earlier *record) bool {
	return !earlier.final() && (r.final() || r.doubted || !earlier.doubted) &&
		cmp.Or(cmp.Compare(r.attempt, earlier.attempt), cmp.Compare(r.stage(), earlier.stage())) > 0
}
