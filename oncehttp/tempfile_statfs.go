//go:build linux || darwin || freebsd

package oncehttp

import "golang.org/x/sys/unix"

// linuxTmpfs is the type that Linux reports for a tmpfs.
const linuxTmpfs = 0x01021994

//nolint:unconvert // the fields' types differ between systems
func volumeOf(path string) volume {
	var stat unix.Statfs_t
	if unix.Statfs(path, &stat) != nil {
		return volume{}
	}
	return volume{
		size:     int64(stat.Blocks) * int64(stat.Bsize),
		free:     int64(stat.Bavail) * int64(stat.Bsize),
		inMemory: int64(stat.Type) == linuxTmpfs,
	}
}
