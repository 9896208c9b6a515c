package cli

import (
	"cmp"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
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
resolve --stdin reads. KIND shows what the request was, if it has no kind.`,
		Example: "  onceward list --state unknown --since 2h\n  onceward list --overdue --json\n  onceward list --unfinished",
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
					e.Record.History = nil // its states would mislead a grep for the record's
					return emit(p, recordObject(e))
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
	cmd.Flags().BoolVar(&pick.Unfinished, "unfinished", false, "only work that has made progress and waits to be resumed, which never expires")
	cmd.MarkFlagsMutuallyExclusive("overdue", "unfinished")
	return cmd
}

func listRow(r *onceward.Record) []string {
	state, kind := r.State.String(), "-"
	if r.Overdue {
		state += ",overdue"
	}
	if r.Unfinished {
		state += ",unfinished"
	}
	if name := cmp.Or(r.Kind, shorten(r.Label, errorColumn)); name != "" {
		kind = human.Word(name)
	}
	cause := r.Error
	if steps := operator.UnknownSteps(r); len(steps) > 0 {
		cause = "step " + human.Word(steps[0].Name) + ": " + steps[0].Error
	}
	return []string{state, human.Moment(r.UpdatedAt), strconv.Itoa(r.Attempt), kind, human.Word(r.Scope), human.Word(r.Key), errorCell(cause)}
}

func errorCell(text string) string { return shorten(text, errorColumn) }

// shorten cuts text to so many characters, and marks the cut.
func shorten(text string, characters int) string {
	cell := fmt.Sprintf("%.*s", characters, text)
	if cell != text {
		cell += "..."
	}
	return cell
}
