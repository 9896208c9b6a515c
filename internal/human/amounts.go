package human

import (
	"fmt"
	"strings"
	"time"
)

// Counted returns "1 record" or "2 records".
func Counted[N int | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// Moment shows a time to people, in a form that ParseTime takes.
func Moment(t time.Time) string { return t.Local().Format(time.RFC3339) }

// Span shows a duration to people, to its two largest units.
func Span(d time.Duration) string {
	switch {
	case d >= 2*day:
		d = d.Round(time.Hour)
		return strings.TrimSuffix(fmt.Sprintf("%dd %dh", d/day, d%day/time.Hour), " 0h")
	case d >= time.Hour:
		d = d.Round(time.Minute)
		return strings.TrimSuffix(fmt.Sprintf("%dh %dm", d/time.Hour, d%time.Hour/time.Minute), " 0m")
	case d >= time.Minute:
		d = d.Round(time.Second)
		return strings.TrimSuffix(fmt.Sprintf("%dm %ds", d/time.Minute, d%time.Minute/time.Second), " 0s")
	case d >= time.Second:
		return d.Round(time.Second).String()
	}
	return d.Round(10 * time.Microsecond).String()
}

const day = 24 * time.Hour

// Size shows a number of bytes to people.
func Size(bytes int64) string {
	n, units := float64(bytes)/1024, "KMGTPE"
	for ; n >= 1024; n /= 1024 {
		units = units[1:]
	}
	return fmt.Sprintf("%.1f %ciB", n, units[0])
}
