package onceward

// These tests hold a record to the bytes of format 2. If one fails, mend the code: never the bytes.

import (
	"encoding/hex"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/onceward/onceward/driver"
)

// pinnedRecord is fullRecord as it is stored.
const pinnedRecord = "cd1fffa6636861726765c42102e08b99e73e98476025bdb739ca4928f478e3c4848d3bdec3d344c7c65a6c9359c4100b0e7a2c52c54d0e9a3b6f1d2c3e4f5002cf0000034630b8a000cd0fa1cd019281a44c696e6b92a161a162c4026e6f81a353756d91a13181a6636861726765a463685fffcf0000068c61714000cf000009d29229e00007a86465636c696e6564cd0bb9a36f7073a561736b6564cd07d1cf0000000df8475800a173cf6e1b2f3cea0e7d71a930302d312d322d3031ac504f5354202f6f7264657273910401ff1ea6636861726765a3776879a36f70730391a66368617267650502c3a16ec40137a774696d656f75740a14a36f7073a561736b6564a573716c2062c402696ea3726f77020563c3a44c4f434ba573716c206104"

func TestARecordsFieldsAreStoredAsTheyWerePinned(t *testing.T) {
	rec := fullRecord()
	require.Equal(t, pinnedRecord, hex.EncodeToString(rec.row(driver.NoKeys{}).Data))
}

// The pinned record has every flag set, so it cannot show that two of them have changed places.
func TestARecordsFlagsKeepTheirBits(t *testing.T) {
	const always = 5
	for bit, rec := range map[int]record{
		0: {responseDropped: true}, 1: {leased: true}, 2: {beforeNoReturn: true}, 3: {everUnknown: true},
		4: {operationID: "0b0e7a2c-52c5-4d0e-9a3b-6f1d2c3e4f50"}, always: {}, 6: {recovered: true}, 7: {lost: true},
		8: {inSteps: true}, 9: {progressed: true}, 10: {idLost: true}, 11: {provisional: true}, 12: {ignoresMismatch: true},
	} {
		rec.state, rec.attempt, rec.ttl, rec.fingerprint = StateFailed, 1, time.Hour, NoFingerprint
		row := rec.row(driver.NoKeys{})
		var flags int
		require.NoError(t, msgpack.Unmarshal(row.Data, &flags))
		require.Equal(t, 1<<bit|1<<always, flags, "bit %d", bit)

		var read record
		require.NoError(t, read.decode(&row, driver.NoKeys{}))
		require.Equal(t, rec, read, "bit %d", bit)
	}
}
