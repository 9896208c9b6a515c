package torture

import (
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/bridge"
)

func open(t testing.TB, path string, opts onceward.Options) *onceward.Store {
	s, err := onceward.Open(path, opts)
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() }) // some tests leave it failed
	return s
}

func tempPath(t testing.TB) string { return filepath.Join(t.TempDir(), storeName) }

func request(key string) onceward.Request {
	return onceward.Request{Scope: "acme", Key: key, Fingerprint: onceward.NoFingerprint}
}

var rig = bridge.Lookup[bridge.Rig[onceward.Store, onceward.Options]]()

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
