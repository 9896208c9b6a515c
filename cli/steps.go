package cli

// How a record's steps and history are shown.

import (
	"fmt"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
)

// shownValue is how many characters of a step's value the table shows.
const shownValue = 200

type stepJSON struct {
	Name       string         `json:"name"`
	ID         string         `json:"id"`
	State      onceward.State `json:"state"`
	Attempt    int            `json:"attempt"`
	Value      string         `json:"value,omitzero"`
	Error      string         `json:"error,omitzero"`
	StartedAt  time.Time      `json:"started_at"`
	EndedAt    time.Time      `json:"ended_at,omitzero"`
	ResolvedBy string         `json:"resolved_by,omitzero"`
	Reason     string         `json:"reason,omitzero"`
}

func stepObjects(steps []onceward.StepRecord) (objects []stepJSON) {
	for _, s := range steps {
		objects = append(objects, stepJSON{
			Name: s.Name, ID: s.ID, State: s.State, Attempt: s.Attempt, Value: string(s.Value), Error: s.Error,
			StartedAt: s.StartedAt.UTC(), EndedAt: s.EndedAt.UTC(), ResolvedBy: s.ResolvedBy, Reason: s.Reason,
		})
	}
	return objects
}

type historyJSON struct {
	At        time.Time      `json:"at"`
	StartedAt time.Time      `json:"started_at,omitzero"`
	Attempt   int            `json:"attempt"`
	Step      string         `json:"step,omitzero"`
	State     onceward.State `json:"state"`
	Cause     string         `json:"cause,omitzero"`
	By        string         `json:"by,omitzero"`
}

func historyObjects(history []onceward.HistoryEntry) (objects []historyJSON) {
	for _, h := range history {
		objects = append(objects, historyJSON{
			At: h.At.UTC(), StartedAt: h.StartedAt.UTC(), Attempt: h.Attempt, Step: h.Step, State: h.State, Cause: h.Cause, By: h.By,
		})
	}
	return objects
}

func stepRows(steps []onceward.StepRecord) (rows [][]string) {
	more := func(format string, args ...any) {
		rows = append(rows, []string{"", "  " + fmt.Sprintf(format, args...)})
	}
	for _, s := range steps {
		rows = append(rows, []string{"step", fmt.Sprintf("%s: %v, begun at %s in attempt %d", human.Word(s.Name), s.State, human.Moment(s.StartedAt), s.Attempt)})
		more("ID %s", s.ID)
		if len(s.Value) > 0 {
			more("value %s", shorten(string(s.Value), shownValue))
		}
		if s.Error != "" && s.Error != s.Reason {
			more("error: %s", s.Error)
		}
		if s.ResolvedBy != "" {
			more("resolved by %s: %s", human.Word(s.ResolvedBy), s.Reason)
		}
	}
	return rows
}

func historyRows(history []onceward.HistoryEntry) (rows [][]string) {
	label, final := "history", false
	for _, h := range history {
		var what string
		switch {
		case h.By == "":
			what = fmt.Sprintf("attempt %d ended %v", h.Attempt, h.State)
		case h.Step != "":
			what = fmt.Sprintf("%s resolved the step %s as %v", human.Word(h.By), human.Word(h.Step), h.State)
		case final:
			what = human.Word(h.By) + " amended the response"
		default:
			what = fmt.Sprintf("%s resolved it as %v", human.Word(h.By), h.State)
		}
		if h.Cause != "" {
			what += ": " + h.Cause
		}
		final = h.Step == "" && (h.State == onceward.StateCompleted || h.State == onceward.StateFailed)
		rows, label = append(rows, []string{label, human.Moment(h.At) + "  " + what}), ""
	}
	return rows
}
