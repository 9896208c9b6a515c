//go:build !linux

package wal

func (d disk) Flush() error { return d.Sync() }
