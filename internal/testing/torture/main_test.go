package torture

import (
	"errors"
	"flag"
	"fmt"
	"hash/fnv"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"testing"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/filestore/wal"
)

var (
	seed uint64 = 1
	long        = os.Getenv("ONCEWARD_LONG") == "1"
	// kills and powerCuts are the least that the long run makes, in both modes together.
	kills, powerCuts = 1000, 5000
)

// limits are small, so that a short run has many checkpoints of several steps, and goes round the log.
var limits = wal.Limits{Memory: 12 << 10, Logged: 48 << 10, StepBytes: 4 << 10, StepKeys: 4, BusyAt: 0.1, PendingGenerations: 4}

// useLimits is for a test that has the process to itself.
func useLimits(t testing.TB, other wal.Limits) {
	was := limits
	limits = other
	t.Cleanup(func() { limits = was })
}

func TestMain(m *testing.M) {
	if p := os.Getenv(planVariable); p != "" {
		os.Exit(serve(p))
	}
	if err := configure(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(2)
	}
	code := m.Run()
	if code != 0 {
		fmt.Printf("to repeat the random choices: ONCEWARD_SEED=%d\n", seed)
	}
	for _, what := range slices.Sorted(maps.Keys(tally.counts)) {
		fmt.Printf("count: %9d %s\n", tally.counts[what], what)
	}
	os.Exit(code)
}

func configure() (err error) {
	if text := os.Getenv("ONCEWARD_SEED"); text != "" {
		if seed, err = strconv.ParseUint(text, 10, 64); err != nil || seed == 0 {
			return fmt.Errorf("ONCEWARD_SEED is %q; give a whole number above zero", text)
		}
	}
	for name, count := range map[string]*int{"ONCEWARD_KILLS": &kills, "ONCEWARD_POWER_CUTS": &powerCuts} {
		if text := os.Getenv(name); text != "" {
			if *count, err = strconv.Atoi(text); err != nil || *count < 1 || !long {
				return fmt.Errorf("%s is %q; give a whole number above zero, and set ONCEWARD_LONG=1", name, text)
			}
		}
	}
	// These come before the command line, which can overrule them.
	return errors.Join(
		// Most checks wait for the disk or for a child, and leave their processor idle.
		flag.Set("test.parallel", fmt.Sprint(max(runtime.GOMAXPROCS(0), 6))),
		flag.Set("rapid.seed", fmt.Sprint(seed)),
		flag.Set("rapid.checks", fmt.Sprint(scale(15, 400))),
		flag.Set("rapid.nofailfile", "true"),
	)
}

// ifShort picks a count for the run with -short, unless that is also the long one.
func ifShort(short, otherwise int) int {
	if testing.Short() && !long {
		return short
	}
	return otherwise
}

// scale picks a count for the quick run or the long one.
func scale(quick, atLength int) int {
	if long {
		return atLength
	}
	return quick
}

// random returns a source that depends on the seed and the test's name alone.
func random(t *testing.T) *rand.Rand { return rand.New(rand.NewPCG(seed, hash(t.Name()))) }

func hash(s string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(s))
	return h.Sum64()
}

func pick[T any](rng *rand.Rand, from ...T) T { return from[rng.IntN(len(from))] }

// mode is one of the two ways in which a store writes.
type mode string

const (
	plain     mode = "file"
	journaled mode = "journal"
)

var modes = []mode{plain, journaled}

func (m mode) options() onceward.Options {
	return onceward.Options{SingleFile: m != journaled, Logger: slog.New(slog.DiscardHandler)}
}

// inBothModes runs a check in each mode, beside the other checks.
func inBothModes(t *testing.T, check func(*testing.T, mode)) {
	t.Parallel()
	for _, m := range modes {
		t.Run(string(m), func(t *testing.T) {
			t.Parallel()
			check(t, m)
		})
	}
}

// inShares is inBothModes for a check that makes many crashes. The long run divides its total
// among parts that run side by side, since each mostly waits for the disk.
func inShares(t *testing.T, quick, total int, check func(t *testing.T, m mode, crashes int)) {
	const sharesPerMode = 3
	shares := sharesPerMode * len(modes)
	inBothModes(t, func(t *testing.T, m mode) {
		if !long {
			check(t, m, quick)
			return
		}
		for share := range sharesPerMode {
			t.Run(fmt.Sprint(share+1), func(t *testing.T) {
				t.Parallel()
				check(t, m, (total+shares-1)/shares)
			})
		}
	})
}

// tally is what the run has passed, printed at its end.
var tally = struct {
	sync.Mutex
	counts map[string]int
}{counts: map[string]int{}}

func (m mode) count(what string, n int) {
	tally.Lock()
	defer tally.Unlock()
	tally.counts[fmt.Sprintf("%s (%s)", what, m)] += n
}
