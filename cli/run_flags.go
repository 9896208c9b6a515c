package cli

import (
	"errors"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/adapter"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

// runFlags is the command line of run.
type runFlags struct {
	job           operator.Job
	finalStatuses []int
	reconcileCmd  string

	matchStdin, omitOutput, mustExist bool

	wait, lockWait, lease         time.Duration
	quietPeriod, reconcileTimeout time.Duration
}

func (f *runFlags) add(cmd *cobra.Command) {
	f.job.Kind = "command"
	f.lockWait, f.quietPeriod, f.reconcileTimeout = time.Minute, 5*time.Minute, time.Minute

	flags := cmd.Flags()
	flags.SortFlags = false
	flags.SetInterspersed(false) // what follows the command's name is the command's
	addFlag(cmd, setText(&f.job.Scope), "scope", "the scope `S` of the key, such as cron")
	addFlag(cmd, setText(&f.job.Key), "key", "the key `K` of this one piece of work, such as invoices-2026-12")
	addFlag(cmd, setText(&f.job.Kind), "kind", "the `NAME` of this kind of work, for lists and filters (default: command)")
	flags.Func("final-status", "the exit statuses in `LIST`, such as 1,3, are failures for good, and are replayed", f.addFinalStatuses)
	flags.Var(spanFlag{to: &f.job.TTL}, "ttl", "forget the outcome after `D`, such as 90d, so that the key runs again (default: never)")
	flags.Var(spanFlag{to: &f.wait, orZero: true}, "wait", "wait `D` for a run of the key that is under way, or for its quiet period")
	flags.BoolVar(&f.matchStdin, "match-stdin", false, "read all of standard input first; a repeat must bring the same")
	flags.BoolVar(&f.omitOutput, "omit-output", false, "keep only the exit status, and let the command write straight to the terminal or file")
	addFlag(cmd, setText(&f.reconcileCmd), "reconcile-cmd",
		"if the outcome is unknown, run the shell `COMMAND`, which prints completed, failed, retryable or unknown")
	flags.Var(spanFlag{to: &f.reconcileTimeout}, "reconcile-timeout", "give --reconcile-cmd `D` to answer")
	flags.Var(spanFlag{to: &f.quietPeriod}, "quiet-period", "believe retryable only `D` after the interruption; longer than a call that the command made can take")
	flags.BoolVar(&f.mustExist, "must-exist", f.mustExist, "do not create the store, so that a missing volume is not taken for an empty one")
	flags.Var(spanFlag{to: &f.lockWait}, "lock-wait", "wait `D` for a file that is locked by a process with no admin socket")
	flags.Var(spanFlag{to: &f.lease}, "lease", "on PostgreSQL, take this process for dead `D` after it was last heard from (default: 15s)")
	// These fail only for a flag that does not exist.
	_ = cmd.MarkFlagRequired("scope")
	_ = cmd.MarkFlagRequired("key")
}

func (f *runFlags) addFinalStatuses(list string) error {
	items := strings.Fields(strings.ReplaceAll(list, ",", " "))
	if len(items) == 0 {
		return errors.New("it is empty")
	}
	for _, item := range items {
		status, err := strconv.Atoi(item)
		if err != nil || status < 1 || status == tempFail || status > maxStatus {
			return errors.New("give exit statuses such as 1,3, without 0, which completes, and 75, which lets the command run again")
		}
		f.finalStatuses = append(f.finalStatuses, status)
	}
	return nil
}

// substitution matches what only a shell fills in. Where there is none, as in a systemd unit,
// the key would be the same for ever, and only the first job would run.
var substitution = regexp.MustCompile("\\$[({A-Za-z_]|`.*`")

// bareStem matches what is left of "invoices-$MONTH" where that variable is not set.
var bareStem = regexp.MustCompile(`^[a-z][a-z_:./-]*[_:./-]$`)

// finish checks the flags before anything is opened or created.
func (f *runFlags) finish(args []string) error {
	if len(args) == 0 || args[0] == "" {
		return usagef("name the command after --, as in: run --scope cron --key invoices-2026-12 -- ./bill.sh")
	}
	for _, flag := range []struct{ name, value string }{{"--scope", f.job.Scope}, {"--key", f.job.Key}, {"--kind", f.job.Kind}} {
		switch suspect := strayName(flag.name, flag.value); {
		case suspect != "":
			return usagef("%s; correct it", suspect)
		case substitution.MatchString(flag.value) || human.Unexpanded(flag.value):
			return usagef("%s %s has a part that no shell has expanded; run this from a shell, with the value in double quotes", flag.name, human.Word(flag.value))
		case strings.HasPrefix(flag.value, "--"):
			return usagef("%s is followed by %s, as if its value had been left out", flag.name, human.Word(flag.value))
		}
	}
	if adapter.IsPlaceholderKey(f.job.Key) || bareStem.MatchString(f.job.Key) {
		return usagef("--key %s has a missing value in it, so other jobs would share it and not run; give a key that names this one", human.Word(f.job.Key))
	}
	if f.job.TTL == 0 {
		// The key of a scheduled job, such as a month, is tried for far longer than a request's.
		f.job.TTL = onceward.Forever
	}
	// Arguments may hold secrets, so only their digest is kept.
	const longestName = 255
	program := filepath.Base(args[0])
	f.job.Label = program[:min(len(program), longestName)]

	req := f.job.Request()
	req.Fingerprint = onceward.NoFingerprint
	return req.Validate()
}
