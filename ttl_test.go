package onceward_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/rig"
	"github.com/onceward/onceward/oncetest"
)

// device is a machine whose wall clock can be set, and which can be switched off.
type device struct {
	t            *testing.T
	path         string
	uptime, wall atomic.Int64
	reconcilers  map[string]onceward.Reconciler
	store        *onceward.Store
	file         *rig.File
	// scanned counts the rows that the store has scanned.
	scanned atomic.Int64
}

var (
	today = time.Date(2027, time.March, 1, 0, 0, 0, 0, time.UTC)
)

func newDevice(t *testing.T, wall time.Time, reconcilers map[string]onceward.Reconciler) *device {
	d := &device{t: t, path: tempPath(t), reconcilers: reconcilers}
	d.boot(wall)
	t.Cleanup(func() { require.NoError(t, d.store.Close()) })
	return d
}

func (d *device) boot(wall time.Time) {
	if d.store != nil {
		require.NoError(d.t, d.store.Close())
	}
	d.uptime.Store(0)
	d.wall.Store(wall.UnixNano())
	opts := onceward.Options{Logger: slog.New(slog.DiscardHandler), Reconcilers: d.reconcilers}
	var err error
	clocks := func() (time.Duration, time.Time) { return time.Duration(d.uptime.Load()), time.Unix(0, d.wall.Load()) }
	d.store, d.file, err = rig.Open(d.path, opts, filestore.Options{Clock: clocks},
		func(b *rig.File) driver.Driver { return scanCounter{b, &d.scanned} })
	require.NoError(d.t, err)
}

type scanCounter struct {
	*rig.File
	rows *atomic.Int64
}

func (c scanCounter) Scan(ctx context.Context, q driver.Query) (driver.Page, error) {
	page, err := c.File.Scan(ctx, q)
	c.rows.Add(int64(len(page.Rows)))
	return page, err
}

func (d *device) set(wall time.Time) {
	d.wall.Store(wall.UnixNano())
	d.file.Tick()
}

func (d *device) pass(time time.Duration) {
	d.uptime.Add(int64(time))
	d.wall.Add(int64(time))
	d.file.Tick()
}

// lasts checks that a key is kept for exactly this much longer.
func (d *device) lasts(key string, left time.Duration) {
	d.t.Helper()
	d.pass(left - 1)
	_, err := d.store.Get(d.t.Context(), "acme", key)
	require.NoError(d.t, err, "it expired early")
	d.pass(1)
	_, err = d.store.Get(d.t.Context(), "acme", key)
	require.ErrorIs(d.t, err, onceward.ErrNotFound)
}

func TestRetentionIsAMinimumWhateverTheWallClockDoes(t *testing.T) {
	const day = 24 * time.Hour
	unset := time.Unix(0, 0)
	for name, c := range map[string]struct {
		start time.Time
		then  func(*device)
		left  time.Duration
	}{
		"set a year ahead":            {today, func(d *device) { d.set(today.AddDate(1, 0, 0)) }, day},
		"set a year back":             {today, func(d *device) { d.set(today.AddDate(-1, 0, 0)) }, day},
		"off for an hour":             {today, func(d *device) { d.boot(today.Add(time.Hour)) }, day - time.Hour},
		"unset, and right at restart": {unset, func(d *device) { d.boot(today) }, day},
		"unset, corrected, off":       {unset, func(d *device) { d.set(today); d.boot(today.Add(time.Hour)) }, day - time.Hour},
		"unset at restart":            {today, func(d *device) { d.boot(unset); d.set(today) }, day},
		"unset at one restart of two": {today, func(d *device) { d.boot(unset); d.boot(today) }, day},
		"set back, right at restart":  {today, func(d *device) { d.set(today.AddDate(0, -6, 0)); d.boot(today) }, day},
		"behind at one restart":       {today, func(d *device) { d.boot(today.AddDate(0, -6, 0)); d.boot(today) }, day},
		"set ahead, right at restart": {today, func(d *device) { d.set(today.AddDate(1, 0, 0)); d.boot(today) }, day},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDevice(t, c.start, nil)
			require.NoError(t, pair(d.store, "k"))
			c.then(d)
			d.lasts("k", c.left)
		})
	}
}

func (d *device) kept(key string) bool {
	d.t.Helper()
	_, err := d.store.Get(d.t.Context(), "acme", key)
	if !errors.Is(err, onceward.ErrNotFound) {
		require.NoError(d.t, err)
	}
	return err == nil
}

