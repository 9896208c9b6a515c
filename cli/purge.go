package cli

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

type purgeFlags struct {
	pick                      selection
	yes, dryRun, all, damaged bool
}

// endOfTime is the bound that picks every record.
var endOfTime = time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC)

func (f *purgeFlags) filtered() bool { return f.pick.Filter != onceward.Filter{} }

// unconfirmed ends a purge that only said what it would do. Without --dry-run that is
// no success: a script that erases data must not take it for one.
func (f *purgeFlags) unconfirmed() error {
	switch {
	case f.dryRun:
		return nil
	case !f.filtered() && !f.all && !f.damaged:
		return usagef("nothing was deleted; pick records, as with --scope, or give --all, and add --yes. To remove only what has expired, run sweep")
	}
	return usagef("nothing was deleted; add --yes to go ahead")
}

func (a *app) purgeCommand() *cobra.Command {
	var f purgeFlags
	cmd := &cobra.Command{
		Use:   "purge (--scope S [KEY] | FILTER... | --all | --damaged) --yes",
		Short: "Delete records before they expire",
		Long: `Delete the records that match every flag given. A retry of a deleted key runs the
work again. Running work is never deleted. Without --yes, say what would be deleted.

The bytes stay in the file's free pages until compact.

With --damaged, remove what check names. A damaged record is not deleted but becomes
unknown, so that its retry does not run. A file is rebuilt from all that is sound.`,
		Example: "  onceward purge --scope acme\n  onceward purge --scope acme --yes && onceward compact",
		Args:    cobra.MaximumNArgs(1),

		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			switch err := f.pick.finish(args); {
			case err != nil:
				return err
			case f.pick.suspect != "":
				return f.pick.suspectNameError()
			case (f.damaged || f.all) && f.filtered():
				return usagef("--all and --damaged cannot be narrowed; leave out either that flag, or KEY and the flags that pick records")
			case f.damaged:
				return a.purgeDamaged(cmd, &f)
			case f.pick.Key != "" && f.pick.Scope == "":
				return usagef("give the key's --scope too; inspect KEY finds it")
			case f.pick.State == onceward.StateRunning:
				return usagef("running work is never purged; wait for it, or stop its service")
			case f.yes && f.all:
				return a.purge(cmd, onceward.Filter{Until: endOfTime})
			case f.yes && f.filtered():
				return a.purge(cmd, f.pick.Filter)
			}
			return a.previewPurge(cmd, &f)
		},
	}
	f.pick.addFilterFlags(cmd)
	cmd.Flags().BoolVar(&f.yes, "yes", false, "really delete")
	cmd.Flags().BoolVar(&f.dryRun, "dry-run", false, "say what would be deleted, and exit 0")
	cmd.Flags().BoolVar(&f.all, "all", false, "pick every record")
	cmd.Flags().BoolVar(&f.damaged, "damaged", false, "remove what check names; each damaged record becomes unknown")
	cmd.MarkFlagsMutuallyExclusive("yes", "dry-run")
	cmd.MarkFlagsMutuallyExclusive("all", "damaged")
	return cmd
}

type purgedJSON struct {
	Deleted int `json:"deleted"`
	Kept    int `json:"kept"`
}

func (a *app) purge(cmd *cobra.Command, f onceward.Filter) error {
	done, err := await(a, cmd, writing, "purging", operator.Purge, f)
	if err != nil && done == (onceward.Purged{}) && !errors.Is(err, onceward.ErrDamaged) {
		return err
	}
	if err == nil && done == (onceward.Purged{}) && f.Scope+f.Kind != "" {
		warn(cmd, "note: no record matched. Names match exactly, letter case included; scopes and list show them")
	}
	if err == nil && done.Kept > 0 {
		err = fmt.Errorf("kept %s, still running or changed meanwhile; run this again later", human.Counted(done.Kept, "record"))
	} else if errors.Is(err, onceward.ErrDamaged) {
		err = fmt.Errorf("passed over damage; check says how to remove it: %w", err)
	}
	report(a, cmd, purgedJSON(done), fmt.Sprintf("Deleted %s.", human.Counted(done.Deleted, "record")))
	return err
}

type previewJSON struct {
	WouldDelete int64 `json:"would_delete"`
	tallyJSON
}

func (a *app) previewPurge(cmd *cobra.Command, f *purgeFlags) error {
	var sum tallyJSON
	err := stream(a, cmd, reading, "counting", operator.Count, f.pick.Filter, func(t operator.Tally) error {
		sum.add(t)
		return nil
	})
	if err != nil && !errors.Is(err, errSkippedDamage) {
		return err
	}
	deletable := sum.Records - sum.Running
	text := fmt.Sprintf("Would delete %s: %d completed, %d failed, %d retryable, %d unknown.",
		human.Counted(deletable, "record"), sum.Completed, sum.Failed, sum.Retryable, sum.Unknown)
	if deletable > 0 {
		text += " A retry of any of them would run the work again."
	}
	if sum.Running > 0 {
		text += fmt.Sprintf(" Would keep %d running.", sum.Running)
	}
	report(a, cmd, previewJSON{deletable, sum}, text)
	if err != nil {
		return err
	}
	return f.unconfirmed()
}
