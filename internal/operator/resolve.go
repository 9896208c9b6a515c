package operator

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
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
	By      string
	// DryRun makes every check, and writes nothing.
	DryRun bool
}

// Outcome is what became of one record of a Batch.
type Outcome struct {
	// State is the record's state afterwards, or zero if there is none to be read.
	State onceward.State
	// Refusal says why the verdict does not apply, and is nil if it does.
	Refusal *Fault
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
		group.Go(func() error {
			rec, err := in.apply(ctx, s, ref)
			if rec != nil {
				outcomes[i].State = rec.State
			}
			if !refused(err) {
				return err
			}
			outcomes[i].Refusal = faultOf(err)
			return nil
		})
	}
	return outcomes, group.Wait()
}))

// apply returns a record in the state that is stored afterwards, also with a refusal.
func (b *Batch) apply(ctx context.Context, s *onceward.Store, ref Ref) (*onceward.Record, error) {
	rec, err := s.Resolve(ctx, onceward.Resolution{
		Scope: ref.Scope, Key: ref.Key, Revision: ref.Revision, Verdict: b.Verdict, By: b.By, DryRun: b.DryRun,
	})
	switch {
	case refused(err):
		rec, _ = s.Get(ctx, ref.Scope, ref.Key) // only to explain the refusal
	case err != nil && len(b.Records) > 1:
		err = fmt.Errorf("scope %q, key %q: %w", ref.Scope, ref.Key, err)
	case err == nil && b.DryRun:
		rec.State = onceward.StateUnknown
	}
	return rec, err
}

func refused(err error) bool {
	return errors.Is(err, onceward.ErrNotFound) || errors.Is(err, onceward.ErrInProgress) ||
		errors.Is(err, onceward.ErrChanged) || errors.Is(err, onceward.ErrDamaged)
}
