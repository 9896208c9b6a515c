package operator

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
)

// MaxBatch is the most records in one Batch. They share their flushes.
const MaxBatch = 1000

// Ref names a record, and the only revision of it that is meant unless that is zero.
type Ref struct {
	Scope, Key string
	Revision   uint64
}

// Batch is one verdict on several records.
type Batch struct {
	Records []Ref
	Verdict onceward.Verdict
	// Step, Amend and By are as in [onceward.Resolution].
	Step  string
	Amend bool
	By    string
	// DryRun makes every check, and writes nothing.
	DryRun bool
}

// Outcome is what became of one record of a Batch.
type Outcome struct {
	// State is the record's state afterwards, or zero if there is none to be read.
	State onceward.State
	// Refusal says why the verdict does not apply, and is nil if it does.
	Refusal *Fault
	// Because explains a refusal that State does not. Use [Outcome.Why].
	Because string
}

// Resolve returns an Outcome for each record, in order. An error is no record's own:
// the verdict is invalid, or the store has failed with part of the batch applied.
var Resolve = define("resolve", single(func(ctx context.Context, s *onceward.Store, in Batch) ([]Outcome, error) {
	if len(in.Records) > MaxBatch {
		return nil, fmt.Errorf("%w: a batch has %d records, and the limit is %d", onceward.ErrInvalid, len(in.Records), MaxBatch)
	}
	outcomes := make([]Outcome, len(in.Records))
	var group errgroup.Group
	for i, ref := range in.Records {
		group.Go(func() (err error) {
			outcomes[i], err = in.apply(ctx, s, ref)
			return err
		})
	}
	return outcomes, group.Wait()
}))

func (b *Batch) apply(ctx context.Context, s *onceward.Store, ref Ref) (Outcome, error) {
	rec, err := s.Resolve(ctx, onceward.Resolution{
		Scope: ref.Scope, Key: ref.Key, Revision: ref.Revision, Verdict: b.Verdict, Step: b.Step, Amend: b.Amend, By: b.By, DryRun: b.DryRun,
	})
	if err == nil && !b.DryRun {
		return Outcome{State: rec.State}, nil
	}
	stored, unread := s.Get(ctx, ref.Scope, ref.Key) // only to explain
	if unread != nil {
		stored = &onceward.Record{}
	}
	o := Outcome{State: stored.State, Refusal: faultOf(err)}
	unknownStep := slices.IndexFunc(stored.Steps, func(s onceward.StepRecord) bool { return s.State == onceward.StateUnknown })
	switch {
	case errors.Is(err, onceward.ErrInvalid) && unknownStep >= 0 && b.Step == "" && !b.Amend && b.Verdict.State == onceward.StateRetryable:
		// The verdict may suit the other records of the batch.
		o.Because = fmt.Sprintf("its step %s is unknown, and needs a verdict of its own", human.Word(stored.Steps[unknownStep].Name))
	case errors.Is(err, onceward.ErrChanged) && (b.Step != "" || b.Amend || stored.Unfinished):
		o.Because = strings.TrimPrefix(err.Error(), onceward.ErrChanged.Error()+": ")
	case err == nil || refused(err):
	case len(b.Records) > 1:
		return Outcome{}, fmt.Errorf("scope %q, key %q: %w", ref.Scope, ref.Key, err)
	default:
		return Outcome{}, err
	}
	return o, nil
}

func refused(err error) bool {
	return errors.Is(err, onceward.ErrNotFound) || errors.Is(err, onceward.ErrInProgress) ||
		errors.Is(err, onceward.ErrChanged) || errors.Is(err, onceward.ErrDamaged)
}
