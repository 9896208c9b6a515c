package main

// These two functions are all that differs between one machine and several replicas.

import (
	"context"
	"database/sql"
	"net/url"
	"path/filepath"

	_ "github.com/jackc/pgx/v5/stdlib"
	_ "github.com/mattn/go-sqlite3"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/postgres"
)

func openFiles(dir string) (*onceward.Store, *sql.DB, error) {
	db, err := sql.Open("sqlite3", "file:"+url.PathEscape(filepath.Join(dir, "ledger.sqlite"))+"?_journal_mode=WAL")
	if err != nil {
		return nil, nil, err
	}
	store, err := onceward.Open(filepath.Join(dir, "onceward.db"), onceward.Options{})
	return store, db, err
}

func openPostgres(ctx context.Context, address string) (*onceward.Store, *sql.DB, error) {
	db, err := sql.Open("pgx", address)
	if err != nil {
		return nil, nil, err
	}
	store, err := postgres.Connect(ctx, address, postgres.Options{Lease: *lease})
	return store, db, err
}
