package cli

import (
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
			listed := 0
			in := operator.Listing{Filter: pick.Filter, Brief: true}
			err := stream(a, cmd, reading, listing("listing", cmd.OutOrStdout()), operator.List, in, func(e operator.Entry) error {
				listed++
				if a.json {
					return emit(p, recordObject(e.Record))
				}
				return p.row(listRow(e.Record)...)
			})
			if err == nil && listed == 0 {
				return pick.suspectNameError()
			}
			return err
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
