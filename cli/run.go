package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/job"
	"github.com/onceward/onceward/internal/operator"
)

// The statuses of run that are not its command's. Few programs use these numbers, and the last
// three are as env and timeout have them.
const (
	exitRunning     exitStatus = 114
	exitUnknown     exitStatus = 115
	exitMismatch    exitStatus = 116
	exitUnavailable exitStatus = 117
	exitNotRecorded exitStatus = 118
	exitNoOutput    exitStatus = 119
	exitUsage       exitStatus = 125
	exitCannotStart exitStatus = 126
	exitNotFound    exitStatus = 127
)

// tempFail is EX_TEMPFAIL, with which a command says that it may run again.
const tempFail = 75

// pollRunning is how often --wait looks at a running duplicate.
const pollRunning = 250 * time.Millisecond

func (a *app) runCommand() *cobra.Command {
	var f runFlags
	cmd := &cobra.Command{
		Use:   "run --scope S --key K [flags] -- COMMAND [ARG...]",
		Short: "Run a command at most once for a key",
		Long: `Run a command at most once for a key. A repeat prints the stored output, and
exits with the stored status. The store is created if it does not exist.

Exit 0 completes the key, and 75 lets it run again. Any other status, a signal
or a crash leaves it unknown until a verdict, unless --final-status lists that
status. The command gets ONCEWARD_OPERATION_ID, which is the same for every attempt.

The exit status is the command's, or else:
  114  not run: it is running now
  115  not run, or cut short: the outcome is unknown
  116  not run: the key belongs to another command
  117  not run: the store is unavailable
  118  it ran, but the outcome could not be recorded
  119  it ran, but its output is not kept or could not be written
  125  not run: wrong usage
  126  not run: the command cannot be started
  127  not run: the command was not found`,
		Example:     `  onceward run --db jobs.db --scope cron --key "invoices-$(date +%Y-%m)" -- ./bill.sh`,
		Annotations: map[string]string{passesStatusOn: ""},
		Args:        cobra.ArbitraryArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			db, err := a.database(cmd)
			if err != nil {
				return err
			}
			if err := f.finish(args); err != nil {
				return err
			}
			r := &runner{app: a, cmd: cmd, runFlags: &f, db: db, args: args, stdin: cmd.InOrStdin()}
			if status := r.run(cmd.Context()); status != 0 {
				return status
			}
			return nil
		},
	}
	f.mustExist = a.opts.Store.MustExist
	f.add(cmd)
	return cmd
}

// A runner is one call of run.
type runner struct {
	*runFlags
	app     *app
	cmd     *cobra.Command
	db      string
	args    []string
	stdin   io.Reader
	signals <-chan os.Signal
	// decrypted takes the place of stdin if that is an encrypted copy.
	decrypted io.Reader

	// These are set once the store has let the command run.
	result *job.Result // nil if it was not started
	// notStarted is why it was not.
	notStarted error
	outcome    operator.JobOutcome
}

// stopped is a signal that came while no command was running.
type stopped struct{ os.Signal }

func (s stopped) Error() string { return fmt.Sprintf("stopped by a signal (%v)", s.Signal) }

func (r *runner) run(ctx context.Context) exitStatus {
	input := inputNotMatched
	if r.matchStdin {
		copied, remove, err := copyInput(r.stdin, r.mayBeEncrypted(ctx))
		if err != nil {
			return r.notRun(fmt.Errorf("--match-stdin: %w", err))
		}
		defer remove()
		r.stdin, r.decrypted, input = copied.file, copied.decrypted, copied.fingerprint
	}
	r.job.Fingerprint = commandFingerprint(r.args, input)

	var stopCatching func()
	r.signals, stopCatching = job.Catch()
	answer, err := r.attempt(ctx)
	// From here on there is only output to write, which a signal may cut short.
	stopCatching()

	switch {
	case answer.Attempt != nil:
		return r.conclude(err)
	case err != nil:
		return r.notRun(err)
	case answer.Mismatch != nil:
		return r.refuseMismatch(answer.Mismatch)
	}
	return r.answerFrom(answer.Record)
}

