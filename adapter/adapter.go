// Package adapter has the rules for keys, ages and headers that Onceward's adapters share, so that
// one for another protocol can treat them alike.
package adapter

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/onceward/onceward/internal/redact"
)

// IsCredentialHeader reports whether a header or trailer of this name carries a credential,
// which an adapter neither stores nor replays. Letter case and punctuation do not count.
func IsCredentialHeader(name string) bool { return redact.CredentialHeader(name) }

// placeholder matches what a client sends when the value that it meant was not there.
var placeholder = regexp.MustCompile(strings.Join([]string{
	// How languages print a missing value.
	`^(?i:[(<\['"]?(undefined|null|nil|none|nan|no value)[)>\]'"]?|0{8}(-?0{4}){3}-?0{12})$`,
	// The same after a fixed prefix, as in "order-undefined".
	`^[A-Za-z_:./-]*[_:./-](undefined|null|NaN|None|<nil>)$`,
	// An object or a function that was printed in place of its value.
	`\[object [A-Z]\w*\]|^<function .*>$|^function ?\w*\(.*\}$`,
	// A template or a shell variable that was not expanded.
	`\{\{ *[$.A-Za-z_][^{}]*\}\}|[$#]\{[A-Za-z_][\w.():-]*\}|\$\([a-z][\w /.-]*\)`,
	`^(\$[A-Za-z_]+|%[A-Za-z_]+%|%[sdv]|\{[A-Za-z_]*\}|<[A-Za-z_ -]+>)$`,
}, "|"))

// IsPlaceholderKey reports whether key is one that unrelated requests would share, such as
// "undefined", the nil UUID or "${id}". An adapter refuses it.
func IsPlaceholderKey(key string) bool {
	// The expression is slow beside the rest of a replay, and most keys are UUIDs.
	if strings.Trim(key, "0123456789abcdefABCDEF-") == "" && strings.Trim(key, "0-") != "" {
		return false
	}
	return placeholder.MatchString(key)
}

// maxRepeatedBytes bounds the search for repeats. It leaves room for the longest key with
// every character escaped.
const maxRepeatedBytes = 2048

// WithoutRepeats turns "b, b" into "b". That is how a header arrives when a client
// has added it twice and the two lines were joined.
func WithoutRepeats(field string) string {
	if !strings.Contains(field, ",") || len(field) > maxRepeatedBytes {
		return field
	}
	items := strings.Split(field, ",")
	same := func(a, b string) bool { return strings.Trim(a, " \t") == strings.Trim(b, " \t") }
	// The value may have commas of its own, so it may span several items.
	for span := 1; span <= len(items)/2; span++ {
		if len(items)%span == 0 && slices.EqualFunc(items[span:], items[:len(items)-span], same) {
			return strings.Trim(strings.Join(items[:span], ","), " \t")
		}
	}
	return field
}

// maxAgeSeconds keeps arithmetic on an age from overflowing. It is 68 years.
const maxAgeSeconds = math.MaxInt32

var decimalSeconds = regexp.MustCompile(`^[0-9]+(\.[0-9]+)?$`)

// ParseAge reads how long ago a request was first sent: seconds, with or without a decimal
// fraction. The result is positive, as a request's Age must be to count.
func ParseAge(field string) (time.Duration, error) {
	field = strings.Trim(WithoutRepeats(field), " \t")
	if !decimalSeconds.MatchString(field) {
		return 0, errors.New("it must be one number of seconds, such as 12.5")
	}
	seconds, _ := strconv.ParseFloat(field, 64) // the only error left is overflow, which gives infinity
	return max(time.Duration(min(seconds, maxAgeSeconds)*float64(time.Second)), 1), nil
}

// AgeSince returns the text for [ParseAge] of a request that was first sent at t. It measures by
// the monotonic clock, unless the wall clock has counted more: the monotonic one stops while a
// machine sleeps. It rounds up to a millisecond, so a request never claims to be younger than it is.
func AgeSince(t time.Time) string {
	age := min(max(time.Since(t), time.Since(t.Round(0)), 0), maxAgeSeconds*time.Second)
	millis := (age + time.Millisecond - 1).Milliseconds()
	return fmt.Sprintf("%d.%03d", millis/1000, millis%1000)
}
