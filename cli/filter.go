package cli

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
)

// setter parses the value of a flag, and stores it.
type setter func(value string) error

// addFlag adds a flag that takes one value, for which a shell offers choices and no files.
func addFlag(cmd *cobra.Command, set setter, name, usage string, choices ...string) {
	cmd.Flags().Func(name, usage, once(set))
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp)) // the flag is new
}

// once refuses a second value, which would silently replace the first.
func once(set setter) setter {
	given := false
	return func(value string) error {
		if given {
			return errors.New("the flag is given twice, and takes one value")
		}
		given = true
		return set(value)
	}
}

// setText refuses an empty value. That is what an unset shell variable gives, and
// taken as "no filter" it would pick every record.
func setText(to *string) setter {
	return func(value string) error {
		if value == "" {
			return errors.New("it is empty")
		}
		*to = value
		return nil
	}
}

// addStateFlag adds a flag that takes the name of one of some states. Their list ends its usage.
func addStateFlag(cmd *cobra.Command, to *onceward.State, name, usage string, states ...string) {
	last := len(states) - 1
	list := strings.Join(states[:last], ", ") + " or " + states[last]
	addFlag(cmd, func(value string) error {
		if to.UnmarshalText([]byte(value)) != nil || !slices.Contains(states, to.String()) {
			return errors.New("use " + list)
		}
		return nil
	}, name, usage+": "+list, states...)
}

func setTime(to *time.Time) setter {
	return func(value string) (err error) {
		*to, err = human.ParseTime(value, time.Now())
		return err
	}
}

// selection is the flags and argument that pick records.
type selection struct {
	onceward.Filter
	escaped bool
	// suspect describes a name that seems mistyped, if there is one.
	suspect string
}

// addNameFlags adds the flags that name one record, together with a KEY.
func (s *selection) addNameFlags(cmd *cobra.Command) {
	addFlag(cmd, setText(&s.Scope), "scope", "only in the scope `S`")
	cmd.Flags().BoolVar(&s.escaped, "escaped", false, `the names have backslash escapes, such as \x00, as tables show them`)
}

func (s *selection) addFilterFlags(cmd *cobra.Command) {
	s.addNameFlags(cmd)
	addStateFlag(cmd, &s.State, "state", "only in this `STATE`", "running", "completed", "failed", "retryable", "unknown")
	addFlag(cmd, setText(&s.Kind), "kind", "only of the kind `K`")
	addFlag(cmd, setTime(&s.Since), "since", "only those that entered their state at or after `T`: 90m, 7d, 2026-03-31 or RFC 3339")
	addFlag(cmd, setTime(&s.Until), "until", "only those that entered their state before `T`")
	addFlag(cmd, setText(&s.Error), "error", "only those whose last error contains `TEXT`, in any letter case")
}

// finish takes the KEY from args, if it is there, and checks the flags together.
func (s *selection) finish(args []string) (err error) {
	if len(args) > 0 {
		s.Key = args[0]
		if s.Key == "" {
			return usagef("the key is empty")
		}
	}
	if !s.Since.IsZero() && !s.Until.IsZero() && !s.Since.Before(s.Until) {
		return usagef("--since (%s) is not before --until (%s), so nothing could match", human.Moment(s.Since), human.Moment(s.Until))
	}
	if s.Overdue && s.State != 0 && s.State != onceward.StateRunning {
		return usagef("only running work is overdue, so nothing could match --state %v", s.State)
	}
	if s.Unfinished && s.State != 0 && s.State != onceward.StateRetryable {
		return usagef("only retryable work is unfinished, so nothing could match --state %v", s.State)
	}
	s.suspect = s.strayNames()
	if !s.escaped {
		return nil
	}
	for _, name := range []*string{&s.Scope, &s.Key, &s.Kind, &s.Error} {
		if *name, err = unescape(*name); err != nil {
			return err
		}
	}
	return nil
}
