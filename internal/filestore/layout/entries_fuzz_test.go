package layout_test

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/encryption"
	"github.com/onceward/onceward/internal/filestore/appdata"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/packed"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// withChecksum lets a fuzzer's bytes past the check that would stop nearly all of them.
func withChecksum(key, body []byte) []byte {
	return append(binary.BigEndian.AppendUint32(nil, crc32.Checksum(slices.Concat(key, body), castagnoli)), body...)
}

// FuzzEntries reads one key and value as each kind of entry that a file holds.
func FuzzEntries(f *testing.F) {
	noKeys, err := encryption.New(f.Context(), encryption.Options{})
	require.NoError(f, err)
	id := driver.ID{Scope: "acme", Key: "k"}
	row := layout.PackRow(&driver.Row{ID: id, State: driver.Completed, Revision: 7, Since: 1000, Due: 2000, Data: []byte("data")})
	f.Add(row[:layout.SlotSize], row[layout.SlotSize+crc32.Size:])
	audit := layout.AuditEdit(&driver.AuditEntry{ID: driver.AuditID{1}, Count: 2, Action: "resolve", By: "ops", State: driver.Failed})
	f.Add([]byte(audit.Key), audit.Payload[crc32.Size:])
	f.Add(layout.NumberKey(3), layout.AppendID(layout.AppendID(make([]byte, 24), driver.ID{Key: "trace"}), id)) // a message
	f.Add([]byte("z"), []byte("\x00\x02ab\x01v\x01\x01c\x00"))                                                  // a bundle of two keys
	f.Add([]byte("\x01a\x00\x01\x00\x00k"), []byte("\x01value"))                                                // an application's value
	f.Fuzz(func(t *testing.T, key, body []byte) {
		value := withChecksum(key, body)
		if row, ok := layout.UnpackRow(key, value); ok {
			repacked := layout.PackRow(&row)
			again, ok := layout.UnpackRow(repacked[:layout.SlotSize], repacked[layout.SlotSize:])
			require.True(t, ok)
			require.Equal(t, row, again)
		}
		if entry := layout.UnpackAudit(key, value); entry.Damage == nil {
			require.Equal(t, entry, layout.UnpackAudit(key, layout.AuditEdit(&entry).Payload))
		}
		if message, err := layout.UnpackMessage(key, value); err == nil {
			require.Equal(t, key, layout.NumberKey(message.Number))
			require.True(t, bytes.HasSuffix(body, message.Body))
		}
		if state, err := layout.UnpackDeliveryState(key, value); err == nil {
			require.True(t, bytes.HasSuffix(body, []byte(state.Failure)))
		}
		for entry, err := range packed.Entries(key, value) {
			if err == nil {
				require.True(t, bytes.Contains(value, entry.Value))
			}
		}
		name, _ := appdata.Check(noKeys.Cipher(), key, value)
		require.True(t, bytes.HasSuffix(key, name))
		require.True(t, bytes.HasSuffix(key, []byte(layout.ParsePendingKey(key).Key)))
		if gap, sound := layout.ParseGap(true, withChecksum(layout.GapKey, body)); !sound {
			require.True(t, gap.Backup, "a gap that cannot be read is taken for the worst kind")
		}
	})
}
