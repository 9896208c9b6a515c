package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/operator"
)

const (
	dbVariable = "ONCEWARD_DB"
	// patience is how long a command waits, for the lock or for a service, before it
	// says why.
	patience = time.Second
	// answerWait is how long a service has to show that it is alive.
	answerWait = 30 * time.Second
)

// access is what a command does to a store.
type access uint8

const (
	reading access = iota
	writing
	// reconciling is writing with the service's reconcilers.
	reconciling
	// checking and repairing are reading and writing a file whose pages may be broken.
	checking
	repairing
	// surveying is reading that needs no key, because it looks into no value.
	surveying
	// encrypting is writing that encrypts a plain store, if the command has keys.
	encrypting
)

func (need access) writes() bool { return need != reading && need != checking && need != surveying }

// database returns the store that the command line names.
func (a *app) database(cmd *cobra.Command) (string, error) {
	switch variable := os.Getenv(dbVariable); {
	case a.db != "" || cmd.Flags().Changed("db"):
		return a.db, checkStore("--db", a.db)
	case variable != "":
		return variable, checkStore(dbVariable, variable)
	case a.opts.DB != "":
		return a.opts.DB, nil
	}
	return "", usagef("name the store with --db PATH or %s", dbVariable)
}

// withTarget calls fn with the service that holds the store, or else with the store itself.
func (a *app) withTarget(cmd *cobra.Command, need access, fn func(context.Context, operator.Target) error) error {
	db, err := a.database(cmd)
	if err != nil {
		return err
	}
	target, err := a.reach(cmd, db, need)
	if err != nil {
		return err
	}
	if need.writes() {
		defer interruptible(cmd)()
	}
	err = fn(onceward.WithActor(cmd.Context(), onceward.Actor{Name: a.author()}), target)
	return errors.Join(err, target.Close())
}

func (a *app) reach(cmd *cobra.Command, db string, need access) (operator.Target, error) {
	if server.MatchString(db) { // any number of processes can have it open
		return a.open(cmd, db, need)
	}
	if remote, err := dial(cmd, db); !errors.Is(err, operator.ErrNoService) {
		return remote, err
	}
	store, err := a.open(cmd, db, need)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, errNoStore(db)
	case !errors.Is(err, onceward.ErrLocked):
		return store, err
	}
	// A service may have started since the first try.
	remote, err := dial(cmd, db)
	if errors.Is(err, operator.ErrNoService) {
		err = fmt.Errorf("%q is locked by another process, and %w. Have the service call admin.Serve and run this "+
			"as its user, or stop it; if another onceward command has the file, let that end", db, err)
	}
	return remote, err
}

func (a *app) open(cmd *cobra.Command, db string, need access) (*onceward.Store, error) {
	if need == encrypting {
		return openStore(cmd.Context(), db, a.storeOptions(cmd, need), 0)
	}
	return openAsItIs(cmd.Context(), db, a.storeOptions(cmd, need))
}

func errNoStore(path string) error {
	return fmt.Errorf("there is no store at %q; check --db or %s", path, dbVariable)
}

// storeOptions opens a store that must exist, for no more than need.
func (a *app) storeOptions(cmd *cobra.Command, need access) onceward.Options {
	opts := a.opts.Store
	opts.ReadOnly, opts.MustExist, opts.LockWait = !need.writes(), true, patience
	// A command that is killed must leave no journal: it may run as another user than the
	// service, or outside a container into which the file is mounted alone.
	opts.Journal, opts.SingleFile = false, true
	opts.Salvage = need == checking || need == repairing
	opts.AllowMissingKeys = need == surveying || need == checking
	if need != reconciling {
		opts.Reconcilers = nil
	}
	if !need.writes() {
		opts.Logger = slog.New(slog.DiscardHandler) // all that it could log is damage, which commands report
	} else if opts.Logger == nil {
		opts.Logger = a.logger(cmd.ErrOrStderr())
	}
	return opts
}

// dial does not hang on a service that is frozen, whose socket still takes connections.
func dial(cmd *cobra.Command, db string) (*operator.Remote, error) {
	try := func(wait time.Duration) (*operator.Remote, error) {
		ctx, cancel := context.WithTimeout(cmd.Context(), wait)
		defer cancel()
		return operator.Dial(ctx, db)
	}
	remote, err := try(patience)
	if errors.Is(err, context.DeadlineExceeded) {
		warn(cmd, "the service that holds %q has not answered; waiting up to %v", db, answerWait)
		remote, err = try(answerWait)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("the service that holds %q does not answer; see whether it is paused, or stop it", db)
	}
	return remote, err
}
