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
	// A socket is created with the umask's mode. It is made in a private folder, so that
	// nobody can connect before its mode is set.
	privateDir := path + ".new"
	tempSocket := filepath.Join(privateDir, "s")
	removeTemp := func() { _, _ = os.Remove(tempSocket), os.Remove(privateDir) }
	removeTemp()
	if err := os.Mkdir(privateDir, 0o700); err != nil {
		return nil, err
	}
	defer removeTemp()

	short, release, err := shortName(privateDir, maxAddress-len("/s"))
	if err != nil {
		return nil, err
	}
	defer release()
	l, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: filepath.Join(short, "s")})
	if err != nil {
		return nil, err
	}
	l.SetUnlinkOnClose(false)
	err = os.Chmod(tempSocket, 0o600)
	if err == nil {
		err = os.Rename(tempSocket, path)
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
	short, release, err := shortName(path, maxAddress)
	if err != nil {
		return nil, err
	}
	defer release()
	return new(net.Dialer).DialContext(ctx, "unix", short)
}

// shortName returns a name for path of at most limit bytes, which is good until release.
func shortName(path string, limit int) (short string, release func(), err error) {
	if len(path) <= limit {
		return path, func() {}, nil
	}
	return alias(path)
}
