//go:build unix

package proxy

import (
	"errors"
	"net"
	"syscall"
)

// readable reports whether a read would return at once. On an idle HTTP
// connection that means that the other end has closed it, or is about to.
func readable(c *net.TCPConn) bool {
	raw, err := c.SyscallConn()
	if err == nil {
		// Control and not Read, which would queue behind http.Transport's reader.
		// The socket is non-blocking.
		_ = raw.Control(func(fd uintptr) {
			_, _, err = syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK)
		})
	}
	return !errors.Is(err, syscall.EAGAIN)
}
