package onceward

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/storage"
)

// Store keeps the records. It is safe for concurrent use, and a program needs one.
type Store struct {
	opts    Options
	backend storage.Backend
	// file is the bbolt file under the backend, or nil if there is none.
	file *file
	// replica is the backend if other processes share it, and otherwise nil.
	replica *replica

	life     lifecycle
	owners   owners
	watchers watchers
	lookups  lookups
	sweeping chan struct{} // held for the length of a sweep
	logged   logged
	meter    meter
	txs      transactions
	gap      gapGuard

	// rehearsed holds, for a read-only store, each running record as a writable
	// Open would leave it. It is written only during Open.
	rehearsed map[storage.ID]record
}

// Open opens the file at path, or creates it, and locks it for this store alone.
// The lock proves that no earlier owner lives, so whatever was running becomes
// unknown. A file that Open refuses is left as it was: the error matches
// [ErrLocked], [ErrDamaged], [ErrForeignFile], [ErrNewerFile] or one of package fs.
//
// The lock keeps the onceward command out too. A service lets it in with
// [github.com/onceward/onceward/admin.Serve].
func Open(path string, opts Options) (*Store, error) {
	return open(path, opts, clock.System(), nil)
}

// open lets tests bring their own clock, and put a wrapper around the backend.
func open(path string, opts Options, source clock.Source, wrap func(storage.Backend) storage.Backend) (*Store, error) {
	if path == "" {
		return nil, invalid("the path is empty; name the file that keeps the records")
	}
	if err := opts.prepare(); err != nil {
		return nil, err
	}
	f, err := openFile(path, opts, source)
	if err != nil {
		return nil, fmt.Errorf("opening %q: %w", path, err)
	}
	backend := f.front()
	if wrap != nil {
		backend = wrap(backend)
	}
	s := newStore(unnested{backend, f}, opts)
	s.file = f
	if f.wrecked() {
		s.opts.still = true
	} else if err := s.recover(f.revision()); err != nil {
		return nil, errors.Join(fmt.Errorf("recovering %q: %w", path, err), backend.Close())
	}
	s.start()
	return s, nil
}

func newStore(backend storage.Backend, opts Options) *Store {
	s := &Store{opts: opts, backend: backend, sweeping: make(chan struct{}, 1)}
	s.life.init()
	s.owners.init()
	s.txs.init()
	return s
}

// Reserve takes the key for the caller, or says what became of it. With a nil
// error there is either a claim, which is durable and which the caller must
// settle, or a completed record. The record also comes with [ErrInProgress],
// [ErrOutcomeUnknown], [ErrResponseGone] and a [*FailedError].
//
// The claim has a lease of req.Timeout, after which the record becomes unknown.
// If ctx ends, Reserve returns a claim or leaves no reservation.
func (s *Store) Reserve(ctx context.Context, req Request) (*Claim, *Record, error) {
	return s.reserve(ctx, &req, true)
}

func (s *Store) reserve(ctx context.Context, req *Request, leased bool) (c *Claim, answer *Record, err error) {
	answer, err = s.arbitrate(ctx, req, func(stored, rec record, arrived storage.Time) (err error) {
		if c, err = s.claim(ctx, req, stored, rec, leased); err == nil {
			s.meter.began(&rec, arrived)
		}
		return err
	})
	return c, answer, err
}

