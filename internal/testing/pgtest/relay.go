package pgtest

import (
	"bytes"
	"net"
	"net/url"
	"strconv"
	"sync"
	"testing"
)

// Relay stands on a loopback port between a test's clients and its server, and
// fails as a network does.
type Relay struct {
	// URL is the server's, with the relay's address.
	URL string

	pumps sync.WaitGroup

	mu     sync.Mutex
	server string
	links  map[*Link]struct{}
	down   bool
	// marker and caught are the trap, if one is set.
	marker []byte
	caught chan *Link
}

// Link is one client's connection through a [Relay].
type Link struct {
	client, server net.Conn
	// held is the message at which the link was caught. Relay.mu guards it and silent.
	held []byte
	// silent drops all traffic, and keeps the server from noticing that the client has gone.
	silent   bool
	answered chan struct{}
}

// NewRelay starts a relay to the server at serverURL, which ends with the test.
// Its clients use no TLS, so that it can see what they send.
func NewRelay(t testing.TB, serverURL string) *Relay {
	t.Helper()
	u, err := url.Parse(serverURL)
	if err != nil {
		t.Fatal("the server's URL does not parse")
	}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	r := &Relay{server: u.Host, links: map[*Link]struct{}{}}
	if u.Port() == "" {
		r.server += ":5432"
	}
	query := u.Query()
	query.Set("sslmode", "disable")
	u.Host, u.RawQuery = l.Addr().String(), query.Encode()
	r.URL = u.String()
	r.pumps.Go(func() {
		for client, err := l.Accept(); err == nil; client, err = l.Accept() {
			r.join(client)
		}
	})
	t.Cleanup(func() {
		_ = l.Close()
		r.SetDown(true)
		r.pumps.Wait()
	})
	return r
}

func (r *Relay) join(client net.Conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.down {
		_ = client.Close()
		return
	}
	server, err := net.Dial("tcp", r.server)
	if err != nil {
		_ = client.Close()
		return
	}
	l := &Link{client: client, server: server, answered: make(chan struct{})}
	r.links[l] = struct{}{}
	r.pumps.Go(func() { r.toServer(l) })
	r.pumps.Go(func() { r.toClient(l) })
}

func (r *Relay) toServer(l *Link) {
	buf := make([]byte, 64<<10)
	for {
		n, err := l.client.Read(buf)
		r.mu.Lock()
		if r.marker != nil && !l.silent && bytes.Contains(buf[:n], r.marker) {
			l.held, l.silent, r.marker = bytes.Clone(buf[:n]), true, nil
			r.caught <- l
		}
		silent := l.silent
		r.mu.Unlock()
		if !silent {
			_, _ = l.server.Write(buf[:n]) // toClient sees the server go
		}
		if err != nil {
			if !silent {
				_ = l.server.Close()
			}
			return
		}
	}
}

// readyForQuery ends each of a server's answers.
var readyForQuery = []byte("Z\x00\x00\x00\x05")

func (r *Relay) toClient(l *Link) {
	answered := sync.OnceFunc(func() { close(l.answered) })
	defer answered()
	buf := make([]byte, 64<<10)
	for {
		n, err := l.server.Read(buf)
		r.mu.Lock()
		silent := l.silent
		if err != nil {
			delete(r.links, l)
		}
		r.mu.Unlock()
		switch {
		case err != nil:
			l.close()
			return
		case !silent:
			_, _ = l.client.Write(buf[:n]) // toServer sees the client go
		case bytes.Contains(buf[:n], readyForQuery):
			answered()
		}
	}
}

func (l *Link) close() { _, _ = l.client.Close(), l.server.Close() }

// Cut closes every connection, at both ends.
func (r *Relay) Cut() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for l := range r.links {
		l.close()
	}
}

// SetDown cuts every connection and refuses new ones, or takes new ones again.
func (r *Relay) SetDown(down bool) {
	r.mu.Lock()
	r.down = down
	r.mu.Unlock()
	if down {
		r.Cut()
	}
}

// Redirect takes new connections to another server. The present ones stay as they are.
func (r *Relay) Redirect(to *Server) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.server = net.JoinHostPort("127.0.0.1", strconv.Itoa(to.port))
}

// Silence leaves the present connections open, and drops what they carry.
func (r *Relay) Silence() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for l := range r.links {
		l.silent = true
	}
}

// Catch holds back the next message from a client that contains marker, and yields
// its link. The client never hears from the server again.
func (r *Relay) Catch(marker string) <-chan *Link {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.marker, r.caught = []byte(marker), make(chan *Link, 1)
	return r.caught
}

// Deliver gives the server the message that was held back, and waits until it has
// answered or gone.
func (l *Link) Deliver() {
	_, _ = l.server.Write(l.held)
	<-l.answered
}

// HangUp closes the client's end. The server does not notice.
func (l *Link) HangUp() { _ = l.client.Close() }
