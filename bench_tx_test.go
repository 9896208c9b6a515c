package onceward_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward"
)

// postEntry is a small application's write: a numbered entry, and an index under a random key.
func postEntry(root *bbolt.Bucket, order string) (uint64, error) {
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
	if err := entries.Put(number, benchBody); err != nil {
		return 0, err
	}
	return n, orders.Put([]byte(order), number)
}

// BenchmarkDoTx takes turns with a plain bbolt Update that makes the same application
// writes and keeps no record, and reports the ratio of their rates.
func BenchmarkDoTx(b *testing.B) {
	for _, records := range benchSizes {
		for _, callers := range []int{1, 8} {
			b.Run(fmt.Sprintf("records=%d/callers=%d", records, callers), func(b *testing.B) { benchDoTx(b, records, callers) })
		}
	}
}

func plainEntry(tx *bbolt.Tx) error {
	root, err := tx.CreateBucketIfNotExists([]byte("data"))
	if err == nil {
		_, err = postEntry(root, randomKey())
	}
	return err
}

func benchDoTx(b *testing.B, records, callers int) {
	s := openStore(b, onceward.Options{})
	spread(b, loadGroup, records, func(int) error { return pair(s, randomKey()) })
	for range records / loadGroup {
		require.NoError(b, s.Update(b.Context(), func(_ context.Context, tx *onceward.Tx) (err error) {
			for i := 0; i < loadGroup && err == nil; i++ {
				_, err = postEntry(tx.Data(), randomKey())
			}
			return err
		}))
	}
	db := openPlain(b, records, plainEntry)

	const turn = 50
	var ours, theirs time.Duration
	for b.Loop() {
		ours += spread(b, callers, turn, func(int) error {
			key := randomKey()
			_, _, err := onceward.DoTx(b.Context(), s, benchRequest(key), func(_ context.Context, tx *onceward.Tx) (uint64, error) {
				return postEntry(tx.Data(), key)
			})
			return err
		})
		theirs += spread(b, callers, turn, func(int) error { return db.Update(plainEntry) })
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(b.N*turn)/ours.Seconds(), "tx/s")
	b.ReportMetric(float64(b.N*turn)/theirs.Seconds(), "plain-tx/s")
	b.ReportMetric(theirs.Seconds()/ours.Seconds(), "x-plain")
}
