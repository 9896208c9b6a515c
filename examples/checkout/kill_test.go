//go:build unix

package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
)

// The test binary stands in for the program.
const asProgram = "CHECKOUT_TEST_RUN_MAIN"

// kills lists every boundary and the inside of each step, with what a kill there leaves.
var kills = []struct {
	point string
	left  effects
	state onceward.State
}{
	{"entering-reserve", effects{}, onceward.StateRetryable},
	{"before-reserve", effects{}, onceward.StateRetryable},
	{"after-reserve", effects{}, onceward.StateRetryable}, // its write is made, and not committed
	{"leaving-reserve", effects{1, 0, 0}, onceward.StateRetryable},
	{"entering-charge", effects{1, 0, 0}, onceward.StateRetryable},
	{"before-charge", effects{1, 0, 0}, onceward.StateUnknown},
	{"after-charge", effects{1, 1, 0}, onceward.StateUnknown},
	{"leaving-charge", effects{1, 1, 0}, onceward.StateRetryable},
	{"entering-receipt", effects{1, 1, 0}, onceward.StateRetryable},
	{"before-receipt", effects{1, 1, 0}, onceward.StateRetryable},
	{"after-receipt", effects{1, 1, 1}, onceward.StateRetryable},
	{"leaving-receipt", effects{1, 1, 1}, onceward.StateRetryable},
	{"before-answer", effects{1, 1, 1}, onceward.StateCompleted},
}

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) == "" {
		m.Run()
		return
	}
	for _, k := range kills {
		crashPoints = append(crashPoints, k.point)
	}
	open = func(path string, opts onceward.Options) (*onceward.Store, error) {
		opts.Observer = boundaries{}
		return onceward.OpenDriver(func(config driver.Config) (driver.Driver, error) {
			file, err := filestore.Open(path, config, filestore.Options{})
			return transactions{file}, err
		}, opts)
	}
	main()
}

// boundaries has a crash point on each side of every step.
type boundaries struct{}

func (boundaries) Trace(context.Context) string { return "" }

func (boundaries) Observe(_ context.Context, e onceward.Event) {
	if e.Type == onceward.EventSettled {
		crashPoint("before-answer")
	}
}

func (boundaries) Start(ctx context.Context, span onceward.Span) (context.Context, func(onceward.State, error)) {
	if span.Type != onceward.SpanStep {
		return ctx, func(onceward.State, error) {}
	}
	crashPoint("entering-" + span.Step)
	return ctx, func(onceward.State, error) { crashPoint("leaving-" + span.Step) }
}

// transactions has crash points inside the transaction that reserves stock.
type transactions struct{ *filestore.Store }

func (d transactions) Update(ctx context.Context, id driver.ID, settles bool, fn func(*filestore.Tx) error) error {
	return d.Store.Update(ctx, id, settles, func(tx *filestore.Tx) error {
		crashPoint("before-reserve")
		defer crashPoint("after-reserve")
		return fn(tx)
	})
}

const (
	killed    = "signal: killed"
	succeeded = "exit status 0"
)

// A program is run again and again on one directory.
type program struct {
	t   *testing.T
	dir string
}

func (p program) run(ending string, args ...string) string {
	self, err := os.Executable()
	require.NoError(p.t, err)
	ctx, cancel := context.WithTimeout(p.t.Context(), time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, self, append([]string{"-dir", p.dir, "-quiet", "100ms"}, args...)...)
	cmd.Env = append(os.Environ(), asProgram+"=1", "GORACE="+os.Getenv("GORACE")+" atexit_sleep_ms=0 halt_on_error=1")
	output, _ := cmd.CombinedOutput()
	require.NoError(p.t, ctx.Err(), "the order was never finished: %s", output)
	require.Equal(p.t, ending, cmd.ProcessState.String(), string(output))
	return string(output)
}

// leaves checks the files without changing them.
func (p program) leaves(want effects, state onceward.State) {
	p.t.Helper()
	store, err := onceward.Open(filepath.Join(p.dir, "shop.db"), onceward.Options{ReadOnly: true, LockWait: time.Minute})
	require.NoError(p.t, err)
	defer store.Close()
	rec, err := store.Get(p.t.Context(), "shop", "order-7")
	require.NoError(p.t, err)
	require.Equal(p.t, state, rec.State)
	require.Equal(p.t, want, effectsOf(p.t, store, provider{p.dir}))
}

// retries checks that the client is told of the charge that the provider has.
func (p program) retries() {
	p.t.Helper()
	output := p.run(succeeded, "order-7")
	charges, err := provider{p.dir}.read("charges")
	require.NoError(p.t, err)
	assert.Contains(p.t, output, `"order-7" is paid by `+strings.Fields(charges)[1]+"\n")
	p.leaves(effects{1, 1, 1}, onceward.StateCompleted)
}

// A resumer starts after a second or two, so the cases all wait at once.
func TestAKilledOrderEndsWithEachEffectOnce(t *testing.T) {
	t.Parallel()
	var cases sync.WaitGroup
	defer cases.Wait()
	start := func(name string, test func(program)) {
		cases.Go(func() { t.Run(name, func(t *testing.T) { test(program{t, t.TempDir()}) }) })
	}
	for _, k := range kills {
		for _, clientRetries := range []bool{true, false} {
			start(fmt.Sprint(k.point, "/retry=", clientRetries), func(p program) {
				p.run(killed, "-crash", k.point, "order-7")
				p.leaves(k.left, k.state)
				if !clientRetries {
					p.run(succeeded)
					p.leaves(effects{1, 1, 1}, onceward.StateCompleted)
				}
				p.retries()
			})
		}
	}
	start("the resumer too", func(p program) {
		p.run(killed, "-crash", "leaving-reserve", "order-7")
		p.run(killed, "-crash", "after-charge")
		p.leaves(effects{1, 1, 0}, onceward.StateUnknown)
		p.retries()
	})
}

func TestAFlagAfterAnOrderIsRefused(t *testing.T) {
	p := program{t, t.TempDir()}
	assert.Contains(t, p.run("exit status 2", "order-7", "-crash", "after-charge"), "usage:")
	assert.NoFileExists(t, filepath.Join(p.dir, "charges"))
}
