package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"net/http"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/outbox"
)

var errDown = errors.New("the receiver is down")

// office is a store with a relay, and a log of each attempt at delivery.
type office struct {
	t     *testing.T
	path  string
	store *onceward.Store
	logs  strings.Builder

	mu       sync.Mutex
	attempts []outbox.Delivery
	times    []time.Time
}

func newOffice(t *testing.T) *office {
	o := &office{t: t, path: filepath.Join(t.TempDir(), "once.db")}
	o.open()
	o.logs.Reset() // drop the line that reports the new file
	return o
}

func (o *office) open() {
	store, err := onceward.Open(o.path, onceward.Options{Logger: slog.New(slog.NewTextHandler(&o.logs, nil))})
	require.NoError(o.t, err)
	o.store = store
	o.t.Cleanup(func() { assert.NoError(o.t, store.Shutdown(context.Background())) })
}

// send commits messages together. A body's first letter is its key.
func (o *office) send(bodies ...string) (ids []string) {
	require.NoError(o.t, o.store.Update(o.t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		for _, body := range bodies {
			id, err := outbox.Send(tx, outbox.Message{Topic: "t", Key: body[:1], Body: []byte(body)})
			ids = append(ids, id)
			if err != nil {
				return err
			}
		}
		return nil
	}))
	return ids
}

// relay runs until stop, which waits for it.
func (o *office) relay(opts outbox.Options, deliver outbox.Deliver) (stop func()) {
	ctx, cancel := context.WithCancel(o.t.Context())
	var running sync.WaitGroup
	store := o.store
	running.Go(func() {
		assert.NoError(o.t, outbox.Relay(ctx, store, func(ctx context.Context, d outbox.Delivery) error {
			o.mu.Lock()
			o.attempts, o.times = append(o.attempts, d), append(o.times, time.Now())
			o.mu.Unlock()
			return deliver(ctx, d)
		}, opts))
	})
	stop = func() {
		cancel()
		running.Wait()
	}
	o.t.Cleanup(stop)
	return stop
}

func accept(context.Context, outbox.Delivery) error { return nil }

// tried returns the bodies attempted since it was last called, once the relay is idle.
func (o *office) tried() (bodies []string) {
	synctest.Wait()
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, d := range o.attempts {
		bodies = append(bodies, string(d.Body))
	}
	o.attempts, o.times = nil, nil
	return bodies
}

func (o *office) pending(f outbox.Filter) (all []outbox.Pending) {
	for p, err := range outbox.List(o.t.Context(), o.store, f) {
		require.NoError(o.t, err)
		all = append(all, p)
	}
	return all
}

func (o *office) stats() onceward.Stats {
	stats, err := o.store.Stats(o.t.Context())
	require.NoError(o.t, err)
	return stats
}

func inBubble(t *testing.T, test func(*testing.T, *office)) {
	synctest.Test(t, func(t *testing.T) { test(t, newOffice(t)) })
}

func TestTheRelayWakesOnCommitWithNoTimePassing(t *testing.T) {
	inBubble(t, func(t *testing.T, o *office) {
		o.relay(outbox.Options{}, accept)
		assert.Empty(t, o.tried())
		o.send("a1", "a2")
		assert.Equal(t, []string{"a1", "a2"}, o.tried())
		assert.Zero(t, o.stats().Messages)
	})
}

func TestEachKeyKeepsItsOrderThroughFailuresAndRestarts(t *testing.T) {
	inBubble(t, func(t *testing.T, o *office) {
		var (
			mu        sync.Mutex
			random    = rand.New(rand.NewPCG(1, 2))
			sent, got = map[string][]string{}, map[string][]string{}
			busy      = map[string]bool{}
			most      int
		)
		deliver := func(ctx context.Context, d outbox.Delivery) error {
			mu.Lock()
			assert.False(t, busy[d.Key], "two at once under one key")
			busy[d.Key], got[d.Key] = true, append(got[d.Key], d.ID)
			most = max(most, len(busy))
			took, fails := time.Duration(1+random.IntN(20))*time.Millisecond, random.IntN(4) == 0
			mu.Unlock()
			time.Sleep(took)
			mu.Lock()
			defer mu.Unlock()
			if delete(busy, d.Key); fails {
				return errDown
			}
			return ctx.Err()
		}
		opts := outbox.Options{Concurrency: 3, MinDelay: 10 * time.Millisecond}
		for range 5 {
			var bodies []string
			for range 20 {
				bodies = append(bodies, string(rune('a'+random.IntN(8))))
			}
			for i, id := range o.send(bodies...) {
				sent[bodies[i]] = append(sent[bodies[i]], id)
			}
			stop := o.relay(opts, deliver)
			time.Sleep(40 * time.Millisecond)
			stop()
			require.NoError(t, o.store.Shutdown(t.Context()))
			o.open()
		}
		stop := o.relay(opts, deliver)
		for o.stats().Messages > 0 {
			time.Sleep(time.Second)
		}
		stop()
		for key := range got {
			got[key] = slices.Compact(got[key])
		}
		assert.Equal(t, sent, got)
		assert.Equal(t, 3, most)
	})
}

