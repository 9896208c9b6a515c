package cli

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/spf13/cobra"
)

// blockRows is how many rows of a table are held, to line their columns up.
const blockRows = 500

// printer writes a command's results as JSON lines or as a table, in constant memory.
// Call flush at the end.
type printer struct {
	json   bool
	out    *bufio.Writer
	table  *tabwriter.Writer
	header []string // printed before the first row
	lines  int
}

func (a *app) printer(cmd *cobra.Command, header ...string) *printer {
	out := bufio.NewWriterSize(cmd.OutOrStdout(), 64<<10)
	return &printer{json: a.json, out: out, table: tabwriter.NewWriter(out, 0, 0, 2, ' ', 0), header: header}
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
		return err
	}
	// Only whole lines go out, or the progress bar would be drawn over half of one.
	text := printableJSON(string(line)) + "\n"
	if len(text) > p.out.Available() {
		_ = p.out.Flush() // a failed write fails the next one too
	}
	if _, err = p.out.WriteString(text); err == nil && len(text) > p.out.Size() {
		err = p.out.Flush()
	}
	return err
}

// row makes each cell printable. Give it scopes, keys and other names through word.
func (p *printer) row(cells ...string) error {
	if header := p.header; header != nil {
		p.header = nil
		_ = p.row(header...) // a failed write fails the next one too
	}
	for i, cell := range cells {
		cells[i] = prose(cell)
	}
	_, err := io.WriteString(p.table, strings.TrimRight(strings.Join(cells, "\t"), "\t")+"\n")
	if p.lines++; p.lines%blockRows == 0 {
		return p.flush()
	}
	return err
}

// rows prints a whole table.
func (p *printer) rows(rows [][]string) error {
	for _, cells := range rows {
		_ = p.row(cells...) // flush reports a failed write
	}
	return p.flush()
}

func (p *printer) flush() error { return cmp.Or(p.table.Flush(), p.out.Flush()) }

// report prints the one result of a command: object with --json, and otherwise a sentence.
func report[T any](a *app, cmd *cobra.Command, object T, sentence string) error {
	p := a.printer(cmd)
	return cmp.Or(emit(p, object, sentence), p.flush())
}

// say prints a sentence for people, which --json does without.
func (a *app) say(cmd *cobra.Command, sentence string) error {
	if a.json {
		return nil
	}
	return a.printer(cmd).rows([][]string{{sentence}})
}

// warn prints a line on standard error.
func warn(cmd *cobra.Command, format string, args ...any) {
	fmt.Fprintf(cmd.ErrOrStderr(), "%s: %s\n", cmd.Root().Name(), prose(fmt.Sprintf(format, args...)))
}

// explain returns an error's text without the library's name, which warn has said.
func explain(err error) string { return strings.Replace(err.Error(), "onceward: ", "", 1) }

// counted returns "1 record" or "2 records".
func counted[N int | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// moment shows a time to people, in a form that --since takes.
func moment(t time.Time) string { return t.Local().Format(time.RFC3339) }

// span shows a duration to people, to its two largest units.
func span(d time.Duration) string {
	switch {
	case d >= 2*day:
		d = d.Round(time.Hour)
		return strings.TrimSuffix(fmt.Sprintf("%dd %dh", d/day, d%day/time.Hour), " 0h")
	case d >= time.Hour:
		d = d.Round(time.Minute)
		return strings.TrimSuffix(fmt.Sprintf("%dh %dm", d/time.Hour, d%time.Hour/time.Minute), " 0m")
	case d >= time.Minute:
		d = d.Round(time.Second)
		return strings.TrimSuffix(fmt.Sprintf("%dm %ds", d/time.Minute, d%time.Minute/time.Second), " 0s")
	case d >= time.Second:
		return d.Round(time.Second).String()
	}
	return d.Round(10 * time.Microsecond).String()
}

const day = 24 * time.Hour

// size shows a number of bytes to people.
func size(bytes int64) string {
	n, units := float64(bytes)/1024, "KMGTPE"
	for ; n >= 1024; n /= 1024 {
		units = units[1:]
	}
	return fmt.Sprintf("%.1f %ciB", n, units[0])
}
