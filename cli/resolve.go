package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/operator"
)

type resolveFlags struct {
	pick          selection
	verdict       verdictFlags
	revision      uint64
	stdin, dryRun bool
}

func (a *app) resolveCommand() *cobra.Command {
	var f resolveFlags
	cmd := &cobra.Command{
		Use:   "resolve (--scope S KEY | --stdin) --as completed|failed|retryable --reason TEXT",
		Short: "Say what became of unknown records",
		Long: `Say what became of unknown records. The verdict applies at once, and completed
and failed are final.

  completed  It happened. Retries get --status, --header and --body. For work
             under Do, --body is the value as JSON.
  failed     It failed for good. Retries over HTTP get the response, or else 422.
             Under Do they get the reason.
  retryable  It did not happen. The next retry runs the work again.

With --stdin, read the output of list --json, all of it before anything changes,
and resolve each record only if it is still at the revision listed. Records that
are not are reported as skipped, and the exit status is then 1.`,
		Example: `  onceward resolve --scope acme order-7 --as completed --reason 'the bank has it' --status 201 --body '{"id":"pay_7"}'
  onceward list --state unknown --error refused --json | onceward resolve --stdin --as retryable --reason 'never sent'`,
		Args:              f.checkArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE:              func(cmd *cobra.Command, args []string) error { return a.resolve(cmd, &f, args) },
	}
	f.pick.addNameFlags(cmd)
	f.verdict.addFlags(cmd)
	cmd.Flags().Uint64Var(&f.revision, "revision", 0, "only if the record is still at revision `N`")
	cmd.Flags().BoolVar(&f.stdin, "stdin", false, "read the records from the output of list --json")
	cmd.Flags().BoolVar(&f.dryRun, "dry-run", false, "say what would be resolved, and change nothing")
	return cmd
}

func (f *resolveFlags) checkArgs(cmd *cobra.Command, args []string) error {
	switch named := len(args) > 0 || f.pick.Scope != "" || f.pick.escaped || f.revision != 0; {
	case f.stdin && named:
		return errors.New("--stdin names the records, so leave out KEY, --scope, --revision and --escaped")
	case f.stdin:
		return nil
	case f.pick.Scope == "":
		return errors.New("give --scope S and a KEY, or --stdin; inspect KEY finds the scope")
	case f.revision == 0 && cmd.Flags().Changed("revision"):
		return errors.New("no record is at revision 0; inspect shows the revision")
	}
	return oneKey(cmd, args)
}

func (a *app) resolve(cmd *cobra.Command, f *resolveFlags, args []string) error {
	_, noStore := a.database(cmd)
	verdict, err := f.verdict.build()
	if err := cmp.Or(err, f.pick.finish(args), noStore); err != nil {
		return err
	}
	refs := []operator.Ref{{Scope: f.pick.Scope, Key: f.pick.Key, Revision: f.revision}}
	if f.stdin {
		// Offline, the list at the other end of the pipe has the file until its last line.
		if refs, err = readRefs(cmd.InOrStdin()); err != nil {
			return fmt.Errorf("nothing was changed: %w", err)
		}
	}
	need := writing
	if f.dryRun || len(refs) == 0 {
		need = reading
	}
	var outcomes []operator.Outcome
	failure := a.withTarget(cmd, need, func(ctx context.Context, t operator.Target) error {
		bar := a.startProgress(cmd, "resolving")
		defer bar.stop()
		batch := operator.Batch{Verdict: verdict, By: f.verdict.author(), DryRun: f.dryRun}
		for batch.Records = range slices.Chunk(refs, operator.MaxBatch) {
			if err := ctx.Err(); err != nil {
				return err
			}
			// A batch that has begun is let finish, so that the report is exact.
			done, err := operator.Resolve.Call(context.WithoutCancel(ctx), t, batch)
			if err != nil {
				return err
			}
			outcomes = append(outcomes, done...)
			bar.set(int64(len(outcomes)), int64(len(refs)))
		}
		return nil
	})
	if failure != nil && len(outcomes) == 0 {
		return failure
	}
	resolved, err := a.reportOutcomes(cmd, f, refs, outcomes)
	if advice := replayAdvice(verdict); advice != "" && resolved > 0 {
		warn(cmd, "note: %s", advice)
	}
	switch skipped := len(outcomes) - resolved; {
	case failure != nil || err != nil || skipped == 0:
		return cmp.Or(failure, err)
	case f.stdin:
		return fmt.Errorf("skipped %d of %s", skipped, counted(len(refs), "record"))
	}
	return fmt.Errorf("key %s in scope %s is not resolved: %s%s", word(f.pick.Key), word(f.pick.Scope), refusal(outcomes[0]), f.pick.hint())
}

type outcomeJSON struct {
	nameJSON
	State  string `json:"state,omitzero"`
	Result string `json:"result"`
	Why    string `json:"why,omitzero"`
}

// reportOutcomes prints every outcome with --json. A table has only the skipped ones, and a count.
func (a *app) reportOutcomes(cmd *cobra.Command, f *resolveFlags, refs []operator.Ref, outcomes []operator.Outcome) (resolved int, err error) {
	p := a.printer(cmd)
	result, verb := "resolved", "Resolved"
	if f.dryRun {
		result, verb = "would_resolve", "Would resolve"
	}
	for i, outcome := range outcomes {
		object := outcomeJSON{nameJSON: nameObject(refs[i].Scope, refs[i].Key), Result: result}
		if outcome.State != 0 {
			object.State = outcome.State.String()
		}
		if outcome.Refusal == nil {
			resolved++
		} else {
			object.Result, object.Why = "skipped", refusal(outcome)
		}
		if a.json || f.stdin && outcome.Refusal != nil {
			_ = emit(p, object, object.Result, word(object.Scope), word(object.Key), object.Why) // flush reports a failed write
		}
	}
	if !a.json && (f.stdin || resolved > 0) {
		count := counted(len(refs), "record")
		if resolved < len(refs) {
			count = fmt.Sprint(resolved, " of ", count)
		}
		_ = p.row(fmt.Sprintf("%s %s as %v.", verb, count, f.verdict.state))
	}
	return resolved, p.flush()
}

// refusal says why a verdict did not apply.
func refusal(o operator.Outcome) string {
	switch {
	case errors.Is(o.Refusal, onceward.ErrDamaged):
		return "it is damaged; run check"
	case o.State == 0:
		return "no such record"
	case o.State == onceward.StateRunning:
		return "it is still running"
	case o.State == onceward.StateUnknown:
		return "it has changed since that revision; look at it again"
	}
	return fmt.Sprintf("it is already %v", o.State)
}
