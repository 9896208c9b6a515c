package console

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/operator"
)

func (f *fixture) open(key string) page { return f.get(recordLink("acme", key)) }

func TestARetryGetsWhatTheReviewSaid(t *testing.T) {
	f := newFixture(t)
	for _, c := range []struct {
		key, as, body, said, value string
		err                        error
	}{
		{"paid", "completed", `"pay_7"`, `It will get this response. Content-Type: application/json "pay_7"`, "pay_7", nil},
		{"bare", "completed", " \r\n", "ErrResponseGone", "", onceward.ErrResponseGone},
		{"unsent", "retryable", `"left in a hidden field"`, "will run the work again", "done", nil},
		{"refused", "failed", "", "told that the work failed", "", new(onceward.FailedError)},
	} {
		rec := f.unknown(c.key, "", "timeout")
		review := f.open(c.key).has(http.StatusOK, "What to look up", rec.OperationID).
			submit("as", c.as, "body", c.body, "reason", "asked the bank").has(http.StatusOK, c.said)
		require.Equal(t, rec.Revision, f.record(c.key).Revision, "a review changes nothing")
		review.submit("do", "confirm").has(http.StatusOK, "The verdict is recorded", "Verdict by maria "+c.as, "asked the bank")

		value, err := f.do(request("acme", c.key, ""), nil)
		assert.Equal(t, c.value, value)
		if failed := new(onceward.FailedError); errors.As(c.err, &failed) {
			assert.ErrorAs(t, err, &failed)
		} else {
			assert.ErrorIs(t, err, c.err)
		}
	}
}

func TestAMistakeIsNamedAndTheFormKeepsWhatWasTyped(t *testing.T) {
	f := newFixture(t)
	f.unknown("k", "", "timeout")
	for why, fields := range map[string][]string{
		"Choose what happened":   {"as", ""},
		"completed, failed or":   {"as", "running", "body", ""},
		"is blank":               {"reason", " "},
		"must be a number":       {"status", "OK"},
		"not a final HTTP":       {"status", "102"},
		"not valid JSON":         {"body", `{"id":`},
		"could not decode":       {"body", `{"id":1}`},
		"credentials are never":  {"headers", "Location: /x\r\n\r\nSet-Cookie: a=b"},
		"not of the form 'Name:": {"headers", "Location"},
	} {
		typed := append([]string{"do", "confirm", "as", "completed", "reason", "as typed", "body", `"x"`}, fields...)
		p := f.open("k").submit(typed...).has(http.StatusBadRequest, why)
		if fields[0] != "reason" {
			assert.Contains(t, p.html, `value="as typed"`)
		}
	}
	f.open("k").submit("do", "confirm", "as", "retryable", "reason", "x", "revision", "0").has(http.StatusBadRequest, "which revision")
	assert.Equal(t, onceward.StateUnknown, f.record("k").State)
}

func TestAVerdictNeverLandsOnALaterAttempt(t *testing.T) {
	f := newFixture(t)
	f.unknown("k", "", "first timeout")
	review := f.open("k").submit("as", "retryable", "reason", "never sent")
	review.submit("do", "confirm").has(http.StatusOK)
	review.submit("do", "confirm").has(http.StatusConflict, "has moved on, and is retryable")

	f.unknown("k", "", "second timeout")
	review.submit("do", "edit").has(http.StatusConflict, "Nothing was changed: it has changed")
	p := review.submit("do", "confirm").has(http.StatusConflict, "Nothing was changed: it has changed")
	assert.Equal(t, onceward.StateUnknown, f.record("k").State)
	assert.Regexp(t, "Attempt 1 began .* Attempt 1 ended unknown .* first timeout Verdict by maria retryable .* never sent "+
		"Attempt 2 began .* Attempt 2 ended unknown .* second timeout", p.text())
}

func TestAResponseIsSentOnlyWhenAskedForAndWithoutCredentials(t *testing.T) {
	f := newFixture(t)
	claim, _, err := f.store.Reserve(t.Context(), request("acme", "k", ""))
	require.NoError(t, err)
	header := http.Header{"Set-Cookie": {"session=secret"}, "Location": {"/private"}}
	require.NoError(t, claim.Complete(t.Context(), onceward.Response{Status: 201, Header: header, Body: []byte("private\nlines")}))

	p := f.open("k").has(http.StatusOK, "Attempt 1 began", "Attempt 1 ended completed")
	assert.NotContains(t, p.html, "private")
	assert.Empty(t, p.link("Correct"), "only a verdict can be amended")
	p = p.follow("Show the response").has(http.StatusOK, "Status 201 Location: /private Set-Cookie: *** private lines")
	assert.NotContains(t, p.html, "secret")
}

func TestTheInputIsNeverShown(t *testing.T) {
	f := newFixture(t)
	req := request("acme", "k", "")
	req.Input = []byte("Authorization: secret")
	_, _ = f.do(req, errors.New("timeout"))
	assert.NotContains(t, f.get(recordLink("acme", "k")+"&reveal=1").has(http.StatusOK, "Input 21").html, "secret")
}

