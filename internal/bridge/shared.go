package bridge

import (
	"context"

	"github.com/onceward/onceward/internal/storage"
)

// Replicas is what it takes to put a store on a backend that processes share.
type Replicas[Store, Options any] struct {
	// Open checks opts, and makes a store on what connect returns. connect is given
	// the options with their defaults filled in.
	Open func(opts Options, connect func(Options) (storage.Shared, error)) (*Store, error)
	// Backend returns a store's backend, or nil if it is not shared.
	Backend func(*Store) storage.Shared
}

// CompleteIn completes a claim, and commits the application's transaction with it.
type CompleteIn[Claim, Response any] func(context.Context, *Claim, Response, func(storage.Shared) storage.Transaction) error
