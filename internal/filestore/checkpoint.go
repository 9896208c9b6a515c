package filestore

// The commits that the journal makes in the file: the steps of its checkpoints, and the record of
// which log the file needs. Package wal decides when they come.

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// pendingState is how checkpoints stand with the pending index.
type pendingState struct {
	// mergeFrom is where the next checkpoint goes on merging. It belongs to the file's writer.
	mergeFrom []byte
	// broken means that a checkpoint has met damage there, so that later ones leave it alone.
	broken atomic.Bool
}

// Apply commits a step of a checkpoint. The pending index must neither spread damage nor stop a
// checkpoint, so a commit that meets any is made again without it.
func (f journalFile) Apply(step *layout.Step) error {
	ctx := context.Background()
	if f.pending.broken.Load() {
		return f.applyPlainly(ctx, step)
	}
	damage := f.write(ctx, func(w *writeTx) error {
		return w.applyStep(step, func(step *layout.Step) error {
			return w.ApplyWithPending(step, &f.pending.mergeFrom, f.opts.BundleBytes)
		})
	})
	if !errors.Is(damage, chain.ErrBroken) && !errors.Is(damage, driver.ErrDamaged) {
		return damage
	}
	if err := f.applyPlainly(ctx, step); err != nil {
		return err
	}
	f.pending.broken.Store(true)
	f.filter.drop()
	f.config.Logger.Error(indexBroken, "error", damage.Error())
	return nil
}

// applyPlainly commits a step without adding to the pending index. Its changes were acknowledged,
// so if damage misleads the split of a bundle, the commit is made again with no splits.
func (s *Store) applyPlainly(ctx context.Context, step *layout.Step) error {
	apply := func(inPlace bool) error {
		return s.write(ctx, func(w *writeTx) error {
			w.InPlace = inPlace
			return w.applyStep(step, w.Apply)
		})
	}
	if err := apply(false); !errors.Is(err, chain.ErrBroken) {
		return err
	}
	return apply(true)
}

func (w *writeTx) applyStep(step *layout.Step, apply func(*layout.Step) error) error {
	if step.Rows()+len(step.Edits) > 1 {
		w.lower(ordinary) // the journal halves a step that does not fit
	}
	return apply(step)
}

// Bind records which log the file needs.
func (f journalFile) Bind(b layout.Binding) error {
	return f.write(context.Background(), func(w *writeTx) error { return layout.WriteBinding(w.Tx, b) })
}
