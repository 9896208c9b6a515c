package onceward

import (
	"context"
	"errors"

	"github.com/onceward/onceward/internal/storage"
)

// loadFor loads the record that a request names. It reads a large one only after
// the request's AwaitMemory has returned.
func (s *Store) loadFor(ctx context.Context, req *Request) (record, error) {
	if req.AwaitMemory == nil {
		return s.load(ctx, req.id())
	}
	rec, err := s.load(storage.SmallRowsOnly(ctx), req.id())
	large, isLarge := errors.AsType[*storage.LargeRowError](err)
	if !isLarge {
		return rec, err
	}
	if err := req.AwaitMemory(ctx, large.Size); err != nil {
		return record{}, err
	}
	req.AwaitMemory = nil
	return s.load(ctx, req.id())
}

// seenBy returns r as a request sees it: absent, if the request replaces it.
func (r record) seenBy(req *Request) record {
	if req.Replaces != 0 && r.revision == req.Replaces && r.final() {
		return r.removed()
	}
	return r
}
