package groupcommit

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func asleepUntil(callers int, until time.Time) *flushed {
	g := &flushed{until: until}
	g.asleep.Store(int64(callers))
	return g
}

func TestTheLeadPassesWithTheLastToWakeOrTheFirstThatIsLate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := asleepUntil(3, time.Now().Add(time.Second))
		assert.Equal(t, []bool{false, false, true}, []bool{g.wake(), g.wake(), g.wake()})

		g = asleepUntil(4, time.Now().Add(time.Second))
		assert.False(t, g.wake())
		time.Sleep(2 * time.Second)
		assert.Equal(t, []bool{true, false, false}, []bool{g.wake(), g.wake(), g.wake()})
	})
}

// Two leaders would flush side by side, and none would hold up every write for ever.
func TestTheLeadPassesExactlyOnce(t *testing.T) {
	for round := range 5000 {
		callers := 1 + round%8
		g := asleepUntil(callers, time.Now().Add(time.Duration(round%10)*time.Microsecond))
		var (
			passed atomic.Int64
			wg     sync.WaitGroup
		)
		for range callers {
			wg.Go(func() {
				if g.wake() {
					passed.Add(1)
				}
			})
		}
		wg.Wait()
		if passed.Load() != 1 {
			t.Fatalf("%d of %d callers passed the lead", passed.Load(), callers)
		}
	}
}
