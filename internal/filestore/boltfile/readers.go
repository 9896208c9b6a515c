package boltfile

import (
	"slices"
	"sync"
	"time"

	"go.etcd.io/bbolt"
)

const (
	// readerLife is the longest that an idle reader holds up a remap.
	readerLife     = 10 * time.Millisecond
	maxIdleReaders = 16
)

// Readers lends out read transactions, each with what Prepare made of it, and keeps them
// for the next look-up. Beginning one and opening its buckets costs as much as a search.
// Set the fields before the first Peek.
type Readers[T any] struct {
	File    *File
	Prepare func(*bbolt.Tx) T

	mu     sync.Mutex
	idle   []*reader[T]
	pauses int
}

type reader[T any] struct {
	volume   *volume
	tx       *bbolt.Tx
	prepared T
	// Each has its own timer, because during a remap the end of one may wait for that of another.
	timer   *time.Timer
	expired bool // under Readers.mu
}

// Peek is File.Peek. The transaction is no older than the last durable commit, or than
// one that was lent before.
func (p *Readers[T]) Peek(fn func(T) error) error {
	r, err := p.take()
	if err != nil {
		return err
	}
	err = guard(func() error { return fn(r.prepared) })
	if err != nil || !p.keep(r) {
		r.end()
	}
	return err
}

// Release ends the idle readers, whose pages a write could not reuse.
func (p *Readers[T]) Release() {
	for r := p.pop(); r != nil; r = p.pop() {
		r.end()
	}
}

// Pause is Release that keeps no reader until Resume. It comes before a wait for every
// reader, which the timers would end late, and under testing/synctest never.
func (p *Readers[T]) Pause() {
	p.mu.Lock()
	p.pauses++
	p.mu.Unlock()
	p.Release()
}

// Resume undoes one Pause.
func (p *Readers[T]) Resume() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pauses--
}

func (p *Readers[T]) take() (*reader[T], error) {
	f := p.File
	if f.wreck != nil {
		return nil, f.wreck
	}
	for r := p.pop(); r != nil; r = p.pop() {
		if v := f.current.Load(); r.volume == v && int64(r.tx.ID()) >= max(v.durable.Load(), v.lent.Load()) && v.usable() == nil {
			return r, nil
		}
		r.end()
	}
	for {
		v := f.current.Load()
		tx, err := v.beginRead()
		if err == nil {
			r := &reader[T]{volume: v, tx: tx, prepared: p.Prepare(tx)}
			r.timer = time.AfterFunc(readerLife, func() { p.expire(r) })
			return r, nil
		}
		if v == f.current.Load() {
			return nil, err
		}
	}
}

func (p *Readers[T]) pop() (r *reader[T]) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if n := len(p.idle); n > 0 {
		r, p.idle = p.idle[n-1], p.idle[:n-1]
	}
	return r
}

func (p *Readers[T]) keep(r *reader[T]) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if r.expired || p.pauses > 0 || len(p.idle) == maxIdleReaders {
		return false
	}
	p.idle = append(p.idle, r)
	return true
}

// expire ends a reader that is idle. One in use is ended by its borrower.
func (p *Readers[T]) expire(r *reader[T]) {
	p.mu.Lock()
	r.expired = true
	i := slices.Index(p.idle, r)
	if i >= 0 {
		p.idle = slices.Delete(p.idle, i, i+1)
	}
	p.mu.Unlock()
	if i >= 0 {
		r.volume.endRead(r.tx)
	}
}

func (r *reader[T]) end() {
	r.timer.Stop()
	r.volume.endRead(r.tx)
}
