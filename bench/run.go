package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"time"
)

// A cell names one sample.
type cell struct{ store, benchCase string }

type results struct {
	config
	samples  map[cell]sample
	versions map[string]string // by store
	// skipped says why the slow disk was not measured, if it was asked for.
	skipped string
}

// run measures one store at a time. After an error it still returns what it has measured.
func run(ctx context.Context, cfg config, progress io.Writer) (*results, error) {
	r := &results{config: cfg, samples: map[cell]sample{}, versions: map[string]string{}}
	start := time.Now()
	note := func(text string) { fmt.Fprintf(progress, "%6s  %s\n", time.Since(start).Round(time.Second), text) }
	for _, in := range []setting{standard, scoped, slowFlush, large, vacuumed} {
		for _, store := range r.stores {
			j := r.job(store, in)
			if len(j.Cases) == 0 {
				continue
			}
			var wrapper []string
			if in == slowFlush {
				wrapper = delayFlushes
				if err := tryWrapper(wrapper); err != nil {
					r.skipped = fmt.Sprintf("The slow disk was skipped, because strace cannot delay flushes here: %v", err)
					note(r.skipped)
					break
				}
			}
			note(fmt.Sprintf("%s: %s setting", store.name, in))
			if err := r.runJob(ctx, j, wrapper, note); err != nil {
				return r, err
			}
		}
	}
	note("done")
	return r, r.checkDelay()
}

func (r *results) job(store contender, in setting) job {
	j := job{Store: store.name, Records: r.records, Duration: r.duration, Offered: r.offered()}
	for _, c := range r.cases {
		if c.setting == in && c.runs(store) {
			j.Cases = append(j.Cases, c.name)
		}
	}
	if store.ours {
		j.Profiles = r.profiles
	}
	switch in {
	case standard:
	case scoped:
		j.Scopes = manyScopes
	case slowFlush:
		j.Records = max(r.records/10, minRecords) // the flush decides these figures, and the size hardly does
	case large:
		j.Records, j.Crash = r.largeRecords, true
	case vacuumed:
		j.Records, j.Vacuumed = max(r.records/5, minRecords), true // so that each case passes autovacuum's thresholds
	}
	return j
}

// offered is the rate of the paced cases. It is zero until Redis has been measured, unless -rate gives it.
func (r *results) offered() float64 {
	if r.rate > 0 {
		return float64(r.rate)
	}
	return r.samples[cell{redisName, caseSteady}].Rate / 2
}

func (r *results) runJob(ctx context.Context, j job, wrapper []string, note func(string)) (err error) {
	if j.Dir, err = os.MkdirTemp(r.dir, "onceward-bench-"); err != nil {
		return err
	}
	// The next store must not wait for the disk to let go of this one's files.
	defer func() { err = errors.Join(err, os.RemoveAll(j.Dir), flushFilesystem(r.dir)) }()
	// Under root, PostgreSQL runs as another user, who has to pass through.
	if err := os.Chmod(j.Dir, 0o711); err != nil {
		return err
	}
	keep := func(res result) {
		r.samples[cell{j.Store, res.Case}], r.versions[j.Store] = res.Sample, res.Version
		note(fmt.Sprintf("%s, %s: %s", j.Store, res.Case, res.Sample.summary()))
	}
	err = runWorker(ctx, j, wrapper, keep)
	exit, exited := errors.AsType[*exec.ExitError](err)
	if _, measured := r.samples[cell{j.Store, caseLarge}]; j.Crash && measured && exited && !exit.Exited() {
		j.Crash, j.Reopen = false, true
		return runWorker(ctx, j, wrapper, keep)
	}
	return err
}

// runWorker runs a job in a child process, under the wrapper command if there is one.
func runWorker(ctx context.Context, j job, wrapper []string, keep func(result)) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.Command(self)
	if wrapper != nil {
		cmd = wrap(wrapper, self)
	}
	output, workerOutput := io.Pipe()
	defer output.Close()
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), workerVariable+"=1"), workerOutput, os.Stderr
	input, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	p, err := startProcess(cmd)
	if err != nil {
		return err
	}
	go func() {
		<-p.exited
		workerOutput.CloseWithError(p.err)
	}()
	// The worker is asked to stop, and not killed: PostgreSQL would leave shared memory behind.
	defer context.AfterFunc(ctx, func() { _ = input.Close() })()
	err = json.NewEncoder(input).Encode(j)
	for lines := json.NewDecoder(output); err == nil; {
		var res result
		if err = lines.Decode(&res); err == nil {
			keep(res)
		}
	}
	if errors.Is(err, io.EOF) {
		return context.Cause(ctx)
	}
	_ = output.Close() // so that the wait for the worker is not a wait for a reader
	p.kill()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return fmt.Errorf("%s failed: %w", j.Store, err)
}
