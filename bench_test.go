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
	if err := db.Update(func(tx *bbolt.Tx) error { return plainStep(tx, key, 0, true) }); err != nil {
		return err
	}
	return db.Update(func(tx *bbolt.Tx) error { return plainStep(tx, key, len(benchBody), false) })
}

func plainStep(tx *bbolt.Tx, key string, bodyBytes int, first bool) error {
	b, err := tx.CreateBucketIfNotExists([]byte("acme"))
	if err != nil {
		return err
	}
	if first != (b.Get([]byte(key)) == nil) {
		return errors.New("the key is not as it was left")
	}
	return b.Put([]byte(key), make([]byte, 64+bodyBytes))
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

// benchSizes are how many records both files hold at the start: none, and a day of light traffic.
var benchSizes = []int{0, 200_000}

// openPlain opens bbolt with its default options, and calls write n times.
func openPlain(b *testing.B, n int, write func(*bbolt.Tx) error) *bbolt.DB {
	db, err := bbolt.Open(filepath.Join(b.TempDir(), "plain.db"), 0o600, nil)
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, db.Close()) })
	for range n / loadGroup {
		require.NoError(b, db.Update(func(tx *bbolt.Tx) (err error) {
			for i := 0; i < loadGroup && err == nil; i++ {
				err = write(tx)
			}
			return err
		}))
	}
	return db
}

// loadGroup is how many records share a commit while a file is filled.
const loadGroup = 250

// BenchmarkPairs measures durable reserve-and-complete pairs. It takes turns with
// plain bbolt, so that both meet the same disk, and reports the ratio of their rates.
func BenchmarkPairs(b *testing.B) {
	for _, records := range benchSizes {
		for _, callers := range []int{1, 8, 64} {
			b.Run(fmt.Sprintf("records=%d/callers=%d", records, callers), func(b *testing.B) { benchPairs(b, records, callers) })
		}
	}
}

func benchPairs(b *testing.B, records, callers int) {
	s := openStore(b, onceward.Options{})
	spread(b, loadGroup, records, func(int) error { return pair(s, randomKey()) })
	db := openPlain(b, records, func(tx *bbolt.Tx) error { return plainStep(tx, randomKey(), len(benchBody), true) })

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
