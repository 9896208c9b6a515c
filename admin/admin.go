// Package admin lets an operator reach a store while a service holds its file.
//
// Nobody else can open that file, even to read it. A service that calls [Serve] answers
// the onceward command, and a [Client], on a Unix socket beside it.
package admin

import (
	"context"
	"fmt"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/bridge"
	"github.com/onceward/onceward/internal/operator"
)

// Serve makes the socket, named as the store's file with ".sock" added, and returns. It
// answers in the background until the store closes, and then removes the socket. One
// left by a crash is replaced.
//
// The socket has mode 0600: whoever can use it could also rewrite the file. A store that
// has no file needs no socket, and the error then matches [errors.ErrUnsupported].
func Serve(store *onceward.Store) error {
	err := bridge.Lookup[bridge.Attendant[onceward.Store]]().Attend(store, func(db string) (func(context.Context), error) {
		l, err := operator.Listen(db)
		return func(ctx context.Context) { operator.Serve(ctx, l, store) }, err
	})
	if err != nil {
		return fmt.Errorf("serving the admin socket: %w", err)
	}
	return nil
}
