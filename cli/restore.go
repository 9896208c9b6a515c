package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

type restoredJSON struct {
	Restored  bool      `json:"restored"`
	LostSince time.Time `json:"lost_since,omitzero"`
	LostUntil time.Time `json:"lost_until"`
	Unknown   int       `json:"made_unknown"`
	Kept      string    `json:"kept,omitzero"`
}

func (a *app) restoreCommand() *cobra.Command {
	var yes, dryRun bool
	cmd := &cobra.Command{
		Use:   "restore BACKUP --db PATH --yes",
		Short: "Put a backup in place, and accept that what came after it is lost",
		Long: `Put a backup in place of the store, and accept that what came after it is lost: a
retry of work from that period runs again. Without --yes, name the period and
change nothing. Stop the service first. The file that is replaced is kept.

A backup that was put in place by hand serves replays and starts no work. So does
a file from which a repair lost records that it could not name. To accept the loss,
give that file as both BACKUP and --db. Its service may be running.`,
		Example: "  onceward restore nightly.db --db keys.db\n  onceward restore nightly.db --db keys.db --yes",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return errors.New("name one BACKUP, and the store to replace with --db")
			}
			if server.MatchString(args[0]) {
				return errors.New("a backup is a file; to take the records of a database, use copy")
			}
			return checkPath("the backup's name", args[0])
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			db, err := a.database(cmd)
			if err != nil {
				return err
			}
			if server.MatchString(db) {
				return usagef("restore replaces a file; PostgreSQL is restored with its own tools, as docs/sql.md says")
			}
			defer interruptible(cmd)()
			done, err := a.restore(cmd, args[0], db, yes)
			if err != nil {
				return err
			}
			report(a, cmd, restoredJSON{yes, done.Gap.Since.UTC(), done.Until.UTC(), done.Unknown, done.Kept}, describeRestore(done, yes)...)
			if yes || dryRun {
				return nil
			}
			return usagef("nothing was changed; add --yes to accept the loss")
		},
	}
	cmd.Flags().BoolVar(&yes, "yes", false, "really restore, and accept the loss")
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "say what would be lost, and exit 0")
	cmd.MarkFlagsMutuallyExclusive("yes", "dry-run")
	return cmd
}

func (a *app) restore(cmd *cobra.Command, backup, db string, yes bool) (onceward.Restored, error) {
	if _, err := os.Stat(backup); errors.Is(err, fs.ErrNotExist) {
		return onceward.Restored{}, fmt.Errorf("there is no backup at %q", backup)
	}
	ctx := onceward.WithActor(cmd.Context(), onceward.Actor{Name: a.author(), Identity: operator.ProcessIdentity()})
	if sameStore(backup, db) {
		switch service, err := dial(cmd, db); {
		case err == nil:
			return acceptLive(ctx, service, yes)
		case !errors.Is(err, operator.ErrNoService):
			return onceward.Restored{}, err
		}
	}
	bar := a.startProgress(cmd, "restoring")
	defer bar.stop()
	done, err := onceward.Restore(ctx, backup, db, onceward.RestoreOptions{
		DryRun: !yes, LockWait: patience, Logger: a.storeOptions(cmd, reading).Logger, Progress: bar.set,
		Keys: a.opts.Store.Keys,
	})
	if errors.Is(err, onceward.ErrLocked) {
		return done, fmt.Errorf("nothing was changed; stop the service first: %w", err)
	}
	return done, err
}

// acceptLive restores in place the file that a service holds.
func acceptLive(ctx context.Context, service operator.Target, yes bool) (onceward.Restored, error) {
	gap, err := operator.Gap.Call(ctx, service, operator.None{})
	if err != nil {
		return onceward.Restored{}, err
	}
	if gap == nil {
		return onceward.Restored{}, errors.New("the store is in service and lacks nothing; to replace it, stop the service and name a backup")
	}
	done := onceward.Restored{Gap: *gap, Until: time.Now()}
	if yes {
		done.Unknown, err = operator.AcceptGap.Call(ctx, service, operator.None{})
	}
	return done, err
}

func describeRestore(done onceward.Restored, restored bool) []string {
	period := "work of any age, up to " + human.Moment(done.Until)
	if since := done.Gap.Since; !since.IsZero() {
		period = fmt.Sprintf("the work from %s to %s (%s)", human.Moment(since), human.Moment(done.Until), human.Span(max(done.Until.Sub(since), 0)))
	}
	if !restored {
		return []string{"Would lose " + period + ". A retry of that work would run again."}
	}
	sentences := []string{"Restored. The store has lost " + period + ". A retry of that work runs again."}
	if done.Unknown > 0 {
		sentences = append(sentences, human.Counted(done.Unknown, "retryable record")+" may have run in that period, and became unknown.")
	}
	if done.Kept != "" {
		sentences = append(sentences, "The file that was replaced is kept as "+human.Word(done.Kept)+".")
	}
	return sentences
}

// warnOfGap says so if the store starts no work until a loss is accepted.
func (a *app) warnOfGap(cmd *cobra.Command) error {
	db, err := a.database(cmd)
	if err != nil || server.MatchString(db) {
		return err
	}
	gap, err := await(a, cmd, checking, noProgress, operator.Gap, operator.None{})
	if errors.Is(err, errors.ErrUnsupported) {
		return nil // the service's release knows no gaps
	}
	if gap != nil {
		warn(cmd, "note: %v. As a store it serves replays and starts no work until the loss is accepted: %s restore %s --db %s --yes",
			gap, cmd.Parent().CommandPath(), shellWord(db), shellWord(db))
	}
	return err
}
