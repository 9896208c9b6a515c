package console

import (
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

// fieldTerms names the fields of the forms in messages.
var fieldTerms = &operator.Terms{
	Reason: "“How do you know?”", Status: "“Status”", Header: "“Headers”", PlainText: "the header “Content-Type: text/plain”",
	Retryable: "letting it run again", Completed: "“It happened”",
	AbsentFrom: "“missing from the export”", FoundIn: "“found in the export”",
	Child: "a line of “Child names”", NoChildren: "a tick for “No child IDs”", AllowNoneFound: "a tick for “None may be found”",
}

// subject is what a verdict is about: a step, or else the whole operation.
type subject struct {
	Step string
	// Closing means that the operation can only be ended, because its steps decide what runs again.
	Closing bool
	// StepsLost means that the record does not know which of its steps have run.
	StepsLost bool
	// Amends is the state of a record whose verdict's response is to be corrected, and otherwise zero.
	Amends onceward.State
}

// Name stands for the subject in an address or a form.
func (s subject) Name() string {
	switch {
	case s.Step != "":
		return "step:" + url.QueryEscape(s.Step)
	case s.Amends != 0:
		return "amendment"
	}
	return "operation"
}

// Label is the subject in words.
func (s subject) Label() string {
	if s.Step != "" {
		return "Step " + human.Word(s.Step)
	}
	return "The whole operation"
}

// choice is a verdict that a form offers.
type choice struct {
	State          onceward.State
	Label, Meaning string
}

// Choices says what a retry gets after each verdict.
func (s subject) Choices() []choice {
	const happened, rerun, refuse = "It happened", "It did not happen; let it run again", "It did not happen, and must not"
	var (
		stepDone   = choice{onceward.StateCompleted, happened, "A retry takes your value as the step's result, and goes on."}
		stepFailed = choice{onceward.StateFailed, refuse, "A retry gets your reason as the step's error, and can undo earlier steps."}
		done       = choice{onceward.StateCompleted, "It is done", "No more of it runs. A retry gets the response that you give."}
		givenUp    = choice{onceward.StateFailed, "Give it up", "No more of it runs, and nothing is undone. A retry is told that it failed."}
	)
	switch {
	case s.Step != "" && s.StepsLost: // a step that did not run needs no verdict
		return []choice{stepDone, stepFailed}
	case s.Step != "":
		return []choice{stepDone, {onceward.StateRetryable, rerun, "A retry runs the step. Be sure that no call is on its way."}, stepFailed}
	case s.StepsLost:
		return []choice{done, {onceward.StateRetryable, "No other step has run; let it go on", "A retry runs every step that is not shown as finished."}, givenUp}
	case s.Closing:
		return []choice{done, givenUp}
	}
	return []choice{
		{onceward.StateCompleted, happened, "A retry gets the response that you give, and does not run."},
		{onceward.StateRetryable, rerun, "A retry runs the work. Be sure that no call is on its way."},
		{onceward.StateFailed, refuse, "A retry is told that it failed, and does not run."},
	}
}

// verdictForm is a verdict as it was typed.
type verdictForm struct {
	Subject                           subject
	As, Reason, Status, Headers, Body string
}

func verdictFormOf(fields url.Values, s subject) verdictForm {
	// A browser sends each line end as CRLF, whatever was typed.
	text := func(name string) string { return strings.ReplaceAll(fields.Get(name), "\r\n", "\n") }
	return verdictForm{s, text("as"), text("reason"), strings.TrimSpace(text("status")), text("headers"), text("body")}
}

// formFor is filled in with a record's response.
func formFor(s subject, resp *onceward.Response) verdictForm {
	f := verdictForm{Subject: s, Headers: strings.Join(fieldLines(resp.Header), "\n")}
	if resp.Status != 0 {
		f.Status = strconv.Itoa(resp.Status)
	}
	if body := string(resp.Body); lines(body) == body { // a text area would change any other
		f.Body = body
	}
	return f
}

func (f *verdictForm) verdict() (onceward.Verdict, error) {
	draft := operator.Draft{State: f.Subject.Amends, Reason: f.Reason, OfStep: f.Subject.Step != "", Amend: f.Subject.Amends != 0}
	if draft.State == 0 && (f.As == "" || draft.State.UnmarshalText([]byte(f.As)) != nil) {
		return onceward.Verdict{}, badInput("choose what happened")
	}
	// The page hides the response when the verdict has none, so what is left in it is not meant.
	if draft.State == onceward.StateRetryable || draft.State == onceward.StateFailed && f.Subject.Step != "" {
		return draft.Verdict(fieldTerms)
	}
	if len(f.Body) > operator.MaxBodyBytes {
		return onceward.Verdict{}, badInput("the body is over the limit of %s", human.Size(operator.MaxBodyBytes))
	}
	if strings.TrimSpace(f.Body) != "" {
		draft.Body = []byte(f.Body)
	}
	draft.Headers = typedLines(f.Headers)
	if f.Status != "" {
		var err error
		if draft.Status, err = strconv.Atoi(f.Status); err != nil {
			return onceward.Verdict{}, badInput("%s must be a number, such as 201", fieldTerms.Status)
		}
	}
	return draft.Verdict(fieldTerms)
}

func (f *verdictForm) batch(records []operator.Ref, dryRun bool) (operator.Batch, error) {
	v, err := f.verdict()
	return operator.Batch{Records: records, Verdict: v, Step: f.Subject.Step, Amend: f.Subject.Amends != 0, DryRun: dryRun}, err
}

// review is a verdict that has passed its dry run, and waits to be confirmed.
type review struct {
	Form  verdictForm
	State onceward.State
	// Effect says what a retry will get.
	Effect   string
	Response response
}

func reviewOf(f verdictForm, v *onceward.Verdict) *review {
	return &review{f, v.State, effect(v, f.Subject.Step), responseOf(&v.Response)}
}

func effect(v *onceward.Verdict, step string) string {
	answers := v.Response.Status != 0 || len(v.Response.Body) > 0
	switch rerun, failed := v.State == onceward.StateRetryable, v.State == onceward.StateFailed; {
	case step != "" && rerun:
		return fmt.Sprintf("A retry will run the step %s again, under the same ID.", human.Word(step))
	case step != "" && failed:
		return fmt.Sprintf("A retry will not run the step %s. It will get your reason as that step's error, and can undo earlier steps.", human.Word(step))
	case step != "" && answers:
		return fmt.Sprintf("A retry will not run the step %s. It will take this value as the step's result, and go on.", human.Word(step))
	case step != "":
		return fmt.Sprintf("A retry will not run the step %s. It will go on if the step returns nothing, and otherwise get ErrResponseGone from it.", human.Word(step))
	case rerun:
		return "The next retry will run the work again."
	case failed && answers:
		return "A retry will not run. Over HTTP it will get this response, and under Do an error with your reason."
	case failed:
		return "A retry will not run. It will be told that the work failed: 422 over HTTP, and under Do an error with your reason."
	case answers:
		return "A retry will not run. It will get this response."
	}
	return "A retry will not run. With no response, it will be told that the work ran and its response is gone: 410 over HTTP, or ErrResponseGone."
}

// shownBodyBytes is how much of a body a page shows.
const shownBodyBytes = 64 << 10

// response is a stored one as a page shows it.
type response struct {
	Status            int
	Headers, Trailers []string
	Body              body
}

type body struct {
	Text string
	// Size is that of the whole, and Cut means that Text is less.
	Size int64
	Cut  bool
}

func bodyOf(data []byte) body {
	return body{string(data[:min(len(data), shownBodyBytes)]), int64(len(data)), len(data) > shownBodyBytes}
}

func responseOf(r *onceward.Response) response {
	return response{r.Status, fieldLines(r.Header), fieldLines(r.Trailer), bodyOf(r.Body)}
}

// Empty means that there is nothing to show.
func (r response) Empty() bool { return r.Status == 0 && len(r.Headers) == 0 && r.Body.Size == 0 }

func fieldLines(fields map[string][]string) (all []string) {
	fields = operator.WithoutCredentials(fields)
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		for _, value := range fields[name] {
			all = append(all, name+": "+value)
		}
	}
	return all
}
