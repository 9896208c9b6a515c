package cli

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/idsearch"
)

const (
	// maxSought bounds the IDs of one search: those of the records, and their children.
	maxSought = 4 * maxRefs
	// fileTimeStep is the coarsest step in which a file system dates a file.
	fileTimeStep = 2 * time.Second
)

// exportFlags is the part of resolve's command line that picks records by whether their
// operation IDs are in a provider's export.
type exportFlags struct {
	absentFrom, foundIn        []string
	children                   []string
	exportedAt                 time.Time
	allowNoneFound, noChildren bool
}

func (f *exportFlags) addFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringArrayVar(&f.absentFrom, "absent-from", nil, "only the records whose operation ID is nowhere in the export `FILE`; repeat it for an export in parts")
	flags.StringArrayVar(&f.foundIn, "found-in", nil, "only the records whose operation ID is in the export `FILE`; may be repeated")
	flags.StringArrayVar(&f.children, "child", nil, "also look for the ID that ChildID(`NAME`) gives; may be repeated")
	addFlag(cmd, setTime(&f.exportedAt), "exported-at", "the export has all that happened until `T` (default: when its file was last written)")
	flags.BoolVar(&f.allowNoneFound, "allow-none-found", false, "believe an export that has none of the operation IDs")
	flags.BoolVar(&f.noChildren, "no-children", false, "the child IDs in the export are not those of this work")
	cmd.MarkFlagsMutuallyExclusive("child", "no-children")
	cmd.MarkFlagsMutuallyExclusive("absent-from", "found-in")
}

// files returns the export's files, and the flag that names them.
func (f *exportFlags) files() (flag string, paths []string) {
	if len(f.absentFrom) > 0 {
		return "--absent-from", f.absentFrom
	}
	return "--found-in", f.foundIn
}

func (f *exportFlags) given() bool { return len(f.absentFrom)+len(f.foundIn) > 0 }

func (f *exportFlags) check(stdin bool, verdict onceward.State) error {
	flag, paths := f.files()
	switch {
	case !f.given() && (len(f.children) > 0 || !f.exportedAt.IsZero() || f.allowNoneFound || f.noChildren):
		return errors.New("--child, --no-children, --exported-at and --allow-none-found describe an export; name it with --absent-from or --found-in")
	case f.given() && !stdin:
		return fmt.Errorf("%s picks among the records of a list; give the output of list --json to --stdin", flag)
	case len(f.foundIn) > 0 && verdict == onceward.StateRetryable:
		return errors.New("what is in the export has happened, and --as retryable would repeat it; did you mean --absent-from?")
	case len(f.absentFrom) > 0 && verdict == onceward.StateCompleted:
		return errors.New("what is not in the export has not happened, and --as completed would say that it has; did you mean --found-in?")
	}
	for _, path := range paths {
		if err := checkPath(flag, path); err != nil {
			return err
		}
	}
	for _, name := range f.children {
		if name == "" {
			return errors.New("--child is empty; give the name that the work passes to ChildID")
		}
		if suspect := strayName("--child", name); suspect != "" {
			return fmt.Errorf("%s; correct it", suspect)
		}
	}
	return nil
}

// exclusion says why the export keeps a record from the verdict. The zero value does not.
type exclusion struct {
	why string
	// doubtful means that the export does not tell what happened, which fails the command.
	doubtful bool
}

// idsOf returns the IDs under which the export may have a record's effect.
func (f *exportFlags) idsOf(rec *listedRecord) []string {
	ids := []string{rec.operationID}
	for _, name := range f.children {
		ids = append(ids, (&onceward.Record{OperationID: rec.operationID}).ChildID(name))
	}
	return ids
}

