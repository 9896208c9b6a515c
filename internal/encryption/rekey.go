package encryption

// A rekey has four steps. The keyring says how far it has come, and each step can be done again:
//
//  1. The new key becomes the active one.
//  2. Once no write uses another, each value that has another, or none, is written anew.
//  3. The other keys are retired, and plaintext is refused.
//  4. The driver erases the earlier versions.

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/lifecycle"
)

const (
	// rekeyPatience is how long a rekey waits for replicas. It outlasts the default lease of one that was killed.
	rekeyPatience = 30 * time.Second
	// openPatience is how long a store that opens waits for the reports of replicas that start with it.
	openPatience = time.Second
	pollEvery    = 50 * time.Millisecond
	// batchRows share a commit with callers' writes, so they are few.
	batchRows = 256
	// maxTries bounds the writes of one row, and the passes over all, while others keep undoing them.
	maxTries = 10
)

// Job is what a rekey needs of its store.
type Job struct {
	// Rotate makes the source's newest key the active one, and waits for replicas. Without it a
	// rekey only does what is left of an earlier one, as far as it can at once.
	Rotate   bool
	Progress driver.Progress
	// KeepClaim returns the data with which a running row keeps its owner under another revision.
	KeepClaim func(plain *driver.Row) ([]byte, error)
	// Exclusively runs fn while no check, backup or repair does.
	Exclusively func(ctx context.Context, fn func(context.Context) error) error
}

// Result is as onceward.Rekeyed.
type Result struct {
	Status
	Rewritten int64
	Retired   []string
	Remains   string
}

// TurnOn has a store that was given keys encrypt from now on. If a replica lacks the key, that is
// left to a later [Keys.Rekey]. A store that never held a value needs none.
func (k *Keys) TurnOn(ctx context.Context) error {
	if k.opts.Source == nil || k.current.Load().Encrypts() {
		return nil
	}
	err := await(ctx, openPatience, func() error { return k.activate(ctx, false) })
	if errors.Is(err, driver.ErrKeyNeeded) && k.Follow(ctx) == nil {
		k.opts.Logger.Warn("onceward: values are stored unencrypted until every replica has the key", "cause", err.Error())
		return nil
	}
	if err != nil {
		return fmt.Errorf("turning encryption on: %w", err)
	}
	return k.update(ctx, func(v *view) error {
		if k.checkAllUse(ctx, v.ring.Status.Active) != nil {
			return nil //nolint:nilerr // a rekey finishes it
		}
		if unused, err := k.storage.Unused(ctx); !unused {
			return err
		}
		_, err := k.change(ctx, v, func(r *keyring, _ *secrets) {
			r.Status.Plaintext, r.Status.Traces, r.Status.ExternalPlaintext = false, false, false
		})
		return err
	})
}

// await repeats a step for as long as it gives a waitError, up to a limit.
func await(ctx context.Context, patience time.Duration, step func() error) error {
	deadline := time.Now().Add(patience)
	for {
		err := step()
		if !isWaiting(err) || !time.Now().Before(deadline) {
			return err
		}
		if !lifecycle.Pause(ctx, pollEvery) {
			return errors.Join(context.Cause(ctx), err)
		}
	}
}

// activate makes the newest key the active one, unless the store has used it before. Without rotate
// it leaves a store that has an active key alone.
func (k *Keys) activate(ctx context.Context, rotate bool) error {
	return k.update(ctx, func(v *view) (err error) {
		newest := k.loaded.Load().newest
		if v.ring.Status.lists(newest) || v.Encrypts() && !rotate {
			return nil
		}
		if k.replicas != nil && v.ring.Wanted != newest {
			if v, err = k.change(ctx, v, func(r *keyring, _ *secrets) { r.Wanted = newest }); err != nil {
				return err
			}
			if v.ring.Wanted != newest {
				return driver.ErrConflict
			}
		}
		if err := k.checkAllHold(ctx, &v.ring); err != nil {
			return err
		}
		_, err = k.change(ctx, v, func(r *keyring, s *secrets) {
			if old := r.Status.Active; r.Status.encrypts() {
				r.Status.Older = r.Status.needed()
				s.keepExternal(externalSecret{ID: old, Secret: k.held(old).external.secret})
			} else {
				r.Status.Plaintext, r.Status.ExternalPlaintext = true, true
				s.Digest = [][]byte{make([]byte, 32)}
				rand.Read(s.Digest[0])
			}
			r.Wanted, r.Status.Active, r.Status.Traces = keyID{}, newest, true
		})
		if err == nil {
			k.opts.Logger.Info("onceward: new values are encrypted with a new key", "key", newest.String())
		}
		return err
	})
}

