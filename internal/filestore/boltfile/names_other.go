//go:build !linux

package boltfile

import "io/fs"

// SurelyNames leaves it to os.Stat whether path names a file.
func SurelyNames(string, fs.FileInfo) bool { return false }
