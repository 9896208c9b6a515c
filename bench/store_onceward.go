package main

import (
	"context"
	"errors"
	"iter"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
)

// loadCallers makes groups large enough to load quickly through the public API.
const loadCallers = 4096

type oncewardStore struct {
	*onceward.Store
	swept uint64 // the store's count at the last sweep
}

func openOnceward(opts onceward.Options) func(context.Context, string, int) (store, error) {
	return func(_ context.Context, dir string, _ int) (store, error) {
		s, err := onceward.Open(filepath.Join(dir, "onceward.db"), opts)
		return &oncewardStore{Store: s}, err
	}
}

func (s *oncewardStore) reserve(ctx context.Context, req request) (completer, []byte, error) {
	claim, rec, err := s.Reserve(ctx, onceward.Request{
		Scope: "bench", Key: req.key, Fingerprint: onceward.FingerprintBytes(req.payload), TTL: req.ttl,
	})
	switch {
	case errors.Is(err, onceward.ErrInProgress):
		return nil, nil, errInProgress
	case errors.Is(err, onceward.ErrMismatch):
		return nil, nil, errMismatch
	case err != nil:
		return nil, nil, err
	case claim == nil:
		return nil, rec.Response.Body, nil
	}
	return func(ctx context.Context, body []byte) error {
		return claim.Complete(ctx, onceward.Response{Status: 201, Body: body})
	}, nil, nil
}

func (s *oncewardStore) load(ctx context.Context, reqs iter.Seq[request]) error {
	group, failed := errgroup.WithContext(ctx)
	group.SetLimit(loadCallers)
	for req := range reqs {
		if failed.Err() != nil {
			break
		}
		group.Go(func() error { return writePair(ctx, s, req) })
	}
	return group.Wait()
}

// settle moves the journal's overlay into the file, as any transaction does.
func (s *oncewardStore) settle(ctx context.Context) error {
	return s.Update(ctx, func(context.Context, *onceward.Tx) error { return nil })
}

// sweep also counts what the store's own sweeper has removed meanwhile.
func (s *oncewardStore) sweep(ctx context.Context) (int, error) {
	if _, err := s.Sweep(ctx); err != nil {
		return 0, err
	}
	stats, err := s.Stats(ctx)
	removed := stats.Swept - s.swept
	s.swept = stats.Swept
	return int(removed), err
}

func (s *oncewardStore) close() error { return s.Close() }
