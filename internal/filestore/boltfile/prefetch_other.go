//go:build !linux

package boltfile

func (*volume) prefetch(_, _ int64) {}
