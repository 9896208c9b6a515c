package adapter_test

import (
	"math"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/adapter"
)

func TestOnlyKeysThatRequestsWouldShareArePlaceholders(t *testing.T) {
	for _, key := range []string{"undefined", "order-null", "00000000-0000-0000-0000-000000000000", "${id}", "[object Object]"} {
		assert.True(t, adapter.IsPlaceholderKey(key), key)
	}
	for _, key := range []string{"order-7", "0", "annul", "6f1c0a52-9d3e-4b7a-8c41-2e5f7a9b0d13"} {
		assert.False(t, adapter.IsPlaceholderKey(key), key)
	}
}

func TestAnAgeIsOnePositiveNumberOfSeconds(t *testing.T) {
	for field, want := range map[string]time.Duration{
		"0": 1, " 12.5 ": 12500 * time.Millisecond, "3, 3": 3 * time.Second, strings.Repeat("9", 400): math.MaxInt32 * time.Second,
	} {
		got, err := adapter.ParseAge(field)
		require.NoError(t, err)
		assert.Equal(t, want, got, field)
	}
	for _, field := range []string{"", "-1", "1e3", "1h", "1,5", "NaN"} {
		_, err := adapter.ParseAge(field)
		assert.Error(t, err, field)
	}
}

func TestAnAgeIsRoundedUpAndNeverNegative(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		assert.Equal(t, "2.001", adapter.AgeSince(time.Now().Add(-2*time.Second-1)))
		assert.Equal(t, "0.000", adapter.AgeSince(time.Now().Add(time.Hour)))
	})
}
