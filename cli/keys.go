package cli

// This file gives every command its keys.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/operator"
	"github.com/onceward/onceward/oncekey"
)

const (
	keyFileFlag     = "key-file"
	keyFileVariable = "ONCEWARD_KEY_FILE"
)

// createsStores names the commands that refuse an empty variable, since a template's missing
// value would have them make a plain store.
var createsStores = []string{"proxy", "run", "copy"}

// chooseKeys puts the key file that the command line names in place of a mounted command's keys.
// The file is read only when a store asks for it, so a command that reaches a service needs no access to it.
func (a *app) chooseKeys(cmd *cobra.Command) error {
	source := keyFileVariable
	path, set := os.LookupEnv(keyFileVariable)
	if flag := cmd.Flag(keyFileFlag); flag != nil && flag.Changed {
		source, path = "--"+keyFileFlag, flag.Value.String()
	} else if !set || path == "" && !slices.Contains(createsStores, cmd.Name()) {
		return nil
	}
	if err := checkPath(source, path); err != nil {
		return err
	}
	a.opts.Store.Keys = oncekey.File(path)
	return nil
}

// withKeyAdvice says how a command is given the key that an error asks for.
func (a *app) withKeyAdvice(err error) error {
	if errors.Is(err, onceward.ErrKeyNeeded) && a.opts.Store.Keys == nil {
		return fmt.Errorf("%w. This command takes the keys from --%s FILE or %s", err, keyFileFlag, keyFileVariable)
	}
	return err
}

// openAsItIs is openStore for an operator's command, which leaves a plain store plain. Keys would
// turn its encryption on, and a variable that was meant for another store would lock its service out.
func openAsItIs(ctx context.Context, db string, opts onceward.Options) (*onceward.Store, error) {
	if opts.Keys != nil && !opts.ReadOnly {
		keyless := opts
		keyless.Keys = nil
		if store, err := openStore(ctx, db, keyless, 0); !errors.Is(err, onceward.ErrKeyNeeded) {
			return store, err
		}
	}
	return openStore(ctx, db, opts, 0)
}

func idsOf(keys []oncekey.Key) []string {
	ids := make([]string, len(keys))
	for i, key := range keys {
		ids[i] = key.ID()
	}
	return ids
}

// namedKeys returns "the key A" or "the keys A, B".
func namedKeys(ids []string) string {
	if len(ids) == 1 {
		return "the key " + ids[0]
	}
	return "the keys " + strings.Join(ids, ", ")
}

// warnOfUncheckedValues says so if a check of the store could not look into its values.
func (a *app) warnOfUncheckedValues(cmd *cobra.Command) error {
	var lacking []string
	err := a.withTarget(cmd, surveying, func(ctx context.Context, t operator.Target) error {
		store, own := t.(*onceward.Store)
		if !own {
			return nil // a service has its keys
		}
		stats, err := store.Stats(ctx)
		given, _ := a.givenKeys(ctx) // those that cannot be had are lacking
		lacking = slices.DeleteFunc(slices.Clone(stats.Encryption.Needed), func(id string) bool { return slices.Contains(given, id) })
		return err
	})
	if len(lacking) > 0 {
		warn(cmd, "note: only the structure and the checksums were checked; to check the encrypted values too, give --%s with %s", keyFileFlag, namedKeys(lacking))
	}
	return err
}
