//go:build !linux

package mount

// Alone is false, since containers that mount single files run on Linux.
func Alone(string) bool { return false }
