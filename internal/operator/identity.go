package operator

// The audit trail has the name that a caller gives, and the identity that the store's side observes.
// Only the name crosses the socket.

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/user"
	"strconv"
	"sync"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// nameHeader has the caller's name, percent-encoded. An older service ignores it.
const nameHeader = "Onceward-By"

// describeUser returns an identity such as "os:alice (uid 1000)". details has the uid.
func describeUser(source string, uid int, details string) string {
	account, err := user.LookupId(strconv.Itoa(uid))
	if err != nil {
		return source + ":" + details
	}
	return fmt.Sprintf("%s:%s (%s)", source, account.Username, details)
}

// ProcessIdentity returns the identity of this process's user. It takes nothing from the environment.
var ProcessIdentity = sync.OnceValue(func() string {
	if uid := os.Geteuid(); uid >= 0 {
		return describeUser("os", uid, fmt.Sprint("uid ", uid))
	}
	if account, err := user.Current(); err == nil { // Windows has no uids
		return "os:" + account.Username
	}
	return "os:unknown"
})

// asProcess gives an actor who has no identity that of this process, if the store is a file. A
// database observes its own.
func asProcess(ctx context.Context, store *onceward.Store) context.Context {
	actor := driver.ActorOf(ctx)
	if _, isFile := store.Driver().(driver.Exclusive); !isFile || actor.Identity != "" {
		return ctx
	}
	return onceward.WithActor(ctx, onceward.Actor{Name: actor.Name, Identity: ProcessIdentity()})
}

type connKey struct{}

func withConn(ctx context.Context, conn net.Conn) context.Context {
	return context.WithValue(ctx, connKey{}, conn)
}

// asPeer returns the request's context, with the process at the other end of the socket as its actor.
func asPeer(r *http.Request) (context.Context, error) {
	name, err := url.QueryUnescape(r.Header.Get(nameHeader))
	if err != nil {
		return nil, fmt.Errorf("%w: the header %s is not percent-encoded", onceward.ErrInvalid, nameHeader)
	}
	actor := onceward.Actor{Name: name, Identity: "socket:unknown"}
	if conn, ok := r.Context().Value(connKey{}).(*net.UnixConn); ok {
		actor.Identity = peerIdentity(conn)
	}
	return onceward.WithActor(r.Context(), actor), nil
}

// peer is what the kernel says of the process that made a connection. pid is zero if it does not say.
type peer struct{ uid, pid int }

func peerIdentity(conn *net.UnixConn) string {
	var (
		p     peer
		known bool
	)
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { p, known = peerOf(int(fd)) }) // fails only if the caller has gone
	}
	if !known {
		return "socket:unknown"
	}
	details := fmt.Sprint("uid ", p.uid)
	if p.pid != 0 {
		details += fmt.Sprint(", pid ", p.pid)
	}
	return describeUser("socket", p.uid, details)
}
