package torture

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// oneKey is the model as porcupine takes it. A lease that has run out is ended by
// whoever first meets it, even a call that takes its own effect later, so each
// operation may find it ended or not.
var oneKey = (&porcupine.NondeterministicModel{
	Init: func() []any { return []any{entry{}} },
	Step: func(state, input, output any) (next []any) {
		e, op := state.(entry), input.(operation)
		for _, from := range slices.Compact([]entry{e, e.noticed(op.Now)}) {
			if to, a := from.step(op); a == output {
				next = append(next, to)
			}
		}
		return next
	},
}).ToModel()

// A history holds the operations on each key, timed by one counter.
type history struct {
	clock atomic.Int64
	mu    sync.Mutex
	byKey map[string][]porcupine.Operation
}

func (h *history) add(op operation, began int64, a answer) {
	ended := h.clock.Add(1)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.byKey[op.Key] = append(h.byKey[op.Key], porcupine.Operation{Input: op, Call: began, Output: a, Return: ended})
}

// In each round the clock moves on, and then clients race one another, the end of
// leases and the sweeper. So they meet each record at the very moment of its expiry.
func TestHistoriesAreLinearizable(t *testing.T) {
	inBothModes(t, func(t *testing.T, m mode) {
		rng := random(t)
		seen, logged := map[string]bool{}, false
		wanted := []string{
			"reserve: in progress", "reserve: unknown", "reserve: gone", "reserve: failed", "reserve: mismatch",
			"complete: ", "complete: claim lost", "resolve: ", "transact: ", "get: not found",
		}
		unseen := func(want string) bool { return !seen[want] }
		// With -short it stops early, but only once it has seen every answer.
		most := scale(6000, 500_000)
		for checked := 0; checked < ifShort(2400, most) || checked < most && slices.ContainsFunc(wanted, unseen); {
			h := race(t, m, rng, logged)
			logged = !logged
			for _, key := range slices.Sorted(maps.Keys(h.byKey)) {
				if ops := h.byKey[key]; !porcupine.CheckOperations(oneKey, ops) {
					require.FailNow(t, "not linearizable", "the history of %s goes wrong here:\n%s", key, firstFault(ops))
				}
				for _, o := range h.byKey[key] {
					if op, a := o.Input.(operation), o.Output.(answer); op.Verb != tick {
						seen[fmt.Sprint(op.Verb, ": ", a.Error)] = true
						checked++
						m.count("operations checked for linearizability", 1)
					}
				}
			}
		}
		for _, want := range wanted {
			assert.Contains(t, seen, want, "the histories never reached it")
		}
	})
}

func race(t *testing.T, m mode, rng *rand.Rand, logged bool) *history {
	const clients, perRound = 12, 5
	rounds := ifShort(20, 50)
	keys := []string{"a/1", "a/2", "a/3", "a/4", "b/1", "b/2", "c/1", "d/1"}
	s := &subject{clocks: newClocks(), path: diskPath(t), logged: logged}
	s.open(t, m)
	defer os.Remove(s.path)
	h := &history{byKey: map[string][]porcupine.Operation{}}
	var all [clients]client
	for now := range rounds {
		var wg sync.WaitGroup
		for i := range all {
			c, rng := &all[i], rand.New(rand.NewPCG(rng.Uint64(), 0))
			c.name = fmt.Sprint("c", i)
			wg.Go(func() {
				for range perRound {
					op, claim := c.invent(rng.IntN, keys, now)
					began := h.clock.Add(1)
					h.add(op, began, c.perform(s, op, claim))
				}
			})
		}
		began := h.clock.Add(1)
		s.tick()
		for _, key := range keys {
			h.add(operation{Verb: tick, Key: key, Now: now}, began, answer{})
		}
		wg.Wait()
		s.advance(unit)
	}
	require.NoError(t, check(s.Store))
	require.NoError(t, s.Close())
	return h
}

// firstFault describes the first round that cannot be linearized, and the one before it.
func firstFault(ops []porcupine.Operation) string {
	slices.SortFunc(ops, func(a, b porcupine.Operation) int { return cmp.Compare(a.Call, b.Call) })
	start := func(round int) int {
		i, _ := slices.BinarySearchFunc(ops, round, func(o porcupine.Operation, n int) int { return o.Input.(operation).Now - n })
		return i
	}
	round := 0
	for porcupine.CheckOperations(oneKey, ops[:start(round+1)]) {
		round++
	}
	var text strings.Builder
	for _, o := range ops[start(round-1):start(round+1)] {
		fmt.Fprintf(&text, "%d-%d %+v: %+v\n", o.Call, o.Return, o.Input, o.Output)
	}
	return text.String()
}
