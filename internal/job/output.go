package job

import (
	"bytes"
	"errors"
	"io"
	"os"
	"sync"
	"syscall"
	"time"
)

const (
	chunkBytes = 32 << 10
	// queuedChunks holds more than a pipe can, so that all which a command has written when it
	// exits can be kept and recorded, however slowly it is read.
	queuedChunks = 64
)

// output is a job's two streams.
type output struct {
	stdout, stderr stream
	// exited is closed when the command has exited, and closed when both streams have ended.
	exited, closed chan struct{}
	reading        sync.WaitGroup
	writing        sync.WaitGroup

	mu         sync.Mutex
	room       int
	overflowed bool
}

type stream struct {
	// file is what the command writes to. pipe is its other end, or nil if file is the user's own.
	file, pipe *os.File
	kept       []byte // guarded by output.mu
	failure    error  // set before output.writing is done
}

type chunk struct {
	data    []byte
	written chan struct{}
}

func newOutput(c *Command) (*output, error) {
	o := &output{exited: make(chan struct{}), closed: make(chan struct{}), room: c.Keep}
	if err := errors.Join(o.open(&o.stdout, c.Stdout), o.open(&o.stderr, c.Stderr)); err != nil {
		o.closeWriteEnds()
		return nil, err
	}
	return o, nil
}

// watch has o.closed closed when all in o.reading have ended.
func (o *output) watch() {
	go func() {
		o.reading.Wait()
		close(o.closed)
	}()
}

func (o *output) open(s *stream, to io.Writer) (err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if file, ok := to.(*os.File); ok && o.room == 0 {
		s.file = file
		return nil
	}
	s.pipe, s.file, err = os.Pipe()
	if err != nil {
		return err
	}
	queue := make(chan chunk, queuedChunks)
	o.reading.Go(func() { o.read(s, queue) })
	o.writing.Go(func() { s.write(to, queue) })
	return nil
}

// read keeps in step with the stream's reader while the command runs, as a pipe between them would.
func (o *output) read(s *stream, queue chan<- chunk) {
	defer close(queue)
	defer s.pipe.Close()
	buffer := make([]byte, chunkBytes)
	for {
		n, err := s.pipe.Read(buffer)
		if err != nil {
			return
		}
		next := chunk{data: bytes.Clone(buffer[:n]), written: make(chan struct{})}
		o.keep(s, next.data)
		queue <- next
		select {
		case <-next.written:
		case <-o.exited:
		}
	}
}

func (o *output) keep(s *stream, data []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	n := min(len(data), o.room)
	s.kept = append(s.kept, data[:n]...)
	o.room -= n
	o.overflowed = o.overflowed || n < len(data)
}

// write goes on after a failure, so that the work is not cut short by a reader who has gone.
func (s *stream) write(to io.Writer, queue <-chan chunk) {
	for next := range queue {
		if s.failure == nil {
			_, s.failure = to.Write(next.data)
		}
		close(next.written)
	}
}

// closeWriteEnds leaves the pipes to the job, so that they end when it closes them.
func (o *output) closeWriteEnds() {
	for _, s := range []*stream{&o.stdout, &o.stderr} {
		if s.pipe != nil {
			_ = s.file.Close()
		}
	}
}

func (o *output) stopWaitingForReaders() { close(o.exited) }

func (o *output) closesWithin(limit time.Duration) bool {
	select {
	case <-o.closed:
		return true
	case <-time.After(limit):
		return false
	}
}

// giveUpAfter ends streams that a process outside the job holds open.
func (o *output) giveUpAfter(limit time.Duration) {
	if o.closesWithin(limit) {
		return
	}
	for _, s := range []*stream{&o.stdout, &o.stderr} {
		if s.pipe != nil {
			_ = s.pipe.Close()
		}
	}
}

func (o *output) kept() (stdout, stderr []byte, overflowed bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.stdout.kept, o.stderr.kept, o.overflowed
}

func (o *output) flush() error {
	o.writing.Wait()
	return errors.Join(UnlessHungUp(o.stdout.failure), UnlessHungUp(o.stderr.failure))
}

// UnlessHungUp returns the error of a write, or nil if its reader has closed the pipe, as head does.
func UnlessHungUp(err error) error {
	if errors.Is(err, syscall.EPIPE) {
		return nil
	}
	return err
}