// arbitrate answers a request from its record or, if the work is to run, calls start
// and returns no record. If start meets a conflict, it looks again.
func (s *Store) arbitrate(ctx context.Context, req *Request, start func(stored, rec record, arrived storage.Time) error) (*Record, error) {
	if err := req.prepare(&s.opts); err != nil {
		return nil, err
	}
	var (
		arrived storage.Time
		wait    *waiter
		asked   bool
		// conflicts counts the writes that have lost a race since the last wait.
		conflicts int
	)
	defer func() { wait.stop() }()
	for conflicts < maxConflicts {
		stored, err := s.loadFor(ctx, req)
		if err != nil {
			return nil, s.refuse(err)
		}
		now := s.backend.Now()
		arrived = cmp.Or(arrived, now)
		rec := stored.at(now).seenBy(req)
		run, answer := rec.answer(req)
		switch {
		case rec.yieldsTo(req, now):
			if err := s.setAside(ctx, rec); err != nil && !errors.Is(err, storage.ErrConflict) {
				return nil, s.refuse(err)
			}
			conflicts++
			continue

		case run:
			err := start(stored, rec, arrived)
			if errors.Is(err, storage.ErrConflict) {
				conflicts++
				continue
			} else if err != nil {
				return nil, s.refuse(err)
			}
			return nil, nil

		case errors.Is(answer, ErrInProgress) && req.Wait > 0 && wait == nil:
			// Start watching, then look again, so that no change falls in between.
			if wait, err = s.watch(req.id(), req.Wait); err != nil {
				return nil, s.refuse(err)
			}
			continue

		case errors.Is(answer, ErrInProgress) && wait != nil:
			if wait.next(ctx) {
				conflicts = 0
				continue
			}
			if ctx.Err() != nil {
				answer = fmt.Errorf("%w: %w", answer, ctx.Err())
			}

		case errors.Is(answer, ErrOutcomeUnknown) && !asked:
			asked = true
			if s.lookUp(ctx, &rec, s.reconcilerForRetry(&rec, req), storage.Never) == resolved {
				continue
			}
		}
		s.meter.answered(&rec, answer, arrived)
		if errors.Is(answer, ErrMismatch) {
			return nil, answer // the record is another request's business
		}
		return rec.export(now, s.backend.Epoch()), answer
	}
	return nil, s.refuse(errContended)
}

// setAside frees the key of an unknown record, which it first copies to another.
func (s *Store) setAside(ctx context.Context, rec record) error {
	aside := rec.setAside()
	// A conflict means that another request has made the same copy.
	if err := s.write(ctx, &aside); err != nil && !errors.Is(err, storage.ErrConflict) {
		return err
	}
	if err := s.write(ctx, new(rec.removed())); err != nil {
		return err
	}
	s.opts.Logger.Warn("onceward: a derived key is used again after its retention, and its unknown record has a new key", aside.attrs()...)
	return nil
}

// begin returns rec with its next attempt begun, if the store has room for it.
func (s *Store) begin(req *Request, rec record, leased bool) (record, error) {
	if err := s.gap.err(); err != nil {
		return rec, err
	}
	if rec.absent() && s.overQuota() {
		return rec, s.quotaError()
	}
	if rec.operationID == "" && req.OperationID == "" {
		req.OperationID = newOperationID()
	}
	next := rec.begin(req, leased, s.backend.Now())
	return next, checkNotes(next.notes)
}

// claim starts an attempt in place of stored, which retention has left as rec.
func (s *Store) claim(ctx context.Context, req *Request, stored, rec record, leased bool) (*Claim, error) {
	next, err := s.begin(req, rec, leased)
	if err != nil {
		return nil, err
	}
	lease, err := s.lease()
	if err != nil {
		return nil, err
	}
	next.startUnder = lease.ID
	c := &Claim{store: s, id: next.id, leased: leased, operationID: next.operationID, attempt: next.attempt, held: lease.Held}
	if err := s.admit(c); err != nil {
		return nil, err
	}
	if err := s.write(ctx, &next); err != nil {
		s.dismiss(c)
		return nil, err
	}
	if rec.absent() {
		s.dropped(&stored)
	}
	c.rec, c.fence = next, next.fence
	c.deadline.Store(int64(next.deadline))
	if cause := context.Cause(c.held); cause != nil {
		// If this fails too, the record is found under its lapsed lease.
		c.unreserve(ctx, cause)
		s.dismiss(c)
		return nil, cause
	}
	return c, nil
}

// refuse explains why a request got neither a claim nor an answer.
func (s *Store) refuse(cause error) error {
	if errors.Is(cause, ErrInvalid) {
		return cause
	}
	if !errors.Is(cause, context.Canceled) {
		s.meter.unavailable.Add(1)
	}
	return unavailable(cause)
}

