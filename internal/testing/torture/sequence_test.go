package torture

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/onceward/onceward"
)

const year = 365 * 24 * time.Hour

// newSubject opens a store for one of rapid's cases.
func newSubject(t *rapid.T, root string, m mode, c *clocks) *subject {
	dir, err := os.MkdirTemp(root, "")
	require.NoError(t, err)
	s := &subject{clocks: c, path: filepath.Join(dir, storeName)}
	s.open(t, m)
	t.Cleanup(func() {
		require.NoError(t, s.Close())
		require.NoError(t, os.RemoveAll(dir))
	})
	return s
}

func TestStoreFollowsTheModel(t *testing.T) {
	inBothModes(t, func(t *testing.T, m mode) {
		root, keys := scratch(t), []string{"a/1", "a/2", "b/1"}
		rapid.Check(t, func(t *rapid.T) {
			c := &client{name: "c", takesSteps: true, inStep: map[*onceward.Claim]func(string, error) error{}}
			t.Cleanup(c.forgetClaims)
			s, now := newSubject(t, root, m, newClocks()), 0
			model := map[string]entry{}
			everywhere := func(v verb) {
				for _, key := range keys {
					model[key], _ = model[key].step(operation{Verb: v, Now: now})
				}
			}
			operate := func(t *rapid.T) {
				for range 4 {
					op, claim := c.invent(func(n int) int { return rapid.IntRange(0, n-1).Draw(t, "choice") }, keys, now)
					t.Logf("%+v", op)
					next, want := model[op.Key].step(op)
					require.Equal(t, want, c.perform(s, op, claim))
					model[op.Key] = next
					m.count("operations checked against the model", 1)
					if next.Step.State != 0 {
						m.count("of those, operations that left a step "+next.Step.State.String(), 1)
					}
				}
			}
			t.Repeat(map[string]func(*rapid.T){
				"operate":      operate,
				"operate more": operate,
				"let time pass": func(t *rapid.T) {
					units := rapid.IntRange(1, 3).Draw(t, "units")
					now += units
					s.advance(time.Duration(units) * unit)
					// Reading ends a lease too, and leaves what has expired unswept.
					if everywhere(tick); rapid.Bool().Draw(t, "sweep") {
						s.tick()
					}
				},
				"set the wall clock wrong for a while": func(t *rapid.T) {
					_, wall := s.read()
					s.set(wall.Add(-rapid.SampledFrom([]time.Duration{time.Hour, year, 70 * year}).Draw(t, "back")))
					s.tick()
					s.set(wall)
				},
				"compact": func(t *rapid.T) { require.NoError(t, s.Compact(context.Background(), nil)) },
				"restart": func(t *rapid.T) {
					require.NoError(t, s.Close())
					units := rapid.IntRange(0, 2).Draw(t, "units off")
					now += units
					s.advance(time.Duration(units) * unit)
					s.reboot()
					s.open(t, rapid.SampledFrom([]mode{m, m, plain, journaled}).Draw(t, "mode"))
					c.forgetClaims()
					everywhere(restart)
				},
				"": func(t *rapid.T) {
					listed := map[string]view{}
					for rec, err := range s.List(context.Background(), onceward.Filter{}) {
						require.NoError(t, err)
						listed[rec.Scope+"/"+rec.Key] = viewOf(rec)
					}
					for _, key := range keys {
						want := model[key].aged(now).view
						require.Equal(t, want, listed[key], "%s as listed", key)
						scope, name, _ := strings.Cut(key, "/")
						if rec, err := s.Get(context.Background(), scope, name); want.State == 0 {
							require.ErrorIs(t, err, onceward.ErrNotFound)
						} else {
							require.NoError(t, err)
							require.Equal(t, want, viewOf(rec), "%s as read", key)
						}
					}
				},
			})
			require.NoError(t, check(s.Store))
		})
	})
}

// A record lasts its retention in true time, and no more than that in time for which
// the store was open. What is left out is what no store could tell from time passing:
// a clock that was set, and is further ahead after a restart than it ever was before.
func TestRetentionHoldsWhileClocksJump(t *testing.T) {
	const retention = 12 * time.Hour
	const unset = -70 * year
	offsets := []time.Duration{0, unset, -year, -time.Hour, time.Hour, year, 100 * year}
	spans := rapid.SampledFrom([]time.Duration{0, time.Minute, time.Hour, 5 * time.Hour})
	inBothModes(t, func(t *testing.T, m mode) {
		root := scratch(t)
		rapid.Check(t, func(t *rapid.T) {
			c := newClocks()
			truth, uptime := c.wall, time.Duration(0)
			ahead := rapid.SampledFrom(offsets).Draw(t, "first offset") // the most, since the last start
			c.set(truth.Add(ahead))
			s := newSubject(t, root, m, c)
			type birth struct {
				truth  time.Time
				uptime time.Duration
			}
			born := map[string]birth{}
			t.Repeat(map[string]func(*rapid.T){
				"request": func(t *rapid.T) {
					req := request(rapid.SampledFrom([]string{"a", "b", "c"}).Draw(t, "key"))
					req.TTL = retention
					_, replayed, err := onceward.Do(context.Background(), s.Store, req, func(context.Context, *onceward.Claim) (int, error) { return 1, nil })
					require.NoError(t, err)
					if b, known := born[req.Key]; replayed {
						require.Less(t, uptime-b.uptime, retention, "it never expires")
					} else {
						require.False(t, known && truth.Sub(b.truth) < retention, "it expired after %v", truth.Sub(b.truth))
						born[req.Key] = birth{truth, uptime}
					}
				},
				"run": func(t *rapid.T) {
					d := spans.Draw(t, "for")
					truth, uptime = truth.Add(d), uptime+d
					c.advance(d)
					s.tick()
				},
				"jump": func(t *rapid.T) {
					offset := rapid.SampledFrom(offsets).Draw(t, "offset")
					ahead = max(ahead, offset)
					c.set(truth.Add(offset))
					s.tick()
					m.count("clock jumps", 1)
				},
				"restart": func(t *rapid.T) {
					require.NoError(t, s.Close())
					truth = truth.Add(spans.Draw(t, "off for"))
					offset := rapid.SampledFrom(offsets).Draw(t, "offset")
					if ahead != unset {
						offset = min(offset, ahead)
					}
					ahead = offset
					c.set(truth.Add(offset))
					c.reboot()
					s.open(t, m)
				},
			})
		})
	})
}
