package torture

import (
	"math"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/rig"
)

// minExpired is 1 where rows expire by range, as in a busy store, and loggedExpiry where they
// are all swept one by one. Only a child process changes it.
var minExpired = 1

const loggedExpiry = math.MaxInt

// tuning is for a file with the tests' limits. source may be nil.
func tuning(source clock.Source) filestore.Options {
	return filestore.Options{Clock: source, Limits: limits, BundleBytes: 256, MinExpired: minExpired}
}

// openFile is onceward.Open with the tests' limits. source and wrap may be nil.
func openFile(path string, opts onceward.Options, source clock.Source, wrap func(*filestore.Store) driver.Driver) (*onceward.Store, error) {
	return onceward.OpenDriver(func(config driver.Config) (driver.Driver, error) {
		file, err := filestore.Open(path, config, tuning(source))
		if err != nil {
			return nil, err
		}
		if wrap != nil {
			return wrap(file), nil
		}
		return file, nil
	}, opts)
}

// openManual opens a store whose background work runs only in the file's Tick.
func openManual(path string, opts onceward.Options, source clock.Source) (*onceward.Store, *rig.File, error) {
	return rig.Open(path, opts, tuning(source), nil)
}

func open(t testing.TB, path string, opts onceward.Options) *onceward.Store {
	s, err := openFile(path, opts, nil, nil)
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() }) // some tests leave it failed
	return s
}

func tempPath(t testing.TB) string { return filepath.Join(scratch(t), storeName) }

// diskPath is for a check that needs flushes to take time, so that writes queue behind them.
func diskPath(t testing.TB) string { return filepath.Join(t.TempDir(), storeName) }

func request(key string) onceward.Request {
	return onceward.Request{Scope: "acme", Key: key, Fingerprint: onceward.NoFingerprint}
}

// clocks are a machine's two clocks, moved by hand.
type clocks struct {
	mu        sync.Mutex
	monotonic time.Duration
	wall      time.Time
}

func newClocks() *clocks { return &clocks{wall: time.Date(2040, time.March, 1, 0, 0, 0, 0, time.UTC)} }

func (c *clocks) read() (time.Duration, time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.monotonic, c.wall
}

func (c *clocks) advance(d time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.monotonic, c.wall = c.monotonic+d, c.wall.Add(d)
}

// set steps the wall clock alone.
func (c *clocks) set(wall time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.wall = wall
}

// reboot starts the monotonic clock again.
func (c *clocks) reboot() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.monotonic = 0
}
