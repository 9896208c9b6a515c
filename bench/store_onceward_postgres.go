package main

import (
	"context"
	"errors"

	"github.com/onceward/onceward/postgres"
)

// oncewardPostgresStore has the same server and pool as the hand-written peer.
type oncewardPostgresStore struct {
	*oncewardStore
	*postgresServer
}

func openOncewardPostgres(ctx context.Context, dir string, callers int) (store, error) {
	p, err := startPostgres(ctx, dir, callers)
	if err != nil {
		return nil, err
	}
	s, err := postgres.Open(ctx, p.pool, postgres.Options{})
	if err != nil {
		return nil, errors.Join(err, p.close())
	}
	return oncewardPostgresStore{&oncewardStore{Store: s}, p}, nil
}

func (s oncewardPostgresStore) settle(ctx context.Context) error { return s.postgresServer.settle(ctx) }

func (s oncewardPostgresStore) close() error {
	return errors.Join(s.oncewardStore.close(), s.postgresServer.close())
}
