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

	// UnknownDigest returns a number that changes when the unknown rows do.
	UnknownDigest(ctx context.Context) (int64, error)

	// InService reports whether any process holds a lease. It fails with ErrGap if the rows
	// may have lost their later versions, and no process has dealt with that.
	InService(ctx context.Context) (bool, error)
}

// Lease is a process's proof of life. One that has ended never comes back.
type Lease struct {
	ID int64
	// Held ends, with a cause, before other processes can find the lease lapsed.
	Held context.Context
}

// RestoredSetting names the setting that has the store time of the last restore, in decimal. A request
// that was first sent by then may have run, though it has no record.
const RestoredSetting = "restored"

// Failover is a change of a Shared driver's database, such as the promotion of a standby, that the driver has dealt with.
type Failover struct {
	// Cause says what happened, and what was found.
	Cause string
	// Lost means that commits may be lost. The driver has then put every row that is not final through
	// [Records.Doubt], and has ended every lease. It reports the failover before its next lease begins.
	Lost bool
	// Restored is the value of [RestoredSetting].
	Restored Time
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
