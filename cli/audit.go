package cli

import (
	"cmp"
	"errors"
	"os"
	"os/user"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

// addByFlag is for a command whose action has an entry in the audit trail.
func (a *app) addByFlag(cmd *cobra.Command) *cobra.Command {
	addFlag(cmd, setText(&a.by), "by", "the `NAME` of who does it, for the audit trail (default your user name)")
	return cmd
}

// author returns the name that the command gives. It is empty if that cannot be told.
func (a *app) author() string {
	name := cmp.Or(strings.TrimSpace(a.by), os.Getenv("SUDO_USER"))
	if me, err := user.Current(); name == "" && err == nil {
		return me.Username
	}
	return name
}

func (a *app) auditCommand() *cobra.Command {
	var (
		pick selection
		in   operator.AuditListing
	)
	cmd := &cobra.Command{
		Use:   "audit [--since T] [--scope S] [KEY]",
		Short: "List who gave verdicts, and who purged, restored or repaired",
		Long: `List the audit trail, the oldest entry first: each verdict, amendment, purge,
restore, repair and action on the outbox. BY is the name that was given, and
IDENTITY is what the store observed.

An action on the whole store, such as a restore or a purge by state, has no scope,
so --scope leaves it out.`,
		Example:           "  onceward audit --since 7d\n  onceward audit --scope acme order-7 --json",
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := pick.finish(args); err != nil {
				return err
			}
			in.Filter.Since, in.Filter.Until, in.Filter.Scope, in.Filter.Key = pick.Since, pick.Until, pick.Scope, pick.Key
			p, listed := a.printer(cmd, "TIME", "ACTION", "BY", "IDENTITY", "SCOPE", "KEY", "WHAT"), 0
			err := stream(a, cmd, reading, noProgress, operator.Audit, in, func(item operator.AuditItem) error {
				listed++
				return emit(p, auditObject(&item.Entry), auditRow(&item.Entry)...)
			})
			if err == nil && listed == 0 {
				return pick.suspectNameError()
			}
			return err
		},
	}
	pick.addNameFlags(cmd)
	addFlag(cmd, setTime(&pick.Since), "since", "only at or after `T`: 90m, 7d, 2026-03-31 or RFC 3339")
	addFlag(cmd, setTime(&pick.Until), "until", "only before `T`")
	actions := strings.Join(driver.AuditActions(), ", ")
	addFlag(cmd, func(value string) error {
		action := strings.NewReplacer("-", "_", " ", "_").Replace(strings.ToLower(strings.TrimSpace(value)))
		if !slices.Contains(driver.AuditActions(), action) {
			return errors.New("use one of " + actions)
		}
		in.Filter.Action = onceward.AuditAction(action)
		return nil
	}, "action", "only this `ACTION`: "+actions, driver.AuditActions()...)
	cmd.Flags().BoolVar(&in.Filter.NewestFirst, "newest-first", false, "start with the latest entry")
	return cmd
}

type auditJSON struct {
	ID       string               `json:"id"`
	At       time.Time            `json:"at"`
	Action   onceward.AuditAction `json:"action"`
	By       string               `json:"by"`
	Identity string               `json:"identity"`
	nameJSON
	Kind        string         `json:"kind,omitzero"`
	Step        string         `json:"step,omitzero"`
	OperationID string         `json:"operation_id,omitzero"`
	State       onceward.State `json:"state,omitzero"`
	Reason      string         `json:"reason,omitzero"`
	Detail      string         `json:"detail,omitzero"`
	Count       int            `json:"count"`
}

func auditObject(e *onceward.AuditEntry) auditJSON {
	return auditJSON{
		ID: e.ID, At: e.At.UTC(), Action: e.Action, By: e.By, Identity: e.Identity, nameJSON: nameObject(e.Scope, e.Key),
		Kind: e.Kind, Step: e.Step, OperationID: e.OperationID, State: e.State, Reason: e.Reason, Detail: e.Detail, Count: e.Count,
	}
}

func auditRow(e *onceward.AuditEntry) []string {
	what := e.Detail
	switch e.Action {
	case onceward.AuditVerdict, onceward.AuditAmend:
		what = e.State.String() + ": " + e.Reason
		if e.Step != "" {
			what = "step " + human.Word(e.Step) + " " + what
		}
	case onceward.AuditPurge:
		what = human.Counted(e.Count, "record") + ": " + e.Detail
	case onceward.AuditOutboxRetry, onceward.AuditOutboxDrop:
		what = human.Counted(e.Count, "message") + ": " + e.Detail
	case onceward.AuditRestore:
		if e.Count > 0 {
			what = human.Counted(e.Count, "record") + " held as unknown: " + e.Detail
		}
	case onceward.AuditAcceptGap:
		what = human.Counted(e.Count, "record") + " became unknown: " + e.Detail
	}
	return []string{human.Moment(e.At), string(e.Action), wordOrDash(e.By), e.Identity, wordOrDash(e.Scope), wordOrDash(e.Key), what}
}

// wordOrDash is human.Word for a cell that may have no name.
func wordOrDash(name string) string {
	if name == "" {
		return "-"
	}
	return human.Word(name)
}
