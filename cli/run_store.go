package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"os"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/job"
	"github.com/onceward/onceward/internal/operator"
	"github.com/onceward/onceward/internal/ownerlock"
)

const (
	// sweepTime bounds the sweep that ends a job's use of a store, which is never open for long
	// enough to sweep by itself.
	sweepTime = 200 * time.Millisecond
	// retryEvery is the longest pause between two tries at a store.
	retryEvery = 100 * time.Millisecond
)

// jobWork runs a job's command. lock is nil where a lease stands for the job's life.
type jobWork func(ctx context.Context, attempt operator.Attempt, lock *os.File) operator.JobOutcome

// A jobStore is where run keeps its record.
type jobStore interface {
	// run reserves the key, calls work and records its outcome, or returns the store's other
	// answer. If the answer is an attempt, an error is that of recording.
	run(ctx context.Context, work jobWork) (operator.JobAnswer, error)
	// with calls fn, which must be quick and safe to repeat.
	with(ctx context.Context, fn func(context.Context, operator.Target) error) error
	close()
}

func (r *runner) openJobStore(ctx context.Context) (jobStore, error) {
	opts := r.app.storeOptions(r.cmd, writing)
	opts.MustExist, opts.LockWait = r.mustExist, retryEvery
	if r.app.opts.Store.Logger == nil {
		// Standard error is the command's, and run says itself what concerns this key.
		opts.Logger = slog.New(slog.NewTextHandler(logLines{r.app, r.cmd.ErrOrStderr()}, &slog.HandlerOptions{Level: slog.LevelError}))
	}
	if !server.MatchString(r.db) {
		return &fileJobStore{runner: r, opts: opts}, nil
	}
	store, err := openStore(ctx, r.db, opts, r.lease)
	return &serverJobStore{runner: r, store: store}, err
}

// sweep leaves what it cannot do to the next job.
func sweep(ctx context.Context, store *onceward.Store) {
	ctx, cancel := context.WithTimeout(ctx, sweepTime)
	defer cancel()
	_, _ = store.Sweep(ctx)
}

// serverJobStore is a database that stays open, in which the job runs under this process's lease.
type serverJobStore struct {
	*runner
	store *onceward.Store
}

func (s *serverJobStore) run(ctx context.Context, work jobWork) (answer operator.JobAnswer, _ error) {
	rec, err := s.store.Run(ctx, s.job.Request(), func(ctx context.Context, claim *onceward.Claim) error {
		answer.Attempt = new(operator.AttemptOf(claim))
		outcome := work(ctx, *answer.Attempt, nil)
		return s.settle(context.WithoutCancel(ctx), claim, &outcome)
	})
	if answer.Attempt != nil {
		sweep(ctx, s.store)
		return answer, err
	}
	answer = operator.RefusalOf(rec, err)
	return answer, answer.Failure.Err()
}

// settle outlasts a short outage. An owner may settle after its lease has ended, until a verdict.
func (s *serverJobStore) settle(ctx context.Context, claim *onceward.Claim, outcome *operator.JobOutcome) error {
	job.Pending(s.signals) // those were for the command
	for start := time.Now(); ; {
		err := outcome.Settle(ctx, claim)
		if !errors.Is(err, onceward.ErrNotRecorded) || time.Since(start) > s.lockWait || s.pause(ctx, time.Second) != nil {
			return err
		}
	}
}

func (s *serverJobStore) with(ctx context.Context, fn func(context.Context, operator.Target) error) error {
	return fn(ctx, s.store)
}

func (s *serverJobStore) close() { _ = s.store.Close() } // every write has had its answer

// fileJobStore has the file only for the moment of each operation, or asks the service that
// holds it. The job's life is shown by a lock of its own, so it needs no other process to live.
type fileJobStore struct {
	*runner
	opts onceward.Options
}

// errTryAgain marks a failure that passes once the file's holder lets go, or is back.
var errTryAgain = errors.New("the store's file is in use")

func tryAgain(cause error) error { return fmt.Errorf("%w: %w", errTryAgain, cause) }

