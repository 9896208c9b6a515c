package boltfile

import (
	"unsafe"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/pages"
)

// Mapped returns the pages that a transaction began with, in bbolt's own mapping, until it ends or starts to commit.
func Mapped(tx *bbolt.Tx) pages.Mapped {
	info := tx.DB().Info()
	start := (*byte)(unsafe.Add(nil, info.Data)) // the mapping is not Go's memory, and never moves under a transaction
	return pages.Mapped{Bytes: unsafe.Slice(start, tx.Size()), PageSize: int64(info.PageSize)}
}
