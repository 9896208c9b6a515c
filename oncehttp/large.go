package oncehttp

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// A store copies a body about four times while it writes it, and twice while it reads it.
// These bound the large bodies that are inside any store of the process at once. They are
// apart from each other and from the budget, so that an outcome never waits for a replay
// or for a client, and a small request waits for neither.
var (
	largeWrites = semaphore.NewWeighted(maxBytesInStore)
	largeReads  = semaphore.NewWeighted(maxBytesInStore)
)

const maxBytesInStore = 24 << 20

// awaitWrite returns when a body of that size may be read into memory and stored.
func awaitWrite(size int64) (done func()) {
	if size <= driver.LargeRowBytes {
		return func() {}
	}
	weight := min(size, maxBytesInStore)
	_ = largeWrites.Acquire(context.Background(), weight) // fails only when its context ends
	return func() { largeWrites.Release(weight) }
}

// A readPermit lets one request have a large record in memory.
type readPermit struct{ weight int64 }

// await is a [onceward.Request.AwaitMemory]. Only ctx ends the wait: no permit is held
// while a client reads, so the queue always moves.
func (p *readPermit) await(ctx context.Context, size int) error {
	p.release()
	weight := min(int64(size), maxBytesInStore)
	if err := largeReads.Acquire(ctx, weight); err != nil {
		return err
	}
	p.weight = weight
	return nil
}

func (p *readPermit) release() {
	if p.weight > 0 {
		largeReads.Release(p.weight)
		p.weight = 0
	}
}

// find returns a record without its response's body, or nil if there is none, as when the
// scope or the key is empty. A large record waits for its turn as a replay does.
func (g *guard) find(ctx context.Context, scope, key string) (*onceward.Record, error) {
	if scope == "" || key == "" {
		return nil, nil
	}
	rec, err := g.store.Get(driver.SmallRowsOnly(ctx), scope, key)
	if large, ok := errors.AsType[*driver.LargeRowError](err); ok {
		var permit readPermit
		if err := permit.await(ctx, large.Size); err != nil {
			return nil, err
		}
		defer permit.release()
		rec, err = g.store.Get(ctx, scope, key)
	}
	if errors.Is(err, onceward.ErrNotFound) {
		return nil, nil
	}
	if err == nil {
		rec.Response.Body = nil
	}
	return rec, err
}

// A replayID names one stored response. A store never uses a revision twice.
type replayID struct {
	store    *onceward.Store
	revision uint64
}

// A replayFile is a large stored body that waits for clients, all of whom share it.
type replayFile struct {
	readers int // guarded by replayFiles.mu

	fill sync.Once
	body *buffer
	err  error
}

var replayFiles = struct {
	mu   sync.Mutex
	byID map[replayID]*replayFile
}{byID: map[replayID]*replayFile{}}

// A heldBody is a stored body on its way to one client.
type heldBody struct {
	*io.SectionReader
	release func()
}

// holdInMemory counts body against the budget, whether or not it fits.
func (c *call) holdInMemory(body []byte) heldBody {
	c.memory.add(len(body))
	return heldBody{io.NewSectionReader(bytes.NewReader(body), 0, int64(len(body))), func() {}}
}

// holdForReplay keeps the body that a record had at a revision for as long as a client
// takes to read it. A large one moves out of memory, or fails with errNoRoom.
func (c *call) holdForReplay(body []byte, revision uint64) (heldBody, error) {
	if len(body) <= smallShare {
		return c.holdInMemory(body), nil
	}
	file, leave := joinReplay(replayID{c.store, revision})
	file.fill.Do(func() {
		file.body = newBuffer(&share{budget: c.budget}, c.temp)
		_, file.err = file.body.Write(body)
	})
	if file.err != nil {
		leave()
		return heldBody{}, file.err
	}
	return heldBody{file.body.Reader(), leave}, nil
}

// holdForFirstAnswer is holdForReplay for work that has just run, which is never refused.
func (c *call) holdForFirstAnswer(body []byte) heldBody {
	kept := newBuffer(&c.memory, c.temp)
	if _, err := kept.Write(body); err != nil {
		return c.holdInMemory(body)
	}
	return heldBody{kept.Reader(), kept.Close}
}

// joinReplay returns the file of a response, which is closed when its last reader leaves.
func joinReplay(id replayID) (file *replayFile, leave func()) {
	replayFiles.mu.Lock()
	defer replayFiles.mu.Unlock()
	file = cmp.Or(replayFiles.byID[id], &replayFile{})
	replayFiles.byID[id] = file
	file.readers++
	return file, func() {
		replayFiles.mu.Lock()
		defer replayFiles.mu.Unlock()
		file.readers--
		if file.readers == 0 {
			delete(replayFiles.byID, id)
			file.body.Close()
		}
	}
}
