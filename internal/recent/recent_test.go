package recent

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/storage"
)

var id = storage.ID{Scope: "acme", Key: "k"}

// backend has one row under every ID. meanwhile runs after a read has seen it.
type backend struct {
	storage.Backend
	revision, reads atomic.Uint64
	data            []byte
	err             error
	meanwhile       func()
}

func (b *backend) Get(_ context.Context, id storage.ID) (storage.Row, error) {
	b.reads.Add(1)
	row := storage.Row{ID: id, Revision: b.revision.Load(), Data: b.data}
	if row.Revision > 0 {
		row.State = storage.Completed
	}
	if b.meanwhile != nil {
		b.meanwhile()
	}
	return row, b.err
}

func revision(t *testing.T, c *Cache, b *backend) uint64 {
	row, err := c.Before(b).Get(t.Context(), id)
	assert.NoError(t, err)
	return row.Revision
}

func change(c *Cache, b *backend) uint64 {
	w := c.Begin()
	defer w.End()
	w.Touch(id)
	return b.revision.Add(1)
}

func TestARowIsReadOnceUntilItChanges(t *testing.T) {
	c, b := New(), &backend{}
	for want := range uint64(3) {
		assert.Equal(t, want, revision(t, c, b))
		assert.Equal(t, want, revision(t, c, b))
		assert.Equal(t, want, c.Find(id).Revision)
		assert.Equal(t, want+1, b.reads.Load())
		change(c, b)
		assert.Nil(t, c.Find(id))
	}
}

func TestNothingIsKeptOfARowWhileItIsWritten(t *testing.T) {
	for name, touch := range map[string]func(Write){"one": func(w Write) { w.Touch(id) }, "all": Write.TouchAll} {
		c, b := New(), &backend{}
		require.Zero(t, revision(t, c, b))
		w := c.Begin()
		touch(w)
		require.Zero(t, revision(t, c, b))
		b.revision.Store(7)
		assert.EqualValues(t, 7, revision(t, c, b), name)
	}
}

func TestAReadThatAWriteOvertakesIsNotKept(t *testing.T) {
	c, b := New(), &backend{}
	for want := range uint64(2) { // from an empty slot, and from one with an old mark
		b.meanwhile = func() { change(c, b) }
		require.Equal(t, want, revision(t, c, b))
		assert.Nil(t, c.Find(id))
	}

	// This write began before the read, and ends before the read does.
	w := c.Begin()
	w.Touch(id)
	b.meanwhile = func() {
		b.revision.Add(1)
		w.End()
	}
	revision(t, c, b)
	assert.Nil(t, c.Find(id))
}

func neighbourIn(c *Cache) storage.ID {
	neighbour := id
	for n := 0; neighbour == id || c.pair(neighbour) != c.pair(id); n++ {
		neighbour.Key = strconv.Itoa(n)
	}
	return neighbour
}

func TestARowInTheSecondSlotIsKeptUntilItChanges(t *testing.T) {
	for name, touch := range map[string]func(Write){"one": func(w Write) { w.Touch(id) }, "all": Write.TouchAll} {
		c, b := New(), &backend{}
		for range 2 {
			_, err := c.Before(b).Get(t.Context(), neighbourIn(c))
			require.NoError(t, err)
			revision(t, c, b)
		}
		assert.EqualValues(t, 2, b.reads.Load(), name)
		touch(c.Begin())
		b.revision.Store(7)
		assert.EqualValues(t, 7, revision(t, c, b), name)
	}
}

func TestOnlyTheFirstTouchOfARowThatWasReadAsAbsentSaysSo(t *testing.T) {
	c, b := New(), &backend{}
	revision(t, c, b)
	neighbour := neighbourIn(c)
	assert.Nil(t, c.Find(neighbour))
	w := c.Begin()
	assert.False(t, w.Touch(neighbour))
	w.End()

	revision(t, c, b)
	w = c.Begin()
	assert.True(t, w.Touch(id))
	assert.False(t, w.Touch(id))
	w.End()

	change(c, b)
	revision(t, c, b)
	assert.False(t, c.Begin().Touch(id))
}

func TestErrorsAndLargeRowsAreNotKept(t *testing.T) {
	for _, b := range []*backend{{err: errors.New("damaged")}, {data: make([]byte, maxRowBytes)}} {
		c := New()
		_, err := c.Before(b).Get(t.Context(), id)
		assert.Equal(t, b.err, err)
		assert.Nil(t, c.Find(id))
	}
}

func TestNoReaderSeesLessThanWasAcknowledged(t *testing.T) {
	c, b := New(), &backend{}
	const last = 20_000
	var (
		acknowledged atomic.Uint64
		readers      sync.WaitGroup
	)
	neighbour := neighbourIn(c) // so that both slots are used
	for range 4 {
		readers.Go(func() {
			for least := uint64(0); least < last; {
				_, _ = c.Before(b).Get(t.Context(), neighbour)
				least = max(least, acknowledged.Load())
				seen := revision(t, c, b)
				if !assert.GreaterOrEqual(t, seen, least) {
					return
				}
				least = seen
			}
		})
	}
	for range last {
		acknowledged.Store(change(c, b))
	}
	readers.Wait()
}
