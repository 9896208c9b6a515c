package operator

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
)

// maxCauseBytes is how much of an error tells its cause.
const maxCauseBytes = 160

// Query picks records for the console. Each field that is set must match.
type Query struct {
	Filter onceward.Filter
	// Text matches a part of the key, of the operation ID, of a step's ID or of a note, in any letter case.
	Text string
	// Group is the ID of a [Group].
	Group string
}

// Indexed reports whether the store finds the query's records without reading settled ones.
func (q *Query) Indexed() bool {
	f := &q.Filter
	return f.State == onceward.StateUnknown || f.State == onceward.StateRunning || f.Overdue || f.Unfinished
}

// each calls visit with the records that match until it returns false, and counts the damaged ones.
func (q *Query) each(ctx context.Context, s *onceward.Store, damaged *int, visit func(*onceward.Record) bool) error {
	text := strings.ToLower(q.Text)
	for rec, err := range s.List(ctx, q.Filter) {
		switch {
		case errors.Is(err, onceward.ErrDamaged):
			*damaged++
		case err != nil:
			return err
		case text != "" && !mentions(rec, text), q.Group != "" && LikenessOf(rec).ID() != q.Group:
		case !visit(rec):
			return nil
		}
	}
	return nil
}

// mentions takes text in lower case.
func mentions(rec *onceward.Record, text string) bool {
	has := func(field string) bool { return strings.Contains(strings.ToLower(field), text) }
	if has(rec.Key) || has(rec.OperationID) {
		return true
	}
	for i := range rec.Steps {
		if has(rec.Steps[i].ID) {
			return true
		}
	}
	for name, value := range rec.Notes {
		if has(name + "=" + value) {
			return true
		}
	}
	return false
}

// Summary is as much of a record as a list shows.
type Summary struct {
	// Sought is for the first step that is unknown, if there is one.
	Sought
	Error               string
	State               onceward.State
	Overdue, Unfinished bool
	Attempt             int
}

func summaryOf(rec *onceward.Record) Summary {
	step, cause := inDoubt(rec)
	return Summary{
		Sought: SoughtOf(rec, step), Error: fmt.Sprintf("%.*s", maxCauseBytes, cause),
		State: rec.State, Overdue: rec.Overdue, Unfinished: rec.Unfinished, Attempt: rec.Attempt,
	}
}

// SoughtOf says what an export is searched for, for a verdict on a step or, with none, on the whole record.
func SoughtOf(rec *onceward.Record, step string) Sought {
	s := Sought{Ref: Ref{rec.Scope, rec.Key, rec.Revision}, Kind: rec.Kind, Label: rec.Label, Step: step, UpdatedAt: rec.UpdatedAt}
	i := slices.IndexFunc(rec.Steps, func(s onceward.StepRecord) bool { return s.Name == step && s.State == onceward.StateUnknown })
	switch {
	case rec.OperationIDLost:
		s.Doubt = "a restore has lost the operation ID under which it may have run; look it up by your own data"
	case step == "" && rec.InSteps:
		s.Doubt = "it runs in steps, and an export tells of one; give the verdict on a step"
	case step == "":
		s.OperationID = rec.OperationID
	case i < 0:
		s.Doubt = "it has no unknown step " + human.Word(step)
	default:
		s.OperationID = rec.Steps[i].ID
	}
	return s
}

// inDoubt returns the first unknown step and its error, or else no step and the record's error.
func inDoubt(rec *onceward.Record) (step, cause string) {
	if steps := UnknownSteps(rec); len(steps) > 0 {
		return steps[0].Name, steps[0].Error
	}
	return "", rec.Error
}

// UnknownSteps returns the steps of an unknown record that wait for a verdict.
func UnknownSteps(rec *onceward.Record) (steps []onceward.StepRecord) {
	for _, step := range rec.Steps {
		if rec.State == onceward.StateUnknown && step.State == onceward.StateUnknown {
			steps = append(steps, step)
		}
	}
	return steps
}

// Likeness is what the records of one incident have in common.
type Likeness struct {
	Kind, Label string
	// Step is the first that is unknown.
	Step  string
	Cause string
}

// LikenessOf leaves out of the label and the cause what differs from one request to the next.
// It has a label only if the record has no kind.
func LikenessOf(rec *onceward.Record) Likeness {
	step, cause := inDoubt(rec)
	l := Likeness{Kind: rec.Kind, Step: step}
	if rec.Kind == "" {
		l.Label = withoutNumbers(rec.Label)
	}
	if rec.State != onceward.StateRunning { // its error is that of an earlier attempt
		l.Cause = withoutNumbers(cause)
	}
	return l
}

// ID is short enough for a URL.
func (l Likeness) ID() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q%q%q%q", l.Kind, l.Label, l.Step, l.Cause))
	return hex.EncodeToString(sum[:8])
}

// withoutNumbers puts an ellipsis for each word that has a digit, such as an ID, an address or
// a duration. What could be the status of an HTTP error stays, and so does a version such as v2.
func withoutNumbers(text string) string {
	const digits, breaks = "0123456789", " /\"'(),;=?&[]{}<>\n\t"
	var b strings.Builder
	for text != "" && b.Len() < maxCauseBytes {
		end := strings.IndexAny(text, breaks)
		if end < 0 {
			end = len(text)
		}
		word := strings.TrimRight(text[:end], ".:")
		isStatus := len(word) == 3 && strings.Trim(word, digits) == "" && (word[0] == '4' || word[0] == '5') && !strings.HasSuffix(b.String(), "/")
		isVersion := len(word) == 2 && word[0] == 'v'
		if strings.ContainsAny(word, digits) && !isStatus && !isVersion {
			b.WriteString("…")
		} else {
			b.WriteString(word)
		}
		end = min(end+1, len(text))
		b.WriteString(text[len(word):end])
		text = text[end:]
	}
	return fmt.Sprintf("%.*s", maxCauseBytes, b.String())
}

// waitingSince returns when a record came to need an operator.
func waitingSince(rec *onceward.Record) time.Time {
	if rec.Overdue {
		return rec.Deadline
	}
	return rec.UpdatedAt
}
