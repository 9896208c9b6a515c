package cli

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
)

// The flags here refuse an empty value. It is what an unset shell variable gives, and
// taken as "no filter" it would pick every record.
var errEmpty = errors.New("it is empty")

// textFlag is a string that is not empty.
type textFlag struct{ to *string }

func (f textFlag) String() string { return *f.to }
func (textFlag) Type() string     { return "string" }
func (f textFlag) Set(s string) error {
	if *f.to = s; s == "" {
		return errEmpty
	}
	return nil
}

// once refuses a second value, which would silently replace the first.
type once struct {
	flagValue
	given bool
}

type flagValue interface {
	fmt.Stringer
	Set(string) error
	Type() string
}

func (f *once) Set(s string) error {
	if f.given {
		return errors.New("the flag is given twice, and takes one value")
	}
	f.given = true
	return f.flagValue.Set(s)
}

func addFlag(cmd *cobra.Command, value flagValue, name, usage string, choices ...string) {
	cmd.Flags().Var(&once{flagValue: value}, name, usage)
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp)) // the flag is new
}

type stateFlag struct{ to *onceward.State }

func (stateFlag) String() string { return "" }
func (stateFlag) Type() string   { return "state" }
func (f stateFlag) Set(s string) error {
	if f.to.UnmarshalText([]byte(s)) != nil || *f.to == 0 {
		return errors.New("use running, completed, failed, retryable or unknown")
	}
	return nil
}

type timeFlag struct{ to *time.Time }

func (timeFlag) String() string { return "" }
func (timeFlag) Type() string   { return "time" }
func (f timeFlag) Set(s string) (err error) {
	*f.to, err = parseTime(s, time.Now())
	return err
}

var (
	ago         = regexp.MustCompile(`(?i)ago\s*$`)
	timeLayouts = []string{
		"2006-1-2T15:04:05Z07:00", "2006-1-2T15:04:05Z0700", "2006-1-2T15:04:05Z07", "2006-1-2T15:04Z07:00",
		"2006-1-2T15:04:05", "2006-1-2T15:04", "2006-1-2",
	}
	errTime = errors.New("give a duration back from now (90m, 7d), a date (2026-03-31) or an RFC 3339 time (2026-03-31T14:00:00Z)")
)

// parseTime reads a moment as people type it. Without a zone it is in now's. The year
// comes first, since 01/02/2026 is two different days.
func parseTime(s string, now time.Time) (time.Time, error) {
	if strings.EqualFold(strings.TrimSpace(s), "now") {
		return now, nil
	}
	switch back, err := parseDuration(ago.ReplaceAllString(s, "")); {
	case err == nil:
		return now.Add(-back), nil
	case errors.Is(err, errMonths):
		return time.Time{}, err
	}
	fields := strings.Fields(s)
	if len(fields) > 1 {
		fields[0] += "T"
	}
	s = strings.NewReplacer("/", "-", "UTC", "Z").Replace(strings.ToUpper(strings.Join(fields, "")))
	for _, layout := range timeLayouts {
		// The zero time would stand for no bound.
		if t, err := time.ParseInLocation(layout, s, now.Location()); err == nil && t.Year() > 1 {
			return t, nil
		}
	}
	return time.Time{}, errTime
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
	addFlag(cmd, textFlag{&s.Scope}, "scope", "only in the scope `S`")
	cmd.Flags().BoolVar(&s.escaped, "escaped", false, `the names have backslash escapes, such as \x00, as tables show them`)
}

func (s *selection) addFilterFlags(cmd *cobra.Command) {
	s.addNameFlags(cmd)
	addFlag(cmd, stateFlag{&s.State}, "state", "only in this `STATE`: running, completed, failed, retryable or unknown",
		"running", "completed", "failed", "retryable", "unknown")
	addFlag(cmd, textFlag{&s.Kind}, "kind", "only of the kind `K`")
	addFlag(cmd, timeFlag{&s.Since}, "since", "only those that entered their state at or after `T`: 90m, 7d, 2026-03-31 or RFC 3339")
	addFlag(cmd, timeFlag{&s.Until}, "until", "only those that entered their state before `T`")
	addFlag(cmd, textFlag{&s.Error}, "error", "only those whose last error contains `TEXT`, in any letter case")
}

// finish takes the KEY from args, if it is there, and checks the flags together.
func (s *selection) finish(args []string) (err error) {
	if len(args) > 0 {
		if s.Key = args[0]; s.Key == "" {
			return usagef("the key is empty")
		}
	}
	if !s.Since.IsZero() && !s.Until.IsZero() && !s.Since.Before(s.Until) {
		return usagef("--since (%s) is not before --until (%s), so nothing could match", moment(s.Since), moment(s.Until))
	}
	if s.Overdue && s.State != 0 && s.State != onceward.StateRunning {
		return usagef("only running work is overdue, so nothing could match --state %v", s.State)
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