func (s *Store) overQuota() bool { return s.file != nil && s.file.used() >= s.opts.MaxBytes }

func (s *Store) quotaError() error {
	return fmt.Errorf("%w of %d bytes; raise MaxBytes, shorten the retention or purge", ErrQuota, s.opts.MaxBytes)
}

// Get returns the record for a key, or [ErrNotFound] if there is none or it has expired.
func (s *Store) Get(ctx context.Context, scope, key string) (*Record, error) {
	id := storage.ID{Scope: scope, Key: key}
	if err := checkID(id); err != nil {
		return nil, err
	}
	rec, err := s.load(ctx, id)
	if err != nil {
		return nil, err
	}
	now := s.backend.Now()
	if rec = rec.at(now); rec.absent() {
		return nil, ErrNotFound
	}
	return rec.export(now, s.backend.Epoch()), nil
}

// Health returns nil if the store takes new reservations, and otherwise the reason why not.
func (s *Store) Health(ctx context.Context) error {
	if s.life.stopping() {
		return ErrClosed
	}
	if err := s.backend.Health(ctx); err != nil {
		return err
	}
	return s.refusesAdditions()
}

// refusesAdditions returns why the store takes no new record, constraint or message, or nil.
func (s *Store) refusesAdditions() error {
	if err := s.gap.err(); err != nil {
		return err
	}
	if s.overQuota() {
		return s.quotaError()
	}
	return nil
}

// read returns a record exactly as it is stored.
func (s *Store) read(ctx context.Context, id storage.ID) (rec record, err error) {
	err = s.readInto(ctx, id, &rec)
	return rec, err
}

// readInto is read for the path of a replay, where each copy of a record shows.
func (s *Store) readInto(ctx context.Context, id storage.ID, rec *record) error {
	row, err := s.backend.Get(ctx, id)
	if err == nil {
		err = storage.CheckRowSize(ctx, len(row.Data))
	}
	if err != nil {
		row = storage.Row{ID: id, Damage: err}
	}
	return s.decodeInto(&row, rec)
}

func (s *Store) decode(row storage.Row) (rec record, err error) {
	err = s.decodeInto(&row, &rec)
	return rec, err
}

// decodeInto reports the damage that it meets.
func (s *Store) decodeInto(row *storage.Row, rec *record) error {
	err := rec.decode(row)
	if errors.Is(err, ErrDamaged) {
		s.reportDamage(err)
	}
	if !rec.absent() {
		rec.downtime = s.downtime(rec.since)
	}
	return err
}

func (s *Store) downtime(since storage.Time) storage.Downtime {
	if s.file == nil {
		return storage.Downtime{}
	}
	return s.file.Downtime(since)
}

// write stores rec if its revision is still the stored one, and gives it the new one.
func (s *Store) write(ctx context.Context, rec *record) error {
	return s.writeAll(ctx, rec)[0].Err
}

// writeAll is write for records that share a commit but not its result.
func (s *Store) writeAll(ctx context.Context, recs ...*record) []*storage.Swap {
	swaps := make([]*storage.Swap, len(recs))
	for i, rec := range recs {
		swaps[i] = &storage.Swap{Row: rec.row(), From: rec.revision, Lease: rec.startUnder}
	}
	start := time.Now()
	s.backend.Swap(ctx, swaps...)
	took := time.Since(start)
	wrote := false
	for i, swap := range swaps {
		if swap.Err == nil {
			wrote = true
			s.written(recs[i], swap.Row.Revision)
		}
	}
	if wrote {
		s.meter.commits.observe(commitBounds, took)
	}
	return swaps
}

// written follows each durable change of a record.
func (s *Store) written(rec *record, revision uint64) {
	if rec.revision = revision; rec.fence == 0 {
		rec.fence = revision
	}
	rec.startUnder = 0
	if rec.state == StateUnknown && s.reconcilerFor(rec) != nil {
		s.lookups.fresh.Store(true)
	}
	s.watchers.wake(rec.id)
}
