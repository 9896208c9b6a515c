//go:build unix

package proxy

import (
	"net"
	"net/http/httptrace"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNothingIsWrittenToAConnectionWhoseCloseHasArrived(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	ours, err := counted(new(net.Dialer).DialContext)(t.Context(), "tcp", l.Addr().String())
	require.NoError(t, err)
	theirs, err := l.Accept()
	require.NoError(t, err)
	socket := ours.(*conn).socket()
	assert.False(t, readable(socket))

	require.NoError(t, theirs.Close())
	require.Eventually(t, func() bool { return readable(socket) }, patience, time.Millisecond)
	var d delivery
	d.use(httptrace.GotConnInfo{Conn: ours, Reused: true})
	_, err = ours.Write([]byte("POST"))
	assert.Error(t, err)
	assert.False(t, d.began())
}
