package console

// A search that must read many records goes in slices. Each request does a few, and its page
// sends the browser on to the next, with what has been found so far in the address. So the
// server keeps nothing, progress needs no script, and to stop is to follow a link.

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/operator"
)

const (
	// sliceTime is short enough for a service that is starting to get the lock of a closed file.
	sliceTime = 150 * time.Millisecond
	// requestTime is how long a request goes on beginning slices.
	requestTime = 500 * time.Millisecond
)

// maxFoundBytes bounds the records in an address. A page ends early rather than pass it.
const maxFoundBytes = 4 << 10

// stateChoices are the values of the filter "state".
var stateChoices = []string{"unknown", "overdue", "unfinished", "running", "retryable", "completed", "failed"}

// view is the filters of a list of records, as they were typed.
type view struct{ url.Values }

func viewOf(query url.Values) view {
	v := view{url.Values{}}
	for _, name := range []string{"q", "state", "scope", "kind", "error", "since", "until", "group"} {
		if value := strings.TrimSpace(query.Get(name)); value != "" {
			v.Set(name, value)
		}
	}
	return v
}

// State is one of stateChoices, or empty.
func (v view) State() string { return strings.ToLower(v.Get("state")) }

// HasDetails reports whether a filter is set that the page would otherwise fold away.
func (v view) HasDetails() bool {
	return slices.ContainsFunc([]string{"scope", "kind", "error", "since", "until"}, v.Has)
}

func (v view) parse() (operator.Query, error) {
	q := operator.Query{Text: typedName(v.Get("q")), Group: v.Get("group")}
	f := &q.Filter
	f.Scope, f.Kind, f.Error = typedName(v.Get("scope")), typedName(v.Get("kind")), v.Get("error")
	switch state := v.State(); state {
	case "overdue":
		f.Overdue = true
	case "unfinished":
		f.Unfinished = true
	default:
		if f.State.UnmarshalText([]byte(state)) != nil {
			return q, badInput("%q is not a state; give one of %s", state, strings.Join(stateChoices, ", "))
		}
	}
	var sinceErr, untilErr error
	f.Since, sinceErr = typedTime("Since", v.Get("since"))
	f.Until, untilErr = typedTime("Until", v.Get("until"))
	if err := cmp.Or(sinceErr, untilErr); err != nil {
		return q, err
	}
	if !f.Until.IsZero() && !f.Since.Before(f.Until) {
		return q, badInput("Since is not before Until, so nothing could match")
	}
	return q, nil
}

type recordsPage struct {
	View    view
	Problem error
	Rows    []row
	Damaged int
	Pager   pager

	// Counted means that Total is known, and that the oldest records come first.
	Counted bool
	Total   int
	// Progress is nil unless the search is to go on.
	Progress *progress
	// SearchAll is set if only keys and open records were searched.
	SearchAll string
	// ResolveAll is set if the list is of unknown records.
	ResolveAll string
}

// row is a record in a list.
type row struct {
	operator.Summary
	// Note says why the record is skipped.
	Note string
}

// Token names the record at the revision that was listed.
func (r row) Token() string { return token(r.Ref) }

// Badge is the record's state, or what matters more than that.
func (r row) Badge() string { return badge(r.State, r.Overdue, r.Unfinished) }

func badge(state onceward.State, overdue, unfinished bool) string {
	switch {
	case overdue:
		return "overdue"
	case unfinished && state == onceward.StateRetryable:
		return "unfinished"
	}
	return state.String()
}

type progress struct {
	// Read is how many records have been read, of about Total. Both are zero in a search by key.
	Read, Total    int64
	Missed, Paused bool
	Stop, GoOn     string
}

// tab is a link that changes one filter.
type tab struct {
	Label, Link string
	Current     bool
}

// Tabs has one for each state.
func (p *recordsPage) Tabs() (tabs []tab) {
	for _, state := range append([]string{""}, stateChoices...) {
		tabs = append(tabs, tab{cmp.Or(state, "all"), link("records", p.View.Values, "state", state, "group", ""), state == p.View.State()})
	}
	return tabs
}

// Ungrouped is the same list without its group.
func (p *recordsPage) Ungrouped() string { return link("records", p.View.Values, "group", "") }

// HasUnknown reports whether any row can be selected.
func (p *recordsPage) HasUnknown() bool {
	return slices.ContainsFunc(p.Rows, func(r row) bool { return r.State == onceward.StateUnknown })
}

// add leaves out the records that the page has already.
func (p *recordsPage) add(found *operator.Page) {
	p.Damaged += found.Damaged
	for _, sum := range found.Rows {
		if !slices.ContainsFunc(p.Rows, func(r row) bool { return r.Scope == sum.Scope && r.Key == sum.Key }) {
			p.Rows = append(p.Rows, row{Summary: sum})
		}
	}
}

func (v *visit) records() error {
	p := &recordsPage{View: viewOf(v.query)}
	q, err := p.View.parse()
	switch {
	case err != nil:
	case q.Indexed():
		err = v.listOldest(p, &q)
	default:
		err = v.search(p, &q)
	}
	if _, mistyped := errors.AsType[refusal](err); err != nil && !mistyped && !errors.Is(err, onceward.ErrInvalid) {
		return err
	}
	p.Problem = err
	return render(v, statusOf(err), "records", "Records", p)
}

func (v *visit) listOldest(p *recordsPage, q *operator.Query) error {
	n, err := pageNumber(v.query)
	if err != nil {
		return err
	}
	found, err := call(v, Reading, operator.Oldest, operator.Window{Query: *q, Offset: (n - 1) * pageRows, Limit: pageRows})
	if err != nil {
		return err
	}
	p.add(&found)
	p.Counted, p.Total, p.Pager = true, found.Total, numberedPages("records", p.View.Values, n, n*pageRows < found.Total)
	if q.Filter.State == onceward.StateUnknown && found.Total > 0 {
		p.ResolveAll = link("batch", p.View.Values)
	}
	return nil
}

