package onceward

import (
	"encoding/binary"
	"hash/crc32"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/storage"
)

// gapsKey is absent from a file that was never closed for long.
var gapsKey = []byte("downtime")

func getGaps(tx *bbolt.Tx) ([]clock.Gap, error) {
	value := tx.Bucket(headerBucket).Get(gapsKey)
	if value == nil {
		return nil, nil
	}
	body, ok := unseal(gapsKey, value)
	if !ok {
		return nil, storage.Damaged(storage.ID{}, "the file's downtime entry fails its checksum")
	}
	gaps := make([]clock.Gap, len(body)/binary.Size(clock.Gap{}))
	_, err := binary.Decode(body, binary.BigEndian, gaps)
	return gaps, err
}

func putGaps(tx *bbolt.Tx, gaps []clock.Gap) error {
	if len(gaps) == 0 {
		return tx.Bucket(headerBucket).Delete(gapsKey)
	}
	value, err := binary.Append(make([]byte, crc32.Size), binary.BigEndian, gaps)
	if err != nil {
		return err
	}
	return tx.Bucket(headerBucket).Put(gapsKey, seal(gapsKey, value))
}
