package operator

// A job is a command that 'onceward run' guards. In a file, its owner holds a lock of its own
// and not the store's, so each of these operations may meet another process that has the store.
// Each can be repeated if its answer is lost.

import (
	"context"
	"errors"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// Job names a run of a command.
type Job struct {
	Scope, Key, Kind, Label string
	Fingerprint             onceward.Fingerprint
	TTL                     time.Duration
	// OwnerLock is as in [onceward.Request].
	OwnerLock string
}

// Request returns the job as the store takes it.
func (j *Job) Request() onceward.Request {
	return onceward.Request{
		Scope: j.Scope, Key: j.Key, Kind: j.Kind, Label: j.Label, Fingerprint: j.Fingerprint, OwnerLock: j.OwnerLock,
		// Whatever a service that holds the file has for defaults, no timer lets the command run again.
		TTL: j.TTL, UnknownTTL: onceward.Forever, Timeout: onceward.Forever,
	}
}

// Attempt is a run that may begin.
type Attempt struct {
	OperationID string
	Number      int
}

// AttemptOf describes the attempt of a claim.
func AttemptOf(c *onceward.Claim) Attempt { return Attempt{c.OperationID(), c.Attempt()} }

// JobAnswer is what the store says to a job. One of its fields is set.
type JobAnswer struct {
	Attempt *Attempt
	// Record is that of an earlier run, which is running, unknown or final.
	Record *onceward.Record
	// Mismatch says what differs from the request that the key belongs to.
	Mismatch *onceward.MismatchError
	// Failure is why the store cannot protect the job.
	Failure *Fault
}

// RefusalOf returns the answer for a job that the store did not start.
func RefusalOf(rec *onceward.Record, err error) JobAnswer {
	if rec != nil {
		return JobAnswer{Record: rec}
	}
	if mismatch, ok := errors.AsType[*onceward.MismatchError](err); ok {
		return JobAnswer{Mismatch: mismatch}
	}
	return JobAnswer{Failure: faultOf(err)}
}

// BeginJob reserves a job's key for the holder of its lock.
var BeginJob = define("job.begin", single(func(ctx context.Context, s *onceward.Store, in Job) (JobAnswer, error) {
	claim, rec, err := s.Reserve(ctx, in.Request())
	if errors.Is(err, onceward.ErrInProgress) {
		// It may be this job's own attempt, begun by a call whose answer was lost.
		claim, _ = s.Reclaim(ctx, in.Scope, in.Key, in.OwnerLock)
	}
	if claim == nil {
		return RefusalOf(rec, err), nil
	}
	return JobAnswer{Attempt: new(AttemptOf(claim))}, nil
}))

// JobOutcome is how a job's attempt ended.
type JobOutcome struct {
	// State is zero if the command was not started.
	State    onceward.State
	Response onceward.Response
	// OmitResponse is for output that was not kept whole.
	OmitResponse bool
	Cause        string
}

// Settle records the outcome.
func (o *JobOutcome) Settle(ctx context.Context, claim *onceward.Claim) error {
	if o.State == 0 {
		return claim.Discard(ctx)
	}
	if o.OmitResponse {
		claim.OmitResponse()
	}
	return claim.Settle(ctx, o.State, o.Response, errors.New(o.Cause))
}

// JobEnd is the outcome of the attempt that BeginJob gave to a job.
type JobEnd struct {
	Job     Job
	Attempt Attempt
	Outcome JobOutcome
}

// JobReceipt is the store's answer to a JobEnd.
type JobReceipt struct {
	// Failure is why the outcome is not recorded, or nil if it is.
	Failure *Fault
}

// EndJob records an outcome.
var EndJob = define("job.end", single(func(ctx context.Context, s *onceward.Store, in JobEnd) (JobReceipt, error) {
	claim, err := s.Reclaim(ctx, in.Job.Scope, in.Job.Key, in.Job.OwnerLock)
	if err == nil {
		err = in.Outcome.Settle(ctx, claim)
	}
	if errors.Is(err, onceward.ErrClaimLost) && in.recorded(ctx, s) {
		err = nil
	}
	return JobReceipt{faultOf(err)}, nil
}))

// recorded reports whether the record has the outcome already, from a call whose answer was lost.
func (e *JobEnd) recorded(ctx context.Context, s *onceward.Store) bool {
	rec, err := s.Get(ctx, e.Job.Scope, e.Job.Key)
	return err == nil && rec.State == e.Outcome.State && e.Attempt == Attempt{rec.OperationID, rec.Attempt}
}

// TimeInState returns how long a record is sure to have been in its state, by the store's own
// time. It fails with [onceward.ErrChanged] if the record is at another revision.
var TimeInState = define("time-in-state", single(func(ctx context.Context, s *onceward.Store, in Ref) (time.Duration, error) {
	rec, err := s.Get(ctx, in.Scope, in.Key)
	if err != nil {
		return 0, err
	}
	if rec.Revision != in.Revision {
		return 0, onceward.ErrChanged
	}
	clock := s.Driver()
	since := driver.Time(rec.UpdatedAt.Sub(clock.Epoch()))
	return max(clock.Now().Sub(since)-clock.Downtime(since).Uncounted, 0), nil
}))