// position is how far a search has come.
type position struct {
	// scanning is false while the search looks only for an exact key.
	scanning bool
	// missed means that the quick search found nothing.
	missed      bool
	after       driver.ID
	read, total int64
}

func (v *visit) position(q *operator.Query) (at position, err error) {
	at.scanning = q.Text == "" || v.query.Has("scan")
	// These three are only shown.
	at.missed = v.query.Has("missed")
	at.read, _ = strconv.ParseInt(v.query.Get("read"), 10, 64)
	at.total, _ = strconv.ParseInt(v.query.Get("of"), 10, 64)
	if v.query.Has("after") {
		var ref operator.Ref
		ref, err = parseToken(v.query.Get("after"))
		at.after = driver.ID{Scope: ref.Scope, Key: ref.Key}
	}
	return at, err
}

func (at *position) link(filters url.Values) string {
	pairs := []string{"after", token(operator.Ref{Scope: at.after.Scope, Key: at.after.Key})}
	if at.scanning {
		pairs = append(pairs, "scan", "1", "read", strconv.FormatInt(at.read, 10), "of", strconv.FormatInt(at.total, 10))
	}
	if at.missed {
		pairs = append(pairs, "missed", "1")
	}
	return link("records", filters, pairs...)
}

func (at *position) nextPage(filters url.Values) string { return at.link(filters) + "&later=1" }

// search fills a page with records in the order of their scopes and keys. For a text, it first
// tries what is quick: that exact key, and the records that are not settled.
func (v *visit) search(p *recordsPage, q *operator.Query) error {
	deadline := time.Now().Add(v.requestTime)
	at, err := v.position(q)
	if err != nil {
		return err
	}
	if err := v.recallFound(p); err != nil {
		return err
	}
	laterPage := v.query.Has("later")
	if laterPage {
		p.Pager.First = link("records", p.View.Values)
	}
	for !v.query.Has("paused") {
		op, fromStart := operator.FindKey, at.after == driver.ID{}
		if at.scanning {
			op = operator.Scan
		}
		found, err := call(v, Reading, op, operator.Slice{Query: *q, After: at.after, Limit: max(pageRows-len(p.Rows), 1), For: v.sliceTime})
		if err != nil {
			return err
		}
		p.add(&found)
		at.after, at.read = found.Next, at.read+found.Read
		if !at.scanning && fromStart {
			if err := v.searchOpen(p, *q); err != nil {
				return err
			}
		}
		switch ended := at.after == (driver.ID{}); {
		case ended && at.scanning:
			return nil
		case ended && (len(p.Rows) > 0 || laterPage):
			p.SearchAll = link("records", p.View.Values, "scan", "1")
			return nil
		case ended:
			at.scanning, at.missed = true, true
		case len(p.Rows) >= pageRows:
			p.Pager.Next = at.nextPage(p.View.Values)
			return nil
		}
		if !time.Now().Before(deadline) {
			break
		}
	}
	return v.goOn(p, q, &at)
}

// recallFound reads the records that earlier requests of this search found.
func (v *visit) recallFound(p *recordsPage) error {
	refs, err := parseTokens(v.query["found"], pageRows)
	if err != nil {
		return err
	}
	p.Damaged, _ = strconv.Atoi(v.query.Get("damaged")) // it is only shown
	if len(refs) == 0 {
		return nil
	}
	found, err := call(v, Reading, operator.Summarize, refs)
	p.add(&found)
	return err
}

// searchOpen adds the records that mention the text, among those that have an index.
func (v *visit) searchOpen(p *recordsPage, q operator.Query) error {
	if q.Filter.State != 0 {
		return nil
	}
	unknown, running, unfinished := q, q, q
	unknown.Filter.State, running.Filter.State, unfinished.Filter.Unfinished = onceward.StateUnknown, onceward.StateRunning, true
	return v.use(Reading, func(ctx context.Context, t operator.Target) error {
		for _, q := range []operator.Query{unknown, running, unfinished} {
			if len(p.Rows) >= pageRows {
				break
			}
			found, err := operator.Oldest.Call(ctx, t, operator.Window{Query: q, Limit: pageRows - len(p.Rows)})
			if err != nil {
				return err
			}
			p.add(&found)
		}
		return nil
	})
}

// goOn ends a request whose search is not over.
func (v *visit) goOn(p *recordsPage, q *operator.Query, at *position) error {
	carried := url.Values{}
	if v.query.Has("later") {
		carried.Set("later", "1")
	}
	for _, r := range p.Rows {
		carried.Add("found", token(operator.Ref{Scope: r.Scope, Key: r.Key}))
	}
	if p.Damaged > 0 {
		carried.Set("damaged", strconv.Itoa(p.Damaged))
	}
	if len(carried.Encode()) > maxFoundBytes {
		p.Pager.Next = at.nextPage(p.View.Values)
		return nil
	}
	if at.scanning && at.total == 0 && q.Filter.Scope == "" { // no count is kept by scope
		st, err := call(v, Reading, operator.Stats, operator.None{})
		if err != nil {
			return err
		}
		at.total = st.Running + st.Completed + st.Failed + st.Retryable + st.Unknown
	}
	maps.Copy(carried, p.View.Values)
	next := at.link(carried)
	p.Pager.First = ""
	p.Progress = &progress{Read: at.read, Total: at.total, Missed: at.missed, Paused: v.query.Has("paused"), GoOn: next, Stop: next + "&paused=1"}
	if !p.Progress.Paused {
		v.w.Header().Set("Refresh", "0; url="+next)
	}
	return nil
}
