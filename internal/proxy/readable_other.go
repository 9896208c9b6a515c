//go:build !unix

package proxy

import "net"

// readable cannot peek here, which leaves it to http.Transport to notice a close.
func readable(*net.TCPConn) bool { return false }
