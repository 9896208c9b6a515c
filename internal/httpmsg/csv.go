package httpmsg

import (
	"io"
	"slices"
	"strings"
)

// csvSeparators are what separates fields in files that are called CSV.
const csvSeparators = ",;\t"

// CSVEndsEarly reports whether CSV stops inside a quoted field, or in a row that has no line
// break and fewer fields than the first. A cut between rows, or inside the last field of a row
// when that is not quoted, leaves valid CSV and cannot be seen.
//
// It does not parse, because the separator is not known beforehand and a field may be of any size.
func CSVEndsEarly(r io.ByteReader) bool {
	var (
		// first and last count each separator in those two rows.
		first, last [len(csvSeparators)]int
		rows        int
		quoted      bool
		// mayQuote is true at the start of a field, and after a quote that may be half of a doubled one.
		mayQuote = true
		inRow    bool
	)
	for {
		c, err := r.ReadByte()
		if err != nil {
			break
		}
		separator := strings.IndexByte(csvSeparators, c)
		switch {
		case quoted:
			quoted = c != '"'
		case c == '"' && mayQuote:
			quoted, inRow = true, true
		case c == '\n' || c == '\r':
			if inRow && rows == 0 {
				first = last
			}
			if inRow {
				rows++
			}
			last, inRow, mayQuote = [len(csvSeparators)]int{}, false, true
		case separator >= 0:
			last[separator]++
			inRow, mayQuote = true, true
		default:
			inRow, mayQuote = true, false
		}
	}
	separator := slices.Index(first[:], slices.Max(first[:]))
	return quoted || inRow && last[separator] < first[separator]
}
