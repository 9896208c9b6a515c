package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

type sizesJSON struct {
	Before int64 `json:"bytes_before"`
	After  int64 `json:"bytes_after"`
}

func (a *app) compactCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "compact",
		Short: "Shrink the file, and drop the last traces of what was deleted",
		Long: `Shrink the file, and drop the last traces of what was deleted. It needs room for
a second copy of the data. A live service goes on reading and writing meanwhile.
A crash leaves the old file or the new one, whole.`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			sizes, err := await(a, cmd, writing, "compacting", operator.Compact, operator.None{})
			if err != nil {
				return err
			}
			report(a, cmd, sizesJSON(sizes), fmt.Sprintf("Compacted from %s to %s.", human.Size(sizes.Before), human.Size(sizes.After)))
			return nil
		},
	}
}
