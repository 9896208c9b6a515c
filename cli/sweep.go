package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

func (a *app) sweepCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "sweep",
		Short: "Remove what has expired, as a running service does by itself",
		RunE: func(cmd *cobra.Command, _ []string) error {
			n, err := await(a, cmd, writing, "sweeping", operator.Sweep, operator.None{})
			if err != nil {
				return err
			}
			report(a, cmd, map[string]int{"swept": n}, fmt.Sprintf("Swept %s.", human.Counted(n, "record")))
			return nil
		},
	}
}
