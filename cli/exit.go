package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
)

// Execute runs root, which is the result of [New] or a command that contains it. It
// prints any error, and returns the exit status: 0, 1 for a failure or no such record,
// or 2 for wrong usage. The command run has statuses of its own.
func Execute(root *cobra.Command) int {
	root.SilenceErrors = true
	root.InitDefaultCompletionCmd()
	root.InitDefaultHelpCmd()
	for _, cmd := range root.Commands() {
		switch cmd.Name() {
		case "completion":
			new(app).standardize(cmd)
		case "help":
			cmd.Args, cmd.SilenceUsage = namesCommand, true
		}
	}
	cmd, err := root.ExecuteC()
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	warn(root, "%s", explain(err))
	if !errors.As(err, new(usageError)) {
		return 1
	}
	fmt.Fprintf(root.ErrOrStderr(), "Run '%s --help' for usage.\n", cmd.CommandPath())
	if _, ok := cmd.Annotations[passesStatusOn]; ok {
		return int(exitUsage)
	}
	return 2
}

// exitStatus ends a command that has already said all that there is to say.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// passesStatusOn annotates a command that exits with another program's status, which may well be 2.
const passesStatusOn = "onceward-passes-status-on"

// usageError is a mistake in the command line.
type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

// usagef returns an error that ends the command with status 2.
func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// shownError is safe to print, whichever program's main does so.
type shownError struct{ error }

func (e shownError) Error() string { return human.Prose(concealed(e.error.Error())) }
func (e shownError) Unwrap() error { return e.error }

// standardize gives cmd and all below it the same exit statuses and safe errors, so
// that each command is written as plain cobra. One without Args takes no arguments.
func (a *app) standardize(cmd *cobra.Command) {
	misuse := func(err error) error {
		if err == nil {
			return nil
		}
		return shownError{usageError{err}}
	}
	cmd.SilenceUsage = true
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return misuse(err) })

	args, run := cmd.Args, cmd.RunE
	if run == nil {
		args, run = cobra.ArbitraryArgs, noSuchCommand
	} else if args == nil {
		args = noArguments
	}
	if cmd.ValidArgsFunction == nil && cmd.Args == nil {
		cmd.ValidArgsFunction = cobra.NoFileCompletions
	}
	cmd.Args = func(cmd *cobra.Command, given []string) error {
		if err := args(cmd, given); err != nil {
			return misuse(err)
		}
		if err := cmd.ValidateRequiredFlags(); err != nil {
			return misuse(err)
		}
		return misuse(cmd.ValidateFlagGroups())
	}
	cmd.RunE = func(cmd *cobra.Command, given []string) error {
		err := a.chooseKeys(cmd)
		if err == nil {
			err = a.withKeyAdvice(run(cmd, given))
		}
		writeErr := a.finishOutput(cmd)
		switch {
		case err == nil:
			return writeErr
		case errors.Is(err, onceward.ErrInvalid):
			return misuse(err)
		case errors.Is(err, context.Canceled):
			return errInterrupted
		default:
			return shownError{err}
		}
	}
	for _, sub := range cmd.Commands() {
		a.standardize(sub)
	}
}

func noArguments(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return fmt.Errorf("%s takes no arguments, and got %q", cmd.Name(), args[0])
	}
	return nil
}

func namesCommand(help *cobra.Command, args []string) error {
	if cmd, rest, _ := help.Root().Find(args); len(rest) > 0 && cmd.HasSubCommands() {
		return shownError{noSuchCommand(cmd, rest)}
	}
	return nil
}

// noSuchCommand runs for a command that only groups others.
func noSuchCommand(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		cmd.PrintErr(cmd.UsageString())
		return usagef("name a command")
	}
	cmd.SuggestionsMinimumDistance = 2
	if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
		return usagef("unknown command %q; did you mean %s?", args[0], strings.Join(near, " or "))
	}
	return usagef("unknown command %q", args[0])
}

var errInterrupted = errors.New("interrupted; what was done stays done, and the command can be run again")

// interruptible makes the first SIGINT or SIGTERM end cmd.Context(), until stop. A
// second one ends the process. Commands with nothing to clean up do without it, and so
// also end at once when they are blocked on a pipe.
func interruptible(cmd *cobra.Command) (stop func()) {
	parent := cmd.Context()
	ctx, cancel := signal.NotifyContext(parent, os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, cancel)
	cmd.SetContext(ctx)
	return func() {
		cancel()
		cmd.SetContext(parent)
	}
}
