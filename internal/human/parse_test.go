package human

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestTimesAreReadAsPeopleTypeThem(t *testing.T) {
	now := time.Date(2026, 3, 31, 14, 0, 0, 0, time.FixedZone("", 2*3600))
	for typed, want := range map[string]string{
		"90m": "2026-03-31T10:30:00Z", "2H": "2026-03-31T10:00:00Z", "1h 30m ago": "2026-03-31T10:30:00Z",
		"2H30M": "2026-03-31T09:30:00Z", "90m\r": "2026-03-31T10:30:00Z", "Now": "2026-03-31T12:00:00Z",
		"7d": "2026-03-24T12:00:00Z", "1d12h": "2026-03-30T00:00:00Z",
		"2026-03-05": "2026-03-04T22:00:00Z", " 2026/3/5 ": "2026-03-04T22:00:00Z", "2026-03-05 09:30": "2026-03-05T07:30:00Z",
		"2026-03-05T09:30:00Z": "2026-03-05T09:30:00Z", "2026-03-05t09:30:00.25z": "2026-03-05T09:30:00.25Z",
		"2026-03-05 09:30:00 -05:00": "2026-03-05T14:30:00Z", "2026-03-05 09:30:00 UTC": "2026-03-05T09:30:00Z",
	} {
		got, err := ParseTime(typed, now)
		if assert.NoError(t, err, typed) {
			assert.Equal(t, want, got.UTC().Format(time.RFC3339Nano), typed)
		}
	}
	for _, unclear := range []string{"", "5", "1 30m", "3mo", "1y", "-1h", "01/02/2026", "2026-02-30", "0001-01-01", "2026-03-05 09:30 CST", "9999999999h"} {
		_, err := ParseTime(unclear, now)
		assert.ErrorIs(t, err, errTime, unclear)
	}
}

func TestACapitalMIsNotTakenForMinutes(t *testing.T) {
	for _, typed := range []string{"3M", " 3 M\r", "1D3M", "3M ago"} {
		_, err := ParseTime(typed, time.Now())
		assert.ErrorIs(t, err, ErrMonths, typed)
	}
}
