package filestore

import (
	"context"
	"errors"

	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// applyPlainly commits a step without adding to the pending index. Its changes were acknowledged,
// so if damage misleads the split of a bundle, the commit is made again with no splits.
func (s *Store) applyPlainly(ctx context.Context, step *layout.Step) error {
	apply := func(inPlace bool) error {
		return s.write(ctx, func(w *writeTx) error {
			w.InPlace = inPlace
			return s.applyStep(w, step, w.Apply)
		})
	}
	if err := apply(false); !errors.Is(err, chain.ErrBroken) {
		return err
	}
	return apply(true)
}
