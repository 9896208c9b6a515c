package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"time"
)

// readShare is how much shorter a run of reads is than one of pairs: reads have no checkpoints to wait for.
const readShare = 8

// A cell names the rounds behind one figure.
type cell struct {
	store         string
	size, callers int
	task          task
}

type storeAtSize struct {
	store string
	size  int
}

// footprint is what a store holds after its last run.
type footprint struct {
	records, swept       int
	disk, heap, resident int64
}

type results struct {
	config
	samples    map[cell][]sample
	footprints map[storeAtSize]footprint
	versions   map[string]string // by store
}

func run(ctx context.Context, cfg config, progress io.Writer) (*results, error) {
	r := &results{config: cfg, samples: map[cell][]sample{}, footprints: map[storeAtSize]footprint{}, versions: map[string]string{}}
	start := time.Now()
	note := func(text string) { fmt.Fprintf(progress, "%6s  %s\n", time.Since(start).Round(time.Second), text) }
	for _, size := range cfg.sizes {
		if err := r.runSize(ctx, size, note); err != nil {
			return nil, err
		}
	}
	note("done")
	return r, nil
}

func (r *results) runSize(ctx context.Context, size int, note func(string)) (err error) {
	root, err := os.MkdirTemp(r.dir, "onceward-bench-")
	if err != nil {
		return err
	}
	var children []*child
	defer func() {
		for _, c := range children {
			err = errors.Join(err, c.stop())
		}
		err = errors.Join(err, os.RemoveAll(root))
	}()
	// Under root, PostgreSQL runs as another user, who has to pass through.
	if err := os.Chmod(root, 0o711); err != nil {
		return err
	}
	for _, store := range r.stores {
		note(fmt.Sprintf("%s records: preparing %s", commas(float64(size)), store.name))
		c, err := startChild(store, filepath.Join(root, store.name))
		if err != nil {
			return err
		}
		children = append(children, c)
		opened, err := c.turn(ctx, order{Task: taskOpen, Store: store.name, Dir: c.dir, Records: size, Callers: r.mostCallers()})
		if err != nil {
			return err
		}
		r.versions[store.name] = opened.Version
	}
	// The rounds of one figure follow each other, so what a store puts off in one round is paid in the next.
	for _, task := range []task{taskFirst, taskWarm, taskPairs} {
		for _, callers := range r.callers {
			note(fmt.Sprintf("%s, %s", task, callersText(callers)))
			for round := range r.rounds {
				for i := range children {
					c := children[(i+round*len(children)/r.rounds)%len(children)] // no store is always first
					if err := r.runOnce(ctx, c, cell{c.name, size, callers, task}); err != nil {
						return err
					}
				}
			}
		}
	}
	for _, c := range children {
		if err := r.weigh(c, size); err != nil {
			return err
		}
	}
	return nil
}

func (r *results) runOnce(ctx context.Context, c *child, at cell) error {
	if c.open == nil && (at.task != taskPairs || at.callers != 1) {
		return nil // the disk's limit is a lone writer's
	}
	unread := (at.size - hotRecords(at.size)) / r.firstReadRuns()
	orders := []order{{Task: at.task, Callers: at.callers, Duration: r.duration / readShare, Records: unread}}
	if at.task == taskPairs {
		orders = []order{{Task: taskExpiry, Duration: r.duration}, {Task: taskPairs, Callers: at.callers, Duration: r.duration}}
	}
	s, err := c.turn(ctx, orders...)
	r.samples[at] = append(r.samples[at], s)
	return err
}

func (r *results) weigh(c *child, size int) (err error) {
	if c.open == nil {
		return nil
	}
	f := footprint{records: size, resident: residentBytes(c.pid(), c.server)}
	for at, samples := range r.samples {
		if at.store != c.name || at.size != size {
			continue
		}
		for _, s := range samples {
			f.heap, f.swept = max(f.heap, s.Heap), f.swept+s.Swept
			if at.task == taskPairs {
				f.records += s.Ops
			}
		}
	}
	f.disk, err = diskBytes(c.dir)
	r.footprints[storeAtSize{c.name, size}] = f
	return err
}

// child is the parent's end of a worker. Between turns it is paused, with any server that it started.
type child struct {
	contender
	*process
	dir     string
	orders  io.WriteCloser
	samples *json.Decoder
}

func startChild(store contender, dir string) (*child, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	if err := errors.Join(os.Mkdir(dir, 0o711), os.Chmod(dir, 0o711)); err != nil { // whatever the umask
		return nil, err
	}
	c := &child{contender: store, dir: dir}
	cmd := exec.Command(self)
	cmd.Env, cmd.Stderr = append(os.Environ(), workerVariable+"=1"), os.Stderr
	if c.orders, err = cmd.StdinPipe(); err != nil {
		return nil, err
	}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	c.samples = json.NewDecoder(out)
	c.process, err = startProcess(cmd)
	return c, err
}

func (c *child) pid() int { return c.cmd.Process.Pid }

// turn has the worker carry out the orders, and returns the last one's sample. Each order starts with
// no dirty pages, so that nobody's flush waits for somebody else's writes or for a load.
func (c *child) turn(ctx context.Context, orders ...order) (s sample, err error) {
	if err := recache(c.dir); err != nil {
		return s, err
	}
	resumeTree(c.pid())
	// A server is left to finish its order: killed, PostgreSQL would leave shared memory behind.
	if !c.server {
		defer context.AfterFunc(ctx, c.kill)()
	}
	for _, o := range orders {
		if err := context.Cause(ctx); err != nil {
			return s, err
		}
		if err := flushFilesystem(c.dir); err != nil {
			return s, err
		}
		if err := errors.Join(json.NewEncoder(c.orders).Encode(o), c.samples.Decode(&s)); err != nil {
			c.kill()
			if ctx.Err() != nil {
				return s, context.Cause(ctx)
			}
			return s, fmt.Errorf("%s failed at %s: %w", c.name, o.Task, err)
		}
	}
	pauseTree(c.pid())
	return s, nil
}

// stop lets the worker close its store. One that has already gone was reported by its turn.
func (c *child) stop() error {
	select {
	case <-c.exited:
		return nil
	default:
	}
	resumeTree(c.pid())
	_ = c.orders.Close() // Wait may have closed it
	<-c.exited
	if c.err != nil {
		return fmt.Errorf("%s: %w", c.name, c.err)
	}
	return nil
}
