package job

import (
	"errors"
	"fmt"
	"io"
	"os"
)

// A feed passes [Command.Input] to a job through a pipe. A process that lasts as long as
// the job holds that pipe open too. So the job sees the end of its input only when
// we say so, and never because we have died.
type feed struct {
	from io.Reader
	// The job reads from readEnd.
	readEnd, writeEnd *os.File
}

var errInput = errors.New("its input could not be read")

// newFeed returns nil if there is no input.
func newFeed(from io.Reader) (*feed, error) {
	if from == nil {
		return nil, nil
	}
	readEnd, writeEnd, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	return &feed{from: from, readEnd: readEnd, writeEnd: writeEnd}, nil
}

// run returns once all is written or the job has closed its input. After an error the job's
// input does not end, and the job must be killed.
func (f *feed) run(p *process) error {
	buffer := make([]byte, chunkBytes)
	for {
		n, readErr := f.from.Read(buffer)
		if readErr != nil && !errors.Is(readErr, io.EOF) {
			return fmt.Errorf("%w: %w", errInput, readErr)
		}
		// A write fails only if no process is left that could read it.
		if _, writeErr := f.writeEnd.Write(buffer[:n]); writeErr != nil || readErr != nil {
			_ = f.writeEnd.Close()
			p.endInput()
			return nil //nolint:nilerr // see above
		}
	}
}

func (f *feed) close() {
	if f != nil {
		_ = f.readEnd.Close()
		_ = f.writeEnd.Close()
	}
}
