package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

type resolveFlags struct {
	pick          selection
	verdict       verdictFlags
	export        exportFlags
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

  completed  It happened. Retries get --status, --header, and --body or
             --body-file. For work under Do, the body is the value as JSON.
  failed     It failed for good. Retries over HTTP get the response, or else 422.
             Under Do they get the reason.
  retryable  It did not happen. The next retry runs the work again.

With --step, the verdict is on one unknown step, and --body is its value as JSON.
The operation goes on once no step is unknown. Without --step, completed and failed
end the whole operation, also one that is unfinished.

With --amend, replace the response that an earlier verdict gave. --as must be what
that verdict said, so the work never runs again.

With --stdin, read the output of list --json, all of it before anything changes,
and resolve each record only if it is still at the revision listed. Records that
are not are reported as skipped, and the exit status is then 1.

--absent-from and --found-in pick among those records by looking for each one's
operation ID, or with --step the step's ID, in an export of the effects that happened,
saved as text of any layout. A record of which the export cannot tell is skipped.`,
		Example: `  onceward resolve --scope acme order-7 --as completed --reason 'the bank has it' --status 201 --body '{"id":"pay_7"}'
  onceward resolve --scope acme order-8 --step charge --as completed --reason 'the bank has it' --body '"ch_8"'
  onceward list --state unknown --error refused --json | onceward resolve --stdin --as retryable --reason 'never sent'
  onceward resolve --stdin --absent-from charges.csv --as retryable --reason 'not charged' < unknown.jsonl`,
		Args:              f.checkArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE:              func(cmd *cobra.Command, args []string) error { return a.resolve(cmd, &f, args) },
	}
	f.pick.addNameFlags(cmd)
	f.verdict.addFlags(cmd)
	f.export.addFlags(cmd)
	cmd.MarkFlagsMutuallyExclusive("step", "child")
	cmd.MarkFlagsMutuallyExclusive("amend", "absent-from")
	cmd.MarkFlagsMutuallyExclusive("amend", "found-in")
	cmd.Flags().Uint64Var(&f.revision, "revision", 0, "only if the record is still at revision `N`")
	cmd.Flags().BoolVar(&f.stdin, "stdin", false, "read the records from the output of list --json")
	cmd.Flags().BoolVar(&f.dryRun, "dry-run", false, "say what would be resolved, and change nothing")
	return cmd
}

func (f *resolveFlags) checkArgs(cmd *cobra.Command, args []string) error {
	if err := f.export.check(f.stdin, f.verdict.state); err != nil {
		return err
	}
	switch named := len(args) > 0 || f.pick.Scope != "" || f.pick.escaped || f.revision != 0; {
	case f.stdin && named:
		return errors.New("--stdin names the records, so leave out KEY, --scope, --revision and --escaped")
	case f.stdin && f.verdict.bodyFile == "-":
		return errors.New("--stdin takes standard input, so give --body-file a file")
	case f.stdin:
		return nil
	case f.pick.Scope == "":
		return errors.New("give --scope S and a KEY, or --stdin; inspect KEY finds the scope")
	case f.revision == 0 && cmd.Flags().Changed("revision"):
		return errors.New("no record is at revision 0; inspect shows the revision")
	}
	return oneKey(cmd, args)
}

// choice is the records that a verdict is for, and those that an export keeps from it.
type choice struct {
	refs     []operator.Ref
	excluded []excludedRecord
}

type excludedRecord struct {
	operator.Ref
	operator.Exclusion
}

func (f *resolveFlags) choose(cmd *cobra.Command) (choice, error) {
	if !f.stdin {
		return choice{refs: []operator.Ref{{Scope: f.pick.Scope, Key: f.pick.Key, Revision: f.revision}}}, nil
	}
	// Offline, the list at the other end of the pipe has the file until its last line.
	records, err := readListed(cmd.InOrStdin(), f.export.given(), f.verdict.step, maxRefs)
	if err != nil {
		return choice{}, err
	}
	exclusions := make([]operator.Exclusion, len(records))
	if f.export.given() {
		var found int
		if exclusions, found, err = f.export.exclusions(records); err != nil {
			return choice{}, err
		}
		warn(cmd, "the export has %d of the %s listed", found, human.Counted(len(records), "record"))
	}
	var c choice
	for i, rec := range records {
		if exclusions[i] == (operator.Exclusion{}) {
			c.refs = append(c.refs, rec.Ref)
		} else {
			c.excluded = append(c.excluded, excludedRecord{rec.Ref, exclusions[i]})
		}
	}
	return c, nil
}

func (a *app) resolve(cmd *cobra.Command, f *resolveFlags, args []string) error {
	if _, err := a.database(cmd); err != nil {
		return err
	}
	if err := f.pick.finish(args); err != nil {
		return err
	}
	if err := f.finishStep(); err != nil {
		return err
	}
	verdict, err := f.verdict.build(cmd.InOrStdin())
	if err != nil {
		return err
	}
	chosen, err := f.choose(cmd)
	if err != nil {
		return fmt.Errorf("nothing was changed: %w", err)
	}
	batch := operator.Batch{Verdict: verdict, Step: f.verdict.step, Amend: f.verdict.amend, By: a.author(), DryRun: f.dryRun}
	outcomes, failure := a.applyVerdict(cmd, batch, chosen.refs)
	if failure != nil && len(outcomes) == 0 {
		return failure
	}
	resolved, skipped := a.reportOutcomes(cmd, f, chosen, outcomes)
	if resolved > 0 && verdict.State == onceward.StateCompleted && verdict.Response.Status == 0 && len(verdict.Response.Body) == 0 {
		note := "with no --status or --body, retries are told that the work ran and its response is gone (410, or ErrResponseGone)"
		if batch.Step != "" {
			note = "with no --body, the next attempt goes on if the step returns nothing, and otherwise gets ErrResponseGone"
		}
		warn(cmd, "note: %s", note)
	}
	switch {
	case failure != nil || skipped == 0:
		return failure
	case f.stdin:
		return fmt.Errorf("skipped %d of %s", skipped, human.Counted(len(chosen.refs)+len(chosen.excluded), "record"))
	}
	why := outcomes[0].Why()
	if outcomes[0].Because == "" && outcomes[0].State == verdict.State && verdict.State != onceward.StateRetryable {
		why += "; if a verdict gave its response, --amend corrects that"
	}
	_, done := f.verbs()
	return fmt.Errorf("key %s in scope %s is not %s: %s%s", human.Word(f.pick.Key), human.Word(f.pick.Scope), done, why, f.pick.hint())
}

// finishStep reads --step as the other names are read.
func (f *resolveFlags) finishStep() (err error) {
	if f.pick.escaped {
		f.verdict.step, err = unescape(f.verdict.step)
		return err
	}
	if suspect := strayName("--step", f.verdict.step); suspect != "" {
		return usagef("%s", suspect)
	}
	return nil
}

// verbs returns what the command does, and its past tense.
func (f *resolveFlags) verbs() (do, done string) {
	if f.verdict.amend {
		return "amend", "amended"
	}
	return "resolve", "resolved"
}

// applyVerdict returns the outcomes of the first records, also with an error.
func (a *app) applyVerdict(cmd *cobra.Command, batch operator.Batch, refs []operator.Ref) (outcomes []operator.Outcome, err error) {
	need := writing
	if batch.DryRun || len(refs) == 0 {
		need = reading
	}
	err = a.withTarget(cmd, need, func(ctx context.Context, t operator.Target) (err error) {
		bar := a.startProgress(cmd, "resolving")
		defer bar.stop()
		batch.Records = refs
		outcomes, err = operator.ResolveAll(ctx, batch, bar.set, func(ctx context.Context, part operator.Batch) ([]operator.Outcome, error) {
			return operator.Resolve.Call(ctx, t, part)
		})
		return err
	})
	return outcomes, err
}

type outcomeJSON struct {
	nameJSON
	State  onceward.State `json:"state,omitzero"`
	Result string         `json:"result"`
	Why    string         `json:"why,omitzero"`
}

// reportOutcomes prints every outcome with --json. A table has only the skipped ones, and a count.
func (a *app) reportOutcomes(cmd *cobra.Command, f *resolveFlags, chosen choice, outcomes []operator.Outcome) (resolved, skipped int) {
	p := a.printer(cmd)
	do, done := f.verbs()
	result, verb := done, strings.ToUpper(done[:1])+done[1:]
	if f.dryRun {
		result, verb = "would_"+do, "Would "+do
	}
	if f.verdict.step != "" {
		verb += " the step " + human.Word(f.verdict.step) + " of"
	}
	show := func(object outcomeJSON) {
		if a.json || f.stdin && object.Result == "skipped" {
			_ = emit(p, object, object.Result, human.Word(object.Scope), human.Word(object.Key), object.Why)
		}
	}
	for i, outcome := range outcomes {
		object := outcomeJSON{nameJSON: nameObject(chosen.refs[i].Scope, chosen.refs[i].Key), State: outcome.State, Result: result}
		if outcome.Refusal == nil {
			resolved++
		} else {
			object.Result, object.Why = "skipped", outcome.Why()
			skipped++
		}
		show(object)
	}
	for _, rec := range chosen.excluded {
		object := outcomeJSON{nameJSON: nameObject(rec.Scope, rec.Key), Result: "not_picked", Why: rec.Why}
		if rec.Doubtful {
			object.Result = "skipped"
			skipped++
		}
		show(object)
	}
	if !a.json && (f.stdin || resolved > 0) {
		count := human.Counted(resolved, "record")
		notReached := len(chosen.refs) - len(outcomes)
		if meant := resolved + skipped + notReached; resolved < meant {
			count = fmt.Sprint(resolved, " of ", human.Counted(meant, "record"))
		}
		_ = p.row(fmt.Sprintf("%s %s as %v.", verb, count, f.verdict.state))
	}
	_ = p.flush()
	return resolved, skipped
}
