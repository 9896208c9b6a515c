// Package ctxmutex is a lock that can be waited for under a context.
package ctxmutex

import "context"

// Mutex is made by [New].
type Mutex chan struct{}

// New returns a Mutex that nobody holds.
func New() Mutex { return make(Mutex, 1) }

// Lock takes the lock, or returns the error of a context that has ended.
func (m Mutex) Lock(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case m <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// LockNoCancel takes the lock, however long that takes.
func (m Mutex) LockNoCancel() { m <- struct{}{} }

// Unlock releases the lock.
func (m Mutex) Unlock() { <-m }
