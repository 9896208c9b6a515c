package operator

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/onceward/onceward"
)

// ResolveAll applies a batch of any size, in parts of [MaxBatch]. It gives each part to resolve,
// which calls [Resolve]. It returns the outcomes of the first records, also with an error.
func ResolveAll(ctx context.Context, all Batch, progress func(done, total int64), resolve func(context.Context, Batch) ([]Outcome, error)) ([]Outcome, error) {
	// A body can suit one record's work and not another's. Then none gets it.
	if !all.DryRun && len(all.Records) > 1 && len(all.Verdict.Response.Body) > 0 {
		dryRun := all
		dryRun.DryRun = true
		if _, err := ResolveAll(ctx, dryRun, progress, resolve); err != nil {
			return nil, err
		}
	}
	var outcomes []Outcome
	part := all
	for part.Records = range slices.Chunk(all.Records, MaxBatch) {
		if err := ctx.Err(); err != nil {
			return outcomes, err
		}
		// A part that has begun is not cancelled, so that the report is exact.
		done, err := resolve(context.WithoutCancel(ctx), part)
		if err != nil {
			return outcomes, err
		}
		outcomes = append(outcomes, done...)
		progress(int64(len(outcomes)), int64(len(all.Records)))
	}
	return outcomes, nil
}

// Why says why a verdict did not apply.
func (o Outcome) Why() string {
	switch {
	case o.Because != "":
		return o.Because
	case errors.Is(o.Refusal, onceward.ErrDamaged):
		return "it is damaged; run check"
	case o.State == 0:
		return "no such record"
	case o.State == onceward.StateRunning:
		return "it is still running"
	case o.State == onceward.StateUnknown:
		return "it has changed since that revision; look at it again"
	}
	return fmt.Sprintf("it is already %v", o.State)
}
