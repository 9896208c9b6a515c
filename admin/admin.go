// Package admin lets an operator reach a store while a service holds its file.
//
// Nobody else can open that file, even to read it. A service that calls [Serve] answers
// the onceward command, and a [Client], on a Unix socket beside it.
package admin

import (
	"context"
	"fmt"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/operator"
)

// Serve makes the socket, named as the store's file with ".sock" added, and returns. It
// answers in the background until the store closes, and then removes the socket. One
// left by a crash is replaced.
//
// The socket has mode 0600: whoever can use it could also rewrite the file. The audit trail
// names the user of the process that connects. For a store that has no file, as on PostgreSQL,
// Serve does nothing: the command opens such a store beside the service.
func Serve(store *onceward.Store) error {
	if err := serve(store); err != nil {
		return fmt.Errorf("serving the admin socket: %w", err)
	}
	return nil
}

func serve(store *onceward.Store) error {
	file, ok := store.Driver().(driver.Exclusive)
	if !ok {
		return nil
	}
	if store.Options().ReadOnly {
		return onceward.ErrReadOnly
	}
	// The socket lives only while the lock is held, so that a process that is stopping can
	// never remove the socket of its successor.
	release, err := store.Hold()
	if err != nil {
		return err
	}
	defer release()
	listener, err := operator.Listen(file.Path())
	if err == nil {
		store.Go(func(ctx context.Context) { operator.Serve(ctx, listener, store) })
	}
	return err
}
