package cli

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/spf13/cobra"

	"github.com/onceward/onceward/internal/human"
)

// blockRows is how many rows of a table are held, to line their columns up.
const blockRows = 500

// printer writes a command's results as JSON lines or as a table, in constant memory.
// It remembers a failed write, and finishOutput reports that when the command ends.
type printer struct {
	json   bool
	out    *bufio.Writer
	table  *tabwriter.Writer
	header []string // printed before the first row
	lines  int
	// encodeErr is the last failure to encode an object. out keeps that of a write.
	encodeErr error
}

// printer returns the printer of the running command. A header starts a new table.
func (a *app) printer(cmd *cobra.Command, header ...string) *printer {
	if a.out == nil {
		out := bufio.NewWriterSize(cmd.OutOrStdout(), 64<<10)
		a.out = &printer{json: a.json, out: out, table: tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)}
	}
	a.out.header = header
	return a.out
}

// finishOutput writes what is still buffered, and returns the error of any write that failed.
func (a *app) finishOutput(cmd *cobra.Command) error {
	p := a.printer(cmd)
	a.out = nil
	return errors.Join(p.encodeErr, p.flush())
}

// Invalid UTF-8 becomes U+FFFD, which can make two names one.
var jsonOutput = json.JoinOptions(json.Deterministic(true), jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))

// emit prints one result: object with --json, and otherwise cells as a row.
func emit[T any](p *printer, object T, cells ...string) error {
	if !p.json {
		return p.row(cells...)
	}
	line, err := json.Marshal(&object, jsonOutput)
	if err != nil {
		p.encodeErr = err
		return err
	}
	// Only whole lines go out, or the progress bar would be drawn over half of one.
	text := printableJSON(string(line)) + "\n"
	if len(text) > p.out.Available() {
		_ = p.out.Flush() // a failed write fails the next one too
	}
	_, err = p.out.WriteString(text)
	if err == nil && len(text) > p.out.Size() {
		err = p.out.Flush()
	}
	return err
}

// row makes each cell printable. Give it scopes, keys and other names through human.Word.
func (p *printer) row(cells ...string) error {
	if header := p.header; header != nil {
		p.header = nil
		_ = p.row(header...) // a failed write fails the next one too
	}
	for i, cell := range cells {
		cells[i] = human.Prose(cell)
	}
	_, err := io.WriteString(p.table, strings.TrimRight(strings.Join(cells, "\t"), "\t")+"\n")
	p.lines++
	if p.lines%blockRows == 0 {
		return p.flush()
	}
	return err
}

// rows prints a whole table.
func (p *printer) rows(rows [][]string) {
	for _, cells := range rows {
		_ = p.row(cells...)
	}
	_ = p.flush()
}

func (p *printer) flush() error {
	_ = p.table.Flush() // it writes to out, which keeps the error
	return p.out.Flush()
}

// report prints the one result of a command: object with --json, and otherwise sentences, one to a line.
func report[T any](a *app, cmd *cobra.Command, object T, sentences ...string) {
	if a.json {
		_ = emit(a.printer(cmd), object)
		_ = a.out.flush()
	}
	a.say(cmd, sentences...)
}

// say prints sentences for people, one to a line. With --json it prints nothing.
func (a *app) say(cmd *cobra.Command, sentences ...string) {
	if !a.json {
		a.printer(cmd).rows(slices.Collect(slices.Chunk(sentences, 1)))
	}
}

// warn prints a line on standard error.
func warn(cmd *cobra.Command, format string, args ...any) {
	fmt.Fprintf(cmd.ErrOrStderr(), "%s: %s\n", cmd.Root().Name(), human.Prose(fmt.Sprintf(format, args...)))
}

// explain returns an error's text without the library's name, which warn has said.
func explain(err error) string { return strings.Replace(err.Error(), "onceward: ", "", 1) }
