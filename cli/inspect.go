package cli

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

// shownBody is how much of a body the table shows.
const shownBody = 2 << 10

func (a *app) inspectCommand() *cobra.Command {
	var pick selection
	cmd := &cobra.Command{
		Use:   "inspect [--scope S] KEY",
		Short: "Tell the story of one record",
		Long: `Tell the story of one record. Without --scope, look in every scope and show each
that has this key. Put -- before a key that starts with a dash.`,
		Args:              oneKey,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := pick.finish(args); err != nil {
				return err
			}
			found := 0
			show := func(e operator.Entry) error {
				found++
				if a.json {
					report(a, cmd, recordObject(e))
					return nil
				}
				if found > 1 {
					a.say(cmd, "")
				}
				a.printer(cmd).rows(append(recordRows(e.Record, time.Now()), a.advice(cmd, e.Record)...))
				return nil
			}
			err := stream(a, cmd, reading, "searching", operator.List, operator.Listing{Filter: pick.Filter, AnyScope: pick.Scope == ""}, show)
			if err != nil || found > 0 {
				return err
			}
			where := "any scope"
			if pick.Scope != "" {
				where = "scope " + human.Word(pick.Scope)
			}
			return fmt.Errorf("no such record: key %s in %s never began, was discarded or has expired%s", human.Word(pick.Key), where, pick.hint())
		},
	}
	pick.addNameFlags(cmd)
	return cmd
}

func oneKey(_ *cobra.Command, args []string) error {
	if len(args) != 1 {
		return fmt.Errorf("give one KEY, not %d", len(args))
	}
	return nil
}

// recordRows returns the rows that describe a record.
func recordRows(r *onceward.Record, now time.Time) (rows [][]string) {
	add := func(label, text string) {
		if text != "" {
			rows = append(rows, []string{label, text})
		}
	}
	when := func(t time.Time) string {
		if t.After(now) {
			return fmt.Sprintf("%s (in %s)", human.Moment(t), human.Span(t.Sub(now).Round(time.Second)))
		}
		return fmt.Sprintf("%s (%s ago)", human.Moment(t), human.Span(now.Sub(t).Round(time.Second)))
	}
	add("scope", human.Word(r.Scope))
	add("key", human.Word(r.Key))
	if r.Kind != "" {
		add("kind", human.Word(r.Kind))
	}
	add("what it was", r.Label)
	add("state", fmt.Sprintf("%v since %s", r.State, when(r.UpdatedAt)))
	if r.Overdue {
		add("overdue", "since "+when(r.Deadline))
	} else if !r.Deadline.IsZero() {
		add("time limit", when(r.Deadline))
	}
	add("attempts", fmt.Sprintf("%d, the first at %s", r.Attempt, when(r.CreatedAt)))
	if r.OperationID != "" {
		add("operation ID", human.Word(r.OperationID))
	}
	if r.OperationIDLost {
		add("", "the work may have run under another, which a restore has lost")
	}
	if len(r.Input) > 0 {
		add("input", human.Counted(len(r.Input), "byte")+", kept for a resumer and not shown")
	}
	for _, name := range slices.Sorted(maps.Keys(r.Notes)) {
		add("note", human.Word(name)+" = "+human.Word(r.Notes[name]))
	}
	rows = append(rows, stepRows(r.Steps)...)
	if r.Error != "" {
		add("last error", r.Error)
		add("", "at "+when(r.ErrorAt))
	}
	if r.ResolvedBy != "" {
		add("resolved", fmt.Sprintf("by %s at %s", human.Word(r.ResolvedBy), when(r.ResolvedAt)))
		add("reason", r.Reason)
	}
	rows = append(rows, historyRows(r.History)...)
	switch {
	case r.State == onceward.StateRunning:
		add("expires", "not while it runs")
	case r.Unfinished:
		add("expires", "not while it is unfinished")
	case r.ExpiresAt.IsZero() && r.State == onceward.StateUnknown:
		add("expires", "not before its verdict")
	case r.ExpiresAt.IsZero():
		add("expires", "never")
	default:
		add("expires", when(r.ExpiresAt))
	}
	add("revision", strconv.FormatUint(r.Revision, 10))
	return append(rows, responseRows(r)...)
}

