package idsearch

import (
	"archive/zip"
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
)

const (
	charged = "2312d755-89d6-8b37-87a0-c5380839f6ec"
	missed  = "2312d755-89d6-8b37-87a0-c5380839f6ed"
)

func resultOf(t *testing.T, id, export string) Result {
	t.Helper()
	s := New([]string{id})
	require.NoError(t, s.Read(strings.NewReader(export)), "%q", export)
	return s.Result(id)
}

func encoded(t *testing.T, e encoding.Encoding, text string) string {
	saved, err := e.NewEncoder().String(text)
	require.NoError(t, err)
	return saved
}

var (
	utf16LE = unicode.UTF16(unicode.LittleEndian, unicode.UseBOM)
	layouts = []string{
		"ID", "ID\r\n", "\ufeffID,5", "5;ID;x", "5\tID\t", "5|ID|x", "| ID |", "5:ID:5", "5\x1fID\x1e", "5\x00ID\x005", `"5","ID"`, `="ID"`, "'ID'",
		"{ID}", "“ID”", "Zahlung für ID.", "платёж,ID,платёж", `{"key":"ID"}`, `"{""key"":""ID""}"`, `"a\nID\tb"`, `\u0022ID\u0022`,
		"<td>ID</td>", "&quot;ID&quot;", "k=%22ID%22&n=5",
	}
)

func TestAnIDIsFoundHoweverTheExportWasSaved(t *testing.T) {
	encodings := []encoding.Encoding{
		encoding.Nop, utf16LE, unicode.UTF16(unicode.BigEndian, unicode.UseBOM),
		unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM), unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM),
	}
	for id, other := range map[string]string{charged: missed, "Order-10": "Order-1", "pay/7&8": "pay/7&9"} {
		for _, layout := range layouts {
			for _, spelling := range []string{id, strings.ToUpper(id), strings.ToLower(id)} {
				for _, e := range encodings {
					export := encoded(t, e, strings.Replace(layout, "ID", spelling, 1))
					assert.Equal(t, Found, resultOf(t, id, export), "%q", export)
					assert.Equal(t, Absent, resultOf(t, other, export), "%q", export)
				}
			}
		}
	}
	for _, export := range []string{`"pay\/7\u00268"`, "pay%2F7%268", "<k>pay/7&amp;8</k>"} {
		assert.Equal(t, Found, resultOf(t, "pay/7&8", export), export)
	}
}

func TestAUUIDIsFoundInAnySpelling(t *testing.T) {
	hyphens := func(with string) string { return strings.ReplaceAll(charged, "-", with) }
	for _, export := range []string{
		hyphens(""), hyphens("_"), hyphens("\u2011"), hyphens("%2D"), hyphens("&#45;"), hyphens("-\r\n"),
		"0x" + strings.ToUpper(hyphens("")), `\x` + hyphens(""), "urn:uuid:" + charged, "20260331" + charged + "0500",
		encoded(t, utf32.UTF32(utf32.LittleEndian, utf32.UseBOM), charged), encoded(t, charmap.Windows1252, "é,"+charged),
		"id\n" + encoded(t, utf16LE, charged), encoded(t, utf16LE, "id\r\n") + charged,
	} {
		assert.Equal(t, Found, resultOf(t, charged, export), "%q", export)
		assert.Equal(t, Absent, resultOf(t, missed, export), "%q", export)
	}
	assert.Equal(t, Found, resultOf(t, strings.ToUpper(hyphens("")), charged))
}

func TestWhatIsNeitherPlainlyThereNorPlainlyMissingIsUnclear(t *testing.T) {
	for _, c := range []struct{ id, export string }{
		{"order-1", "order-1-refund"}, {"order-1", "pay_order-1"}, {"order-1", "order-1a"}, {"order-1", "order_1"}, {"order-1", "order1"},
		{"order-1", "id\n" + encoded(t, utf16LE, "order-1")},
		{"order-1", encoded(t, utf16LE, "id\r\n") + "order-1"},
		{"café-1", encoded(t, charmap.Windows1252, "café-1")},
		{"заказ-7а", "nothing"},
		{"500", "amount,500"},
		{"12345678", `"12,345,678"`},
		{"123456789012345678", "1.23457E+17"},
		{"00123456", "123456"},
		{"--", "nothing"},
	} {
		assert.Equal(t, Unclear, resultOf(t, c.id, c.export), "%q in %q", c.id, c.export)
	}
	assert.Equal(t, Found, resultOf(t, "12345678", "5,12345678,5"))
	assert.Equal(t, Absent, resultOf(t, "12345678", "5,123456789,5"))
}

func TestAnIDIsSeenWholeWhereverAWindowEnds(t *testing.T) {
	const row = "," + charged + ",order-10,reorder-2,"
	for _, edge := range []int{windowBytes, windowBytes - overlapBytes} {
		for before := range len(row) + len(margin) {
			s := New([]string{charged, "order-10", "order-1", "order-2"})
			w := s.newWindows(Found)
			_, err := io.WriteString(w, strings.Repeat(" ", edge-before)+row+strings.Repeat(" ", overlapBytes+1))
			require.NoError(t, err)
			w.finish()
			got := []Result{s.Result(charged), s.Result("order-10"), s.Result("order-1"), s.Result("order-2")}
			require.Equal(t, []Result{Found, Found, Absent, Absent}, got, "%d bytes before %d", before, edge)
		}
	}
}

func TestAPackedExportIsRefused(t *testing.T) {
	var zipped, sheet bytes.Buffer
	compressor := gzip.NewWriter(&zipped)
	_, err := io.WriteString(compressor, charged)
	require.NoError(t, err)
	require.NoError(t, compressor.Close())
	archive := zip.NewWriter(&sheet)
	part, err := archive.Create("xl/sharedStrings.xml")
	require.NoError(t, err)
	_, err = io.WriteString(part, charged)
	require.NoError(t, err)
	require.NoError(t, archive.Close())

	for name, export := range map[string]string{
		"gzip": zipped.String(), "xlsx": sheet.String(), "PDF": "%PDF-1.7\n", "zstd": "\x28\xb5\x2f\xfdabc",
		"text, then gzip":   strings.Repeat(missed+"\n", 10_000) + zipped.String(),
		"UTF-16, then gzip": encoded(t, utf16LE, missed) + zipped.String(),
	} {
		assert.ErrorIs(t, New([]string{charged}).Read(strings.NewReader(export)), ErrNotText, name)
	}
}

func BenchmarkRead(b *testing.B) {
	for name, format := range map[string]string{"uuids": "%08x-89d6-4b37-87a0-c5380839f6ec", "names": "order-%d"} {
		b.Run(name, func(b *testing.B) {
			random := rand.New(rand.NewPCG(1, 2))
			var ids []string
			var export bytes.Buffer
			for i := range 200_000 {
				id := fmt.Sprintf(format, random.Uint32())
				fmt.Fprintf(&export, "ch_%d,2026-03-31T14:00:00Z,\"%s\",12.50,EUR,succeeded\r\n", i, id)
				if i%2 == 0 {
					ids = append(ids, id)
				}
			}
			s := New(ids)
			b.SetBytes(int64(export.Len()))
			for b.Loop() {
				require.NoError(b, s.Read(bytes.NewReader(export.Bytes())))
			}
		})
	}
}
