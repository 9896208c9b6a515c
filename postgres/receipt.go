package postgres

// Every commit inserts a receipt with its results, under a number of its own. A
// replica that does not hear the answer inserts an empty receipt under that number.
// The primary key lets only one of the two in, and makes the second wait for the
// first. So the replica either reads the results, or knows that the commit can never
// happen, even if it is still on its way to the server.

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/onceward/onceward/driver"
)

type receipts struct {
	writer int64
	last   atomic.Int64

	mu sync.Mutex
	// spent are the receipts whose results are known, for the next writeSQL or the next
	// cleanup to delete. Those that they miss, and the empty ones, go when they are old.
	spent []int64
}

func (r *receipts) spend(number int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.spent = append(r.spent, number)
}

// maxSpent is how many spent receipts make even a plain write use the statement that deletes them.
const maxSpent = 4096

func (r *receipts) tooManySpent() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.spent) >= maxSpent
}

func (r *receipts) takeSpent() []int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	spent := r.spent
	r.spent = nil
	return spent
}

// commitResult finds out what became of a commit whose answer was the error lost. It returns the
// results, or lost if there are none and never will be, or else ErrInDoubt.
//
// It writes even when the receipt is there, so that its own commit waits for whatever
// standbys the first was still waiting for. pool must be one of the store's own, which
// notice if that wait is cancelled too.
func (b *backend) commitResult(pool *pgxpool.Pool, number int64, lost error) (results []int64, err error) {
	ctx, cancel := context.WithTimeout(b.open, b.opts.Timeout)
	defer cancel()
	for wait := backoff(0); ; {
		err := b.send(ctx, pool, statement{sql: `
			INSERT INTO onceward.receipts (writer, number) VALUES ($1, $2)
			ON CONFLICT (writer, number) DO UPDATE SET written = now() RETURNING results`,
			args: []any{b.receipts.writer, number}, rows: into(&results)})
		switch {
		case err == nil && results == nil:
			return nil, lost
		case err == nil:
			return results, nil
		case !wait.next(ctx):
			return nil, fmt.Errorf("%w: %w", driver.ErrInDoubt, lost)
		}
	}
}
