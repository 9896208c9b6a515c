package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

type tallyJSON struct {
	Records   int64 `json:"records"`
	Running   int64 `json:"running"`
	Completed int64 `json:"completed"`
	Failed    int64 `json:"failed"`
	Retryable int64 `json:"retryable"`
	Unknown   int64 `json:"unknown"`
}

func (sum *tallyJSON) add(t operator.Tally) {
	sum.Records += t.Running + t.Completed + t.Failed + t.Retryable + t.Unknown
	sum.Running += t.Running
	sum.Completed += t.Completed
	sum.Failed += t.Failed
	sum.Retryable += t.Retryable
	sum.Unknown += t.Unknown
}

type scopeJSON struct {
	Scope      string `json:"scope"`
	ScopeBytes []byte `json:"scope_base64,omitzero"`
	tallyJSON
}

func (a *app) scopesCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "scopes",
		Short: "List the scopes, with the number of records in each state",
		RunE: func(cmd *cobra.Command, _ []string) error {
			p := a.printer(cmd, "SCOPE", "RECORDS", "RUNNING", "COMPLETED", "FAILED", "RETRYABLE", "UNKNOWN")
			return stream(a, cmd, reading, listing("counting", cmd.OutOrStdout()), operator.Count, onceward.Filter{}, func(t operator.Tally) error {
				s := scopeJSON{Scope: t.Scope, ScopeBytes: nameObject(t.Scope, "").ScopeBytes}
				s.add(t)
				return emit(p, s, human.Word(t.Scope), fmt.Sprint(s.Records), fmt.Sprint(s.Running), fmt.Sprint(s.Completed),
					fmt.Sprint(s.Failed), fmt.Sprint(s.Retryable), fmt.Sprint(s.Unknown))
			})
		},
	}
}
