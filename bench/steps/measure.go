package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"
)

// An engine runs one operation durably.
type engine interface {
	// run returns the value of the last step. A key that has run before runs no step.
	run(ctx context.Context, key string) (receipt, error)
	close() error
}

type contender struct {
	name string
	open func(ctx context.Context, dir string, op *operation) (engine, error)
}

var contenders = []contender{
	{"Onceward", openOnceward},
	{"SQLite, each step's start and end", openSQLite(true)},
	{"SQLite, each step's end alone", openSQLite(false)},
}

// An operation has steps that take no time, so that only the engine is measured.
type operation struct {
	input   []byte
	steps   []string
	effects atomic.Int64
}

type receipt struct {
	ID    string
	Cents int
}

func newOperation(steps int) *operation {
	op := &operation{input: fmt.Appendf(nil, `{"order":"%0188d"}`, 7)} // 200 bytes
	for i := range steps {
		op.steps = append(op.steps, fmt.Sprint("step-", i))
	}
	return op
}

func (op *operation) effect() receipt {
	op.effects.Add(1)
	return receipt{ID: rand.Text(), Cents: 1200}
}

// withEngine opens an engine in a new folder, and removes that afterwards.
func withEngine(ctx context.Context, c contender, dir string, op *operation, use func(engine) error) error {
	folder, err := os.MkdirTemp(dir, "steps")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	e, err := c.open(ctx, folder, op)
	if err != nil {
		return err
	}
	err = use(e)
	return errors.Join(err, e.close())
}

// measureRate returns the operations of three steps that end in a second.
func measureRate(ctx context.Context, c contender, dir string, callers int, duration time.Duration) (rate float64, err error) {
	op := newOperation(3)
	err = withEngine(ctx, c, dir, op, func(e engine) error {
		var done atomic.Int64
		group, ctx := errgroup.WithContext(ctx)
		start := time.Now()
		for range callers {
			group.Go(func() error {
				for more := true; more; more = time.Since(start) < duration {
					if _, err := e.run(ctx, rand.Text()); err != nil {
						return err
					}
					done.Add(1)
				}
				return nil
			})
		}
		if err := group.Wait(); err != nil {
			return err
		}
		rate = float64(done.Load()) / time.Since(start).Seconds()
		if effects := op.effects.Load(); effects != done.Load()*int64(len(op.steps)) {
			return fmt.Errorf("%d operations had %d effects", done.Load(), effects)
		}
		return nil
	})
	return rate, err
}

// writes are the bytes for each step that were given to the kernel, and that it sent to the device.
type writes struct{ given, device float64 }

// measureWrites runs operations on Onceward, one at a time. It counts what the whole process writes
// from the first until the store is closed, which moves the journal into the file.
func measureWrites(ctx context.Context, dir string, steps, operations int) (writes, error) {
	self, err := procfs.Self()
	if err != nil {
		return writes{}, fmt.Errorf("counting bytes needs Linux: %w", err)
	}
	var before procfs.ProcIO
	err = withEngine(ctx, contenders[0], dir, newOperation(steps), func(e engine) (err error) {
		before, err = self.IO()
		for i := 0; i < operations && err == nil; i++ {
			_, err = e.run(ctx, rand.Text())
		}
		return err
	})
	if err != nil {
		return writes{}, err
	}
	after, err := self.IO()
	all := float64(steps * operations)
	return writes{float64(after.WChar-before.WChar) / all, float64(after.WriteBytes-before.WriteBytes) / all}, err
}
