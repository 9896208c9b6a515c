//go:build !linux

package boltfile

import "os"

// allocate gives blocks to a part of the file that holds no data, and lengthens the file if need be.
func allocate(file *os.File, from, length int64) error { return writeZeros(file, from, length) }