func TestDelaysDoubleWithJitterUpToTheirLimit(t *testing.T) {
	inBubble(t, func(t *testing.T, o *office) {
		o.send("a")
		stop := o.relay(outbox.Options{MaxDelay: 8 * time.Second, MaxAttempts: 8}, func(context.Context, outbox.Delivery) error { return errDown })
		time.Sleep(time.Minute)
		stop()
		require.Len(t, o.times, 8)
		distinct := map[time.Duration]bool{}
		for i, most := range []float64{1, 2, 4, 8, 8, 8, 8} {
			gap := o.times[i+1].Sub(o.times[i])
			assert.True(t, most/2 <= gap.Seconds() && gap.Seconds() <= most, "delay %d is %v", i+1, gap)
			assert.Equal(t, i+2, o.attempts[i+1].Attempt)
			distinct[gap] = true
		}
		assert.Greater(t, len(distinct), 4)
		assert.Regexp(t, `^.*WARN.*delivery failed.*attempts=1.*is down"\n.*ERROR.*parked.*attempts=8.*\n$`, o.logs.String())
	})
}

func TestAParkedMessageHoldsUpOnlyItsOwnKey(t *testing.T) {
	for name, tc := range map[string]struct {
		fail     func(context.Context) error
		attempts int
		why      string
	}{
		"error":  {func(context.Context) error { return errDown }, 2, "is down"},
		"final":  {func(context.Context) error { return onceward.Final(errDown) }, 1, "is down"},
		"panic":  {func(context.Context) error { panic("boom") }, 2, "boom"},
		"goexit": {func(context.Context) error { runtime.Goexit(); return nil }, 2, "Goexit"},
		"hang":   {func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }, 2, "deadline"},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, o *office) {
				var mended atomic.Bool
				o.relay(outbox.Options{MaxAttempts: 2, Timeout: time.Second}, func(ctx context.Context, d outbox.Delivery) error {
					if strings.HasSuffix(string(d.Body), "!") && !mended.Load() {
						return tc.fail(ctx)
					}
					return nil
				})
				ids := o.send("a!", "a2", "b!", "b2", "c1")
				time.Sleep(10 * time.Second)
				assert.ElementsMatch(t, append(slices.Repeat([]string{"a!", "b!"}, tc.attempts), "c1"), o.tried())
				stats, parked := o.stats(), o.pending(outbox.Filter{Parked: true})
				assert.Equal(t, []int64{4, 2}, []int64{stats.Messages, stats.ParkedMessages})
				assert.Equal(t, 10*time.Second, stats.OldestMessage)
				require.Len(t, parked, 2)
				assert.Contains(t, parked[0].Error, tc.why)

				n, err := outbox.Drop(t.Context(), o.store, outbox.Filter{IDs: []string{strings.ToUpper(ids[0]) + "\r"}})
				require.NoError(t, err)
				assert.Equal(t, 1, n)
				assert.Equal(t, []string{"a2"}, o.tried())

				mended.Store(true)
				n, err = outbox.Retry(t.Context(), o.store, outbox.Filter{Parked: true})
				require.NoError(t, err)
				assert.Equal(t, 1, n)
				assert.Equal(t, []string{"b!", "b2"}, o.tried())
				stats = o.stats()
				assert.Zero(t, stats.Messages+stats.ParkedMessages+int64(stats.OldestMessage))
			})
		})
	}
}

func TestARelayThatCannotStartSaysWhy(t *testing.T) {
	inBubble(t, func(t *testing.T, o *office) {
		start := func(deliver outbox.Deliver, opts outbox.Options) error {
			return outbox.Relay(t.Context(), o.store, deliver, opts)
		}
		require.ErrorContains(t, start(nil, outbox.Options{}), "deliver is nil")
		require.ErrorContains(t, start(accept, outbox.Options{Concurrency: -1}), "negative")
		require.ErrorContains(t, start(accept, outbox.Options{MinDelay: 2, MaxDelay: 1}), "longer than")
		o.relay(outbox.Options{Concurrency: math.MaxInt, MaxAttempts: math.MaxInt}, accept)
		synctest.Wait()
		require.ErrorContains(t, start(accept, outbox.Options{}), "already has a relay")
	})
}

func TestABacklogOfManyPagesIsListedAndDroppedWholeWithNoneSlippingOut(t *testing.T) {
	inBubble(t, func(t *testing.T, o *office) {
		bodies := make([]string, 2500)
		for i := range bodies {
			bodies[i] = fmt.Sprintf("%c%d", 'a'+i%2, i)
		}
		ids := o.send(bodies...)
		var listed []string
		for _, p := range o.pending(outbox.Filter{Topic: "t"}) {
			listed = append(listed, p.ID)
		}
		assert.Equal(t, ids, listed)

		o.relay(outbox.Options{}, func(context.Context, outbox.Delivery) error { return onceward.Final(errDown) })
		assert.Len(t, o.tried(), 2)
		n, err := outbox.Drop(unhurried{t.Context()}, o.store, outbox.Filter{Key: "a"})
		require.NoError(t, err)
		assert.Equal(t, 1250, n)
		assert.Empty(t, o.tried(), "a message that was being dropped was delivered")
		assert.EqualValues(t, 1250, o.stats().Messages)
		assert.Empty(t, o.pending(outbox.Filter{Key: "a"}))
		assert.Empty(t, o.pending(outbox.Filter{IDs: []string{}}))
	})
}

// unhurried lets the relay do all that it can before each call of the store, which
// begins by asking the context whether it comes from a transaction.
type unhurried struct{ context.Context }

func (u unhurried) Value(key any) any {
	synctest.Wait()
	return u.Context.Value(key)
}

func TestTheRelayStaysAwayForAsLongAsAReceiverAsks(t *testing.T) {
	inBubble(t, func(t *testing.T, o *office) {
		o.relay(outbox.Options{}, webhookTo(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "20")
			w.WriteHeader(http.StatusTooManyRequests)
		}, secretText))
		o.send("a")
		time.Sleep(19 * time.Second)
		assert.Len(t, o.tried(), 1)
		time.Sleep(time.Second)
		assert.Len(t, o.tried(), 1)
	})
}