// withdraw ends the wish for a new key, so that replicas stop asking their sources for it.
func (k *Keys) withdraw(ctx context.Context) error {
	return k.update(ctx, func(v *view) error {
		if v.ring.Wanted == (keyID{}) {
			return nil
		}
		_, err := k.change(ctx, v, func(r *keyring, _ *secrets) { r.Wanted = keyID{} })
		return err
	})
}

// Unfinished reports whether a rekey without Rotate has anything to do.
func (k *Keys) Unfinished() bool { return k.opts.Source != nil && k.current.Load().status().Unfinished }

// Rekey brings every value under the active key. The result is filled in with an error too. Without
// Rotate, waiting for a replica is no error, and leaves the result Unfinished.
func (k *Keys) Rekey(ctx context.Context, job Job) (Result, error) {
	run := &rekey{Keys: k, Job: job}
	err := run.run(ctx)
	v := k.current.Load()
	return Result{Status: v.status(), Rewritten: run.rewritten, Retired: names(v.ring.Status.Retired), Remains: run.remains}, err
}

// rekey is one call of Rekey.
type rekey struct {
	*Keys
	Job
	// done and total count rows and other values, for Progress.
	done, total, rewritten int64
	// firstRevision is that of the first row that was rewritten. A scan may come to such rows again.
	firstRevision uint64
	// unreadable is the first error of a row that had to be passed over.
	unreadable error
	remains    string
}

func (r *rekey) run(ctx context.Context) error {
	if r.opts.Source == nil {
		return fmt.Errorf("%w: the store was opened without keys; start it with --key-file or Options.Keys", driver.ErrInvalid)
	}
	if err := r.rekeying.Lock(ctx); err != nil {
		return err
	}
	defer r.rekeying.Unlock()
	active, err := r.begin(ctx)
	if !r.Rotate && (isWaiting(err) || errors.Is(err, driver.ErrKeyNeeded)) {
		return nil
	}
	if err != nil {
		return err
	}
	if r.current.Load().ring.Status.mixed() {
		if err := r.rewriteAll(ctx); err != nil {
			return err
		}
	}
	return r.Exclusively(ctx, func(ctx context.Context) error { return r.finish(ctx, active) })
}

// begin returns the active key, once every write uses it.
func (r *rekey) begin(ctx context.Context) (active keyID, err error) {
	var patience time.Duration
	if r.Rotate {
		patience = rekeyPatience
		if err := r.load(ctx); err != nil {
			return active, err
		}
		if err := r.withdraw(ctx); err != nil { // so that what replicas said to an earlier try does not count
			return active, err
		}
	}
	if err := await(ctx, patience, func() error { return r.activate(ctx, r.Rotate) }); err != nil {
		if r.Rotate {
			_ = r.withdraw(context.WithoutCancel(ctx)) // a wish that stays does no harm
		}
		return active, err
	}
	err = await(ctx, patience, func() error {
		active = r.current.Load().ring.Status.Active
		return r.checkAllUse(ctx, active)
	})
	return active, err
}

func (r *rekey) rewriteAll(ctx context.Context) error {
	usage, err := r.driver.Usage(ctx)
	if err != nil {
		return err
	}
	for _, rows := range usage.Rows {
		r.total += rows
	}
	for range maxTries {
		before := r.rewritten
		if err := r.rewriteRows(ctx); err != nil {
			return err
		}
		err := r.storage.Reencrypt(ctx, func(values int) {
			r.rewritten += int64(values)
			r.total += int64(values)
			r.advance(values)
		})
		if err := cmp.Or(r.unreadable, err); err != nil {
			return fmt.Errorf("some values could not be encrypted anew, so the earlier keys are still needed: %w", err)
		}
		// A replica that has lost its lease may have written behind the scan, so one more must find nothing.
		if r.replicas == nil || r.rewritten == before {
			r.advance(int(r.total))
			return nil
		}
	}
	return errors.New("values keep appearing under another key; stop the replicas that have lost their leases, and try again")
}

func (r *rekey) advance(by int) {
	r.done = min(r.done+int64(by), r.total)
	if r.Progress != nil {
		r.Progress(r.done, r.total)
	}
}