func responseRows(r *onceward.Record) (rows [][]string) {
	resp := &r.Response
	if r.ResponseGone {
		rows = append(rows, []string{"response", "not kept; a retry is told that the work ran"})
	} else if r.State == onceward.StateCompleted && resp.Status == 0 && len(resp.Body) == 0 {
		rows = append(rows, []string{"response", "none was given; a retry is told that the work ran"})
	}
	if resp.Status != 0 {
		rows = append(rows, []string{"status", strconv.Itoa(resp.Status)})
	}
	fields := func(label string, fields map[string][]string) {
		for _, name := range slices.Sorted(maps.Keys(fields)) {
			for _, value := range fields[name] {
				rows = append(rows, []string{label, name + ": " + value})
			}
		}
	}
	fields("header", operator.WithoutCredentials(resp.Header))
	label := "body"
	for line := range strings.Lines(string(resp.Body[:min(len(resp.Body), shownBody)])) {
		rows, label = append(rows, []string{label, strings.TrimRight(line, "\r\n")}), ""
	}
	if len(resp.Body) > shownBody {
		rows = append(rows, []string{"", fmt.Sprintf("... %s in all; --json gives the whole body", human.Size(int64(len(resp.Body))))})
	}
	fields("trailer", operator.WithoutCredentials(resp.Trailer))
	return rows
}

// advice returns, for a record that waits for somebody, a command for each verdict, ready to paste.
func (a *app) advice(cmd *cobra.Command, r *onceward.Record) [][]string {
	if r.State != onceward.StateUnknown && !r.Unfinished {
		return nil
	}
	command, needs := a.resolveLines(cmd, r)
	const then = ", then run one of these, with what you found as the reason."
	rows, steps := [][]string{{}}, operator.UnknownSteps(r)
	say := func(lines ...string) { rows = append(rows, slices.Collect(slices.Chunk(lines, 1))...) }
	switch {
	case r.Unfinished:
		say("The next retry goes on with this work, and so does a resumer if it has an input. If neither will come, run one of these."+needs,
			"  If you have finished it by hand (add what retries should get: --status and --body, or for Do the value as a JSON --body):",
			command("", "completed", "it was finished by hand"),
			"  If you have undone what it did:",
			command("", "failed", "it was undone, and given up"))
		return rows
	case len(steps) > 0:
		for _, s := range steps {
			say("The step "+human.Word(s.Name)+" may have had its effect. Look it up by the step's ID"+then+needs,
				"  If it happened (add the step's value as a JSON --body):",
				command(s.Name, "completed", "it happened"),
				"  If it did not happen and no call is still under way, so that it may run again:",
				command(s.Name, "retryable", "it did not happen"),
				"  If it did not happen and must not:",
				command(s.Name, "failed", "it did not happen, and was given up"))
		}
		return rows
	case r.OperationID == "" || r.OperationIDLost:
		say("The effect may have happened, and its operation ID is lost. Look it up by your own data" + then + needs)
	case r.InSteps:
		say("Its steps may have had their effects. Look each up by its own ID, which is ChildID(NAME) and which the console shows" + then + needs)
	default:
		say("The effect may have happened. Look it up by its operation ID" + then + needs)
	}
	if r.InSteps {
		say("  Steps that are not shown as finished may have run too. First resolve each that did, with --step NAME --as completed.")
	}
	say("  If it happened (add what retries should get: --status and --body, or for Do the value as a JSON --body):",
		command("", "completed", "it happened"),
		"  If it did not happen and no call is still under way, so that it may run again:",
		command("", "retryable", "it did not happen"),
		"  If it did not happen and must not:",
		command("", "failed", "it did not happen, and was given up"))
	return rows
}

// resolveLines returns the maker of command lines that resolve a record or one of its steps, and a
// sentence on what they need, if anything.
func (a *app) resolveLines(cmd *cobra.Command, r *onceward.Record) (command func(step, verdict, reason string) string, needs string) {
	start := cmd.Parent().CommandPath() + " resolve"
	switch db, _ := a.database(cmd); {
	case a.db == "" && db == a.opts.DB: // the binary knows its own store
	case server.MatchString(db): // it may hold a password
		start += ` --db="$` + dbVariable + `"`
		needs = " They need " + dbVariable + " to name the database."
	default:
		start += " --db=" + shellWord(db)
	}
	return func(step, verdict, reason string) string {
		start, scope, key := start, r.Scope, r.Key
		if !human.Printable(scope) || !human.Printable(key) || !human.Printable(step) || strayName("--step", step) != "" {
			start, scope, key, step = start+" --escaped", human.Escape(scope), human.Escape(key), human.Escape(step)
		}
		if step != "" {
			start += " --step=" + shellWord(step)
		}
		last := shellWord(key)
		if strings.HasPrefix(key, "-") {
			last = "-- " + last
		}
		return fmt.Sprintf("    %s --revision=%d --as=%s --reason='%s' --scope=%s %s", start, r.Revision, verdict, reason, shellWord(scope), last)
	}, needs
}