// attempt runs the command, or returns what stands in its way once --wait and --reconcile-cmd
// have had their turn. If the answer is an attempt, an error is that of recording its outcome.
func (r *runner) attempt(ctx context.Context) (operator.JobAnswer, error) {
	store, err := r.openJobStore(ctx)
	if err != nil {
		return operator.JobAnswer{}, err
	}
	defer store.close()

	deadline := time.Now().Add(r.wait)
	for ask := r.reconcileCmd != ""; ; {
		answer, err := store.run(ctx, r.execute)
		if err != nil || answer.Record == nil {
			return answer, err
		}
		var delay time.Duration
		switch rec := answer.Record; {
		case rec.State == onceward.StateRunning && time.Now().Before(deadline):
			delay = pollRunning
		case rec.State == onceward.StateUnknown && ask:
			delay, err = r.reconcile(ctx, store, rec)
			// It is asked again only at the end of a quiet period that --wait outlasts.
			ask = delay > 0 && delay <= time.Until(deadline)
			if !ask {
				delay = 0
			}
		default:
			return answer, nil
		}
		if err == nil {
			err = r.pause(ctx, delay)
		}
		if err != nil {
			return operator.JobAnswer{}, err
		}
	}
}

// pause sleeps, unless a signal or ctx stops it.
func (r *runner) pause(ctx context.Context, d time.Duration) error {
	if sig := job.Pending(r.signals); sig != nil {
		return stopped{sig}
	}
	for over := time.After(d); ; {
		select {
		case <-over:
			return nil
		case sig := <-r.signals:
			if job.Stops(sig) {
				return stopped{sig}
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// execute runs the command, and says what to record. lock may be nil.
func (r *runner) execute(ctx context.Context, attempt operator.Attempt, lock *os.File) operator.JobOutcome {
	if sig := job.Pending(r.signals); sig != nil {
		r.notStarted = stopped{sig}
		return r.outcome
	}
	command := job.Command{
		Args: r.args, Env: r.environment(attempt), Lock: lock,
		Stdin: r.stdin, Input: r.decrypted, Stdout: r.cmd.OutOrStdout(), Stderr: r.cmd.ErrOrStderr(), Keep: maxOutputBytes,
		Final: func(status int) bool { return status == 0 || slices.Contains(r.finalStatuses, status) },
		Lingering: func() {
			warn(r.cmd, "the command has exited; waiting for the processes that it started to close its output")
		},
	}
	if r.omitOutput {
		command.Keep = 0
	}
	r.result, r.notStarted = command.Run(ctx, r.signals)
	if r.notStarted == nil {
		r.outcome = r.outcomeOf(r.result)
	}
	return r.outcome
}

// environment is that of the command, and of --reconcile-cmd.
func (r *runner) environment(attempt operator.Attempt) []string {
	return append(os.Environ(),
		"ONCEWARD_OPERATION_ID="+attempt.OperationID, "ONCEWARD_ATTEMPT="+strconv.Itoa(attempt.Number),
		"ONCEWARD_SCOPE="+r.job.Scope, "ONCEWARD_KEY="+r.job.Key)
}

func (r *runner) outcomeOf(result *job.Result) operator.JobOutcome {
	o := operator.JobOutcome{State: onceward.StateUnknown, Cause: fmt.Sprintf("the command exited with status %d", result.Status)}
	switch {
	case result.Interrupted != nil:
		o.Cause = "the command was cut short: " + explain(result.Interrupted)
	case result.Signal != 0:
		o.Cause = fmt.Sprintf("the command was ended by a signal (%v)", result.Signal)
	case result.Status == 0:
		o.State = onceward.StateCompleted
	case result.Status == tempFail:
		o.State = onceward.StateRetryable
		return o
	case slices.Contains(r.finalStatuses, result.Status):
		o.State = onceward.StateFailed
	}
	o.OmitResponse = result.Overflowed && !r.omitOutput
	if !o.OmitResponse {
		o.Response = transcript{status: result.Status, stdout: result.Stdout, stderr: result.Stderr}.response()
	}
	return o
}

// conclude reports on an attempt of this process. recordErr is why its outcome is not recorded.
func (r *runner) conclude(recordErr error) exitStatus {
	if r.result == nil {
		if recordErr != nil {
			r.warnOf("its key could not be freed, and will need a verdict", recordErr)
		}
		return r.refuseStart()
	}
	writeErr := r.result.Close()
	if writeErr != nil {
		r.warnOf("the command's output could not be written", writeErr)
	}
	switch {
	case recordErr != nil:
		r.warnOf(r.outcome.Cause+", but that could not be recorded", recordErr)
		return exitNotRecorded
	case r.outcome.State == onceward.StateUnknown:
		warn(r.cmd, "%s, so its outcome is unknown. %s", r.outcome.Cause, r.verdictAdvice())
	case r.outcome.OmitResponse:
		warn(r.cmd, "the output is over %s and is not kept, so a repeat will exit with %d; send it to a file, or give --omit-output",
			human.Size(maxOutputBytes), exitNoOutput)
	}
	switch {
	case r.result.Interrupted != nil:
		return exitUnknown
	case r.result.Signal == syscall.SIGINT:
		job.Interrupt()
	case writeErr != nil && r.result.Status == 0:
		return exitNoOutput
	}
	return exitStatus(r.result.Status)
}

func (r *runner) refuseStart() exitStatus {
	if errors.As(r.notStarted, new(stopped)) {
		return r.notRun(r.notStarted)
	}
	r.warnOf("the command could not be started", r.notStarted)
	if errors.Is(r.notStarted, exec.ErrNotFound) || errors.Is(r.notStarted, fs.ErrNotExist) {
		return exitNotFound
	}
	return exitCannotStart
}

// notRun reports a failure or a signal that came before the command could run.
func (r *runner) notRun(err error) exitStatus {
	r.warnOf("the command was not run", err)
	stop, ok := errors.AsType[stopped](err)
	if !ok {
		return exitUnavailable
	}
	if stop.Signal == os.Interrupt {
		job.Interrupt()
	}
	return exitStatus(128 + stop.Signal.(syscall.Signal))
}

func (r *runner) refuseMismatch(mismatch *onceward.MismatchError) exitStatus {
	other := "another command, other arguments or other input"
	switch mismatch.Part {
	case "kind":
		other = "another --kind"
	case partArguments:
		other = "another command or other arguments"
	case partInput:
		other = "other input, or with another choice of --match-stdin"
	}
	warn(r.cmd, "the command was not run: the key %s was used with %s; give a new job a new key", human.Word(r.job.Key), other)
	return exitMismatch
}

// answerFrom answers from the record of an earlier run.
func (r *runner) answerFrom(rec *onceward.Record) exitStatus {
	switch {
	case rec.State == onceward.StateRunning:
		warn(r.cmd, "the command was not run: the key %s has been running since %s; --wait waits for it", human.Word(rec.Key), human.Moment(rec.UpdatedAt))
		return exitRunning
	case rec.State == onceward.StateUnknown:
		warn(r.cmd, "the command was not run: the outcome of its last run is unknown (%s). %s", rec.Error, r.verdictAdvice())
		return exitUnknown
	case rec.ResponseGone && rec.State == onceward.StateFailed:
		warn(r.cmd, "the command has already failed (%s), and its output is not kept", rec.Error)
		return exitNoOutput
	case rec.ResponseGone:
		warn(r.cmd, "the command has already completed, and its output is not kept")
		return exitNoOutput
	}
	kept := transcriptOf(rec)
	if err := kept.replay(r.cmd.OutOrStdout(), r.cmd.ErrOrStderr()); err != nil {
		r.warnOf("the stored output could not be written", err)
		return exitNoOutput
	}
	if rec.State == onceward.StateFailed && len(kept.stdout)+len(kept.stderr) == 0 && rec.ResolvedBy != "" {
		warn(r.cmd, "the command has already failed: %s", rec.Error)
	}
	return exitStatus(kept.status)
}

func (r *runner) verdictAdvice() string {
	db := shellWord(r.db)
	if server.MatchString(r.db) {
		db = "URL" // it may hold a password
	}
	return fmt.Sprintf("It runs again only after a verdict: %s resolve --db %s --scope %s --as completed|failed|retryable --reason TEXT -- %s",
		r.cmd.Parent().CommandPath(), db, shellWord(r.job.Scope), shellWord(r.job.Key))
}

func (r *runner) warnOf(what string, err error) {
	warn(r.cmd, "%s: %s", what, concealed(explain(r.app.withKeyAdvice(err))))
}
