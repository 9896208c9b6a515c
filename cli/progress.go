package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

const redrawEvery = 200 * time.Millisecond

// progress shows long work on standard error, if that is a terminal. It draws on a
// timer, so quick work shows nothing and a stopped terminal holds no work up.
type progress struct {
	done, total atomic.Int64
	over        chan struct{}
	loop        sync.WaitGroup

	mu  sync.Mutex
	bar *progressbar.ProgressBar // nil while nothing is drawn
}

// startProgress shows a spinner until set gives a total. Call stop before printing the result.
func (a *app) startProgress(cmd *cobra.Command, doing string) *progress {
	p := &progress{over: make(chan struct{})}
	a.bar.Store(p)
	screen, ok := cmd.ErrOrStderr().(*os.File)
	if !ok || !term.IsTerminal(int(screen.Fd())) || doing == noProgress {
		return p
	}
	p.loop.Go(func() {
		ticks := time.Tick(redrawEvery)
		for {
			select {
			case <-ticks:
				p.draw(screen, doing)
			case <-p.over:
				return
			}
		}
	})
	return p
}

func (p *progress) set(done, total int64) {
	p.done.Store(done)
	p.total.Store(total)
}

func (p *progress) draw(screen *os.File, doing string) {
	const steps = 1000
	p.mu.Lock()
	defer p.mu.Unlock()
	at, end := p.done.Load(), int64(-1)
	if total := p.total.Load(); total > 0 {
		// A full bar would finish itself while the last flush is still to come.
		at, end = min(int64(steps*float64(at)/float64(total)), steps-1), steps
	}
	if p.bar != nil && (p.bar.GetMax64() == steps) != (end == steps) {
		p.erase()
	}
	if p.bar == nil {
		p.bar = progressbar.NewOptions64(end, progressbar.OptionSetWriter(screen), progressbar.OptionSetDescription(doing),
			progressbar.OptionSetWidth(30), progressbar.OptionSetSpinnerChangeInterval(0), progressbar.OptionSetPredictTime(false),
			progressbar.OptionSetElapsedTime(true), progressbar.OptionSetRenderBlankState(true))
	}
	if end != steps && at > 0 {
		p.bar.Describe(fmt.Sprintf("%s, %s read", doing, human.Counted(at, "record")))
	}
	_ = p.bar.Set64(at)
}

func (p *progress) erase() {
	if p.bar != nil {
		_ = p.bar.Clear()
		p.bar = nil
	}
}

// aside runs write with the bar out of the way.
func (p *progress) aside(write func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.erase()
	write()
}

func (p *progress) stop() {
	close(p.over)
	p.loop.Wait()
	p.aside(func() {})
}

// noProgress is the label of work for which no progress is shown.
const noProgress = ""

// listing returns the progress label for a command with much output. That is noProgress if the
// output goes to a pipe, since a pager at the other end may be using the terminal.
func listing(doing string, out io.Writer) string {
	if file, ok := out.(*os.File); ok {
		if info, err := file.Stat(); err == nil && info.Mode()&(fs.ModeNamedPipe|fs.ModeSocket) != 0 {
			return noProgress
		}
	}
	return doing
}

// errSkippedDamage fails a command that went on past damaged items, since its answer is incomplete.
var errSkippedDamage = errors.New("passed over damage")

// stream runs an operation and calls each with its results, while it shows the progress. It
// warns of each damaged item and goes on, and then returns errSkippedDamage.
func stream[In, Out any](a *app, cmd *cobra.Command, need access, doing string, op operator.Op[In, Out], in In, each func(Out) error) error {
	damaged := 0
	handle := func(out Out) error {
		if item, ok := any(out).(operator.Damageable); ok && item.Fault() != nil {
			damaged++
			warn(cmd, "%s", explain(item.Fault()))
			return nil //nolint:nilerr // it is counted, and fails the command at the end
		}
		return each(out)
	}
	err := a.withTarget(cmd, need, func(ctx context.Context, t operator.Target) error {
		bar := a.startProgress(cmd, doing)
		defer bar.stop()
		return op.Stream(ctx, t, in, operator.Sink[Out]{Progress: bar.set, Item: func(out Out) (err error) {
			bar.aside(func() { err = handle(out) })
			return err
		}})
	})
	if err == nil && damaged > 0 {
		return fmt.Errorf("%w in %s; run check", errSkippedDamage, human.Counted(damaged, "place"))
	}
	return err
}

// await is stream for an operation that has one result.
func await[In, Out any](a *app, cmd *cobra.Command, need access, doing string, op operator.Op[In, Out], in In) (result Out, err error) {
	err = stream(a, cmd, need, doing, op, in, func(out Out) error {
		result = out
		return nil
	})
	return result, err
}
