package cli

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/operator"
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
	}
	for _, path := range paths {
		if err := checkPath(flag, path); err != nil {
			return err
		}
	}
	if !f.given() {
		return nil
	}
	return f.export().Check(verdict, flagTerms)
}

func (f *exportFlags) export() *operator.Export {
	return &operator.Export{Absent: len(f.absentFrom) > 0, Children: f.children, NoChildren: f.noChildren, AllowNoneFound: f.allowNoneFound}
}

// exclusions returns an exclusion for each record, and how many of them the export has.
func (f *exportFlags) exclusions(records []operator.Sought) (exclusions []operator.Exclusion, found int, err error) {
	search, err := f.export().Search(records)
	if err != nil {
		return nil, 0, err
	}
	exportedAt, err := f.read(search)
	if err != nil {
		return nil, 0, err
	}
	return search.Exclusions(exportedAt, flagTerms)
}

// read searches every part of the export, and returns the time that all of them reach.
func (f *exportFlags) read(search *operator.ExportSearch) (exportedAt time.Time, err error) {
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

func (f *exportFlags) readFile(search *operator.ExportSearch, path string) (written time.Time, err error) {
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
	return info.ModTime(), search.Read(file)
}
