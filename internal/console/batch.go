package console

// A verdict on many records has three pages: its form, a preview and the result. The preview
// carries the plan, which is each record at the revision that was previewed. So what is
// confirmed is what was seen, and the server keeps nothing in between.

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

const (
	// One batch has at most so many records, and so many bytes of their names.
	maxBatchRecords = 100_000
	maxPlanBytes    = 16 << 20
	// maxNamed is how many skipped records a page names.
	maxNamed = 1000
)

type batchPage struct {
	// Link is the form's address, and List that of the records.
	Link, List string
	// Rows is the records that the verdict is for, the oldest first. Beyond counts those past the limit.
	Rows    []row
	Beyond  int
	Damaged int
	// Subjects has a tab for each step that any of the records wait on.
	Subjects []tab
	Form     verdictForm
	Export   exportForm
	Problem  error

	// The rest is the preview's, in which Rows has only the records that would be resolved.
	Review *review
	// Found counts the records that the export has, and NotPicked those that it rules out.
	Found, NotPicked int
	Skipped          skipped
	Plan             string
}

// Sample is as many of the records as a page shows.
func (p *batchPage) Sample() []row { return p.Rows[:min(len(p.Rows), pageRows)] }

// Unshown counts the rest.
func (p *batchPage) Unshown() int { return len(p.Rows) - len(p.Sample()) }

// share is the records of a batch that are one sort of work.
type share struct {
	operator.Likeness
	Count int
}

// Shares counts the records by their work, because the sample may show only one sort.
func (p *batchPage) Shares() (all []share) {
	places := map[operator.Likeness]int{}
	for _, r := range p.Rows {
		work := r.Work()
		if _, seen := places[work]; !seen {
			places[work], all = len(all), append(all, share{Likeness: work})
		}
		all[places[work]].Count++
	}
	return all
}

// skipped is the records that a verdict passes over.
type skipped struct {
	Count int
	Named []row
}

func (s *skipped) add(r row, why string) {
	s.Count++
	r.Note = why
	if len(s.Named) < maxNamed {
		s.Named = append(s.Named, r)
	}
}

// Unnamed counts those that are not in Named.
func (s skipped) Unnamed() int { return s.Count - len(s.Named) }

// candidates returns the records that the address names: those that were ticked in a list, or
// else the unknown ones that match its filters.
func (v *visit) candidates() (found operator.Page, selection url.Values, err error) {
	if !v.query.Has("ticked") {
		filters := viewOf(v.query)
		filters.Set("state", "unknown")
		q, err := filters.parse()
		if err != nil {
			return found, nil, err
		}
		found, err = call(v, Reading, operator.Oldest, operator.Window{Query: q, Limit: maxBatchRecords})
		return found, filters.Values, err
	}
	ticked, err := parseTokens(v.query["record"], pageRows)
	if err != nil {
		return found, nil, err
	}
	if len(ticked) == 0 {
		return found, nil, badInput("no record is ticked; go back, and tick those that the verdict is for")
	}
	found, err = call(v, Reading, operator.Summarize, ticked)
	for i := range found.Rows {
		// The verdict is on what was in the list.
		ref := &found.Rows[i].Ref
		ref.Revision = ticked[slices.IndexFunc(ticked, func(t operator.Ref) bool { return t.Scope == ref.Scope && t.Key == ref.Key })].Revision
	}
	return found, url.Values{"ticked": {"1"}, "record": v.query["record"]}, err
}

// readBatch keeps to the records that wait on one step, or on none, since a verdict is about one thing.
func (v *visit) readBatch() (*batchPage, error) {
	found, selection, err := v.candidates()
	if err != nil {
		return nil, err
	}
	var subjects []subject
	counts := map[subject]int{}
	for _, sum := range found.Rows {
		s := subject{Step: sum.Step}
		if counts[s] == 0 {
			subjects = append(subjects, s)
		}
		counts[s]++
	}
	p := &batchPage{List: link("records", viewOf(selection).Values, "state", "unknown"), Damaged: found.Damaged}
	p.Beyond = max(found.Total-len(found.Rows), 0)
	if v.query.Has("for") {
		p.Form.Subject = subjectNamed(v.query.Get("for"))
	} else if len(subjects) > 0 {
		p.Form.Subject = subjects[0]
	}
	p.Link = link("batch", selection, "for", p.Form.Subject.Name())
	for _, s := range subjects[:min(len(subjects), pageRows)] {
		label := fmt.Sprintf("%s (%s)", s.Label(), number(counts[s]))
		p.Subjects = append(p.Subjects, tab{label, link("batch", selection, "for", s.Name()), s == p.Form.Subject})
	}
	planBytes := 0
	for _, sum := range found.Rows {
		if sum.Step != p.Form.Subject.Step {
			continue
		}
		planBytes += len(token(sum.Ref)) + 1
		if planBytes > maxPlanBytes {
			p.Beyond++
		} else {
			p.Rows = append(p.Rows, row{Summary: sum})
		}
	}
	return p, nil
}

