package onceward

import (
	"bytes"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
)

// fullRecord has something in every field that is stored.
func fullRecord() record {
	return record{
		id: driver.ID{Scope: "acme", Key: "k"}, revision: 9, state: StateFailed, since: 5000, created: 1000,
		kind: "charge", fingerprint: FingerprintBytes([]byte("pay 10")), operationID: "0b0e7a2c-52c5-4d0e-9a3b-6f1d2c3e4f50",
		destination: (&Request{Destination: "north"}).destinationDigest(), attempt: 2, notes: map[string]string{"charge": "ch_\xff"},
		response: Response{
			Status: 402, Header: map[string][]string{"Link": {"a", "b"}},
			Body: []byte("no"), Trailer: map[string][]string{"Sum": {"1"}},
		},
		ttl: time.Hour, referenceTTL: 2 * time.Hour, unknownTTL: 3 * time.Hour, fence: 7,
		gone: true, leased: true, unmarked: true, doubted: true, recovered: true, lost: true, timeLimit: time.Minute, shape: "s",
		failure: "declined", failedAt: 2000, resolvedBy: "ops", reason: "asked", resolvedAt: 3000,
	}
}

func TestEveryFieldOfARecordSurvivesStorage(t *testing.T) {
	want := fullRecord()
	row := want.row()
	row.Revision = want.revision
	packed := packRow(&row)
	unpacked, ok := unpackRow(packed[:slotSize], packed[slotSize:])
	require.True(t, ok)
	var got record
	require.NoError(t, got.decode(&unpacked))
	require.Equal(t, want, got)

	for bit := range len(packed) * 8 {
		flipped := bytes.Clone(packed)
		flipped[bit/8] ^= 1 << (bit % 8)
		_, ok := unpackRow(flipped[:slotSize], flipped[slotSize:])
		require.False(t, ok, "bit %d", bit)
	}
}

func heapAllocated() uint64 {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

func FuzzRecordCodec(f *testing.F) {
	full := fullRecord()
	data := full.row().Data
	f.Add(data)
	// At each place, a string, an array and a map that claim two billion elements.
	for at := range data {
		f.Add(append(data[:at:at], []byte{0xdb, 0xdd, 0xdf}[at%3], 0x7f, 0xff, 0xff, 0xff, 1, 2, 3))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		before := heapAllocated()
		unpackRow(make([]byte, slotSize), data)
		var rec, again record
		err := rec.decode(&driver.Row{ID: full.id, Revision: 9, State: driver.Completed, Since: 5000, Data: data})
		// The runtime counts small objects late, and in bulk.
		require.Less(t, heapAllocated()-before, uint64(4<<20+128*len(data)))
		if err != nil {
			require.ErrorIs(t, err, ErrDamaged)
			return
		}
		row := rec.row()
		row.Revision = rec.revision
		require.NoError(t, again.decode(&row))
		require.Equal(t, row.Data, again.row().Data)
	})
}
