package main

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"path/filepath"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward"
)

// bucket is what bbolt's buckets and Onceward's have in common.
type bucket[B any] interface {
	CreateBucketIfNotExists(name []byte) (B, error)
	NextSequence() (uint64, error)
	Put(key, value []byte) error
}

// postEntry is a small application's write: a numbered entry, and an index under a random key.
func postEntry[B bucket[B]](root B, req request) (uint64, error) {
	entries, err := root.CreateBucketIfNotExists([]byte("entries"))
	if err != nil {
		return 0, err
	}
	orders, err := root.CreateBucketIfNotExists([]byte("orders"))
	if err != nil {
		return 0, err
	}
	n, err := entries.NextSequence()
	if err != nil {
		return 0, err
	}
	number := binary.BigEndian.AppendUint64(nil, n)
	if err := entries.Put(number, req.body); err != nil {
		return 0, err
	}
	return n, orders.Put([]byte(req.key), number)
}

func (s *oncewardStore) doTx(ctx context.Context, req request) error {
	_, replayed, err := onceward.DoTx(ctx, s.Store, oncewardRequest(req), func(_ context.Context, tx *onceward.Tx) (uint64, error) {
		return postEntry(tx.Data(), req)
	})
	return firstRun(req, replayed, err)
}

// do stores a value as long as a pair's body.
func (s *oncewardStore) do(ctx context.Context, req request) error {
	_, replayed, err := onceward.Do(ctx, s.Store, oncewardRequest(req), func(context.Context, *onceward.Claim) (string, error) {
		return hex.EncodeToString(req.body[:bodyBytes/2]), nil
	})
	return firstRun(req, replayed, err)
}

func firstRun(req request, replayed bool, err error) error {
	if replayed {
		return fmt.Errorf("new key %s was replayed", req.key)
	}
	return err
}

// plainBolt makes the application's write alone, with bbolt's default options.
type plainBolt struct{ db *bbolt.DB }

func openPlainBolt(dir string) (baseline, error) {
	db, err := bbolt.Open(filepath.Join(dir, "plain.db"), 0o600, nil)
	return plainBolt{db}, err
}

func (p plainBolt) write(req request) error {
	return p.db.Update(func(tx *bbolt.Tx) error {
		root, err := tx.CreateBucketIfNotExists([]byte("data"))
		if err != nil {
			return err
		}
		_, err = postEntry(root, req)
		return err
	})
}

func (p plainBolt) close() error { return p.db.Close() }