func TestAfterARestoreTheStepsThatRanUnrecordedTakeVerdicts(t *testing.T) {
	f := newFixture(t)
	req := request("acme", "cart", "checkout")
	req.InSteps, req.Input = true, []byte("the cart")
	_, _ = f.do(req, onceward.Retryable(errors.New("busy")))
	backup := filepath.Join(t.TempDir(), "backup.db")
	require.NoError(t, f.store.Backup(t.Context(), backup, nil))
	restored, err := onceward.Open(backup, onceward.Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	defer restored.Close()
	_, err = restored.AcceptGap(t.Context())
	require.NoError(t, err)
	f.store = restored
	f.config.WithTarget = func(_ context.Context, _ Use, fn func(operator.Target) error) error { return fn(restored) }

	p := f.open("cart").has(http.StatusOK, "does not know which of them have run", "runs every step that is not shown as finished")
	assert.NotContains(t, p.text(), "Search for the operation ID")
	p = f.get(recordLink("acme", "cart")+"&step=charge").has(http.StatusOK, "ID of step charge "+f.record("cart").ChildID("charge"))
	assert.NotContains(t, p.html, `value="retryable"`)
	p = p.submit("as", "completed", "reason", "x", "body", `"ch_1"`).submit("do", "confirm").has(http.StatusOK, "Verdict on step charge")
	p.submit("as", "retryable", "reason", "no other step ran").submit("do", "confirm")
	value, err := f.checkout("cart", nil)
	require.NoError(t, err)
	assert.Equal(t, "ch_1", value)
}

func TestAStepTakesItsOwnVerdict(t *testing.T) {
	f := newFixture(t)
	_, _ = f.checkout("cart", errors.New("no answer"))
	p := f.open("cart").has(http.StatusOK, "What happened in step charge?", "ID of step charge "+f.record("cart").Steps[1].ID)
	assert.Regexp(t, "Attempt 1 began .* Step reserve completed .* Step charge unknown .* no answer Attempt 1 ended unknown", p.text())
	assert.NotContains(t, p.html, "shelf-9")
	p.follow("Show the steps").has(http.StatusOK, `Value of step reserve "shelf-9"`)
	assert.NotContains(t, p.follow("The whole operation").html, `value="retryable"`)

	p.submit("as", "completed", "reason", "x", "body", "ch_1").has(http.StatusBadRequest, "JSON")
	review := p.submit("as", "completed", "reason", "x", "body", `"ch_1"`).has(http.StatusOK, "take this value")
	review.submit("do", "confirm").has(http.StatusOK, "unfinished", "Verdict on step charge by maria")
	review.submit("do", "confirm").has(http.StatusConflict) // and so is no verdict on the whole
	value, err := f.checkout("cart", nil)
	require.NoError(t, err)
	assert.Equal(t, "ch_1", value)
}

func TestAStepThatReturnsNothingNeedsNoValue(t *testing.T) {
	f := newFixture(t)
	req := request("acme", "cart", "checkout")
	req.InSteps = true
	mail := func() error {
		_, _, err := onceward.Do(t.Context(), f.store, req, func(ctx context.Context, claim *onceward.Claim) (struct{}, error) {
			return onceward.Step(ctx, claim, "mail", func(context.Context, string) (struct{}, error) {
				return struct{}{}, errors.New("no answer")
			})
		})
		return err
	}
	require.Error(t, mail())
	f.open("cart").has(http.StatusOK, "Leave it empty if the step returns nothing").
		submit("as", "completed", "reason", "x").has(http.StatusOK, "It will go on if the step returns nothing").
		submit("do", "confirm").has(http.StatusOK, "Verdict on step mail")
	require.NoError(t, mail())
}

func TestUnfinishedWorkCanBeGivenUp(t *testing.T) {
	f := newFixture(t)
	_, _ = f.checkout("cart", onceward.Retryable(errors.New("busy")))
	f.open("cart").has(http.StatusOK, "not before it is finished").submit("as", "failed", "reason", "cancelled").submit("do", "confirm")
	assert.Equal(t, onceward.StateFailed, f.record("cart").State)
}

func TestAMistypedResponseCanBeCorrected(t *testing.T) {
	f := newFixture(t)
	f.unknown("k", "", "timeout")
	done := f.open("k").submit("as", "completed", "reason", "x", "body", `"pay_12"`).submit("do", "confirm")
	assert.NotContains(t, done.html, "pay_12")
	form := done.follow("Correct the response").has(http.StatusOK, `"pay_12"`)
	form.submit("as", "retryable", "reason", "a typo", "body", `"pay_21"`).submit("do", "confirm").has(http.StatusOK, "Amendment by maria", "a typo")
	value, err := f.do(request("acme", "k", ""), nil)
	require.NoError(t, err)
	assert.Equal(t, "pay_21", value)
	assert.Regexp(t, "k acme amend completed a typo maria socket:.* k acme verdict completed x maria", f.open("k").follow("Audit trail").text())
}

func TestARecordWithoutHistoryStillHasATimeline(t *testing.T) {
	var titles []string
	for _, e := range timeline(&onceward.Record{State: onceward.StateFailed, Attempt: 2, ResolvedBy: "sam", UpdatedAt: time.Unix(2, 0), ResolvedAt: time.Unix(1, 0)}) {
		titles = append(titles, e.Title+" "+e.State)
	}
	assert.Equal(t, []string{"Attempt 1 began ", "Verdict by sam retryable", "Attempt 2 ended failed"}, titles)
}
