package cli

import (
	"context"
	"errors"
	"path/filepath"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/spf13/cobra"

	"github.com/onceward/onceward/internal/console"
	"github.com/onceward/onceward/internal/ctxmutex"
	"github.com/onceward/onceward/internal/operator"
)

// consoleTarget reaches the store anew for each thing that the console does, as a command would.
// So it follows a service that starts or stops, and holds a closed file only for a moment.
type consoleTarget struct {
	app *app
	cmd *cobra.Command
	db  string
	// reader is nil for a file. A database stays open, because that is in nobody's way.
	reader operator.Target
	turns  fileTurns
}

// newConsoleTarget fails if the store cannot be reached now.
func (a *app) newConsoleTarget(cmd *cobra.Command, db string) (*consoleTarget, error) {
	first, err := a.reach(cmd, db, reading)
	if err != nil {
		return nil, err
	}
	c := &consoleTarget{app: a, cmd: cmd, db: db, turns: fileTurns{mu: ctxmutex.New()}}
	if server.MatchString(db) {
		c.reader = first
		return c, nil
	}
	return c, first.Close()
}

func (c *consoleTarget) close() error {
	if c.reader == nil {
		return nil
	}
	return c.reader.Close()
}

// name has no password.
func (c *consoleTarget) name() string {
	if c.reader == nil {
		return filepath.Base(c.db)
	}
	if config, err := pgconn.ParseConfig(c.db); err == nil {
		return config.Database + " on " + config.Host
	}
	return "PostgreSQL"
}

// with is console.Config.WithTarget.
func (c *consoleTarget) with(ctx context.Context, use console.Use, fn func(operator.Target) error) error {
	switch {
	case use == console.Watching && c.reader != nil:
		return operator.ErrNoService
	case use == console.Watching:
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		remote, err := operator.Dial(ctx, c.db)
		if err != nil {
			return err
		}
		return fn(remote)
	case use == console.Reading && c.reader != nil:
		return fn(c.reader)
	case c.reader == nil:
		remote, err := dial(c.cmd, c.db)
		if err == nil {
			return fn(remote)
		}
		if !errors.Is(err, operator.ErrNoService) {
			return err
		}
		if err := c.turns.begin(ctx); err != nil {
			return err
		}
		defer c.turns.end()
	}
	need := reading
	if use == console.Writing {
		need = writing
	}
	target, err := c.app.reach(c.cmd, c.db, need)
	if err != nil {
		return shownError{err}
	}
	err = fn(target)
	return errors.Join(err, target.Close())
}

const (
	// A process that waits for a file's lock tries every 50 ms, and a service needs it twice to
	// start. So after using the file for busyFor, the console leaves it alone for restFor.
	busyFor = 100 * time.Millisecond
	restFor = 120 * time.Millisecond
)

// fileTurns gives a closed file to one request at a time, and leaves gaps for other processes.
type fileTurns struct {
	mu ctxmutex.Mutex
	// busySince is when the last rest ended, and ended when the last turn did.
	busySince, ended time.Time
}

func (t *fileTurns) begin(ctx context.Context) error {
	if err := t.mu.Lock(ctx); err != nil {
		return err
	}
	if t.ended.Sub(t.busySince) >= busyFor {
		time.Sleep(restFor - time.Since(t.ended))
	}
	if time.Since(t.ended) >= restFor {
		t.busySince = time.Now()
	}
	return nil
}

func (t *fileTurns) end() {
	t.ended = time.Now()
	t.mu.Unlock()
}
