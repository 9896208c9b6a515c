//go:build !linux

package filestore

// mountedAlone is false, since containers that mount single files run on Linux.
func mountedAlone(string) bool { return false }
