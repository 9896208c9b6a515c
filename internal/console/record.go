package console

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

type recordPage struct {
	*onceward.Record
	Timeline []event
	// Revealed means that the visitor has asked for the response and the steps' values.
	// The input is never shown, because it is a request and may hold secrets.
	Revealed bool
	Notice   string
	Problem  error

	// Subjects is what can take a verdict. Form is nil if none is chosen, and Review until the form has been sent.
	Subjects []subject
	Form     *verdictForm
	Review   *review
}

// Link is this page's address, with more names and values.
func (p *recordPage) Link(pairs ...string) string {
	return link("record", nil, append([]string{"scope", p.Scope, "key", p.Key}, pairs...)...)
}

// Trail leads to the record's entries in the audit trail.
func (p *recordPage) Trail() string {
	since := p.CreatedAt.Add(-time.Hour).UTC().Format(time.RFC3339) // the trail is read by time, and clocks differ
	return link("audit", nil, "scope", human.Word(p.Scope), "key", human.Word(p.Key), "since", since)
}

// Peers leads to the records of the same scope.
func (p *recordPage) Peers() string { return link("records", nil, "scope", human.Word(p.Scope)) }

// Badge is as in a list.
func (p *recordPage) Badge() string { return badge(p.State, p.Overdue, p.Unfinished) }

// Doubtful returns the steps that need a verdict, or the one that the visitor has named.
func (p *recordPage) Doubtful() []onceward.StepRecord {
	if p.Form != nil && p.Form.Subject.Step != "" && p.StepsLost() {
		return []onceward.StepRecord{{Name: p.Form.Subject.Step, ID: p.ChildID(p.Form.Subject.Step)}}
	}
	return operator.UnknownSteps(p.Record)
}

// StepsLost means that steps may have run of which the record knows nothing, as after a restore.
func (p *recordPage) StepsLost() bool { return stepsLost(p.Record) }

func stepsLost(rec *onceward.Record) bool {
	return rec.State == onceward.StateUnknown && rec.InSteps && len(operator.UnknownSteps(rec)) == 0
}

// Stored is the response.
func (p *recordPage) Stored() response { return responseOf(&p.Response) }

// Body shows a step's value.
func (p *recordPage) Body(data []byte) body { return bodyOf(data) }

// HasPayload reports whether there is anything to reveal.
func (p *recordPage) HasPayload() bool {
	return !p.Stored().Empty() || slices.ContainsFunc(p.Steps, func(s onceward.StepRecord) bool { return len(s.Value) > 0 })
}

// subjectsOf returns what the page offers a form for, the likeliest first. The store decides whether a verdict applies.
func subjectsOf(rec *onceward.Record) (all []subject) {
	for _, step := range operator.UnknownSteps(rec) {
		all = append(all, subject{Step: step.Name})
	}
	if rec.State == onceward.StateUnknown || rec.Unfinished {
		return append(all, subject{Closing: len(all) > 0 || rec.Unfinished, StepsLost: stepsLost(rec)})
	}
	final := rec.State == onceward.StateCompleted || rec.State == onceward.StateFailed
	if last := len(rec.History) - 1; final && last >= 0 && rec.History[last].By != "" {
		return []subject{{Amends: rec.State}}
	}
	return nil
}

// readRecord returns the page of the record that the address names, with the form that it names.
func (v *visit) readRecord() (*recordPage, error) {
	ref := operator.Ref{Scope: v.query.Get("scope"), Key: v.query.Get("key")}
	entry, err := call(v, Reading, operator.Get, ref)
	if errors.Is(err, onceward.ErrNotFound) {
		err = refusal{http.StatusNotFound, fmt.Sprintf("The key %s in the scope %s never began, was discarded or has expired.", human.Word(ref.Key), human.Word(ref.Scope))}
	}
	if err != nil {
		return nil, err
	}
	rec := entry.Record
	p := &recordPage{Record: rec, Timeline: timeline(rec), Subjects: subjectsOf(rec), Revealed: v.query.Has("reveal")}
	named := v.query.Get("for")
	if step := typedName(v.query.Get("step")); step != "" {
		named = subject{Step: step}.Name()
	}
	if step := subjectNamed(named).Step; step != "" && p.StepsLost() {
		p.Subjects = slices.Insert(p.Subjects, 0, subject{Step: step, StepsLost: true})
	}
	i := slices.IndexFunc(p.Subjects, func(s subject) bool { return s.Name() == named || named == "" && s.Amends == 0 })
	switch {
	case i < 0:
	case p.Subjects[i].Amends != 0:
		p.Form = new(formFor(p.Subjects[i], &rec.Response))
	default:
		p.Form = &verdictForm{Subject: p.Subjects[i]}
	}
	return p, nil
}

func (v *visit) record() error {
	p, err := v.readRecord()
	if err != nil {
		return err
	}
	if v.query.Has("done") && p.ResolvedBy != "" {
		p.Notice = "The verdict is recorded."
	}
	return render(v, http.StatusOK, "record", human.Word(p.Key), p)
}

// resolveOne reviews a verdict, goes back to its form, or applies it.
func (v *visit) resolveOne() error {
	fields, err := v.form()
	if err != nil {
		return err
	}
	revision, _ := strconv.ParseUint(fields.Get("revision"), 10, 64)
	if revision == 0 {
		return badInput("the form does not say which revision of the record it is for; open the record again")
	}
	p, err := v.readRecord()
	if err != nil {
		return err
	}
	if p.Form != nil {
		*p.Form = verdictFormOf(fields, p.Form.Subject)
	}
	switch action := fields.Get("do"); {
	case p.Form == nil:
		p.Problem = refusal{http.StatusConflict, fmt.Sprintf("Nothing was changed: the record has moved on, and is %s.", p.Badge())}
	case action == "confirm":
		if p.Problem = v.applyOne(p, revision, false); p.Problem == nil {
			return v.redirect(p.Link("done", "1"))
		}
	case action != "edit":
		p.Problem = v.applyOne(p, revision, true)
	case revision != p.Revision: // the form that goes back is for the new one
		p.Problem = refusal{http.StatusConflict, "Nothing was changed: it has changed since your review; look at it again"}
	}
	return render(v, statusOf(p.Problem), "record", human.Word(p.Key), p)
}

func (v *visit) applyOne(p *recordPage, revision uint64, dryRun bool) error {
	batch, err := p.Form.batch([]operator.Ref{{Scope: p.Scope, Key: p.Key, Revision: revision}}, dryRun)
	if err != nil {
		return err
	}
	outcomes, err := v.resolve(batch)
	switch {
	case err != nil:
		return err
	case outcomes[0].Refusal != nil:
		return refusal{http.StatusConflict, "Nothing was changed: " + outcomes[0].Why()}
	case dryRun:
		p.Review = reviewOf(*p.Form, &batch.Verdict)
	}
	return nil
}
