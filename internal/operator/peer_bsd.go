//go:build darwin || freebsd

package operator

import "golang.org/x/sys/unix"

func peerOf(fd int) (_ peer, known bool) {
	cred, err := unix.GetsockoptXucred(fd, unix.SOL_LOCAL, unix.LOCAL_PEERCRED)
	if err != nil {
		return peer{}, false
	}
	return peer{uid: int(cred.Uid)}, true
}
