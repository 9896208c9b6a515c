//go:build !linux

package journal

func (d disk) Flush() error { return d.Sync() }
