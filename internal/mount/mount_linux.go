package mount

import (
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Alone reports whether the file at path, which has no link in it, is a mount point.
// Device numbers do not tell: a bind mount may share its folder's, and a file on overlayfs may not.
func Alone(path string) bool {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, path, 0, 0, &stat)
	if err == nil && stat.Attributes_mask&unix.STATX_ATTR_MOUNT_ROOT != 0 {
		return stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
	}
	return listedAsMount(path) // before Linux 5.8, and in some sandboxes
}

func listedAsMount(path string) bool {
	const mountPointField = 4
	escaped := strings.NewReplacer(" ", `\040`, "\t", `\011`, "\n", `\012`, `\`, `\134`).Replace(path)
	mounts, _ := os.ReadFile("/proc/self/mountinfo") // without it, there is nobody left to ask
	for line := range strings.Lines(string(mounts)) {
		if fields := strings.Split(line, " "); len(fields) > mountPointField && fields[mountPointField] == escaped {
			return true
		}
	}
	return false
}
