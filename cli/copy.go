package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/oncekey"
)

type copiedJSON struct {
	Added     int64 `json:"added"`
	Replaced  int64 `json:"replaced"`
	Present   int64 `json:"present"`
	Conflicts int64 `json:"conflicts"`
	Damaged   int64 `json:"damaged"`
	// Messages is left out if neither store has any to account for.
	Messages copiedMessagesJSON `json:"messages,omitzero"`
	// LeftBehind names what the source holds besides records and messages.
	LeftBehind []string `json:"left_behind"`
}

type copiedMessagesJSON struct {
	Added     int64 `json:"added"`
	Replaced  int64 `json:"replaced"`
	Present   int64 `json:"present"`
	Removed   int64 `json:"removed"`
	Conflicts int64 `json:"conflicts"`
	Damaged   int64 `json:"damaged"`
}

// uncopiedMessageJSON is a message that is in conflict or damaged.
type uncopiedMessageJSON struct {
	ID      string `json:"message_id"`
	Topic   string `json:"topic"`
	Key     string `json:"key"`
	Problem string `json:"problem"`
}

// uncopiedJSON is a record that is in conflict or damaged.
type uncopiedJSON struct {
	Scope   string         `json:"scope"`
	Key     string         `json:"key"`
	State   onceward.State `json:"state"`
	Problem string         `json:"problem"`
}

func (a *app) copyCommand() *cobra.Command {
	var to, toKeyFile string
	cmd := &cobra.Command{
		Use:   "copy --to DB",
		Short: "Copy the records and the outbox to another store, in a file or in PostgreSQL",
		Long: `Copy the records to another store, which is created if need be, with their state
and remaining retention, and the audit trail. The source must be out of service, and
is not changed. Work that it holds as running arrives as it would be after a restart.

It can be run again: a later state of an operation replaces an earlier one. A
different record in the destination is listed and left as it is, and the exit
status is then 1. Application data, its sequence and constraints are not copied,
and the command names those that the source holds.

Undelivered messages keep their IDs, order and state. None is brought twice, even
if the destination has delivered it since, and copying back removes those that were
delivered meanwhile. One that the source has delivered since it was copied is listed
as a conflict, to be dropped with 'onceward outbox drop'.

The destination is encrypted with the source's keys, or with those of --to-key-file.
An encrypted store cannot be copied into a plain one.`,
		Example: `  onceward copy --db keys.db --to postgres://app@db.example.com/shop`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			from, err := a.database(cmd)
			if err != nil {
				return err
			}
			if err := checkStore("--to", to); err != nil {
				return err
			}
			if sameStore(from, to) {
				return usagef("--to names the source; give another store")
			}
			keys := a.opts.Store.Keys
			if cmd.Flags().Changed("to-key-file") {
				if err := checkPath("--to-key-file", toKeyFile); err != nil {
					return err
				}
				keys = oncekey.File(toKeyFile)
			}
			defer interruptible(cmd)()
			return a.copy(cmd, from, to, keys)
		},
	}
	cmd.Flags().StringVar(&to, "to", "", "the destination `DB`: a path, or a postgres:// URL")
	cmd.Flags().StringVar(&toKeyFile, "to-key-file", "", "the `FILE` with the destination's keys (default: that of --"+keyFileFlag+")")
	_ = cmd.MarkFlagRequired("to") // fails only for a flag that does not exist
	return cmd
}

func sameStore(from, to string) bool {
	a, _ := os.Stat(from)
	b, _ := os.Stat(to)
	return from == to || os.SameFile(a, b)
}

func (a *app) copy(cmd *cobra.Command, from, to string, toKeys oncekey.Source) (err error) {
	source, err := openStore(cmd.Context(), from, a.storeOptions(cmd, reading), 0)
	switch {
	case errors.Is(err, onceward.ErrLocked):
		return fmt.Errorf("the source is in service: another process holds %q. Stop it first, or what it records later would be missing from the copy", from)
	case errors.Is(err, fs.ErrNotExist) && !server.MatchString(from):
		return errNoStore(from)
	case err != nil:
		return fmt.Errorf("the source: %w", err)
	}
	defer func() { err = errors.Join(err, source.Close()) }()
	if err := source.CheckCopySource(cmd.Context()); err != nil {
		return err
	}

	opts := a.storeOptions(cmd, writing)
	opts.MustExist, opts.Keys = false, toKeys
	if server.MatchString(to) {
		opts.MaxBytes = 0 // a mounted command has the quota of its service's file
	}
	destination, err := openStore(cmd.Context(), to, opts, 0)
	if err != nil {
		return fmt.Errorf("the destination: %w", err)
	}
	defer func() { err = errors.Join(err, destination.Close()) }()

	done, err := a.copyRecords(cmd, source, destination)
	if err != nil {
		return err
	}
	return a.reportCopy(cmd, done)
}

