package filestore

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/onceward/onceward/driver"
)

// errPinned is the result of a swap that must wait for a transaction. Store.Swap then queues it again.
var errPinned = errors.New("a transaction has the row")

// pins keeps each transaction's row as it is, from before its function runs until its result
// is durable. So its swap passes the check, and it has seen nothing that is not durable there.
type pins struct {
	mu sync.Mutex
	// held has a channel for each row, which is closed when the pin is let go.
	held map[driver.ID]chan struct{}
	// group is what the committer is writing. groupDone, if anyone has made it, is closed after that.
	group     []request
	groupDone chan struct{}
}

// pin returns when no write of the row is under way, and none can begin until unpin.
func (p *pins) pin(ctx context.Context, id driver.ID) error {
	p.mu.Lock()
	for p.held[id] != nil {
		p.mu.Unlock()
		if err := p.await(ctx, id); err != nil {
			return err
		}
		p.mu.Lock()
	}
	p.held[id] = make(chan struct{})
	writing := slices.ContainsFunc(p.group, func(r request) bool { return r.tx == nil && r.swap.Row.ID == id })
	if writing && p.groupDone == nil {
		p.groupDone = make(chan struct{})
	}
	groupDone := p.groupDone
	p.mu.Unlock()
	if writing {
		<-groupDone
	}
	return nil
}

func (p *pins) unpin(id driver.ID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	close(p.held[id])
	delete(p.held, id)
}

// await returns when the pin that a row has now, if any, is let go.
func (p *pins) await(ctx context.Context, id driver.ID) error {
	p.mu.Lock()
	released := p.held[id]
	p.mu.Unlock()
	if released == nil {
		return nil
	}
	select {
	case <-released:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// beginGroup gives errPinned to the swaps of pinned rows, and returns the rest of the group.
func (p *pins) beginGroup(group []request) []request {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.group = slices.DeleteFunc(group, func(r request) bool {
		pinned := r.tx == nil && p.held[r.swap.Row.ID] != nil
		if pinned {
			r.swap.Err = errPinned
		}
		return pinned
	})
	return p.group
}

func (p *pins) endGroup() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.groupDone != nil {
		close(p.groupDone)
	}
	p.group, p.groupDone = nil, nil
}
