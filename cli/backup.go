package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

func (a *app) backupCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "backup FILE",
		Short: "Write a consistent copy of the store to a new file",
		Long: `Write a consistent copy of the store to a new file, which gets its name only once
it is whole. A live service goes on working, and writes the file itself, as its own user.
The copy knows that it is a backup, and starts no work until it is restored.
It is encrypted as the store is, and taking it needs no key.`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 || args[0] == "" || args[0] == "-" {
				return errors.New("name one new FILE to write the backup to")
			}
			if server.MatchString(args[0]) {
				return errors.New("a backup goes to a file; to fill a database, use copy")
			}
			return checkPath("the backup's name", args[0])
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			path := args[0]
			if !filepath.IsAbs(path) {
				here, err := os.Getwd()
				if err != nil {
					return err
				}
				path = here + string(filepath.Separator) + path // Abs would misread ".." after a link
			}
			defer interruptible(cmd)() // to remove the unfinished copy
			switch _, err := await(a, cmd, surveying, "backing up", operator.Backup, path); {
			case errors.Is(err, fs.ErrExist):
				return fmt.Errorf("%q exists, and a backup replaces nothing; name a new file", path)
			case err != nil:
				return err
			}
			report(a, cmd, map[string]string{"path": path}, "Wrote "+human.Word(path)+".")
			return nil
		},
	}
}
