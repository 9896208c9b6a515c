package cli

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward/postgres"
)

func (a *app) schemaCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "schema",
		Short: "Print the SQL that creates a store in PostgreSQL",
		Long: `Print the SQL that creates a store in PostgreSQL, for those who run their own
migrations. It connects to nothing.`,
		Example: `  onceward schema | psql --single-transaction -v ON_ERROR_STOP=1 "$DATABASE_URL"`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if a.json {
				return emit(a.printer(cmd), map[string]string{"sql": postgres.Schema()})
			}
			_, err := io.WriteString(cmd.OutOrStdout(), postgres.Schema())
			return err
		},
	}
}
