package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
	"github.com/onceward/onceward/outbox"
)

func (a *app) outboxCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "outbox", Short: "List, retry and drop undelivered messages"}
	cmd.AddCommand(a.outboxListCommand(), a.addByFlag(a.outboxRetryCommand()), a.addByFlag(a.outboxDropCommand()))
	return cmd
}

// messagePick is the IDs and the flags that select messages.
type messagePick struct {
	outbox.Filter
	all bool
}

// attach makes cmd take them. A command that changes messages must be told which.
func (m *messagePick) attach(cmd *cobra.Command, changes bool) *cobra.Command {
	cmd.Flags().StringVar(&m.Topic, "topic", "", "only messages of this `TOPIC`")
	cmd.Flags().StringVar(&m.Key, "key", "", "only messages with this `KEY`")
	cmd.Flags().BoolVar(&m.Parked, "parked", false, "only parked messages")
	if changes {
		cmd.Flags().BoolVar(&m.all, "all", false, "every message")
	}
	cmd.ValidArgsFunction = cobra.NoFileCompletions
	cmd.Args = func(cmd *cobra.Command, ids []string) error {
		// An unset shell variable must not widen the selection.
		for name, value := range map[string]string{"topic": m.Topic, "key": m.Key} {
			if cmd.Flags().Changed(name) && value == "" {
				return fmt.Errorf("--%s is empty; give it a value, or leave it out", name)
			}
		}
		m.IDs = nil
		for _, id := range ids {
			m.IDs = append(m.IDs, strings.ToLower(strings.Trim(strings.TrimSpace(id), human.QuoteMarks)))
		}
		slices.Sort(m.IDs)
		m.IDs = slices.Compact(m.IDs)
		if narrowed := m.IDs != nil || m.Topic != "" || m.Key != "" || m.Parked; changes && narrowed == m.all {
			return errors.New("choose the messages either by ID, --topic, --key and --parked, or with --all")
		}
		return nil
	}
	return cmd
}

// missing fails a command that was given more IDs than it found messages, or that found
// none under a name that seems mistyped.
func (m *messagePick) missing(found int) error {
	if suspect := cmp.Or(strayName("--topic", m.Topic), strayName("--key", m.Key)); found == 0 && suspect != "" {
		return usagef("no message matches, and %s", suspect)
	}
	if found >= len(m.IDs) {
		return nil
	}
	return fmt.Errorf("no message matches %d of %s; one that was delivered or dropped is no longer in the outbox", len(m.IDs)-found, human.Counted(len(m.IDs), "ID"))
}

func (a *app) outboxListCommand() *cobra.Command {
	var pick messagePick
	return pick.attach(&cobra.Command{
		Use:   "list [ID...]",
		Short: "List undelivered messages, the oldest first",
		Long: `List undelivered messages, the oldest first. One is pending, or parked, or queued
behind another with its topic and key. --json also gives the body and the whole error.`,
		Example: "  onceward outbox list --parked",
		RunE: func(cmd *cobra.Command, _ []string) error {
			p := a.printer(cmd, "STATE", "ID", "CREATED", "ATTEMPTS", "NEXT ATTEMPT", "TOPIC", "KEY", "LAST ERROR")
			_, err := a.eachMessage(cmd, &pick, !a.json, func(m *outbox.Pending) error { return emit(p, messageObject(m), messageRow(m)...) })
			return err
		},
	}, false)
}

func (a *app) eachMessage(cmd *cobra.Command, pick *messagePick, brief bool, visit func(*outbox.Pending) error) (n int, err error) {
	in := operator.MessageListing{Filter: pick.Filter, Brief: brief}
	err = stream(a, cmd, reading, noProgress, operator.ListMessages, in, func(e operator.MessageEntry) error {
		n++
		return visit(&e.Message)
	})
	if err != nil {
		return n, err
	}
	return n, pick.missing(n)
}

func (a *app) outboxRetryCommand() *cobra.Command {
	var pick messagePick
	return pick.attach(&cobra.Command{
		Use:   "retry [ID...]",
		Short: "Unpark messages, and end their delays",
		Long: `Unpark messages, end their delays and give them a new run of attempts. The
service's relay delivers them in their order: at once, or when it next starts.`,
		Example: "  onceward outbox retry --parked --topic invoices",
		RunE: func(cmd *cobra.Command, _ []string) error {
			n, err := await(a, cmd, writing, "retrying", operator.RetryMessages, pick.Filter)
			if err != nil {
				return err
			}
			report(a, cmd, map[string]int{"retried": n}, fmt.Sprintf("The relay will retry %s.", human.Counted(n, "message")))
			return pick.missing(n)
		},
	}, true)
}

func (a *app) outboxDropCommand() *cobra.Command {
	var pick messagePick
	var yes bool
	cmd := pick.attach(&cobra.Command{
		Use:   "drop [ID...]",
		Short: "Delete messages undelivered",
		Long: `Delete messages undelivered, so that those behind them go on. A delivery that is
under way may still arrive. Without --yes it only says how many it would drop.`,
		Example: "  onceward outbox drop --parked --topic invoices --yes",
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !yes {
				n, err := a.eachMessage(cmd, &pick, true, func(*outbox.Pending) error { return nil })
				if err != nil {
					return err
				}
				report(a, cmd, map[string]int{"would_drop": n}, fmt.Sprintf("Would drop %s.", human.Counted(n, "message")))
				return usagef("nothing was dropped; add --yes to go ahead")
			}
			n, err := await(a, cmd, writing, "dropping", operator.DropMessages, pick.Filter)
			if err != nil {
				return err
			}
			report(a, cmd, map[string]int{"dropped": n}, fmt.Sprintf("Dropped %s.", human.Counted(n, "message")))
			return pick.missing(n)
		},
	}, true)
	cmd.Flags().BoolVar(&yes, "yes", false, "really delete")
	return cmd
}

type messageJSON struct {
	ID          string    `json:"id"`
	State       string    `json:"state"`
	Topic       string    `json:"topic"`
	Key         string    `json:"key"`
	CreatedAt   time.Time `json:"created_at"`
	Attempts    int       `json:"attempts"`
	NextAttempt time.Time `json:"next_attempt_at,omitzero"`
	Error       string    `json:"error,omitzero"`
	bodyJSON
}

func messageState(m *outbox.Pending) string {
	switch {
	case m.Parked:
		return "parked"
	case m.NextAttempt.IsZero():
		return "queued"
	}
	return "pending"
}

func messageObject(m *outbox.Pending) messageJSON {
	return messageJSON{
		ID: m.ID, State: messageState(m), Topic: m.Topic, Key: m.Key, CreatedAt: m.CreatedAt.UTC(),
		Attempts: m.Attempts, NextAttempt: m.NextAttempt.UTC(), Error: m.Error, bodyJSON: bodyObject(m.Body),
	}
}

func messageRow(m *outbox.Pending) []string {
	next := "-"
	if !m.NextAttempt.IsZero() {
		next = human.Moment(m.NextAttempt)
	}
	return []string{messageState(m), m.ID, human.Moment(m.CreatedAt), strconv.Itoa(m.Attempts), next, human.Word(m.Topic), human.Word(m.Key), errorCell(m.Error)}
}
