package layout

import (
	"encoding/binary"

	"go.etcd.io/bbolt"
)

// progressKey is the entry of the header bucket that says how far a log has come: a crc, the
// log's ID, and the number of a frame that is durable in it. It outlives its log, harmlessly.
var progressKey = []byte("progress")

// ReadProgress returns a frame that the log with this ID is known to have held, or 0.
// The entry holds nothing of any record, so one that is damaged counts as absent.
func ReadProgress(tx *bbolt.Tx, id LogID) uint64 {
	body, ok := Unseal(progressKey, tx.Bucket(HeaderBucket).Get(progressKey))
	if !ok || len(body) != len(id)+8 || LogID(body) != id {
		return 0
	}
	return binary.BigEndian.Uint64(body[len(id):])
}

// WriteProgress records that frame seq is durable in the log with this ID.
func WriteProgress(tx *bbolt.Tx, id LogID, seq uint64) error {
	return tx.Bucket(HeaderBucket).Put(progressKey, sealed(progressKey, binary.BigEndian.AppendUint64(id[:], seq)))
}