func TestOneStartWithTheWallClockAYearAheadLosesNothing(t *testing.T) {
	const day = 24 * time.Hour
	for name, correct := range map[string]func(*device, time.Time){"while open": (*device).set, "at a restart": (*device).boot} {
		t.Run(name, func(t *testing.T) {
			d := newDevice(t, today, nil)
			monthly := benchRequest("monthly")
			monthly.TTL = 30 * day
			_, err := d.store.Run(t.Context(), monthly, nothing)
			require.NoError(t, err)
			require.NoError(t, pair(d.store, "before"))

			d.boot(today.AddDate(1, 0, 0))
			require.NoError(t, pair(d.store, "during"))
			d.pass(time.Hour)
			require.True(t, d.kept("before"))
			correct(d, today.Add(time.Hour))
			rec, err := d.store.Get(t.Context(), "acme", "before")
			require.NoError(t, err)
			require.WithinDuration(t, today, rec.CreatedAt, time.Second)
			d.pass(22 * time.Hour)
			require.True(t, d.kept("during"))
			d.lasts("before", time.Hour)
			require.False(t, d.kept("during"))

			// Later downtime is credited again, and the year never is.
			d.boot(today.Add(11 * day))
			d.pass(day)
			d.lasts("monthly", 18*day)
		})
	}
}

func TestALongDowntimeCountsAfterADayAndOnlyForEarlierRecords(t *testing.T) {
	const day = 24 * time.Hour
	d := newDevice(t, today, nil)
	keep := func(key string, ttl time.Duration) {
		req := benchRequest(key)
		req.TTL = ttl
		_, err := d.store.Run(t.Context(), req, nothing)
		require.NoError(t, err)
	}
	keep("before", 7*day)
	d.boot(today.Add(30 * day))
	keep("brief", time.Minute)
	keep("after", 7*day)
	d.lasts("brief", time.Minute)
	d.lasts("before", day-time.Minute)
	d.lasts("after", 6*day)
	stats, err := d.store.Stats(t.Context())
	require.NoError(t, err)
	require.Zero(t, stats.Completed, "all three are swept")
}

func TestRecordsExpireInAStoreThatIsOpenForASecondADay(t *testing.T) {
	d := newDevice(t, today, nil)
	for day := range 50 {
		d.boot(today.AddDate(0, 0, day))
		require.NoError(t, pair(d.store, fmt.Sprint(day)))
		d.pass(time.Second)
		require.Equal(t, day > 0, d.kept(fmt.Sprint(day-1)))
		require.False(t, d.kept(fmt.Sprint(day-3)))
	}
}

func TestARetentionOfHalfASecondIsNotRounded(t *testing.T) {
	d := newDevice(t, today.Add(700*time.Millisecond), nil)
	req := benchRequest("k")
	req.TTL = 500 * time.Millisecond
	_, err := d.store.Run(t.Context(), req, nothing)
	require.NoError(t, err)
	d.lasts("k", req.TTL)
}

func nothing(context.Context, *onceward.Claim) error { return nil }

func TestASweepReadsOnlyWhatHasExpired(t *testing.T) {
	d := newDevice(t, today, nil)
	records := 3000
	if testing.Short() {
		records = 1000
	}
	spread(t, 500, records, func(i int) error {
		req := benchRequest(fmt.Sprint(i))
		if i%100 == 0 {
			req.TTL = time.Minute
		}
		_, err := d.store.Run(t.Context(), req, nothing)
		return err
	})
	d.pass(time.Second)
	require.Zero(t, d.scanned.Load())
	d.pass(time.Minute)
	require.EqualValues(t, records/100, d.scanned.Load())
}

func TestTheSweeperRunsByItself(t *testing.T) {
	t.Parallel()
	s := openStore(t, onceward.Options{TTL: time.Millisecond})
	require.NoError(t, pair(s, "k"))
	require.Eventually(t, func() bool {
		stats, err := s.Stats(t.Context())
		return err == nil && stats.Swept == 1
	}, time.Minute, 10*time.Millisecond)
}

func TestScopesUsedOnceLeaveNothingBehind(t *testing.T) {
	t.Parallel()
	windows, scopes := 4, 2000
	if os.Getenv("ONCEWARD_LONG") != "" {
		windows, scopes = 10, 10_000
	} else if testing.Short() {
		windows, scopes = 3, 1000
	}
	h := oncetest.New(t, onceward.Options{})
	s := h.Store()
	var sizes []int64
	for window := range windows {
		spread(t, 1000, scopes, func(i int) error {
			req := benchRequest("k")
			req.Scope = fmt.Sprint("tenant-", window*scopes+i)
			_, err := s.Run(t.Context(), req, nothing)
			return err
		})
		h.Advance(24 * time.Hour)
		h.Crash() // so that a journal is applied, and its size left out
		s = h.Store()
		stats, err := s.Stats(t.Context())
		require.NoError(t, err)
		require.Zero(t, stats.Completed)
		require.Less(t, stats.UsedBytes, int64(128<<10))
		sizes = append(sizes, stats.FileBytes)
	}
	require.Less(t, sizes[windows-1], 2*sizes[1], "file sizes: %v", sizes)
}
