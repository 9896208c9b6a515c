package main

import (
	"bytes"
	"context"
	"errors"
	"iter"
	"log/slog"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncekey"
)

// loadCallers makes groups large enough to load quickly through the public API.
const loadCallers = 4096

// benchKeys is the same in every process, since one loads a store and others open it.
var benchKeys = oncekey.Func(func(context.Context) ([]oncekey.Key, error) {
	key, err := oncekey.New(bytes.Repeat([]byte{1}, oncekey.SecretSize))
	return []oncekey.Key{key}, err
})

type oncewardStore struct{ *onceward.Store }

func openOnceward(opts onceward.Options) func(context.Context, string, int) (store, error) {
	return func(_ context.Context, dir string, _ int) (store, error) {
		opts.Logger = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))
		s, err := onceward.Open(filepath.Join(dir, "onceward.db"), opts)
		return &oncewardStore{Store: s}, err
	}
}

func oncewardRequest(req request) onceward.Request {
	return onceward.Request{Scope: req.scope, Key: req.key, Fingerprint: onceward.FingerprintBytes(req.payload), TTL: req.ttl()}
}

func (s *oncewardStore) reserve(ctx context.Context, req request) (completer, []byte, error) {
	claim, rec, err := s.Reserve(ctx, oncewardRequest(req))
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
	queue := make(chan request, loadCallers)
	for range loadCallers {
		group.Go(func() error {
			for req := range queue {
				if err := writePair(ctx, s, req); err != nil {
					return err
				}
			}
			return nil
		})
	}
	for req := range reqs {
		select {
		case queue <- req:
		case <-failed.Done():
		}
		if failed.Err() != nil {
			break
		}
	}
	close(queue)
	return group.Wait()
}

// settle has nothing to do: a load is made of ordinary calls.
func (s *oncewardStore) settle(context.Context) error { return nil }

func (s *oncewardStore) removed(ctx context.Context) (int, error) {
	stats, err := s.Stats(ctx)
	return int(stats.Swept), err
}

func (s *oncewardStore) close() error { return s.Close() }