// subjectNamed undoes subject.Name, for a step or the whole operation.
func subjectNamed(name string) subject {
	escaped, isStep := strings.CutPrefix(name, "step:")
	if !isStep {
		return subject{}
	}
	step, _ := url.QueryUnescape(escaped)
	return subject{Step: cmp.Or(step, name)}
}

func (v *visit) batch() error {
	p, err := v.readBatch()
	if err != nil {
		return err
	}
	return render(v, http.StatusOK, "batch", "Many at once", p)
}

func (v *visit) previewBatch() error {
	upload := newUpload(v.w, v.r)
	defer upload.drain()
	if err := upload.readFields(); err != nil {
		return err
	}
	if upload.file != nil {
		// Until a crashed service's file is opened for writing, its interrupted records become
		// unknown anew at each look, and so later than any export.
		if err := v.use(Writing, func(context.Context, operator.Target) error { return nil }); err != nil {
			return err
		}
	}
	p, err := v.readBatch()
	if err != nil {
		return err
	}
	p.Form, p.Export = verdictFormOf(upload.fields, p.Form.Subject), exportFormOf(upload.fields)
	if upload.fields.Get("do") != "edit" {
		p.Problem = v.preview(p, upload)
	}
	upload.drain()
	if p.Review == nil {
		return render(v, statusOf(p.Problem), "batch", "Many at once", p)
	}
	return render(v, http.StatusOK, "preview", "Preview", p)
}

// preview changes p only if it succeeds, apart from the export's fields.
func (v *visit) preview(p *batchPage, upload *upload) error {
	batch, err := p.Form.batch(nil, true)
	if err != nil {
		return err
	}
	exclusions, found, err := p.Export.exclusions(upload, p.Rows, batch.Verdict.State)
	if err != nil {
		return err
	}
	for i, r := range p.Rows {
		if exclusions[i].Why == "" {
			batch.Records = append(batch.Records, r.Ref)
		}
	}
	outcomes, err := v.resolve(batch)
	if err != nil {
		return err
	}

	all := p.Rows
	p.Rows, p.Found, p.Review = nil, found, reviewOf(p.Form, &batch.Verdict)
	var plan []string
	for i, r := range all {
		switch excluded := exclusions[i]; {
		case excluded.Doubtful:
			p.Skipped.add(r, excluded.Why)
		case excluded.Why != "":
			p.NotPicked++
		case outcomes[0].Refusal != nil:
			p.Skipped.add(r, outcomes[0].Why())
			outcomes = outcomes[1:]
		default:
			p.Rows, plan = append(p.Rows, r), append(plan, r.Token())
			outcomes = outcomes[1:]
		}
	}
	p.Plan = strings.Join(plan, " ")
	return nil
}

// resolve takes the store anew for each part of a batch.
func (v *visit) resolve(batch operator.Batch) ([]operator.Outcome, error) {
	return operator.ResolveAll(v.r.Context(), batch, func(int64, int64) {}, func(ctx context.Context, part operator.Batch) (outcomes []operator.Outcome, err error) {
		use := Writing
		if part.DryRun {
			use = Reading
		}
		ctx = onceward.WithActor(ctx, v.actor)
		err = v.config.WithTarget(ctx, use, func(t operator.Target) (err error) {
			outcomes, err = operator.Resolve.Call(ctx, t, part)
			return err
		})
		return outcomes, err
	})
}

type resultPage struct {
	// Of is what was resolved, in words.
	Of       string
	State    onceward.State
	Resolved int
	Skipped  skipped
	// NotReached counts the records from the part at which Problem ended the batch.
	NotReached int
	Problem    error
}

func (v *visit) resolveBatch() error {
	fields, err := v.form()
	if err != nil {
		return err
	}
	plan, err := parseTokens(strings.Fields(fields.Get("plan")), maxBatchRecords)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(plan, func(ref operator.Ref) bool { return ref.Revision == 0 }) {
		return errToken // the verdict could land on a later attempt
	}
	form := verdictFormOf(fields, subjectNamed(fields.Get("for")))
	batch, err := form.batch(plan, false)
	if err != nil {
		return err
	}
	outcomes, err := v.resolve(batch)
	p := &resultPage{State: batch.Verdict.State, NotReached: len(plan) - len(outcomes), Problem: err}
	if step := form.Subject.Step; step != "" {
		p.Of = "step " + human.Word(step) + " of "
	}
	for i, outcome := range outcomes {
		if outcome.Refusal == nil {
			p.Resolved++
			continue
		}
		var r row
		r.Ref = plan[i]
		p.Skipped.add(r, outcome.Why())
	}
	return render(v, statusOf(err), "result", "Resolved", p)
}
