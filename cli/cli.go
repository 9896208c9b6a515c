// Package cli is the onceward command. A service can mount it in its own binary, where
// it has the service's reconcilers even while the service is down.
package cli

import (
	"cmp"
	"runtime/debug"
	"sync/atomic"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
)

// Options fits the command to a service. The zero value gives the stock command.
type Options struct {
	// DB is the store to use if neither --db nor ONCEWARD_DB names one.
	DB string
	// Store is what the service gives to [onceward.Open], for when no service holds the
	// file. Each command sets ReadOnly, MustExist, Salvage, LockWait, Journal and SingleFile
	// itself, and only reconcile runs the Reconcilers, unless it is given a URL to ask.
	// --key-file or ONCEWARD_KEY_FILE takes the place of its Keys.
	Store onceward.Options
}

// app is what the commands share.
type app struct {
	opts Options
	db   string // --db; read it through database
	json bool
	by   string   // --by; read it through author
	out  *printer // use it through printer
	// bar is the latest that was started, for the store's log to step around.
	bar atomic.Pointer[progress]
}

// New returns the command, to run with [Execute] or to add to a program's own.
func New(opts Options) *cobra.Command {
	a := &app{opts: opts}
	root := &cobra.Command{
		Use:   "onceward",
		Short: "Inspect and repair an idempotency store",
		Long: `Inspect and repair an idempotency store.

Commands work the same on a closed file and, through its admin socket, on a
service that holds the file. The exit status is 0, 1 for a failure or no such
record, and 2 for wrong usage.`,
		Version: version(),
	}
	root.PersistentFlags().StringVar(&a.db, "db", "", "the store's `PATH`, or a postgres:// URL (default $"+dbVariable+")")
	root.PersistentFlags().String(keyFileFlag, "", "the `FILE` with the keys of an encrypted store, as keygen makes it (default $"+keyFileVariable+")")
	root.PersistentFlags().BoolVar(&a.json, "json", false, "print one JSON object a line")
	root.AddCommand(
		a.statsCommand(),
		a.scopesCommand(),
		a.listCommand(),
		a.inspectCommand(),
		a.addByFlag(a.uiCommand()),
		a.addByFlag(a.resolveCommand()),
		a.reconcileCommand(),
		a.addByFlag(a.purgeCommand()),
		a.sweepCommand(),
		a.outboxCommand(),
		a.auditCommand(),
		a.checkCommand(),
		a.backupCommand(),
		a.addByFlag(a.restoreCommand()),
		a.compactCommand(),
		a.keygenCommand(),
		a.rekeyCommand(),
		a.copyCommand(),
		a.schemaCommand(),
		a.proxyCommand(),
		a.healthCommand(),
		a.runCommand(),
	)
	a.standardize(root)
	root.AddCommand(helpTopics()...)
	return root
}

// version is that of this module, also where it is a dependency of a service.
func version() string {
	const module, unknown = "github.com/onceward/onceward", "(devel)"
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, m := range append(info.Deps, &info.Main) {
			if m.Path == module {
				return cmp.Or(m.Version, unknown)
			}
		}
	}
	return unknown
}
