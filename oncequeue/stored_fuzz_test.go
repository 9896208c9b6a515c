package oncequeue

import (
	"runtime/metrics"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func heapAllocated() uint64 {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

// FuzzStoredMessages reads a record's input and response, which may come from an operator's verdict.
func FuzzStoredMessages(f *testing.F) {
	m := Message{ID: "1", Subject: "orders", Header: map[string][]string{"A": {"b"}}, Body: []byte("body")}
	req := onceward.Request{Scope: "acme", Key: "k"}
	addInput(&req, &m)
	f.Add(req.Input)
	produced, err := encodeProduced([]Message{m, m})
	require.NoError(f, err)
	f.Add(produced)
	f.Add([]byte(" [] "))
	f.Add([]byte("\xdd\x00\x40\x00\x00")) // an array that claims four million messages
	f.Fuzz(func(t *testing.T, data []byte) {
		before := heapAllocated()
		in, inputErr := decodeInput(data)
		messages, producedErr := decodeProduced(data)
		// The runtime counts small objects late, and in bulk.
		require.Less(t, heapAllocated()-before, uint64(4<<20+256*len(data)))
		if inputErr == nil {
			require.NotEmpty(t, in.Key)
		}
		if producedErr == nil {
			stored, err := encodeProduced(messages)
			require.NoError(t, err)
			again, err := decodeProduced(stored)
			require.NoError(t, err)
			require.Equal(t, messages, again)
		}
	})
}
