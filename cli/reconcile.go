package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
	"github.com/onceward/onceward/internal/proxy"
)

type reconciledJSON struct {
	Resolved   int `json:"resolved"`
	Unresolved int `json:"unresolved"`
	Skipped    int `json:"skipped"`
}

type reconcileFlags struct {
	url, kind   string
	quietPeriod time.Duration
}

func (a *app) reconcileCommand() *cobra.Command {
	var f reconcileFlags
	cmd := &cobra.Command{
		Use:   "reconcile [--reconcile-url URL [--kind K]]",
		Short: "Ask a reconciler about every unknown record now",
		Long: `Ask a reconciler about every unknown record now, without waiting for its backoff.

A service that holds the file asks its own reconcilers. For a closed file or
PostgreSQL, give the proxy's --reconcile-url and --kind, or run this from a binary
that mounts these commands with the service's options.

The exit status is 1 if a record was not asked about, or if a look-up failed.`,
		Example: "  onceward reconcile --kind payments --reconcile-url http://127.0.0.1:3000/reconcile",
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := a.useReconcileFlags(cmd, &f); err != nil {
				return err
			}
			return a.reconcile(cmd, &f)
		},
	}
	addFlag(cmd, setText(&f.url), "reconcile-url", "ask `URL`, as the proxy does")
	addFlag(cmd, setText(&f.kind), "kind", "ask it about the records of the kind `K` (default: those that have none)")
	cmd.Flags().Var(spanFlag{to: &f.quietPeriod}, "quiet-period", "the proxy's --quiet-period `D`, if it has one")
	return cmd
}

// useReconcileFlags puts the flags into the options with which the store is opened.
func (a *app) useReconcileFlags(cmd *cobra.Command, f *reconcileFlags) error {
	db, err := a.database(cmd)
	if err != nil {
		return err
	}
	switch suspect := strayName("--kind", f.kind); {
	case f.url == "" && (f.kind != "" || f.quietPeriod != 0):
		return usagef("--kind and --quiet-period go with --reconcile-url; give that too")
	case f.url == "":
		return nil
	case suspect != "":
		return usagef("%s; correct it", suspect)
	case f.kind == "" && server.MatchString(db):
		return usagef("on PostgreSQL, --reconcile-url needs --kind, so that it never judges another service's records")
	}
	endpoint, err := proxy.ParseURL(f.url)
	if err != nil {
		return usagef("--reconcile-url: %w", err)
	}
	a.opts.Store.Reconcilers = map[string]onceward.Reconciler{f.kind: proxy.Reconciler(endpoint)}
	if f.quietPeriod != 0 {
		a.opts.Store.QuietPeriod = f.quietPeriod
	}
	return nil
}

func (a *app) reconcile(cmd *cobra.Command, f *reconcileFlags) error {
	var (
		done     onceward.Reconciled
		failures uint64
	)
	err := a.withTarget(cmd, reconciling, func(ctx context.Context, t operator.Target) error {
		if _, live := t.(*operator.Remote); live && f.url != "" {
			return errors.New("a service holds the file, and only its own reconcilers can be asked; leave out --reconcile-url, or stop the service")
		}
		bar := a.startProgress(cmd, "reconciling")
		defer bar.stop()
		before, err := operator.Stats.Call(ctx, t, operator.None{})
		if err != nil {
			return err
		}
		done, err = operator.Reconcile.CallWithProgress(ctx, t, operator.None{}, bar.set)
		if err != nil {
			return err
		}
		after, err := operator.Stats.Call(ctx, t, operator.None{})
		failures = after.ReconcileErrors - before.ReconcileErrors
		return err
	})
	if err != nil {
		return err
	}
	summary := fmt.Sprintf("Resolved %s; %d still unknown, %d not asked about.", human.Counted(done.Resolved, "record"), done.Unresolved, done.Skipped)
	report(a, cmd, reconciledJSON(done), summary)
	if done.Unresolved > 0 && failures > 0 {
		return fmt.Errorf("%s failed; the log has the cause", human.Counted(int(failures), "look-up"))
	}
	if done.Unresolved > 0 {
		warn(cmd, `note: a record stays unknown if its reconciler cannot tell, and "it did not happen" counts only after the quiet period`)
	}
	if done.Skipped > 0 {
		return fmt.Errorf("no reconciler was at hand for %s; list --state unknown shows their kinds. Give the --reconcile-url and --kind "+
			"of each, run this from the service's own binary, or use resolve", human.Counted(done.Skipped, "record"))
	}
	return nil
}
