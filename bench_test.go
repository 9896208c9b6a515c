package onceward_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward"
)

var benchBody = make([]byte, 512)

// randomKey is as long as a UUID.
func randomKey() string { return rand.Text() + rand.Text()[:10] }

func benchRequest(key string) onceward.Request {
	return onceward.Request{Scope: "acme", Key: key, Fingerprint: onceward.FingerprintBytes([]byte(key))}
}

func pair(s *onceward.Store, key string) error {
	claim, _, err := s.Reserve(context.Background(), benchRequest(key))
	if err != nil {
		return err
	}
	return claim.Complete(context.Background(), onceward.Response{Status: 201, Body: benchBody})
}

// plainPair is what a program would do without us: an Update for each step.
func plainPair(db *bbolt.DB, key string) error {
	step := func(value []byte, first bool) error {
		return db.Update(func(tx *bbolt.Tx) error {
			b, err := tx.CreateBucketIfNotExists([]byte("acme"))
			if err != nil {
				return err
			}
			if first != (b.Get([]byte(key)) == nil) {
				return errors.New("the key is not as it was left")
			}
			return b.Put([]byte(key), value)
		})
	}
	if err := step(make([]byte, 64), true); err != nil {
		return err
	}
	return step(make([]byte, 64+len(benchBody)), false)
}

// spread shares n calls of op among callers, and returns how long they took.
func spread(tb testing.TB, callers, n int, op func(i int) error) time.Duration {
	var (
		next atomic.Int64
		wg   sync.WaitGroup
	)
	start := time.Now()
	for range callers {
		wg.Go(func() {
			for i := int(next.Add(1)); i <= n; i = int(next.Add(1)) {
				if err := op(i - 1); err != nil {
					tb.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
	return time.Since(start)
}

// BenchmarkPairs measures durable reserve-and-complete pairs. It takes turns with
// plain bbolt, so that both meet the same disk, and reports the ratio of their rates.
func BenchmarkPairs(b *testing.B) {
	for _, callers := range []int{1, 8, 64} {
		b.Run(fmt.Sprintf("callers=%d", callers), func(b *testing.B) {
			s := openStore(b, onceward.Options{})
			db, err := bbolt.Open(filepath.Join(b.TempDir(), "plain.db"), 0o600, nil)
			require.NoError(b, err)
			defer db.Close()

			ourTurn, theirTurn := 50*callers, max(50, 2*callers)
			var ours, theirs time.Duration
			for b.Loop() {
				ours += spread(b, callers, ourTurn, func(int) error { return pair(s, randomKey()) })
				theirs += spread(b, callers, theirTurn, func(int) error { return plainPair(db, randomKey()) })
			}
			ourRate, theirRate := float64(b.N*ourTurn)/ours.Seconds(), float64(b.N*theirTurn)/theirs.Seconds()
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(ourRate, "pairs/s")
			b.ReportMetric(theirRate, "plain-pairs/s")
			b.ReportMetric(ourRate/theirRate, "x-plain")
		})
	}
}

// BenchmarkReplay measures a retry of a completed record, among 20,000.
func BenchmarkReplay(b *testing.B) {
	s := openStore(b, onceward.Options{})
	requests := make([]onceward.Request, 20_000)
	spread(b, 512, len(requests), func(i int) error {
		requests[i] = benchRequest(randomKey())
		return pair(s, requests[i].Key)
	})
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		if _, rec, err := s.Reserve(context.Background(), requests[i%len(requests)]); err != nil || rec == nil {
			b.Fatal("not a replay:", err)
		}
	}
}