// copyRecords lists the records that it cannot copy, and counts them all.
func (a *app) copyRecords(cmd *cobra.Command, source, destination *onceward.Store) (copiedJSON, error) {
	bar := a.startProgress(cmd, "copying")
	defer bar.stop()
	stats, _ := source.Stats(cmd.Context()) // only for the bar; the copy meets the same failures
	total := stats.Completed + stats.Failed + stats.Retryable + stats.Unknown + stats.Messages

	var (
		counts, messages [onceward.CopyDamaged + 1]int64
		seen             int64
	)
	p := a.printer(cmd, "SCOPE", "KEY", "STATE", "NOT COPIED BECAUSE")
	left, err := onceward.Copy(cmd.Context(), source, destination, func(c onceward.Copied) (err error) {
		if c.Message {
			messages[c.Result]++
		} else {
			counts[c.Result]++
		}
		seen++
		bar.set(seen, total)
		if c.Why == "" {
			return nil
		}
		bar.aside(func() {
			if c.Message {
				err = emit(p, uncopiedMessageJSON{c.MessageID, c.Scope, c.Key, c.Why}, human.Word(c.Scope), human.Word(c.Key), "message", c.Why)
				return
			}
			err = emit(p, uncopiedJSON{c.Scope, c.Key, c.State, c.Why}, human.Word(c.Scope), human.Word(c.Key), c.State.String(), c.Why)
		})
		return err
	})
	done := copiedJSON{
		Added: counts[onceward.CopyAdded], Replaced: counts[onceward.CopyReplaced], Present: counts[onceward.CopyPresent],
		Conflicts: counts[onceward.CopyConflict], Damaged: counts[onceward.CopyDamaged],
		Messages: copiedMessagesJSON{
			Added: messages[onceward.CopyAdded], Replaced: messages[onceward.CopyReplaced], Present: messages[onceward.CopyPresent],
			Removed: messages[onceward.CopyRemoved], Conflicts: messages[onceward.CopyConflict], Damaged: messages[onceward.CopyDamaged],
		},
	}
	if left.Data {
		done.LeftBehind = append(done.LeftBehind, "application data")
	}
	if left.Sequence > 0 {
		done.LeftBehind = append(done.LeftBehind, fmt.Sprintf("the sequence of the application's data (at %d)", left.Sequence))
	}
	if left.Constraints {
		done.LeftBehind = append(done.LeftBehind, "unique constraints")
	}
	bar.aside(func() { _ = p.flush() })
	return done, err
}

func (a *app) reportCopy(cmd *cobra.Command, done copiedJSON) error {
	if len(done.LeftBehind) > 0 {
		warn(cmd, "note: only records, messages and the audit trail are copied. Left behind in the source: %s. Keep that file until they are moved",
			strings.Join(done.LeftBehind, ", "))
	}
	summary := fmt.Sprintf("Copied %s: %d new, %d in place of an earlier state. The destination already had %d.",
		human.Counted(done.Added+done.Replaced, "record"), done.Added, done.Replaced, done.Present)
	m := done.Messages
	if m != (copiedMessagesJSON{}) {
		summary += fmt.Sprintf("\nCopied %s. The destination already had, or has delivered, %d.", human.Counted(m.Added, "undelivered message"), m.Present+m.Replaced)
	}
	if m.Removed > 0 {
		summary += fmt.Sprintf(" Removed %d there that the source has delivered or dropped.", m.Removed)
	}
	report(a, cmd, done, summary)
	if done.Conflicts+done.Damaged > 0 {
		return fmt.Errorf("%s not copied (%d in conflict, %d damaged). Inspect each in both stores; to take the source's, purge it in the destination and copy again",
			human.Counted(done.Conflicts+done.Damaged, "record"), done.Conflicts, done.Damaged)
	}
	if m.Conflicts+m.Damaged > 0 {
		return fmt.Errorf("%s in conflict, and %d damaged. See to each as listed before a relay runs on the destination", human.Counted(m.Conflicts, "message"), m.Damaged)
	}
	return nil
}
