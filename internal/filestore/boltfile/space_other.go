//go:build unix && !linux

package boltfile

func addressSpaceLeft() (bytes int64, known bool) { return 0, false }