// exclusions returns an exclusion for each record, and how many of them the export has.
func (f *exportFlags) exclusions(records []listedRecord) (exclusions []exclusion, found int, err error) {
	if len(records)*(1+len(f.children)) > maxSought {
		return nil, 0, fmt.Errorf("one run looks for %d IDs, children included; split the list", maxSought)
	}
	var ids []string
	holders := map[string]int{}
	for i := range records {
		ids = append(ids, f.idsOf(&records[i])...)
		holders[idsearch.Fold(records[i].operationID)]++
	}
	search := idsearch.New(ids)
	exportedAt, err := f.read(search)
	if err != nil {
		return nil, 0, err
	}

	if child := search.ChildID(); child != "" && len(f.absentFrom) > 0 && len(f.children) == 0 && !f.noChildren {
		return nil, 0, fmt.Errorf("the export has child IDs, such as %s, under which this work may have happened. "+
			"Give --child for each name that it passes to ChildID, or --no-children if it uses none", child)
	}

	results := make([]idsearch.Result, len(records))
	kindFound := map[string]bool{}
	for i := range records {
		for _, id := range f.idsOf(&records[i]) {
			results[i] = max(results[i], search.Result(id))
		}
		if results[i] == idsearch.Found {
			kindFound[records[i].kind] = true
			found++
		}
	}
	if found == 0 && len(records) > 0 && !f.allowNoneFound {
		return nil, 0, fmt.Errorf("the export has none of the operation IDs of the %s listed. It may be empty, be of another period or account, "+
			"lack that column, or hold child IDs (see --child). If none of this work did happen, add --allow-none-found", counted(len(records), "record"))
	}

	exclusions = make([]exclusion, len(records))
	for i, rec := range records {
		doubt := func(why string) { exclusions[i] = exclusion{why: why, doubtful: true} }
		switch present := results[i] == idsearch.Found; {
		case rec.operationID == "":
			doubt("it has no operation ID to look for")
		case results[i] == idsearch.Unclear:
			doubt("the export may have its operation ID in another form; look it up by hand")
		case present && holders[idsearch.Fold(rec.operationID)] > 1:
			doubt("another record listed has the same operation ID, and the export could mean either")
		case present && len(f.absentFrom) > 0:
			exclusions[i].why = "it is in the export"
		case present:
		case len(f.foundIn) > 0:
			exclusions[i].why = "it is not in the export"
		case rec.updatedAt.After(exportedAt.Add(fileTimeStep)):
			doubt(fmt.Sprintf("it became unknown at %s, after the export of %s; export again", moment(rec.updatedAt), moment(exportedAt)))
		case !kindFound[rec.kind] && !f.allowNoneFound:
			doubt("the export has no record of its kind, and may not cover such work; if it does, add --allow-none-found")
		}
	}
	return exclusions, found, nil
}

// read searches every part of the export, and returns the time that all of them reach.
func (f *exportFlags) read(search *idsearch.Search) (exportedAt time.Time, err error) {
	flag, paths := f.files()
	for _, path := range paths {
		written, err := f.readFile(search, path)
		if err != nil {
			return time.Time{}, fmt.Errorf("%s %q: %w", flag, path, err)
		}
		if exportedAt.IsZero() || written.Before(exportedAt) {
			exportedAt = written
		}
	}
	if !f.exportedAt.IsZero() {
		return f.exportedAt, nil
	}
	return exportedAt, nil
}

func (f *exportFlags) readFile(search *idsearch.Search, path string) (written time.Time, err error) {
	file, err := os.Open(path)
	if err != nil {
		return time.Time{}, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return time.Time{}, err
	}
	if info.Mode()&os.ModeNamedPipe != 0 && len(f.absentFrom) > 0 && f.exportedAt.IsZero() {
		return time.Time{}, errors.New("a pipe does not tell when the export was taken; add --exported-at")
	}
	if err := refuseOwnList(file, info); err != nil {
		return time.Time{}, err
	}
	return info.ModTime(), search.Read(file)
}

// refuseOwnList catches the output of list --json given as the export. Every ID is in it.
func refuseOwnList(file *os.File, info os.FileInfo) error {
	if !info.Mode().IsRegular() {
		return nil
	}
	head := make([]byte, 16<<10)
	n, _ := file.ReadAt(head, 0) // the search reports a file that cannot be read
	text := strings.ReplaceAll(string(head[:n]), "\x00", "")
	if strings.Contains(text, `"state":"unknown","revision":`) {
		return errors.New("it is the output of list --json, and not the provider's export")
	}
	return nil
}
