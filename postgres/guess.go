package postgres

// Most keys are new, and reading one first would be a third round trip beside the reservation's
// and the outcome's. So while keys keep turning out new, a reservation is written without that read.
// A replay ends the guessing, since a read serves it sooner and needs no commit.

import (
	"context"
	"time"

	"github.com/onceward/onceward/driver"
)

const (
	// minNewKeys is how many keys in a row must have been new before the next is taken to be.
	minNewKeys = 8
	// maxGuessWait is how long a guess waits behind other writes. It may be a replay, which must
	// be served even while no write can be, as when a synchronous standby is away.
	maxGuessWait = 100 * time.Millisecond
)

// ExpectsNewKey implements driver.Guesser.
func (b *backend) ExpectsNewKey() bool {
	return !b.opts.Store.ReadOnly && b.newKeys.Load() >= minNewKeys
}

func (b *backend) countNewKey(isNew bool) {
	if isNew {
		b.newKeys.Add(1)
	} else {
		b.newKeys.Store(0)
	}
}

// swapGuess tries a guessed swap, which is alone in swaps, once.
func (b *backend) swapGuess(ctx context.Context, swaps []*driver.Swap) {
	limited, cancel := context.WithTimeout(ctx, maxGuessWait)
	defer cancel()
	if err := context.Cause(b.open); err != nil {
		driver.Fail(swaps, err)
	} else if err := b.writes.Submit(limited, swaps, weight(swaps)); err != nil {
		driver.Fail(swaps, err)
	}
	b.countNewKey(swaps[0].Err == nil)
}
