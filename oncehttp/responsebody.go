package oncehttp

import (
	"io"
	"net/http"
	"sync"
	"time"
)

const (
	// segmentBytes is the size of the buffers that a response body is kept in, and so
	// the unit in which one that is only passing through gives its room back.
	segmentBytes = 8 << 20
	// maxUnsentBytes is how far a handler may get ahead of its client.
	maxUnsentBytes = 1 << 30
	// sendChunkBytes is how much of a temporary file is in memory while it is sent.
	sendChunkBytes = 32 << 10
)

// A responseBody is a queue between a handler and its client. The handler appends to it
// without waiting for the network, and a goroutine sends what has been released.
type responseBody struct {
	w      http.ResponseWriter
	memory *share
	temp   *tempDir // nil to keep everything in memory

	mu       sync.Mutex
	segments []*buffer
	// These are offsets in the body, and first <= sent <= released <= size.
	first    int64 // where segments[0] begins
	sent     int64
	released int64
	size     int64
	// passing means that the body will not be stored, so what was sent is dropped.
	passing bool
	// sending is closed when the goroutine ends. It is nil while there is none.
	sending chan struct{}
	// clientGone means that a write to w has failed.
	clientGone bool
	// lost is why part of the body can no longer be sent.
	lost error
	// panicked is what w panicked with in the goroutine.
	panicked any
}

// append adds p, which must not be longer than a segment. If there is no room, it
// fails with errNoRoom, or with force keeps p in memory all the same.
func (b *responseBody) append(p []byte, force bool) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.passing && (b.clientGone || b.lost != nil) {
		return nil // nobody will read it
	}
	if b.size-b.sent >= maxUnsentBytes && !force {
		return errNoRoom
	}
	if len(b.segments) == 0 || b.last().Len()+int64(len(p)) > segmentBytes {
		b.segments = append(b.segments, newBuffer(b.memory, b.temp))
	}
	if b.temp == nil {
		b.appendInMemory(p)
	} else if _, err := b.last().Write(p); err != nil {
		if !force {
			return err
		}
		b.appendInMemory(p)
	}
	b.size += int64(len(p))
	return nil
}

func (b *responseBody) last() *buffer { return b.segments[len(b.segments)-1] }

// appendInMemory counts p against the budget, whether or not it fits.
func (b *responseBody) appendInMemory(p []byte) {
	if !b.last().InMemory() {
		b.segments = append(b.segments, newBuffer(b.memory, b.temp))
	}
	segment := b.last()
	before := cap(segment.data)
	segment.data = append(segment.data, p...)
	b.memory.add(cap(segment.data) - before)
}

// head returns the first n bytes, or all if there are fewer. The caller must not modify
// them, and must not have called passOn.
func (b *responseBody) head(n int64) ([]byte, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	n = min(n, b.size)
	if n == 0 {
		return nil, nil
	}
	if first := b.segments[0]; first.InMemory() && first.Len() >= n {
		return first.data[:n:n], nil
	}
	readers := make([]io.Reader, len(b.segments))
	for i, segment := range b.segments {
		readers[i] = segment.Reader()
	}
	data := make([]byte, n)
	_, err := io.ReadFull(io.MultiReader(readers...), data)
	return data, err
}

// passOn gives up on storing the body.
func (b *responseBody) passOn() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.passing = true
}

// giveUp stops sending, because the client cannot be given the whole body.
func (b *responseBody) giveUp(cause error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lost = cause
	b.dropSent()
}

// release has all but the last bytes sent and flushed in the background.
func (b *responseBody) release(keepBack int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.released = max(b.released, b.size-keepBack)
	if b.sending == nil && !b.clientGone && b.lost == nil {
		b.sending = make(chan struct{})
		go b.sendInBackground(b.sending)
	}
}

func (b *responseBody) sendInBackground(done chan struct{}) {
	defer close(done)
	defer func() {
		// The server recovers panics only in the goroutine that it started.
		if p := recover(); p != nil {
			b.mu.Lock()
			defer b.mu.Unlock()
			b.panicked, b.clientGone, b.sending = p, true, nil
		}
	}()
	for more := true; more; {
		b.sendReleased()
		_ = http.NewResponseController(b.w).Flush() // if the client has gone, the next write says so
		b.mu.Lock()
		more = b.hasUnsent()
		if !more {
			b.sending = nil
		}
		b.mu.Unlock()
	}
}

func (b *responseBody) hasUnsent() bool {
	return b.sent < b.released && !b.clientGone && b.lost == nil
}

// sendReleased writes to the client without holding the lock.
func (b *responseBody) sendReleased() {
	var scratch []byte
	for {
		chunk := b.nextChunk(&scratch)
		if len(chunk) == 0 {
			return
		}
		_, err := b.w.Write(chunk)
		b.mu.Lock()
		b.sent += int64(len(chunk))
		b.clientGone = err != nil // it will retry
		b.dropSent()
		b.mu.Unlock()
	}
}

// nextChunk returns the next bytes to send, if any. It reads a file into *scratch.
func (b *responseBody) nextChunk(scratch *[]byte) []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.hasUnsent() {
		return nil
	}
	index, offset := 0, b.sent-b.first
	for offset >= b.segments[index].Len() {
		offset -= b.segments[index].Len()
		index++
	}
	segment := b.segments[index]
	n := min(segment.Len()-offset, b.released-b.sent)
	if segment.InMemory() {
		return segment.data[offset : offset+n]
	}
	if *scratch == nil {
		*scratch = make([]byte, sendChunkBytes)
	}
	chunk := (*scratch)[:min(n, sendChunkBytes)]
	if _, b.lost = segment.Reader().ReadAt(chunk, offset); b.lost != nil {
		return nil
	}
	return chunk
}

// dropSent closes the segments that neither the store nor the client needs.
func (b *responseBody) dropSent() {
	for b.passing && len(b.segments) > 0 {
		oldest := b.segments[0]
		if b.first+oldest.Len() > b.sent && !b.clientGone && b.lost == nil {
			return
		}
		b.first += oldest.Len()
		oldest.Close()
		b.segments = b.segments[1:]
	}
}

// awaitClient waits until all that was released has been sent, and reports false if
// timeout comes first. A nil timeout never does.
func (b *responseBody) awaitClient(timeout <-chan time.Time) bool {
	b.mu.Lock()
	sending := b.sending
	b.mu.Unlock()
	if sending == nil {
		return true
	}
	select {
	case <-sending:
		return true
	case <-timeout:
		return false
	}
}

// sendRest sends all that is left. Its error says why the client's copy is incomplete,
// unless that is the client's own doing.
func (b *responseBody) sendRest() error {
	b.awaitClient(nil)
	b.released = b.size // no other goroutine is left
	b.sendReleased()
	return b.lost
}

// close waits until w is no longer in use, and gives back all room.
func (b *responseBody) close() {
	b.awaitClient(nil)
	for _, segment := range b.segments {
		segment.Close()
	}
	b.segments = nil
	if b.panicked != nil {
		panic(b.panicked)
	}
}
