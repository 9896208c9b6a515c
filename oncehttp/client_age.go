package oncehttp

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/adapter"
)

type firstSentKey struct{}

// WithFirstSent returns a context for a request that brings its own key, which was first
// sent at the given time, or is about to be: a saved [Operation.FirstSent], or the time at
// which the caller made the key. The transport then tells the server the request's age, and
// counts [Operation.Expires] from that time. Past that it sends nothing, and its error
// matches [onceward.ErrTooOld].
//
// Without this, the age of such a key is unknown, and retries state only a lower bound.
func WithFirstSent(ctx context.Context, firstSent time.Time) context.Context {
	return context.WithValue(ctx, firstSentKey{}, firstSent)
}

// readFirstSent takes what the caller says about the age of its own key. Of two accounts, it
// believes the older.
func (s *sending) readFirstSent() error {
	firstSent, _ := s.req.Context().Value(firstSentKey{}).(time.Time)
	// A time in the future shows that the clock has been set back, by nobody knows how much.
	known := !firstSent.IsZero() && !firstSent.After(s.sentBy)
	age, err := ageIn(s.req.Header)
	if err != nil {
		return invalid("the request's %s header is not valid: %v", AgeHeader, err)
	}
	if age != nil {
		s.sentBy = s.sentBy.Add(-age.elapsed)
	}
	if known && firstSent.Before(s.sentBy) {
		s.sentBy = firstSent
	}
	if known || age != nil && !age.lowerBound {
		s.op.FirstSent = s.sentBy
	}
	return nil
}

// placeFirstSent gives the request its date, if the profile needs one. A date that the caller
// has set for a key of its own stays as it is.
func (s *sending) placeFirstSent(generated bool) error {
	name, h := s.Profile.FirstSentHeader, s.req.Header
	switch {
	case name == "", len(h[name]) > 0 && !generated:
	case s.op.FirstSent.IsZero():
		return invalid("the request has a key of its own, and the profile needs to know when that was first sent: use WithFirstSent, or set %s", name)
	default:
		h.Set(name, s.op.FirstSent.UTC().Format(http.TimeFormat))
	}
	return nil
}

var errKeyTooOld = fmt.Errorf("%w; it was not sent again, so look its effect up", onceward.ErrTooOld)

// setAge tells the server what is known of the operation's age, before an attempt.
func (s *sending) setAge(h http.Header) {
	unknown, first := s.op.FirstSent.IsZero(), s.op.Attempts == 0 && s.req.Response == nil
	if s.op.Key == "" || unknown && first {
		return
	}
	age := adapter.AgeSince(s.sentBy)
	if unknown {
		age = ">=" + age
	}
	h.Set(AgeHeader, age)
}
