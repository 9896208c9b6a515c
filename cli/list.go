package cli

import (
	"cmp"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/operator"
)

// errorColumn is how many characters of an error a row shows.
const errorColumn = 60

func (a *app) listCommand() *cobra.Command {
	var pick selection
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List the records that match",
		Long: `List the records that match every flag given, by scope and key; with
--state unknown, any that expire come first. The output of --json is what
resolve --stdin reads.`,
		Example: "  onceward list --state unknown --since 2h\n  onceward list --overdue --json",
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := pick.finish(nil); err != nil {
				return err
			}
			p := a.printer(cmd, "STATE", "SINCE", "ATTEMPT", "KIND", "SCOPE", "KEY", "LAST ERROR")
			damage := damageLog{cmd: cmd}
			listed := 0
			in := operator.Listing{Filter: pick.Filter, Brief: true}
			err := stream(a, cmd, reading, listing("listing", cmd.OutOrStdout()), operator.List, in, func(e operator.Entry) error {
				if damage.noted(e.Damage) {
					return nil
				}
				listed++
				if a.json {
					return emit(p, recordObject(e.Record))
				}
				return p.row(listRow(e.Record)...)
			})
			if err == nil && listed == 0 {
				err = pick.blameNames()
			}
			return cmp.Or(err, p.flush(), damage.err())
		},
	}
	pick.addFilterFlags(cmd)
	cmd.Flags().BoolVar(&pick.Overdue, "overdue", false, "only running work that is past its time limit")
	return cmd
}

func listRow(r *onceward.Record) []string {
	state, kind := r.State.String(), "-"
	if r.Overdue {
		state += ",overdue"
	}
	if r.Kind != "" {
		kind = word(r.Kind)
	}
	return []string{state, moment(r.UpdatedAt), strconv.Itoa(r.Attempt), kind, word(r.Scope), word(r.Key), errorCell(r.Error)}
}

func errorCell(text string) string {
	cell := fmt.Sprintf("%.*s", errorColumn, text)
	if cell != text {
		cell += "..."
	}
	return cell
}

// damageLog reports the damaged records that a command goes past, and then fails it:
// its answer is not the whole.
type damageLog struct {
	cmd *cobra.Command
	n   int
}

func (d *damageLog) noted(damage *operator.Fault) bool {
	if damage != nil {
		d.n++
		warn(d.cmd, "%s", explain(damage))
	}
	return damage != nil
}

func (d *damageLog) err() error {
	if d.n == 0 {
		return nil
	}
	return fmt.Errorf("passed over damage in %s; run check", counted(d.n, "place"))
}
