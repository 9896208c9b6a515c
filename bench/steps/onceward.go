package main

import (
	"context"
	"log/slog"
	"path/filepath"

	"github.com/onceward/onceward"
)

type oncewardEngine struct {
	store *onceward.Store
	op    *operation
}

func openOnceward(_ context.Context, dir string, op *operation) (engine, error) {
	store, err := onceward.Open(filepath.Join(dir, "once.db"), onceward.Options{Logger: slog.New(slog.DiscardHandler)})
	return oncewardEngine{store, op}, err
}

func (e oncewardEngine) run(ctx context.Context, key string) (receipt, error) {
	req := onceward.Request{
		Scope: "shop", Key: key, Kind: "order", Fingerprint: onceward.FingerprintBytes(e.op.input), Input: e.op.input, InSteps: true,
	}
	last, _, err := onceward.Do(ctx, e.store, req, func(ctx context.Context, c *onceward.Claim) (last receipt, err error) {
		for _, name := range e.op.steps {
			last, err = onceward.Step(ctx, c, name, func(context.Context, string) (receipt, error) { return e.op.effect(), nil })
			if err != nil {
				break
			}
		}
		return last, err
	})
	return last, err
}

func (e oncewardEngine) close() error { return e.store.Close() }
