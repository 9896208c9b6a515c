package cli

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/oncekey"
)

type keygenJSON struct {
	Path string   `json:"path"`
	Key  string   `json:"key"`
	Keys []string `json:"keys"`
}

func (a *app) keygenCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "keygen FILE",
		Short: "Make a key file, or add a new key to one",
		Long: `Make a key file with mode 0600, or add a new key to one, which keeps its mode and
owner. It prints the key's ID, and never the key. No store is changed.

A proxy, job or service that is given the file encrypts its store. A store that is
encrypted already goes on with its present key until rekey.

Without its keys nobody can read a store or its backups. Keep a copy of the file
in another place, and keep the file off the disk that it protects.`,
		Example: "  onceward keygen /etc/onceward/once.key",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 || args[0] == "-" {
				return errors.New("name one key FILE, to make or to add to")
			}
			return checkPath("the key file's name", args[0])
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			path := args[0]
			keys, err := oncekey.AddToFile(path)
			if err != nil {
				return err
			}
			ids := idsOf(keys)
			added := ids[len(ids)-1]
			done := fmt.Sprintf("Made %s with the key %s.", human.Word(path), added)
			next := "Keep a copy in another place: without it, a store that it encrypts cannot be read."
			if len(ids) > 1 {
				done = fmt.Sprintf("Added the key %s to %s, which now has %d.", added, human.Word(path), len(ids))
				next = "Renew your copy of the file, give the file to every replica, and then run rekey."
			}
			report(a, cmd, keygenJSON{path, added, ids}, done, next)
			if info, err := os.Stat(path); err == nil && info.Mode()&0o004 != 0 && runtime.GOOS != "windows" {
				warn(cmd, "note: the mode of %q lets every user read it", path)
			}
			return nil
		},
	}
}
