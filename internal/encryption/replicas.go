package encryption

// Replicas share the keyring. Each that has keys reports them under its lease, and one that has made
// no report counts as having none. The invariants:
//
//  1. A key becomes active by a swap of a keyring in which it is wanted, after every live lease has
//     been seen to have it. The leases are read after that keyring.
//  2. A replica writes only once it has read the keyring under its present lease. If it lacks the
//     wanted key it also changes that keyring. So either the swap in 1 fails, and the next try sees
//     its lease, or it finds the key active, and refuses to write.
//  3. A replica reports a key as active only when its writes with any other have ended.

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/onceward/onceward/driver"
)

// replicas is this process's part among those that share a store.
type replicas struct {
	shared   driver.Shared
	reporter driver.KeyReporter
	// joined is the lease under which the keyring was last read and found usable.
	joined atomic.Int64

	// reporting is held while a report is made, and guards the rest.
	reporting sync.Mutex
	// reported is the last report, and reportedUnder its lease.
	reported      []byte
	reportedUnder int64
	// asked is the last generation for whose wanted key the source was asked.
	asked uint64
}

// report is what a replica says of itself.
type report struct {
	Held   []keyID `json:"held"`
	Active keyID   `json:"active,omitzero"`
	// Generation is that of the keyring that it uses. It has looked for the key that this one wants.
	Generation uint64 `json:"generation"`
}

// Ready returns why the store may not write, or nil.
func (k *Keys) Ready(ctx context.Context) error {
	r := k.replicas
	if r == nil {
		return nil
	}
	lease, err := r.shared.Lease()
	switch {
	case errors.Is(err, driver.ErrReadOnly):
		return nil // the driver refuses
	case err != nil: // the others do not wait for a replica without a lease
		_, err = k.refresh(ctx)
		return err
	case lease.ID == r.joined.Load():
		return nil
	}
	return k.join(ctx, lease.ID)
}

// join reads the keyring under a new lease.
func (k *Keys) join(ctx context.Context, lease int64) error {
	err := k.update(ctx, func(v *view) error {
		if wanted := v.ring.Wanted; wanted == (keyID{}) || k.held(wanted) != nil {
			return nil
		}
		_, err := k.change(ctx, v, func(*keyring, *secrets) {})
		return err
	})
	if err == nil {
		k.replicas.joined.Store(lease)
	}
	return err
}

// Follow takes up what other replicas have done to the keyring, and reports this one's keys.
func (k *Keys) Follow(ctx context.Context) error {
	r := k.replicas
	if r == nil {
		return nil
	}
	lease, err := r.shared.Lease()
	if err == nil && lease.ID != r.joined.Load() {
		err = k.join(ctx, lease.ID)
	} else if _, err = k.refresh(ctx); errors.Is(err, driver.ErrKeyNeeded) {
		r.joined.Store(0)
	}
	if err != nil || lease.ID == 0 || k.opts.Source == nil {
		return err
	}
	return k.report(ctx, lease.ID)
}

func (k *Keys) report(ctx context.Context, lease int64) error {
	r := k.replicas
	r.reporting.Lock()
	defer r.reporting.Unlock()
	ring := &k.current.Load().ring
	switch {
	case ring.Wanted == keyID{} || k.held(ring.Wanted) != nil:
	case r.asked != ring.Generation:
		r.asked = ring.Generation
		k.tryLoad(ctx)
	default:
		k.reload(ctx)
	}
	own := report{Held: k.heldIDs(), Generation: ring.Generation}
	if k.drained() {
		own.Active = ring.Status.Active
	}
	encoded := must(json.Marshal(&own))
	if lease == r.reportedUnder && bytes.Equal(encoded, r.reported) {
		return nil
	}
	if err := r.reporter.ReportKeys(ctx, lease, encoded); err != nil {
		return fmt.Errorf("reporting this replica's keys: %w", err)
	}
	r.reported, r.reportedUnder = encoded, lease
	return nil
}

// reports returns those of the live replicas, this one's included. A file has none.
func (k *Keys) reports(ctx context.Context) ([]report, error) {
	if k.replicas == nil {
		return nil, nil
	}
	if err := k.Follow(ctx); err != nil {
		return nil, err
	}
	stored, err := k.replicas.reporter.KeyReports(ctx)
	if err != nil {
		return nil, fmt.Errorf("reading the replicas' keys: %w", err)
	}
	reports := make([]report, len(stored))
	for i := range stored {
		if json.Unmarshal(stored[i], &reports[i]) != nil {
			reports[i] = report{}
		}
	}
	return reports, nil
}

// waitError says what has yet to happen elsewhere before a step can be taken.
type waitError struct{ error }

func (w waitError) Unwrap() error { return w.error }

func isWaiting(err error) bool {
	_, waiting := errors.AsType[waitError](err)
	return waiting
}

// checkAllHold returns nil if every replica has the key that a keyring wants. The error is a
// waitError unless some replica has looked for it in vain.
func (k *Keys) checkAllHold(ctx context.Context, ring *keyring) error {
	reports, err := k.reports(ctx)
	if err != nil {
		return err
	}
	lacking := slices.DeleteFunc(slices.Clone(reports), func(r report) bool { return slices.Contains(r.Held, ring.Wanted) })
	if len(lacking) == 0 {
		return nil
	}
	err = fmt.Errorf("%w: %d of the %d live replicas lack the key %v; give it to each of them, or stop them",
		driver.ErrKeyNeeded, len(lacking), len(reports), ring.Wanted)
	if slices.ContainsFunc(lacking, func(r report) bool { return r.Generation >= ring.Generation }) {
		return err
	}
	return waitError{err}
}

// checkAllFollow returns a waitError unless every replica has the keyring of a generation, or a later one.
func (k *Keys) checkAllFollow(ctx context.Context, generation uint64) error {
	reports, err := k.reports(ctx)
	if slices.ContainsFunc(reports, func(r report) bool { return r.Generation < generation }) {
		return waitError{errors.New("a replica of the destination has not taken up the source's secrets; look at its log or stop it, and try again")}
	}
	return err
}

// checkAllUse returns a waitError unless every write, here and on each replica, uses a key.
func (k *Keys) checkAllUse(ctx context.Context, active keyID) error {
	reports, err := k.reports(ctx)
	if err != nil {
		return err
	}
	if !k.drained() || slices.ContainsFunc(reports, func(r report) bool { return r.Active != active }) {
		return waitError{fmt.Errorf("a replica or a transaction may still be writing without the key %v; stop it if it lacks that key, and try again", active)}
	}
	return nil
}
