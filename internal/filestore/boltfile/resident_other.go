//go:build !linux

package boltfile

import "go.etcd.io/bbolt"

func unmapPages(*bbolt.Tx) {}
