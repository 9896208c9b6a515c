package onceward_test

import (
	"context"
	"crypto/rand"
	"sync"
	"sync/atomic"
	"testing"
	"time"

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
