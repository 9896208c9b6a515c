//go:build linux && cgo

package main

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestEachContenderKeepsWhatItRan(t *testing.T) {
	for _, c := range contenders {
		op := newOperation(3)
		require.NoError(t, withEngine(t.Context(), c, t.TempDir(), op, func(e engine) error {
			first, err := e.run(t.Context(), "order-7")
			require.NoError(t, err, c.name)
			require.NotZero(t, first, c.name)
			again, err := e.run(t.Context(), "order-7")
			require.Equal(t, first, again, c.name)
			return err
		}), c.name)
		require.EqualValues(t, 3, op.effects.Load(), c.name)
	}
}

func TestAShortPassReportsEveryContenderAndLeavesNoFiles(t *testing.T) {
	var out strings.Builder
	dir := t.TempDir()
	rate, err := measureRate(t.Context(), contenders[0], dir, manyCallers, time.Millisecond)
	require.NoError(t, err)
	require.Positive(t, rate)
	require.NoError(t, reportRates(t.Context(), &out, dir, []int{2}, time.Millisecond))
	for _, c := range contenders {
		require.Regexp(t, `\| `+c.name+` \| 2 \| [0-9]+ \|.* [0-9.]+× \|`, out.String())
	}
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Empty(t, left)
}

// The test counts the writes of the whole process, so it runs beside no other.
func TestAStepCostsNoMoreInALongOperation(t *testing.T) {
	short, err := measureWrites(t.Context(), t.TempDir(), 100, 1)
	require.NoError(t, err)
	long, err := measureWrites(t.Context(), t.TempDir(), 1000, 1)
	require.NoError(t, err)
	require.Positive(t, long.given)
	require.Less(t, long.given, 2*short.given, "a square would give ten times as much")
}
