package driver

import "context"

// Shared is a Driver that several processes use at once. No lock proves that an
// owner lives, so each process holds a lease, and each running row belongs to one.
//
// A Shared driver sets Row.Orphaned, obeys Swap.Lease, and can scan AllOrphaned.
// The revisions that one process is given only grow.
type Shared interface {
	// Lease returns the lease under which work may start now, or why there is none.
	Lease() (Lease, error)

	// TryLock gives this process the sole right to some background work on id. It returns
	// nil if another has that right, or if anyone has taken it at or after unlessSince.
	// An ID without a scope names a task that belongs to no row.
	TryLock(ctx context.Context, id ID, unlessSince Time) (*Lock, error)

	// Ended returns those of ids whose rows are not running under a live lease.
	Ended(ctx context.Context, ids []ID) ([]ID, error)

	// RunningUnder returns the revision of each row that is running under a lease.
	RunningUnder(ctx context.Context, lease int64) (map[ID]uint64, error)

	// UnknownDigest returns a number that changes when the unknown rows do.
	UnknownDigest(ctx context.Context) (int64, error)

	// InService reports whether any process holds a lease.
	InService(ctx context.Context) (bool, error)
}

// Lease is a process's proof of life. One that has ended never comes back.
type Lease struct {
	ID int64
	// Held ends, with a cause, before other processes can find the lease lapsed.
	Held context.Context
}

// Lock lasts until Unlock is called or its lease ends.
type Lock struct {
	Lease
	Unlock func()
}

// Transaction reads and swaps rows inside a transaction that belongs to the application.
type Transaction interface {
	Get(ctx context.Context, id ID) (Row, error)
	// Commit applies the swap and commits. If it sets Err to ErrConflict the
	// transaction goes on unchanged; after any other error but ErrInDoubt it never commits.
	Commit(ctx context.Context, swap *Swap)
}
