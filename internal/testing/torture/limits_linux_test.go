package torture

import (
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/filestore/wal"
)

// memoryCap is what the checks of all the limits may take together.
const memoryCap = 384 << 20

// racing is true under the race detector, whose memory is no measure of the product's.
func racing() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// capMemory makes the kernel refuse the process more than memoryCap of new heap and stacks.
func capMemory(t *testing.T) {
	debug.SetGCPercent(100) // the default, whatever GOGC says
	status, err := os.ReadFile("/proc/self/status")
	require.NoError(t, err)
	_, line, _ := strings.Cut(string(status), "VmData:")
	var kib uint64
	_, err = fmt.Sscan(line, &kib)
	require.NoError(t, err)
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_DATA, &syscall.Rlimit{Cur: kib<<10 + memoryCap, Max: kib<<10 + memoryCap}))
}

func TestPastEachLimitComesAQuickRefusal(t *testing.T) {
	inBothModes(t, func(t *testing.T, m mode) {
		if apart(t) == "" {
			m.count("limits probed", len(sizeLimits)+len(otherLimits))
			return
		}
		useLimits(t, wal.DefaultLimits())
		if !racing() {
			capMemory(t)
		}
		for _, l := range sizeLimits {
			t.Run(l.row, func(t *testing.T) {
				require.Contains(t, documented(t, l.row), l.figure)
				s := open(t, tempPath(t), m.options())
				require.True(t, l.probe(t, s, l.most)(), "refused at the limit")
				// Quick means that the work stops at the limit, however far the input goes on.
				var spent []uint64
				for _, n := range []int{l.most + 1, 4 * l.most} {
					taken := l.probe(t, s, n)
					require.NoError(t, check(s)) // leaves no checkpoint to be counted
					spent = append(spent, allocated(func() { require.False(t, taken(), "taken at %d", n) }))
				}
				if !racing() {
					require.LessOrEqual(t, spent[1], 2*spent[0]+l.scans*4*uint64(l.most)+512<<10, "bytes allocated")
				}
			})
		}
		for _, l := range otherLimits {
			t.Run(l.row, func(t *testing.T) {
				require.Contains(t, documented(t, l.row), l.figure)
				l.check(t, m.options())
			})
		}
	})
}

// documented returns what docs/limits.md gives as the limit in a row.
func documented(t *testing.T, row string) string {
	page, err := os.ReadFile("../../../docs/limits.md")
	require.NoError(t, err)
	_, rest, found := strings.Cut(string(page), "\n| "+row+" |")
	require.True(t, found, "docs/limits.md has no such row")
	limit, _, _ := strings.Cut(rest, "|")
	return limit
}
