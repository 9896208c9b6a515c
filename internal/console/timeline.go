package console

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
)

// event is a line of a record's timeline.
type event struct {
	At time.Time
	// State is a badge's name, or empty.
	Title, State, Text string
	attempt            int
	phase              phase
}

// phase orders the events of one attempt, whose times may be equal.
type phase uint8

const (
	beginning phase = iota
	inStep
	afterwards
)

// IsStep lets steps be drawn inside their attempt.
func (e event) IsStep() bool { return e.phase == inStep }

// timeline tells a record's story, the oldest event first.
func timeline(rec *onceward.Record) (events []event) {
	began := map[int]time.Time{1: rec.CreatedAt}
	history := rec.History
	if len(history) == 0 {
		history = impliedHistory(rec)
	}
	last, final := 0, false
	for _, h := range history {
		if h.Attempt > last+1 && last > 0 {
			events = append(events, event{Title: "Earlier events are not kept", attempt: last + 1})
		}
		last = h.Attempt
		if !h.StartedAt.IsZero() {
			began[h.Attempt] = h.StartedAt
		}
		e := historyEvent(rec, &h)
		if final {
			e.Title = "Amendment by " + h.By
		}
		final = h.Step == "" && (h.State == onceward.StateCompleted || h.State == onceward.StateFailed)
		events = append(events, e)
	}
	if rec.State == onceward.StateRunning {
		began[rec.Attempt] = rec.UpdatedAt
	}
	if rec.Overdue {
		events = append(events, event{rec.Deadline, "Passed its time limit", "overdue", "", rec.Attempt, afterwards})
	}
	for attempt, at := range began {
		events = append(events, event{At: at, Title: fmt.Sprintf("Attempt %d began", attempt), attempt: attempt})
	}
	for i := range rec.Steps {
		events = append(events, stepEvent(&rec.Steps[i]))
	}
	slices.SortStableFunc(events, func(a, b event) int { return cmp.Or(a.attempt-b.attempt, cmp.Compare(a.phase, b.phase)) })
	return events
}

// impliedHistory is for a record that keeps none: its first attempt was final, or an earlier release wrote it.
func impliedHistory(rec *onceward.Record) (history []onceward.HistoryEntry) {
	byVerdict := rec.ResolvedBy != "" && !rec.ResolvedAt.Before(rec.UpdatedAt)
	if rec.ResolvedBy != "" {
		verdict := onceward.HistoryEntry{At: rec.ResolvedAt, Attempt: rec.Attempt, State: rec.State, Cause: rec.Reason, By: rec.ResolvedBy}
		if !byVerdict { // only this verdict lets an attempt follow
			verdict.Attempt, verdict.State = max(rec.Attempt-1, 1), onceward.StateRetryable
		}
		history = append(history, verdict)
	}
	if rec.State != onceward.StateRunning && !byVerdict {
		end := onceward.HistoryEntry{At: rec.UpdatedAt, Attempt: rec.Attempt, State: rec.State}
		if rec.State != onceward.StateCompleted {
			end.Cause = rec.Error
		}
		history = append(history, end)
	}
	return history
}

func historyEvent(rec *onceward.Record, h *onceward.HistoryEntry) event {
	e := event{h.At, fmt.Sprintf("Attempt %d ended", h.Attempt), h.State.String(), h.Cause, h.Attempt, afterwards}
	// The history has the start of each text, and the record has the last in full.
	switch {
	case h.By == "" && h.Cause != "" && h.At.Equal(rec.ErrorAt):
		e.Text = inFull(h.Cause, rec.Error)
	case h.By != "" && h.At.Equal(rec.ResolvedAt):
		e.Text = inFull(h.Cause, rec.Reason)
	}
	switch {
	case h.By != "" && h.Step != "":
		e.Title = fmt.Sprintf("Verdict on step %s by %s", human.Word(h.Step), h.By)
	case h.By != "":
		e.Title = "Verdict by " + h.By
	}
	return e
}

// inFull returns whole if start could have been cut from it, and otherwise start.
func inFull(start, whole string) string {
	if half := len(start) / 2; len(whole) > len(start) && whole[:half] == start[:half] {
		return whole
	}
	return start
}

func stepEvent(s *onceward.StepRecord) event {
	e := event{s.StartedAt, "Step " + human.Word(s.Name), s.State.String(), s.Error, s.Attempt, inStep}
	switch {
	case s.ResolvedBy != "":
		e.Text = "by the verdict of " + s.ResolvedBy
	case s.State == onceward.StateCompleted && s.EndedAt.After(s.StartedAt):
		e.Text = "took " + human.Span(s.EndedAt.Sub(s.StartedAt))
	}
	return e
}
