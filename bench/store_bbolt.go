package main

import (
	"bytes"
	"context"
	"errors"
	"iter"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"go.etcd.io/bbolt"
)

var recordsBucket, expiryBucket = []byte("records"), []byte("expiry")

type boltStore struct {
	db    *bbolt.DB
	write func(func(*bbolt.Tx) error) error // Update or Batch
}

// openBolt uses Batch, unless its delay is zero.
func openBolt(batchDelay time.Duration) func(context.Context, string, int) (store, error) {
	return func(_ context.Context, dir string, _ int) (store, error) {
		// These are etcd's settings, and cost no durability: the free list is rebuilt on open.
		db, err := bbolt.Open(filepath.Join(dir, "bolt.db"), 0o600, &bbolt.Options{
			NoFreelistSync: true, FreelistType: bbolt.FreelistMapType, InitialMmapSize: min(8<<30, math.MaxInt/4),
		})
		if err != nil {
			return nil, err
		}
		s := &boltStore{db: db, write: db.Update}
		if batchDelay > 0 {
			s.write, db.MaxBatchDelay = db.Batch, batchDelay
		}
		return s, db.Update(func(tx *bbolt.Tx) error {
			_, recordsErr := tx.CreateBucket(recordsBucket)
			_, expiryErr := tx.CreateBucket(expiryBucket)
			return errors.Join(recordsErr, expiryErr)
		})
	}
}

func (s *boltStore) reserve(_ context.Context, req request) (completer, []byte, error) {
	key, fp := []byte(req.key), req.fingerprint()
	var found entry
	look := func(tx *bbolt.Tx) error {
		found = bytes.Clone(tx.Bucket(recordsBucket).Get(key))
		return nil
	}
	// A replay never takes the write lock.
	if err := s.db.View(look); err != nil {
		return nil, nil, err
	}
	if !found.live() {
		err := s.write(func(tx *bbolt.Tx) error {
			if err := look(tx); err != nil || found.live() {
				return err
			}
			return tx.Bucket(recordsBucket).Put(key, newEntry(fp, time.Now().Add(retention), nil))
		})
		if err != nil {
			return nil, nil, err
		}
	}
	if found.live() {
		body, err := found.replay(fp)
		return nil, body, err
	}
	return func(_ context.Context, body []byte) error {
		return s.write(func(tx *bbolt.Tx) error { return putBolt(tx, req.key, newEntry(fp, req.due, body)) })
	}, nil, nil
}

func expiryIndex(tx *bbolt.Tx) *bbolt.Bucket {
	index := tx.Bucket(expiryBucket)
	index.FillPercent = 0.9 // it is mostly appended to
	return index
}

func putBolt(tx *bbolt.Tx, key string, e entry) error {
	return errors.Join(tx.Bucket(recordsBucket).Put([]byte(key), e), expiryIndex(tx).Put(e.indexKey(key), nil))
}

func (s *boltStore) load(_ context.Context, reqs iter.Seq[request]) error {
	s.db.NoSync = true
	defer func() { s.db.NoSync = false }()
	return inBatches(reqs, 250_000, func(batch []request) error {
		// Nodes split only at commit, so a large transaction is quadratic unless each bucket is written in order.
		slices.SortFunc(batch, func(a, b request) int { return strings.Compare(a.key, b.key) })
		return s.db.Update(func(tx *bbolt.Tx) error {
			records, index := tx.Bucket(recordsBucket), expiryIndex(tx)
			var indexKeys [][]byte
			for _, req := range batch {
				e := newEntry(req.fingerprint(), req.due, req.body)
				if err := records.Put([]byte(req.key), e); err != nil {
					return err
				}
				indexKeys = append(indexKeys, e.indexKey(req.key))
			}
			slices.SortFunc(indexKeys, bytes.Compare)
			for _, key := range indexKeys {
				if err := index.Put(key, nil); err != nil {
					return err
				}
			}
			return nil
		})
	})
}

func (s *boltStore) settle(context.Context) error { return s.db.Sync() }

func (s *boltStore) sweep(context.Context) (removed int, err error) {
	err = s.db.Update(func(tx *bbolt.Tx) error {
		records, index := tx.Bucket(recordsBucket), tx.Bucket(expiryBucket)
		var expired [][]byte // collected first: deleting under a cursor skips keys
		c := index.Cursor()
		for k, _ := c.First(); k != nil && due(k); k, _ = c.Next() {
			expired = append(expired, bytes.Clone(k))
		}
		for _, k := range expired {
			if err := index.Delete(k); err != nil {
				return err
			}
			// The key may have been used again since it expired.
			if e := entry(records.Get(k[8:])); e != nil && !e.live() {
				if err := records.Delete(k[8:]); err != nil {
					return err
				}
				removed++
			}
		}
		return nil
	})
	return removed, err
}

func (s *boltStore) close() error { return s.db.Close() }
