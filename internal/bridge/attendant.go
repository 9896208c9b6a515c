package bridge

import "context"

// Attendant is what the admin socket needs of a store.
type Attendant[Store any] struct {
	// Attend calls begin with the path of the store's file while the store is sure to
	// hold its lock. It runs the function that begin returns in the background, under a
	// context that ends when the store closes, and keeps the lock until that returns.
	Attend func(s *Store, begin func(path string) (func(context.Context), error)) error
}
