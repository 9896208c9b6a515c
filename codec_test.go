package onceward

import (
	"bytes"
	"log/slog"
	"path/filepath"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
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
		responseDropped: true, leased: true, beforeNoReturn: true, everUnknown: true, recovered: true, lost: true, timeLimit: time.Minute, shape: "s",
		failure: "declined", failedAt: 2000, resolvedBy: "ops", reason: "asked", resolvedAt: 3000,
		label: "POST /orders", input: []byte("in"), trace: "00-1-2-01", inSteps: true, progressed: true, idLost: true, provisional: true, stepChanges: 3,
		steps: []step{{
			name: "charge", state: StateUnknown, attempt: 2, repeatable: true, shape: "n", value: []byte("7"),
			failure: "timeout", started: 10, ended: 20, resolvedBy: "ops", reason: "asked", reconciler: "sql b",
		}},
		history: []historyEntry{{started: -1, at: 30, attempt: 1, state: StateRetryable, step: "charge", cause: "why", by: "ops"}},
		archive: archive{last: "row", rows: 2, steps: 5, valueBytes: 99, hasInput: true}, ownerLock: "LOCK", reconciler: "sql a",
		replaces: 4, ignoresMismatch: true,
	}
}

func TestEveryFieldOfARecordSurvivesStorage(t *testing.T) {
	want := fullRecord()
	row := want.row(driver.NoKeys{})
	row.Revision = want.revision
	packed := layout.PackRow(&row)
	unpacked, ok := layout.UnpackRow(packed[:layout.SlotSize], packed[layout.SlotSize:])
	require.True(t, ok)
	var got record
	require.NoError(t, got.decode(&unpacked, driver.NoKeys{}))
	require.Equal(t, want, got)

	for bit := range len(packed) * 8 {
		flipped := bytes.Clone(packed)
		flipped[bit/8] ^= 1 << (bit % 8)
		_, ok := layout.UnpackRow(flipped[:layout.SlotSize], flipped[layout.SlotSize:])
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
	data := full.row(driver.NoKeys{}).Data
	f.Add(data)
	// At each place, a string, an array and a map that claim two billion elements.
	for at := range data {
		f.Add(append(data[:at:at], []byte{0xdb, 0xdd, 0xdf}[at%3], 0x7f, 0xff, 0xff, 0xff, 1, 2, 3))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		before := heapAllocated()
		layout.UnpackRow(make([]byte, layout.SlotSize), data)
		var rec, again record
		err := rec.decode(&driver.Row{ID: full.id, Revision: 9, State: driver.Completed, Since: 5000, Data: data}, driver.NoKeys{})
		// The runtime counts small objects late, and in bulk.
		require.Less(t, heapAllocated()-before, uint64(4<<20+128*len(data)))
		if err != nil {
			require.True(t, unreadable(err))
			return
		}
		row := rec.row(driver.NoKeys{})
		row.Revision = rec.revision
		require.NoError(t, again.decode(&row, driver.NoKeys{}))
		require.Equal(t, row.Data, again.row(driver.NoKeys{}).Data)
	})
}

// grown returns a row as a later release might write it: with another flag, and two more fields.
func grown(rec record, flag int64) driver.Row {
	rec.laterFlags, rec.laterFields = flag, "\xa5steps\x07"
	row := rec.row(driver.NoKeys{})
	row.Revision = rec.revision
	return row
}

func TestWhatALaterReleaseAddsToARecordIsKept(t *testing.T) {
	running, err := record{revision: 9}.begin(&Request{Fingerprint: NoFingerprint, TTL: time.Hour}, false, 1)
	require.NoError(t, err)
	row := grown(running, 1<<20)
	require.True(t, records{keys: driver.NoKeys{}}.Valid(&row))
	var rec record
	require.NoError(t, rec.decode(&row, driver.NoKeys{}))
	rec, err = rec.settle(rec.fence, outcome{state: StateCompleted}, 2)
	require.NoError(t, err)

	row = rec.row(driver.NoKeys{})
	require.NoError(t, rec.decode(&row, driver.NoKeys{}))
	require.Equal(t, StateCompleted, rec.state)
	require.EqualValues(t, 1<<20, rec.laterFlags)
	require.Equal(t, "\xa5steps\x07", rec.laterFields)
}

func TestARecordThatNeedsALaterReleaseIsRefusedAndNeverRemoved(t *testing.T) {
	ctx := t.Context()
	s, err := Open(filepath.Join(t.TempDir(), "once.db"), Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	defer s.Close()
	rec := fullRecord()
	rec.revision, rec.ttl, rec.referenceTTL, rec.since = 0, 1, 0, 1 // long expired
	swap := driver.Swap{Row: grown(rec, 1<<32)}
	s.driver.Swap(ctx, &swap)
	require.NoError(t, swap.Err)

	_, err = s.Sweep(ctx)
	require.NoError(t, err)
	_, err = s.Purge(ctx, Filter{Scope: rec.id.Scope})
	require.ErrorIs(t, err, ErrNewerFile)
	removed, err := s.Repair(ctx, nil)
	require.NoError(t, err)
	require.Empty(t, removed)
	_, _, err = s.Reserve(ctx, Request{Scope: rec.id.Scope, Key: rec.id.Key, Fingerprint: NoFingerprint})
	require.ErrorIs(t, err, ErrNewerFile)
	require.NotErrorIs(t, err, ErrDamaged)
}
