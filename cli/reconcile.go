package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward/internal/operator"
)

type reconciledJSON struct {
	Resolved   int `json:"resolved"`
	Unresolved int `json:"unresolved"`
	Skipped    int `json:"skipped"`
}

func (a *app) reconcileCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "reconcile",
		Short: "Ask the service's reconcilers about every unknown record now",
		Long: `Ask the service's reconcilers about every unknown record now, without waiting
for their backoff. While the service is down, only a binary that mounts these
commands with the service's options has the reconcilers.`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			done, err := await(a, cmd, reconciling, "reconciling", operator.Reconcile, operator.None{})
			if err != nil {
				return err
			}
			if done.Unresolved > 0 {
				warn(cmd, `note: a record stays unknown if its look-up fails or cannot tell, and "it did not happen" counts only after the quiet period`)
			}
			if done.Skipped > 0 {
				warn(cmd, "note: no reconciler was at hand for %s; use resolve or, if their kind has one, run this while the service is up or from its own binary",
					counted(done.Skipped, "record"))
			}
			return report(a, cmd, reconciledJSON(done),
				fmt.Sprintf("Resolved %s; %d still unknown, %d not asked about.", counted(done.Resolved, "record"), done.Unresolved, done.Skipped))
		},
	}
}