func (s *fileJobStore) run(ctx context.Context, work jobWork) (answer operator.JobAnswer, _ error) {
	request := s.job
	var lock *ownerlock.Lock
	defer func() {
		if lock != nil {
			lock.Release()
		}
	}()
	err := s.with(ctx, func(ctx context.Context, t operator.Target) (err error) {
		// The lock lies beside the file, which may not have existed until now.
		if lock == nil {
			if lock, err = ownerlock.Acquire(s.db); err != nil {
				return &operator.Fault{Text: err.Error()}
			}
			request.OwnerLock = lock.Name
		}
		if answer, err = operator.BeginJob.Call(ctx, t, request); err != nil {
			return err
		}
		return answer.Failure.Err()
	})
	if err != nil || answer.Attempt == nil {
		return answer, err
	}
	s.opts.MustExist = true
	end := operator.JobEnd{Job: request, Attempt: *answer.Attempt, Outcome: work(ctx, *answer.Attempt, lock.File)}
	return answer, s.settle(context.WithoutCancel(ctx), end)
}

// settle waits for the file for as long as it takes, since the work cannot be done again.
func (s *fileJobStore) settle(ctx context.Context, end operator.JobEnd) error {
	record := func(ctx context.Context, t operator.Target) error {
		receipt, err := operator.EndJob.Call(ctx, t, end)
		if err != nil {
			return err
		}
		if store, own := t.(*onceward.Store); own {
			sweep(ctx, store)
		}
		return receipt.Failure.Err()
	}
	// A signal that was meant for the command must not cost its outcome.
	for start := time.Now(); time.Since(start) < patience; time.Sleep(rand.N(retryEvery)) {
		if err := s.try(ctx, record); !errors.Is(err, errTryAgain) {
			return err
		}
	}
	job.Pending(s.signals)
	warn(s.cmd, "waiting for %q, to record the outcome; a signal gives that up", s.db)
	for {
		if err := s.try(ctx, record); !errors.Is(err, errTryAgain) {
			return err
		}
		if err := s.pause(ctx, rand.N(retryEvery)); err != nil {
			return err
		}
	}
}

func (s *fileJobStore) with(ctx context.Context, fn func(context.Context, operator.Target) error) error {
	warned := false
	for start := time.Now(); ; {
		err := s.try(ctx, fn)
		switch waited := time.Since(start); {
		case !errors.Is(err, errTryAgain):
			return err
		case waited >= s.lockWait:
			return fmt.Errorf("%w. If a service holds it, have that call admin.Serve and run this as its user; or give a longer --lock-wait", err)
		case waited >= patience && !warned:
			warn(s.cmd, "%q is locked, and no admin socket answers; waiting up to %v", s.db, s.lockWait)
			warned = true
		}
		if err := s.pause(ctx, rand.N(retryEvery)); err != nil {
			return err
		}
	}
}

// try calls fn with the service that holds the file, or else with the file itself.
func (s *fileJobStore) try(ctx context.Context, fn func(context.Context, operator.Target) error) error {
	dialing, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	service, err := operator.Dial(dialing, s.db)
	switch {
	case err == nil:
		return callService(ctx, service, fn)
	case !errors.Is(err, operator.ErrNoService):
		return tryAgain(fmt.Errorf("its service does not answer: %w", err))
	}

	store, err := onceward.Open(s.db, s.opts)
	switch {
	case errors.Is(err, onceward.ErrLocked):
		return tryAgain(err)
	case errors.Is(err, fs.ErrNotExist) && s.opts.MustExist:
		return errNoStore(s.db)
	case err != nil:
		return err
	}
	defer store.Close() // what fn has written is durable, whatever becomes of this
	return fn(ctx, store)
}

func callService(ctx context.Context, service *operator.Remote, fn func(context.Context, operator.Target) error) error {
	ctx, cancel := context.WithTimeout(ctx, answerWait)
	defer cancel()
	err := fn(ctx, service)
	_, answered := errors.AsType[*operator.Fault](err)
	if err != nil && (!answered || errors.Is(err, onceward.ErrClosed) || errors.Is(err, onceward.ErrBusy)) {
		return tryAgain(err)
	}
	return err
}

func (*fileJobStore) close() {}
