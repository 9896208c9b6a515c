package oncehttp

// This file reads how old a request says it is. The store decides whether that is too old.
// An age is never inferred from a key: a time-ordered ID may be sent for the first time
// long after it was made.

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/adapter"
)

// AgeHeader is the request header that says how long ago the first attempt under a key was
// sent, in seconds, with or without a decimal fraction. A sender that knows only a lower
// bound puts ">=" before it. Every profile honours it. A request that has no record and is
// older than the retention gets [CodeTooOld], and does not run.
const AgeHeader = "Onceward-Age"

// maxClockLead is how far the date in Profile.FirstSentHeader may be in the future.
const maxClockLead = 5 * time.Minute

// firstSentLayouts are the IMF-fixdate, also with the one-digit day of Java's
// RFC_1123_DATE_TIME and the "UTC" of Go's time.RFC1123. Other zones' names are ambiguous.
var firstSentLayouts = []string{"Mon, 2 Jan 2006 15:04:05 GMT", "Mon, 2 Jan 2006 15:04:05 UTC"}

// A claimedAge is what a request says about its first attempt. Either field may be zero.
type claimedAge struct {
	// since is when that was by this process's monotonic clock, from AgeHeader.
	since time.Time
	// date is when it was by the client's wall clock.
	date time.Time
	// lead is how far that date is in the future.
	lead time.Duration
}

// setAge comes just before req is reserved, so that the time taken by an upload counts.
func (c *call) setAge(req *onceward.Request) {
	req.FirstSent = c.age.date
	if c.age.since.IsZero() {
		return
	}
	req.Age = max(time.Since(c.age.since), 1) // zero would mean that it is not known
	if c.age.lead > 0 {
		// The store now ignores the date. A retry may bring only that, and look young for longer.
		retention := max(cmp.Or(req.TTL, c.store.Options().TTL), req.ReferenceTTL)
		req.ReferenceTTL = retention + min(c.age.lead, c.Profile.MaxTTL, onceward.Forever-retention)
	}
}

// readAge sets in.age, for a request that arrived at the given time and has a key.
func (in *incoming) readAge(arrived time.Time) *problem {
	p, h := &in.Profile, in.original.Header
	age, err := ageIn(h)
	if err != nil {
		return ageInvalid(AgeHeader, err)
	}
	if age != nil {
		in.age.since = arrived.Add(-age.elapsed)
	}

	field, hasDate := singleField(h, p.FirstSentHeader)
	if !hasDate {
		if p.FirstSentHeader != "" && in.key != "" && !in.inUsualHeader {
			return ageInvalid(p.FirstSentHeader, errors.New("it must be sent with the key"))
		}
		return nil
	}
	date, err := parseFirstSent(field)
	if err != nil {
		return ageInvalid(p.FirstSentHeader, err)
	}
	clock := in.store.Driver()
	now := clock.Epoch().Add(time.Duration(clock.Now()))
	in.age.date, in.age.lead = date, date.Sub(now)
	if age != nil && !age.lowerBound {
		return nil
	}
	if age != nil && -in.age.lead > age.elapsed {
		in.age.since = time.Time{} // the date says more
	}
	if in.age.lead > maxClockLead {
		// After a restore, such a request would look as if it were sent since.
		refused := ageInvalid(p.FirstSentHeader, fmt.Errorf("it is over %v ahead of the server's time, %s; correct the client's clock",
			maxClockLead, now.UTC().Format(http.TimeFormat)))
		refused.status = http.StatusPreconditionFailed
		return refused
	}
	return nil
}

// singleField returns the value of a header that should appear once, without any repeats of it.
func singleField(h http.Header, name string) (field string, present bool) {
	values := h[name]
	return strings.Trim(adapter.WithoutRepeats(strings.Join(values, ",")), " \t"), len(values) > 0
}

// A statedAge is a value of AgeHeader.
type statedAge struct {
	elapsed    time.Duration
	lowerBound bool
}

// ageIn returns nil if h has no AgeHeader.
func ageIn(h http.Header) (*statedAge, error) {
	field, present := singleField(h, AgeHeader)
	if !present {
		return nil, nil
	}
	number, lowerBound := strings.CutPrefix(field, ">=")
	elapsed, err := adapter.ParseAge(number)
	if err != nil {
		return nil, err
	}
	return &statedAge{elapsed, lowerBound}, nil
}

func parseFirstSent(field string) (time.Time, error) {
	for _, layout := range firstSentLayouts {
		date, err := time.Parse(layout, field)
		if err != nil {
			continue
		}
		// An unset date prints as the year 1, which the store would take for no date at all.
		if earliest := time.Unix(1, 0); date.Before(earliest) {
			return earliest, nil
		}
		return date, nil
	}
	return time.Time{}, errors.New("it must be one date such as Tue, 06 Oct 2026 08:49:37 GMT")
}

func ageInvalid(header string, err error) *problem {
	return &problem{code: CodeAgeInvalid, detail: fmt.Sprintf("The %s header is not valid: %v.", header, err)}
}

// demandsRepeatability reports whether r says that it must not run unless a retry of it is safe.
func (p *Profile) demandsRepeatability(r *http.Request) bool {
	return len(r.Header[p.FirstSentHeader]) > 0 && !safeMethod(requestMethod(r))
}

// safeMethod reports whether a request with this method has no effect. To a client, "" is GET.
func safeMethod(method string) bool {
	return method == "" || method == http.MethodGet || method == http.MethodHead || method == http.MethodOptions
}
