package main

import (
	"bytes"
	"context"
	"errors"
	"hash/maphash"
	"iter"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/bloom"
	"github.com/cockroachdb/pebble/v2/sstable"
)

// Pebble has one key space, so records and the expiry index each get a prefix.
const recordPrefix, indexPrefix = 'r', 'e'

type pebbleStore struct {
	db *pebble.DB
	// Pebble has no compare-and-set. The locks are many, so that callers still share flushes.
	locks [1 << 14]sync.Mutex
	seed  maphash.Seed
	// swept is where the next sweep starts, past the tombstones of the last.
	swept []byte
}

// quietLogger keeps Pebble's errors and drops its news.
type quietLogger struct{ pebble.Logger }

func (quietLogger) Infof(string, ...any) {}

func openPebble(_ context.Context, dir string, _ int) (store, error) {
	// Apart from the cache and compression, these follow CockroachDB's own settings.
	opts := &pebble.Options{
		FormatMajorVersion:          pebble.FormatNewest,
		CacheSize:                   1 << 30,
		MemTableSize:                64 << 20,
		MemTableStopWritesThreshold: 4,
		L0CompactionThreshold:       2,
		L0StopWritesThreshold:       1000,
		Logger:                      quietLogger{pebble.DefaultLogger},
	}
	for i := range opts.Levels {
		opts.Levels[i].FilterPolicy = bloom.FilterPolicy(10) // nearly every reservation looks for an absent key
		opts.Levels[i].Compression = func() *sstable.CompressionProfile { return sstable.NoCompression }
	}
	db, err := pebble.Open(dir, opts)
	return &pebbleStore{db: db, seed: maphash.MakeSeed(), swept: []byte{indexPrefix}}, err
}

func recordKey(key string) []byte {
	return append(append(make([]byte, 0, 1+len(key)), recordPrefix), key...)
}

func (s *pebbleStore) lock(key string) *sync.Mutex {
	mu := &s.locks[maphash.String(s.seed, key)%uint64(len(s.locks))]
	mu.Lock()
	return mu
}

func (s *pebbleStore) get(key string) (entry, error) {
	value, closer, err := s.db.Get(recordKey(key))
	if errors.Is(err, pebble.ErrNotFound) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return bytes.Clone(value), closer.Close()
}

func (s *pebbleStore) reserve(_ context.Context, req request) (completer, []byte, error) {
	fp := req.fingerprint()
	defer s.lock(req.key).Unlock()
	found, err := s.get(req.key)
	if err != nil {
		return nil, nil, err
	}
	if found.live() {
		body, err := found.replay(fp)
		return nil, body, err
	}
	if err := s.db.Set(recordKey(req.key), newEntry(fp, time.Now().Add(retention), nil), pebble.Sync); err != nil {
		return nil, nil, err
	}
	return func(_ context.Context, body []byte) error {
		// A write is visible before it is flushed: the lock keeps a replay from seeing it early.
		defer s.lock(req.key).Unlock()
		b := s.db.NewBatch()
		defer b.Close()
		if err := putPebble(b, req.key, newEntry(fp, req.due, body)); err != nil {
			return err
		}
		return b.Commit(pebble.Sync)
	}, nil, nil
}

func putPebble(b *pebble.Batch, key string, e entry) error {
	return errors.Join(b.Set(recordKey(key), e, nil), b.Set(append([]byte{indexPrefix}, e.indexKey(key)...), nil, nil))
}

func (s *pebbleStore) load(_ context.Context, reqs iter.Seq[request]) error {
	return inBatches(reqs, 1000, func(batch []request) error {
		b := s.db.NewBatch()
		defer b.Close()
		for _, req := range batch {
			if err := putPebble(b, req.key, newEntry(req.fingerprint(), req.due, req.body)); err != nil {
				return err
			}
		}
		return b.Commit(pebble.NoSync)
	})
}

func (s *pebbleStore) settle(ctx context.Context) error {
	if err := s.db.Flush(); err != nil {
		return err
	}
	return poll(ctx, func() (bool, error) { return s.db.Metrics().Compact.NumInProgress == 0, nil })
}

func (s *pebbleStore) sweep(context.Context) (removed int, err error) {
	it, err := s.db.NewIter(&pebble.IterOptions{LowerBound: s.swept, UpperBound: []byte{indexPrefix + 1}})
	if err != nil {
		return 0, err
	}
	// Nothing here needs a flush: a delete that is lost is done again.
	for it.First(); err == nil && removed < sweepBatch && it.Valid() && due(it.Key()[1:]); it.Next() {
		key := string(it.Key()[1+8:])
		mu := s.lock(key)
		var e entry
		// The key may have been used again since it expired.
		e, err = s.get(key)
		if e != nil && !e.live() {
			err = s.db.Delete(recordKey(key), pebble.NoSync)
			removed++
		}
		mu.Unlock()
		err = errors.Join(err, s.db.Delete(it.Key(), pebble.NoSync))
		s.swept = bytes.Clone(it.Key())
	}
	return removed, errors.Join(err, it.Close())
}

func (s *pebbleStore) rewrites(context.Context) (int, error) {
	return int(s.db.Metrics().Compact.Count), nil
}

func (s *pebbleStore) close() error { return s.db.Close() }
