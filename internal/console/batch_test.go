package console

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/operator"
)

func (f *fixture) letRunAgain(key string) {
	_, err := f.store.Resolve(f.Context(), onceward.Resolution{Scope: "acme", Key: key, Verdict: onceward.Verdict{State: onceward.StateRetryable, Reason: "x"}})
	require.NoError(f, err)
}

func TestAGroupIsResolvedAsItWasPreviewed(t *testing.T) {
	f := newFixture(t)
	const n = operator.MaxBatch + 3
	f.many(n, errors.New("refused"), func(i int) onceward.Request { return request("acme", fmt.Sprint("p", i), "payment") })
	f.unknown("other", "payment", "timeout")

	form := f.get("").follow("Resolve").has(http.StatusOK, "1,003 unknown records")
	preview := f.upload(form.target(), "as", "retryable", "reason", "never sent").has(http.StatusOK, "1,003 records would be resolved")
	assert.Len(t, f.keysIn(onceward.StateUnknown), n+1)

	f.letRunAgain("p1")
	f.letRunAgain("p2")
	f.unknown("p2", "payment", "refused")
	f.unknown("newcomer", "payment", "refused")
	result := preview.submit().has(http.StatusOK, "Resolved 1,001 records as retryable", "p1 acme it is already retryable", "p2 acme it has changed")
	assert.ElementsMatch(t, []string{"acme/p1", "acme/p2"}, result.names())
	assert.ElementsMatch(t, []string{"other", "p2", "newcomer"}, f.keysIn(onceward.StateUnknown))

	trail := f.get("audit?action=verdict&scope=acme")
	assert.Len(t, trail.names(), pageRows)
	assert.NotContains(t, trail.follow("Next").names(), trail.names()[pageRows-1])
}

func TestAPreviewCountsTheWorkThatItDoesNotList(t *testing.T) {
	f := newFixture(t)
	f.many(pageRows+1, errors.New("refused"), func(i int) onceward.Request { return request("acme", fmt.Sprint("p", i), "payment") })
	f.unknown("r", "refund", "timeout")
	f.upload("batch", "as", "retryable", "reason", "never sent").has(http.StatusOK, "2 kinds of work", "payment 51 refund 1")
}

func TestTickedRecordsAreResolvedAtTheRevisionsThatWereListed(t *testing.T) {
	f := newFixture(t)
	for _, key := range []string{"a\r\n\xff", "b", "c"} {
		f.unknown(key, "", "x")
	}
	ticked := url.Values{"ticked": {"1"}}
	for _, m := range regexp.MustCompile(`name="record" value="([^"]*)"`).FindAllStringSubmatch(f.get("records").html, 2) {
		ticked.Add("record", m[1])
	}
	f.letRunAgain("b")
	f.unknown("b", "", "again")
	f.upload(f.get(link("batch", ticked)).target(), "as", "failed", "reason", "x").
		has(http.StatusOK, "1 record would be resolved", "b acme it has changed").submit().has(http.StatusOK, "Resolved 1 record")
	assert.Equal(t, []string{"a\r\n\xff"}, f.keysIn(onceward.StateFailed))

	anyRevision := token(operator.Ref{Scope: "acme", Key: "b"})
	f.post("confirm", url.Values{"as": {"retryable"}, "reason": {"x"}, "plan": {anyRevision}}).has(http.StatusBadRequest)
}