// rewriteRows goes in the order in which rows lie in a file. Running ones come first, since they move to the other sets.
func (r *rekey) rewriteRows(ctx context.Context) error {
	for _, set := range []driver.Set{driver.AllRunning, driver.UnknownByDue, driver.SettledByDue} {
		for q := (driver.Query{Set: set, Limit: batchRows}); ; {
			page, err := r.driver.Scan(ctx, q)
			if err != nil {
				return err
			}
			met := 0
			for i := range page.Rows {
				if r.firstRevision == 0 || page.Rows[i].Revision < r.firstRevision {
					met++
				}
			}
			if err := r.rewriteBatch(ctx, page.Rows); err != nil {
				return err
			}
			r.advance(met)
			driver.Meter(ctx)(len(page.Rows))
			if page.Next == nil {
				break
			}
			q.After = page.Next
		}
	}
	return nil
}

// rewriteBatch reads again each row that has changed since the scan, and does not assume who changed it.
func (r *rekey) rewriteBatch(ctx context.Context, rows []driver.Row) error {
	for try := 0; len(rows) > 0; try++ {
		if try == maxTries {
			return fmt.Errorf("scope %q, key %q: the record keeps changing under another key; try again", rows[0].Scope, rows[0].Key)
		}
		swaps, err := r.swap(ctx, rows)
		if err != nil {
			return err
		}
		rows = nil
		for _, swap := range swaps {
			switch err := swap.Err; {
			case err == nil:
				r.rewritten++
				r.firstRevision = cmp.Or(r.firstRevision, swap.Row.Revision)
			case errors.Is(err, driver.ErrConflict):
				row, err := r.driver.Get(ctx, swap.Row.ID)
				if err != nil && !errors.Is(err, driver.ErrDamaged) {
					return err
				}
				row.Damage = err
				rows = append(rows, row)
			case errors.Is(err, driver.ErrDamaged):
				r.unreadable = cmp.Or(r.unreadable, err)
			default:
				return err
			}
		}
	}
	return nil
}

// swap writes anew those of the rows that are outdated. Only their data and their revisions change.
func (r *rekey) swap(ctx context.Context, rows []driver.Row) (swaps []*driver.Swap, err error) {
	c, release, err := r.Hold(ctx)
	if err != nil {
		return nil, err
	}
	defer release()
	for _, row := range rows {
		if row.Damage == nil && (row.State == driver.Absent || !c.Outdated(row.Data)) {
			continue
		}
		if row.Data, err = r.plainData(c, row); err != nil {
			r.unreadable = cmp.Or(r.unreadable, err)
			continue
		}
		row.Data = c.Encrypt(row.Place(), row.Data)
		swap := &driver.Swap{Row: row, From: row.Revision}
		swap.Row.Revision, swap.Row.Orphaned = 0, false
		swaps = append(swaps, swap)
	}
	if len(swaps) > 0 {
		r.driver.Swap(ctx, swaps...)
	}
	return swaps, nil
}

func (r *rekey) plainData(c driver.Cipher, row driver.Row) (data []byte, err error) {
	if row.Damage != nil {
		return nil, row.Damage
	}
	if row.Data, err = c.Decrypt(row.Place(), row.Data); err != nil {
		return nil, driver.Undecryptable(row.ID, "the record", err)
	}
	if row.State == driver.Running {
		return r.KeepClaim(&row)
	}
	return row.Data, nil
}

// finish retires the other keys and erases their traces, provided that active is still the active key.
func (r *rekey) finish(ctx context.Context, active keyID) error {
	step := func(needed func(*status) bool, edit func(*status)) error {
		return r.update(ctx, func(v *view) error {
			if v.ring.Status.Active != active {
				return fmt.Errorf("another rekey has moved on to the key %v; try again", v.ring.Status.Active)
			}
			if !needed(&v.ring.Status) {
				return nil
			}
			_, err := r.change(ctx, v, func(ring *keyring, _ *secrets) { edit(&ring.Status) })
			return err
		})
	}
	err := step((*status).mixed, func(s *status) {
		s.Retired, s.Older, s.Plaintext = lastOf(slices.Concat(s.Retired, s.Older), maxRetired), nil, false
	})
	if err != nil || !r.current.Load().ring.Status.Traces {
		return err
	}
	if r.remains, err = r.storage.EraseTraces(ctx); err != nil {
		return fmt.Errorf("every value is encrypted with the key %v, but earlier versions are not erased yet: %w", active, err)
	}
	return step(func(s *status) bool { return s.Traces }, func(s *status) { s.Traces = false })
}
