package groupcommit_test

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/groupcommit"
)

// disk takes a second for each flush.
type disk struct {
	groupcommit.Queue[int]
	groups [][]int
}

func newDisk(maxWeight int) *disk {
	d := &disk{}
	d.MaxWeight = maxWeight
	d.Flush = func(group []int) {
		time.Sleep(time.Second)
		d.groups = append(d.groups, slices.Clone(group))
	}
	return d
}

type outcome struct {
	err  error
	took time.Duration
}

// submit returns once the item, which weighs its own value, is in the queue.
func (d *disk) submit(ctx context.Context, item int) <-chan outcome {
	done := make(chan outcome, 1)
	go func() {
		start := time.Now()
		err := d.Submit(ctx, item, item)
		done <- outcome{err, time.Since(start)}
	}()
	synctest.Wait()
	return done
}

func TestALoneCallerWaitsForNobodyAndTheRestShareAFlush(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDisk(100)
		first, second, third := d.submit(t.Context(), 1), d.submit(t.Context(), 2), d.submit(t.Context(), 3)
		assert.Equal(t, outcome{took: time.Second}, <-first)
		assert.Equal(t, outcome{took: 2 * time.Second}, <-second)
		assert.Equal(t, outcome{took: 2 * time.Second}, <-third)
		assert.Equal(t, outcome{took: time.Second}, <-d.submit(t.Context(), 4))
		assert.Equal(t, [][]int{{1}, {2, 3}, {4}}, d.groups)
	})
}

func TestGroupsAreBoundedAndAHeavyItemGoesAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDisk(10)
		var last <-chan outcome
		for _, item := range []int{1, 4, 6, 2, 50, 3} {
			last = d.submit(t.Context(), item)
		}
		<-last
		assert.Equal(t, [][]int{{1}, {4, 6}, {2}, {50}, {3}}, d.groups)
	})
}

func TestACancelledCallerGetsAnErrorOnlyIfItsItemIsNeverFlushed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDisk(100)
		early, cancelEarly := context.WithTimeout(t.Context(), time.Second/2)
		defer cancelEarly()
		late, cancelLate := context.WithTimeout(t.Context(), 3*time.Second/2)
		defer cancelLate()

		leader, queued := d.submit(early, 1), d.submit(early, 2)
		next, follower := d.submit(late, 3), d.submit(late, 4)
		require.NoError(t, (<-leader).err)
		assert.Equal(t, outcome{context.DeadlineExceeded, time.Second / 2}, <-queued)
		require.NoError(t, (<-next).err)
		assert.Equal(t, outcome{took: 2 * time.Second}, <-follower)
		require.ErrorIs(t, (<-d.submit(late, 5)).err, context.DeadlineExceeded)
		assert.Equal(t, [][]int{{1}, {3, 4}}, d.groups)
	})
}
