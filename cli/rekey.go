package cli

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

type rekeyedJSON struct {
	encryptionJSON
	Rewritten int64 `json:"rewritten"`
	// NoLongerNeeded names the keys that the store has used, or that the command was given, and that it does not need.
	NoLongerNeeded []string `json:"no_longer_needed"`
	Remains        string   `json:"remains,omitzero"`
}

func (a *app) rekeyCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "rekey",
		Short: "Encrypt all that is stored under the newest key",
		Long: `Encrypt all that is stored under the last key in the key file, and say which keys
are no longer needed. It also encrypts a plain store. It is safe to interrupt, and
to run again.

A live service goes on working. It reads its own key file again and does the work
itself, so it needs no restart unless it was started without keys, or with a copy
that does not change, such as a systemd credential. Give --key-file to have this
checked. On PostgreSQL, give every replica the new key first.

A file is compacted at the end, so that its free pages keep nothing old. That needs
room for a second copy of the data. Backups are not changed: each needs the keys
that the store had when it was taken.`,
		Example: "  onceward keygen once.key\n  onceward rekey --db keys.db --key-file once.key",
		RunE: func(cmd *cobra.Command, _ []string) error {
			given, err := a.givenKeys(cmd.Context())
			if err != nil {
				return err
			}
			var in operator.Rekeying
			if len(given) > 0 {
				in.Newest = given[len(given)-1]
			}
			done, err := await(a, cmd, encrypting, "encrypting", operator.Rekey, in)
			if err != nil {
				return err
			}
			unneeded := slices.Clone(done.Retired)
			for _, id := range given {
				if !slices.Contains(done.Needed, id) && !slices.Contains(unneeded, id) {
					unneeded = append(unneeded, id)
				}
			}
			report(a, cmd, rekeyedJSON{encryptionObject(done.Encryption), done.Rewritten, unneeded, done.Remains}, describeRekey(done, unneeded)...)
			if len(given) == 0 && done.Rewritten == 0 {
				warn(cmd, "note: %s is the newest key that the service has. If you have added another, see that the service reads that file, "+
					"and restart it if it has a copy, such as a systemd credential", done.Key)
			}
			return nil
		},
	}
}

// givenKeys returns the IDs of the command's own keys, if it has any.
func (a *app) givenKeys(ctx context.Context) ([]string, error) {
	if a.opts.Store.Keys == nil {
		return nil, nil
	}
	keys, err := a.opts.Store.Keys.Keys(ctx)
	return idsOf(keys), err
}

func describeRekey(done onceward.Rekeyed, unneeded []string) []string {
	sentences := []string{fmt.Sprintf("Rewrote %s. The store is %s.", human.Counted(done.Rewritten, "value"), operator.DescribeEncryption(done.Encryption))}
	if len(unneeded) > 0 {
		sentences = append(sentences, fmt.Sprintf("It no longer needs %s. Older backups still do, so keep a copy for as long as you keep them.", namedKeys(unneeded)))
	} else {
		sentences = append(sentences, "A backup from before the encryption is still plaintext.")
	}
	if done.Remains != "" {
		sentences = append(sentences, done.Remains)
	}
	return sentences
}
