package human

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var (
	daysAndRest = regexp.MustCompile(`^(\d{1,5})d(.*)$`)
	splitNumber = regexp.MustCompile(`[\d.]\s+[\d.]`)

	errDuration = errors.New("give a length of time with its unit, such as 30s, 90m or 7d")
	// ErrMonths is the error of a length of time such as 3M.
	ErrMonths = errors.New("a capital M could mean months or minutes; write minutes as in 3m, and months in days, as in 90d")
)

// ParseDuration reads a length of time as people type it: in any letter case, with
// spaces, and with d for days. It takes nothing negative.
func ParseDuration(typed string) (time.Duration, error) {
	if splitNumber.MatchString(typed) {
		return 0, errDuration // "1 30m" is not 130m
	}
	text := strings.ToLower(strings.Join(strings.Fields(typed), ""))
	// Beside hours or seconds, M can only be minutes.
	maybeMonths := strings.Contains(typed, "M") && !strings.ContainsAny(text, "hs")
	if m := daysAndRest.FindStringSubmatch(text); m != nil {
		days, _ := strconv.Atoi(m[1]) // five digits at most
		text = fmt.Sprintf("%dh%s", 24*days, m[2])
	}
	d, err := time.ParseDuration(text)
	switch {
	case err != nil || d < 0:
		return 0, errDuration
	case maybeMonths:
		return 0, ErrMonths
	}
	return d, nil
}

var (
	ago         = regexp.MustCompile(`(?i)ago\s*$`)
	timeLayouts = []string{
		"2006-1-2T15:04:05Z07:00", "2006-1-2T15:04:05Z0700", "2006-1-2T15:04:05Z07", "2006-1-2T15:04Z07:00",
		"2006-1-2T15:04:05", "2006-1-2T15:04", "2006-1-2",
	}
	errTime = errors.New("give a duration back from now (90m, 7d), a date (2026-03-31) or an RFC 3339 time (2026-03-31T14:00:00Z)")
)

// ParseTime reads a moment as people type it. Without a zone it is in now's. The year
// comes first, since 01/02/2026 is two different days.
func ParseTime(s string, now time.Time) (time.Time, error) {
	if strings.EqualFold(strings.TrimSpace(s), "now") {
		return now, nil
	}
	switch back, err := ParseDuration(ago.ReplaceAllString(s, "")); {
	case err == nil:
		return now.Add(-back), nil
	case errors.Is(err, ErrMonths):
		return time.Time{}, err
	}
	fields := strings.Fields(s)
	if len(fields) > 1 {
		fields[0] += "T"
	}
	s = strings.NewReplacer("/", "-", "UTC", "Z").Replace(strings.ToUpper(strings.Join(fields, "")))
	for _, layout := range timeLayouts {
		// The zero time would stand for no bound.
		if t, err := time.ParseInLocation(layout, s, now.Location()); err == nil && t.Year() > 1 {
			return t, nil
		}
	}
	return time.Time{}, errTime
}
