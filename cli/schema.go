package cli

import (
	"cmp"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward/postgres"
)

func (a *app) schemaCommand() *cobra.Command {
	var name string
	cmd := &cobra.Command{
		Use:   "schema",
		Short: "Print the SQL that creates a store in PostgreSQL",
		Long: `Print the SQL that creates a store in PostgreSQL, for those who run their own
migrations. It connects to nothing.

The schema is the one that --schema names, or the store's URL, as in
postgres://host/database?schema=billing. Otherwise it is "onceward".`,
		Example: `  onceward schema | psql --single-transaction -v ON_ERROR_STOP=1 "$DATABASE_URL"
  onceward schema --schema billing > 001_onceward.sql`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			inURL, err := a.schemaInURL()
			switch {
			case err != nil:
				return err
			case name == "" && cmd.Flags().Changed("schema"):
				return usagef("--schema is empty; name one, or leave the flag out")
			case name != "" && inURL != "" && name != inURL:
				return usagef("--schema is %q, and the store's URL names %q; leave one of them out", name, inURL)
			}
			sql, err := postgres.SchemaSQL(cmp.Or(name, inURL))
			if err != nil {
				return err
			}
			if a.json {
				return emit(a.printer(cmd), map[string]string{"sql": sql})
			}
			_, err = io.WriteString(cmd.OutOrStdout(), sql)
			return err
		},
	}
	cmd.Flags().StringVar(&name, "schema", "", "the `NAME` of the schema")
	return cmd
}

// schemaInURL returns the schema that the store's URL names, or "" if it is a file or names none.
func (a *app) schemaInURL() (string, error) {
	db := cmp.Or(a.db, os.Getenv(dbVariable), a.opts.DB)
	if !server.MatchString(db) {
		return "", nil
	}
	return postgres.SchemaName(db)
}
