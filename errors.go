package onceward

import (
	"errors"
	"fmt"

	"github.com/onceward/onceward/internal/storage"
)

// What a request can get in place of running. In each case this call did not run the work.
var (
	// ErrInProgress means that another call is running the work now. Ask again later.
	ErrInProgress = errors.New("onceward: the work is still running")
	// ErrOutcomeUnknown means that the work may have run, and is held until a
	// reconciler or an operator says. Keep the key: a new one could repeat the effect.
	// [Do] also returns it for an attempt that ends this way.
	ErrOutcomeUnknown = errors.New("onceward: the outcome is unknown")
	// ErrResponseGone means that the work ran, but only a reference to its outcome is kept.
	ErrResponseGone = errors.New("onceward: the work ran, but its response is not kept")
	// ErrMismatch means that the key belongs to another request, whose work may have
	// run. The error is a [*MismatchError].
	ErrMismatch = errors.New("onceward: the key was used for a different request")
	// ErrInvalid means that an argument is wrong. Nothing ran and nothing was written.
	ErrInvalid = errors.New("onceward: invalid argument")
	// ErrUnavailable means that the store could not protect the work, so this call did
	// not run it. The error also matches its cause, such as [ErrQuota] or [ErrClosed].
	ErrUnavailable = errors.New("onceward: the store is unavailable")
)

// What the holder of a claim can get. In each case its work may have run.
var (
	// ErrClaimLost means that the claim no longer holds its record: another attempt
	// began, a verdict landed, or it is already settled. Nothing was written.
	ErrClaimLost = errors.New("onceward: the claim no longer holds its record")
	// ErrNotRecorded means that the store failed while settling. The record becomes
	// unknown, unless the write did reach the disk or a later try succeeds.
	ErrNotRecorded = errors.New("onceward: the outcome could not be recorded")
)

// Why a store cannot be opened or used. None of these says whether earlier work
// ran, and a call that returns one did not run any.
var (
	// ErrClosed means that the store is closed or shutting down.
	ErrClosed = storage.ErrClosed
	// ErrReadOnly means that a write was asked of a store opened with Options.ReadOnly.
	ErrReadOnly = storage.ErrReadOnly
	// ErrQuota means that the file holds Options.MaxBytes. Nothing is evicted.
	ErrQuota = errors.New("onceward: the file has reached its quota")
	// ErrBusy means that Options.MaxRunning attempts, or as many waiters, are under way,
	// or that too many callers are changing one record.
	ErrBusy = errors.New("onceward: too much is under way")
	// ErrLocked means that another process or store has the file open.
	ErrLocked = storage.ErrLocked
	// ErrDamaged means that the file is empty or truncated, or that a record or an
	// index fails its checks. A damaged record is never taken for an absent one.
	ErrDamaged = storage.ErrDamaged
	// ErrForeignFile means that the file is not Onceward's. It is left untouched.
	ErrForeignFile = storage.ErrForeignFile
	// ErrNewerFile means that the file needs a later release. It is left untouched.
	ErrNewerFile = storage.ErrNewerFile
)

// What a look-up or a verdict can get. Nothing was written.
var (
	// ErrNotFound means that there is no record: the work never began, was
	// discarded, or ran longer ago than its retention.
	ErrNotFound = errors.New("onceward: no such record")
	// ErrChanged means that the record is not unknown, or not at the revision named.
	ErrChanged = errors.New("onceward: the record is not as the verdict expects")
)

// maxConflicts is how often a write is tried on a record that others keep changing.
const maxConflicts = 100

var errContended = fmt.Errorf("%w: the record changed under %d writes in a row; try again", ErrBusy, maxConflicts)

// errHeld is what the retry of an unknown record gets.
var errHeld = fmt.Errorf("%w; the key is held until a reconciler or 'onceward resolve' says whether its work happened", ErrOutcomeUnknown)

// MismatchError is an [ErrMismatch] that names what differs.
type MismatchError struct {
	// Part is "kind", "destination", the name of a fingerprint's [Part], or empty if it cannot be told.
	Part string
}

func (e *MismatchError) Error() string {
	if e.Part == "" {
		return ErrMismatch.Error() + "; use a new key for a new operation"
	}
	return fmt.Sprintf("%v: its %s differs; use a new key for a new operation", ErrMismatch, e.Part)
}

// Is makes the error match [ErrMismatch].
func (e *MismatchError) Is(target error) bool { return target == ErrMismatch }

// FailedError means that the work ran and failed for good. The first caller and
// every retry get the same one, so it holds text and not the original error.
type FailedError struct {
	Message  string
	Response Response
}

func (e *FailedError) Error() string { return "onceward: the work failed: " + e.Message }

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

func unavailable(cause error) error { return fmt.Errorf("%w: %w", ErrUnavailable, cause) }
