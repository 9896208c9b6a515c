package cli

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
	errMonths   = errors.New("a capital M could mean months or minutes; write minutes as in 3m, and months in days, as in 90d")
)

// parseDuration reads a length of time as people type it: in any letter case, with
// spaces, and with d for days. It takes nothing negative.
func parseDuration(typed string) (time.Duration, error) {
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
		return 0, errMonths
	}
	return d, nil
}
