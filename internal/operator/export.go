package operator

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/idsearch"
)

const (
	// maxSought bounds the IDs of one search: those of the records, and their children.
	maxSought = 4_000_000
	// fileTimeStep is the coarsest step in which a file system dates a file.
	fileTimeStep = 2 * time.Second
	// maxClockLead is how far ahead the clock that dated an export may be.
	maxClockLead = time.Minute
)

// Export says how to pick records by whether their operation IDs are in a provider's
// export of the effects that happened.
type Export struct {
	// Absent picks the records that the export lacks. Otherwise it picks those that it has.
	Absent bool
	// Children are the names that the work passes to ChildID. NoChildren says that the
	// child IDs in the export are not those of this work.
	Children   []string
	NoChildren bool
	// AllowNoneFound believes an export that has none of the operation IDs.
	AllowNoneFound bool
}

// Check refuses a verdict that says the opposite of the export, and a mistyped child.
func (e *Export) Check(verdict onceward.State, terms *Terms) error {
	switch {
	case !e.Absent && verdict == onceward.StateRetryable:
		return mistakef("what is in the export has happened, and %s would repeat it; did you mean %s?", terms.Retryable, terms.AbsentFrom)
	case e.Absent && verdict == onceward.StateCompleted:
		return mistakef("what is not in the export has not happened, and %s would say that it has; did you mean %s?", terms.Completed, terms.FoundIn)
	}
	for _, name := range e.Children {
		if name == "" {
			return mistakef("%s is empty; give the name that the work passes to ChildID", terms.Child)
		}
		if why := human.Stray(name); why != "" {
			return mistakef("%s %s %s; correct it", terms.Child, human.Word(name), why)
		}
	}
	return nil
}

// Sought is an unknown record, with what the search of an export needs to know of it.
type Sought struct {
	Ref
	Kind, Label string
	// OperationID is that of the Step, if there is one.
	Step, OperationID string
	UpdatedAt         time.Time
	// Doubt, if set, says why no export can tell of the record. OperationID is then empty.
	Doubt string
}

// Work returns what sort of work the record is. One kind can cover many routes, as the proxy's does.
func (s Sought) Work() Likeness { return Likeness{Kind: s.Kind, Label: withoutNumbers(s.Label)} }

// ofSteps reports whether records are sought by the IDs of steps, which are child IDs themselves.
func ofSteps(records []Sought) bool { return len(records) > 0 && records[0].Step != "" }

// Exclusion says why an export keeps a record from the verdict. The zero value does not.
type Exclusion struct {
	Why string
	// Doubtful means that the export does not tell what happened.
	Doubtful bool
}

// ExportSearch looks for records in the parts of an export.
type ExportSearch struct {
	export  Export
	records []Sought
	search  *idsearch.Search
}

// Search begins a search for records, all by the same step or by none. Read each part of the export,
// and then take the Exclusions.
func (e *Export) Search(records []Sought) (*ExportSearch, error) {
	if ofSteps(records) && len(e.Children) > 0 {
		return nil, mistakef("a step is sought by its own ID, and has no children; leave their names out")
	}
	if len(records)*(1+len(e.Children)) > maxSought {
		return nil, fmt.Errorf("one run looks for %d IDs, children included; split the list", maxSought)
	}
	var ids []string
	for i := range records {
		ids = append(ids, e.idsOf(&records[i])...)
	}
	return &ExportSearch{*e, records, idsearch.New(ids)}, nil
}

// idsOf returns the IDs under which the export may have a record's effect.
func (e *Export) idsOf(rec *Sought) []string {
	ids := []string{rec.OperationID}
	for _, name := range e.Children {
		ids = append(ids, (&onceward.Record{OperationID: rec.OperationID}).ChildID(name))
	}
	return ids
}

// Read searches one part of the export. After an error the search means nothing.
func (s *ExportSearch) Read(part io.Reader) error {
	const headBytes = 16 << 10
	in := bufio.NewReaderSize(part, headBytes)
	head, err := in.Peek(headBytes)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	// Every ID would be found in that.
	if strings.Contains(strings.ReplaceAll(string(head), "\x00", ""), `"state":"unknown","revision":`) {
		return errors.New("it is the output of list --json, and not the provider's export")
	}
	return s.search.Read(in)
}

// Exclusions returns an Exclusion for each record, and how many of them the export has.
// The export has all that happened until exportedAt.
func (s *ExportSearch) Exclusions(exportedAt time.Time, terms *Terms) (exclusions []Exclusion, found int, err error) {
	e, records := &s.export, s.records
	if e.Absent && time.Until(exportedAt) > maxClockLead {
		return nil, 0, fmt.Errorf("the export is dated %s, which is in the future, so it would seem to rule out work that came after it. "+
			"Say when it was taken, with the time zone", human.Moment(exportedAt))
	}
	if child := s.search.ChildID(); child != "" && e.Absent && len(e.Children) == 0 && !e.NoChildren && !ofSteps(records) {
		return nil, 0, fmt.Errorf("the export has child IDs, such as %s, under which this work may have happened. "+
			"Give %s for each name that it passes to ChildID, or %s if it uses none", child, terms.Child, terms.NoChildren)
	}

	results := make([]idsearch.Result, len(records))
	holders, workFound := map[string]int{}, map[Likeness]bool{}
	for i := range records {
		holders[idsearch.Fold(records[i].OperationID)]++
		for _, id := range e.idsOf(&records[i]) {
			results[i] = max(results[i], s.search.Result(id))
		}
		if results[i] == idsearch.Found {
			workFound[records[i].Work()] = true
			found++
		}
	}
	anySought := slices.ContainsFunc(records, func(rec Sought) bool { return rec.Doubt == "" })
	if found == 0 && anySought && !e.AllowNoneFound {
		return nil, 0, fmt.Errorf("the export has none of the operation IDs of the %s listed. It may be empty, be of another period or account, "+
			"lack that column, or hold child IDs (see %s). If none of this work did happen, add %s",
			human.Counted(len(records), "record"), terms.Child, terms.AllowNoneFound)
	}

	exclusions = make([]Exclusion, len(records))
	for i, rec := range records {
		doubt := func(why string) { exclusions[i] = Exclusion{Why: why, Doubtful: true} }
		switch present := results[i] == idsearch.Found; {
		case rec.Doubt != "":
			doubt(rec.Doubt)
		case rec.OperationID == "":
			doubt("it has no operation ID to look for")
		case results[i] == idsearch.Unclear:
			doubt("the export may have its operation ID in another form; look it up by hand")
		case present && holders[idsearch.Fold(rec.OperationID)] > 1:
			doubt("another record listed has the same operation ID, and the export could mean either")
		case present && e.Absent:
			exclusions[i].Why = "it is in the export"
		case present:
		case !e.Absent:
			exclusions[i].Why = "it is not in the export"
		case rec.UpdatedAt.After(exportedAt.Add(fileTimeStep)):
			doubt(fmt.Sprintf("it became unknown at %s, after the export of %s; export again", human.Moment(rec.UpdatedAt), human.Moment(exportedAt)))
		case !workFound[rec.Work()] && !e.AllowNoneFound:
			doubt("the export has no record of its kind and route, and may not cover such work; if it does, add " + terms.AllowNoneFound)
		}
	}
	return exclusions, found, nil
}
