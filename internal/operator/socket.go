package operator

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
)

// maxAddress is the longest path that fits a socket address on every system.
const maxAddress = 103

// socketPath is the same however the database's path is spelled.
func socketPath(db string) (string, error) {
	// Links come first, since Abs would take "link/.." for the link's own folder.
	db, err := filepath.EvalSymlinks(db)
	if err != nil {
		return "", err
	}
	if !filepath.IsAbs(db) {
		here, err := os.Getwd()
		if err == nil {
			here, err = filepath.EvalSymlinks(here)
		}
		if err != nil {
			return "", err
		}
		db = filepath.Join(here, db)
	}
	return db + ".sock", nil
}

// Listen makes the socket beside the database file at db, whose lock the caller holds.
// The lock proves that a socket already there is stale, so it is replaced.
func Listen(db string) (net.Listener, error) {
	path, err := socketPath(db)
	if err != nil {
		return nil, err
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() != fs.ModeSocket {
		return nil, fmt.Errorf("%q is in the way of the admin socket; move it", path)
	}
	// A socket is born with the umask's mode. In a private folder nobody can connect
	// before that is put right.
	nest := path + ".new"
	draft := filepath.Join(nest, "s")
	tidy := func() { _, _ = os.Remove(draft), os.Remove(nest) }
	tidy()
	if err := os.Mkdir(nest, 0o700); err != nil {
		return nil, err
	}
	defer tidy()

	short, release, err := within(nest, maxAddress-len("/s"))
	if err != nil {
		return nil, err
	}
	defer release()
	l, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: filepath.Join(short, "s")})
	if err != nil {
		return nil, err
	}
	l.SetUnlinkOnClose(false)
	if err = os.Chmod(draft, 0o600); err == nil {
		err = os.Rename(draft, path)
	}
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return &listener{l, path}, nil
}

type listener struct {
	net.Listener
	path string
}

func (l *listener) Close() error { return errors.Join(os.Remove(l.path), l.Listener.Close()) }

func dial(ctx context.Context, path string) (net.Conn, error) {
	short, release, err := within(path, maxAddress)
	if err != nil {
		return nil, err
	}
	defer release()
	return new(net.Dialer).DialContext(ctx, "unix", short)
}

// within returns a name for path of at most limit bytes, which is good until release.
func within(path string, limit int) (short string, release func(), err error) {
	if len(path) <= limit {
		return path, func() {}, nil
	}
	return alias(path)
}
