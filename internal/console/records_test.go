package console

import (
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/operator"
)

// finish follows a search as a browser would, and returns its last page and how many it took.
func (p page) finish() (page, int) {
	for n := 1; ; n++ {
		next, going := strings.CutPrefix(p.has(http.StatusOK).header.Get("Refresh"), "0; url=")
		if !going {
			return p, n
		}
		require.Less(p, n, 100, "the search does not end")
		p = p.get(next)
	}
}

// everyName returns the records on this page and all after it.
func (p page) everyName() (names []string) {
	for {
		p, _ = p.finish()
		require.LessOrEqual(p, len(p.names()), pageRows)
		names = append(names, p.names()...)
		if p.link("Next") == "" {
			return names
		}
		p = p.follow("Next")
	}
}

func TestPagesHaveEachRecordOnce(t *testing.T) {
	f := newFixture(t)
	var all, unknown []string
	for i := range 110 {
		unknown = append(unknown, fmt.Sprintf("b/%03d", i))
		all = append(all, unknown[i], fmt.Sprintf("%c/%03d", 'a'+i%2*2, i))
	}
	f.many(110, errors.New("x"), func(i int) onceward.Request { return request("b", fmt.Sprintf("%03d", i), "") })
	f.many(110, nil, func(i int) onceward.Request { return request(string(rune('a'+i%2*2)), fmt.Sprintf("%03d", i), "") })
	_, _, err := f.store.Reserve(t.Context(), request("a", "running", ""))
	require.NoError(t, err)
	all = append(all, "a/running")
	slices.Sort(all)

	assert.Equal(t, all, f.get("records").everyName())
	assert.Equal(t, unknown, f.get("records?scope=b").everyName())
	assert.ElementsMatch(t, unknown, f.get("records?state=Unknown").has(http.StatusOK, "110 records").everyName())
}

func TestFiltersAreTheCommands(t *testing.T) {
	f := newFixture(t)
	f.unknown("old", "payment", "Connection refused")
	f.unknown("new", "refund", "timeout")
	_, _ = f.do(request("globex", "paid", "payment"), nil)
	_, _ = f.checkout("halfway", onceward.Retryable(errors.New("busy")))
	between := strings.ReplaceAll(f.record("new").UpdatedAt.Format(time.RFC3339Nano), "+", "%2B")
	for filter, want := range map[string][]string{
		"state=unknown": {"acme/old", "acme/new"}, "kind=payment": {"acme/old", "globex/paid"}, "scope=+globex%0D": {"globex/paid"},
		"error=REFUSED": {"acme/old"}, "state=completed": {"globex/paid"}, "state=unfinished": {"acme/halfway"}, "state=overdue": nil,
		"until=" + between: {"acme/old"}, "state=unknown&since=" + between: {"acme/new"}, "until=1+h+ago": nil,
	} {
		p, _ := f.get("records?" + filter).finish()
		assert.Equal(t, want, p.names(), filter)
	}
}

func TestAKeyOrAnOpenRecordIsFoundWithoutReadingTheSettledOnes(t *testing.T) {
	f := newFixture(t)
	const settled = 4 * driver.PageRows
	f.many(settled, nil, func(i int) onceward.Request { return request(fmt.Sprint("scope", i%64), fmt.Sprint("k", i/64), "") })
	noted := request("acme", "noted", "")
	noted.Notes = map[string]string{"invoice": "INV-77"}
	_, _ = f.do(noted, errors.New("x"))
	_, _ = f.checkout("cart", errors.New("x"))

	// With no time to scan, whatever is found is found at once.
	f.sliceTime, f.requestTime = 0, 0
	atOnce := func(text string) page {
		p := f.get(link("records", nil, "q", text)).has(http.StatusOK)
		require.Empty(t, p.header.Get("Refresh"), text)
		return p
	}
	assert.Len(t, atOnce("k31").everyName(), 64)
	assert.Len(t, atOnce(" k1\r\n").everyName(), 64)
	for text, want := range map[string]string{
		"inv-77": "acme/noted", "invoice=INV": "acme/noted", strings.ToUpper(f.record("noted").OperationID): "acme/noted",
		f.record("cart").Steps[1].ID: "acme/cart",
	} {
		assert.Equal(t, []string{want}, atOnce(text).names(), text)
	}
	assert.Len(t, atOnce("k3").follow("Next").follow("Search every record").everyName(), 3*64, "k3, k30 and k31")

	read := 0
	metered := driver.WithMeter(t.Context(), func(rows int) { read += rows })
	found, err := operator.FindKey.Call(metered, f.store, operator.Slice{Query: operator.Query{Text: "k7"}, Limit: 100})
	require.NoError(t, err)
	assert.Len(t, found.Rows, 64)
	assert.Zero(t, read)
	_, err = operator.Overview.Call(metered, f.store, operator.None{})
	require.NoError(t, err)
	assert.Less(t, read, driver.PageRows+20, "one page tells the retention")
}

func TestASearchThatMustScanShowsProgressAndCanBeStopped(t *testing.T) {
	f := newFixture(t)
	const settled = 4 * driver.PageRows
	f.many(settled, nil, func(i int) onceward.Request {
		req := request("acme", fmt.Sprintf("%04d", i), "")
		if i%900 == 100 {
			req.Notes = map[string]string{"invoice": "INV-77"}
		}
		return req
	})
	f.sliceTime, f.requestTime = 0, 0

	first := f.get("records?q=inv-77").has(http.StatusOK, "No record has exactly this key")
	second := f.get(strings.TrimPrefix(first.header.Get("Refresh"), "0; url=")).has(http.StatusOK, "512 read, of about 2,048")
	assert.Equal(t, []string{"acme/0100"}, second.names())

	stopped := second.follow("Stop").has(http.StatusOK, "Stopped 512 read")
	assert.Empty(t, stopped.header.Get("Refresh"))
	assert.Equal(t, second.names(), stopped.names())

	last, pages := stopped.follow("Go on").finish()
	assert.GreaterOrEqual(t, pages, 3)
	assert.Equal(t, []string{"acme/0100", "acme/1000", "acme/1900"}, last.names())
	assert.NotContains(t, last.text(), "Stop")

	none, _ := f.get("records?q=nowhere").finish()
	none.has(http.StatusOK, "No records match")
}

func TestASearchByKeyInVeryManyScopesGoesOnInSlices(t *testing.T) {
	f := newFixture(t)
	const scopes = 8200 // more than the file looks in at once
	f.many(scopes, nil, func(i int) onceward.Request {
		return request(fmt.Sprintf("%04d", i), fmt.Sprint("k", i%(scopes-1)), "")
	})
	require.NoError(t, f.store.Backup(t.Context(), filepath.Join(t.TempDir(), "copy.db"), nil)) // which empties the journal
	f.sliceTime, f.requestTime = 0, 0

	last, pages := f.get("records?q=k0").finish()
	assert.Equal(t, 2, pages)
	assert.Equal(t, []string{"0000/k0", "8199/k0"}, last.names())
}
