package onceward

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/onceward/onceward/internal/storage"
	"github.com/onceward/onceward/internal/value"
)

// Verdict says what became of an unknown record. The zero Verdict says that it is
// still unknown.
type Verdict struct {
	// State is StateCompleted (it happened), StateFailed (it failed for good) or
	// StateRetryable (it did not happen, and may run again).
	State State
	// Response is what retries get, if it completed or failed. For work under [Do],
	// its Body is the value as JSON: see [Completed].
	Response Response
	// Reason stays on the record. For a failure, it is the message that retries get.
	Reason string
	// Certain says that no call which is still on its way can prove a reconciler's "it did
	// not happen" wrong, as when it has barred the operation ID at the provider. The verdict
	// then applies at once, without the quiet period.
	Certain bool
}

// Completed returns the verdict that work under [Do] happened, with v as its value.
func Completed[T any](v T) (Verdict, error) {
	body, _, err := roundTrip(v)
	if err != nil {
		return Verdict{}, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	return Verdict{State: StateCompleted, Response: Response{Body: body}}, nil
}

func (v *Verdict) decides() bool {
	return v.State == StateCompleted || v.State == StateFailed || v.State == StateRetryable
}

// Resolution is an operator's verdict on one record.
type Resolution struct {
	Scope, Key string
	// Revision, if not zero, is the only revision that the verdict may apply to.
	Revision uint64
	// Verdict must have a State and a Reason.
	Verdict Verdict
	// By says who gives it. The default is "operator".
	By string
	// DryRun makes every check, and returns the record as it would be, without writing it.
	DryRun bool
}

// Resolve applies a verdict to an unknown record at once, with no quiet period,
// and returns the record. It fails with [ErrNotFound], with [ErrInProgress] if
// the work is running, and with [ErrChanged] if the record is in any other state
// or at another revision. Concurrent calls share their flushes.
func (s *Store) Resolve(ctx context.Context, r Resolution) (*Record, error) {
	id := storage.ID{Scope: r.Scope, Key: r.Key}
	if err := cmp.Or(checkID(id), checkSize("By", r.By, maxNameBytes), s.checkVerdict(&r.Verdict)); err != nil {
		return nil, err
	}
	by := cmp.Or(r.By, "operator")
	for range maxConflicts {
		rec, err := s.load(ctx, id)
		if err != nil {
			return nil, err
		}
		switch rec = rec.at(s.backend.Now()); {
		case rec.absent():
			return nil, ErrNotFound
		case rec.state == StateRunning:
			return nil, ErrInProgress
		case rec.state != StateUnknown:
			return nil, fmt.Errorf("%w: it is %v, and only an unknown record takes a verdict", ErrChanged, rec.state)
		case r.Revision != 0 && r.Revision != rec.revision:
			return nil, fmt.Errorf("%w: it is at revision %d, not %d; look at it again", ErrChanged, rec.revision, r.Revision)
		}
		if err := rec.checkBody(&r.Verdict); err != nil {
			return nil, err
		}
		if r.DryRun {
			rec = rec.resolve(r.Verdict, false, by, s.backend.Now())
		} else {
			rec, err = s.applyVerdict(ctx, rec, r.Verdict, by)
		}
		if err == nil {
			return rec.export(s.backend.Now(), s.backend.Epoch()), nil
		} else if !errors.Is(err, storage.ErrConflict) {
			return nil, err
		}
	}
	return nil, errContended
}

// checkBody refuses a body that retries under [Do] could not decode. A verdict may have
// no body, and they then get [ErrResponseGone].
func (r *record) checkBody(v *Verdict) error {
	if v.State != StateCompleted || len(v.Response.Body) == 0 {
		return nil
	}
	if err := value.Conforms(r.shape, v.Response.Body); err != nil {
		return invalid("the work ran under Do, whose retries could not decode this body: %v; give its value as JSON, or no body", err)
	}
	return nil
}

func (s *Store) checkVerdict(v *Verdict) error {
	switch {
	case !v.decides():
		return invalid("a verdict is completed, failed or retryable, not %v", v.State)
	case strings.TrimSpace(v.Reason) == "":
		return invalid("the verdict has no reason; say how you know")
	case v.State == StateRetryable && !v.Response.empty():
		return invalid("a retryable record has no response; leave it out")
	case !v.Response.fits(s.opts.MaxResponseBytes):
		return invalid("the response is over the limit of %d bytes; shorten it", s.opts.MaxResponseBytes)
	}
	return checkSize("the reason", v.Reason, maxTextBytes)
}

// applyVerdict resolves an unknown record, if it is still at the revision read.
func (s *Store) applyVerdict(ctx context.Context, rec record, v Verdict, by string) (record, error) {
	next := rec.resolve(v, !v.Response.fits(s.opts.MaxResponseBytes), by, s.backend.Now())
	if err := s.write(ctx, &next); err != nil {
		return rec, err
	}
	s.meter.verdicts[next.state].Add(1)
	s.opts.Logger.Info("onceward: resolved", next.attrs("state", next.state.String(), "by", by, "reason", v.Reason)...)
	return next, nil
}
