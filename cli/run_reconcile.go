package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/job"
	"github.com/onceward/onceward/internal/operator"
)

// reconcile asks --reconcile-cmd about an unknown record, and applies its verdict unless the
// record has changed meanwhile. If it is too early to believe that the work did not happen,
// it returns how much of the quiet period is left.
func (r *runner) reconcile(ctx context.Context, store jobStore, rec *onceward.Record) (quiet time.Duration, _ error) {
	if rec.OperationIDLost || rec.OperationID == "" { // a repair leaves none
		warn(r.cmd, "--reconcile-cmd is not asked, because the record has lost the operation ID under which the command ran")
		return 0, nil
	}
	ref := operator.Ref{Scope: rec.Scope, Key: rec.Key, Revision: rec.Revision}
	// The quiet period must be over before the look-up begins.
	var unknownFor time.Duration
	err := store.with(ctx, func(ctx context.Context, t operator.Target) (err error) {
		unknownFor, err = operator.TimeInState.Call(ctx, t, ref)
		return err
	})
	if errors.Is(err, onceward.ErrChanged) || errors.Is(err, onceward.ErrNotFound) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}

	verdict, err := r.askReconciler(ctx, rec)
	switch {
	case errors.As(err, new(stopped)):
		return 0, err
	case err != nil:
		r.warnOf("--reconcile-cmd gave no verdict", err)
		return 0, nil
	case verdict.State == onceward.StateUnknown:
		return 0, nil
	case verdict.State == onceward.StateRetryable && !verdict.Certain && unknownFor < r.quietPeriod:
		quiet = r.quietPeriod - unknownFor
		warn(r.cmd, "--reconcile-cmd says retryable, which counts only after the quiet period: a call that the command made may still land in the next %v",
			(quiet + time.Second).Truncate(time.Second))
		return quiet, nil
	}
	// If the record has changed, the verdict is refused, and the next try meets what it is now.
	return 0, store.with(ctx, func(ctx context.Context, t operator.Target) error {
		_, err := operator.Resolve.Call(ctx, t, operator.Batch{Records: []operator.Ref{ref}, Verdict: verdict, By: "reconciler"})
		return err
	})
}

func (r *runner) askReconciler(ctx context.Context, rec *onceward.Record) (onceward.Verdict, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, r.reconcileTimeout, fmt.Errorf("it has not answered within the --reconcile-timeout of %v", r.reconcileTimeout))
	defer cancel()
	shell := []string{"/bin/sh", "-c"}
	if runtime.GOOS == "windows" {
		shell = []string{"powershell", "-NoProfile", "-NonInteractive", "-Command"}
	}
	command := job.Command{
		Args: append(shell, r.reconcileCmd), Env: r.environment(operator.Attempt{OperationID: rec.OperationID, Number: rec.Attempt}),
		Stdout: io.Discard, Stderr: r.cmd.ErrOrStderr(), Keep: maxOutputBytes,
	}
	result, err := command.Run(ctx, r.signals)
	if err != nil {
		return onceward.Verdict{}, err
	}
	_ = result.Close() // only its standard error was being written
	switch {
	case result.StoppedBy != nil:
		// Even if it has answered, the command is not to start now.
		return onceward.Verdict{}, stopped{result.StoppedBy}
	case result.Interrupted != nil:
		return onceward.Verdict{}, result.Interrupted
	case result.Status != 0:
		return onceward.Verdict{}, fmt.Errorf("it exited with status %d", result.Status)
	case result.Overflowed:
		return onceward.Verdict{}, fmt.Errorf("it printed more than %s", human.Size(maxOutputBytes))
	}
	verdict, err := parseVerdict(result.Stdout)
	if r.omitOutput {
		verdict.Response.Body = nil
	}
	return verdict, err
}

// parseVerdict reads the first line that is not blank. The rest is the standard output that
// repeats get. An exit status is no verdict, because a script so easily ends with 0 by accident.
func parseVerdict(printed []byte) (onceward.Verdict, error) {
	line, rest, _ := bytes.Cut(bytes.TrimLeft(printed, "\ufeff \t\r\n"), []byte("\n"))
	words := strings.ToLower(strings.Join(strings.Fields(string(line)), " "))
	v := onceward.Verdict{Reason: "--reconcile-cmd said " + words}
	output := transcript{stdout: rest}
	switch words {
	case "completed":
		v.State, v.Response = onceward.StateCompleted, output.response()
	case "failed":
		v.State, v.Response = onceward.StateFailed, output.response()
	case "retryable", "retryable certain":
		v.State, v.Certain = onceward.StateRetryable, words != "retryable"
	case "unknown":
		v.State = onceward.StateUnknown
	default:
		number, failed := strings.CutPrefix(words, "failed ")
		status, err := strconv.Atoi(number)
		if !failed || err != nil || status < 1 || status > maxStatus || status == tempFail {
			return onceward.Verdict{}, fmt.Errorf("its first line is %.60q; print completed, failed, failed STATUS, retryable, retryable certain or unknown", line)
		}
		output.status = status
		v.State, v.Response = onceward.StateFailed, output.response()
	}
	return v, nil
}