func TestAnExportPicksTheRecords(t *testing.T) {
	f := newFixture(t)
	paid, alsoPaid := f.unknown("paid", "charge", "x"), f.unknown("also", "charge", "x")
	f.unknown("unsent", "charge", "x")
	f.unknown("refund", "refund", "x")
	rerun := func(more ...string) page {
		return f.upload("batch", append([]string{"as", "retryable", "reason", "x"}, more...)...)
	}
	export := "id,amount\r\n" + strings.ToUpper(paid.OperationID) + ",5\r\n"

	for why, fields := range map[string][]string{
		"would repeat it":       {"pick", "found", "export", export},
		"choose what it should": {"pick", "", "export", export},
		"Choose the export's":   {"pick", "absent"},
		"Fill in “Exported at”": {"pick", "absent", "export", export},
		"Exported at: give":     {"pick", "absent", "export", export, "exported", "yesterday"},
		"has none of the":       {"pick", "absent", "export", "id\n", "exported", "now"},
		"binary or compressed":  {"pick", "absent", "export", export, "export", "%PDF-1.7", "exported", "now"},
		"has child IDs":         {"pick", "absent", "export", export + alsoPaid.ChildID("fee"), "exported", "now"},
		"must come before":      {"pick", "absent", "export", export, "children", "fee"},
	} {
		rerun(fields...).has(http.StatusBadRequest, why)
	}
	rerun("pick", "absent", "export", export, "exported", "1h ago").has(http.StatusOK, "0 records would be resolved", "export again")

	rerun("pick", "absent", "children", "fee\r\n", "export", export, "export", alsoPaid.ChildID("fee"), "exported", "now").
		has(http.StatusOK, "Found in the export 2", "refund acme the export has no record of its kind").submit()
	assert.Equal(t, []string{"unsent"}, f.keysIn(onceward.StateRetryable))

	assert.Contains(t, rerun("pick", "absent", "do", "edit").has(http.StatusOK, "To which records?").html, `value="absent" checked`)
	f.upload("batch", "as", "completed", "reason", "x", "pick", "found", "export", export).submit()
	assert.Equal(t, []string{"paid"}, f.keysIn(onceward.StateCompleted))
}

func TestAnExportThatWasCutShortProvesNothing(t *testing.T) {
	f := newFixture(t)
	paid := f.unknown("paid", "", "x")
	f.unknown("in the lost part", "", "x")
	var body strings.Builder
	for _, field := range [][2]string{{"as", "retryable"}, {"reason", "x"}, {"pick", "absent"}, {"exported", "now"}, {`export"; filename="a.csv`, paid.OperationID}} {
		fmt.Fprintf(&body, "--b\r\nContent-Disposition: form-data; name=\"%s\"\r\n\r\n%s\r\n", field[0], field[1])
	}
	for ending, status := range map[string]int{
		"": 400, "--b": 400, "--b\r\n": 400, "--b\r\nContent-Dis": 400, "--b\r\nContent-Disposition: form-data; name=end\r\n\r\n\r\n--b--\r\n": 200,
	} {
		p := f.send(http.MethodPost, "batch", http.Header{"Content-Type": {"multipart/form-data; boundary=b"}}, strings.NewReader(body.String()+ending))
		assert.Equal(t, status, p.status, "%q", ending)
	}
}

func TestABatchOfStepsIsSoughtByTheStepsIDs(t *testing.T) {
	f := newFixture(t)
	f.unknown("plain", "", "x")
	for _, key := range []string{"charged", "unsent"} {
		_, _ = f.checkout(key, errors.New("no answer"))
	}
	export := f.record("charged").Steps[1].ID + "\n" + (&onceward.Record{OperationID: "an order that went well"}).ChildID("charge")
	form := f.get("batch").has(http.StatusOK, "1 unknown record").follow("Step charge (2)")
	f.upload(form.target(), "as", "retryable", "reason", "x", "pick", "absent", "children", "fee", "export", export, "exported", "now").
		has(http.StatusBadRequest, "has no children")
	f.upload(form.target(), "as", "retryable", "reason", "x", "pick", "absent", "export", export, "exported", "now").
		submit().has(http.StatusOK, "Resolved step charge of 1 record")
	assert.Equal(t, []string{"unsent"}, f.keysIn(onceward.StateRetryable))
}

func TestNoExportTellsOfARecordWhoseIDIsLostOrNotTheEffects(t *testing.T) {
	for _, rec := range []onceward.Record{{OperationID: "id", OperationIDLost: true}, {OperationID: "id", InSteps: true}} {
		sought := operator.SoughtOf(&rec, "")
		assert.NotEmpty(t, sought.Doubt)
		assert.Empty(t, sought.OperationID)
	}
}
