package oncehttp_test

import (
	"context"
	"io"
	"net/http"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

func inBubble(t *testing.T, test func(*testing.T)) {
	t.Parallel()
	synctest.Test(t, test)
}

func TestAMalformedAgeIsRefusedByName(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{})
	for _, age := range []string{"", "-1", "soon", "5s", "1e3", "NaN", "0x10", "1,5", "1, 2", ".5", ">=", "<=5"} {
		got := s.send(payment.with("Onceward-Age: " + age))
		assertRefused(t, got, 400, "age_invalid")
		assert.Contains(t, got.body, "Onceward-Age")
	}
	assertRefused(t, s.send(payment.with("Onceward-Age: "+strings.Repeat("9", 400))), 412, "request_too_old")
	s.ran(0)
	for _, age := range []string{"0", "0.000", "12.5", ">=1", "3, 3"} {
		assert.Equal(t, 201, s.send(payment.with("Onceward-Age: "+age)).status, age)
	}
	s.ran(1)
}

func TestAnAgeCannotBePartOfAFingerprint(t *testing.T) {
	t.Parallel()
	_, err := oncehttp.Middleware(serve(t, setup{}).store, oncehttp.Options{Scope: oncehttp.SharedScope, FingerprintHeaders: []string{"onceward-age"}})
	assert.ErrorIs(t, err, onceward.ErrInvalid)
}

func TestAKeySaysNothingAboutItsAge(t *testing.T) {
	t.Parallel()
	const uuidV7From2020 = "016f5e66-e800-7000-8000-0123456789ab"
	assert.Equal(t, 201, serve(t, setup{}).send(post("/", "{}", "Idempotency-Key: "+uuidV7From2020)).status)
}

func TestARetryAgesWhileItsBodyArrives(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		s := serve(t, setup{Options: oncehttp.Options{TTL: time.Minute}, piped: true})
		s.send(payment)
		req := s.build(t.Context(), payment.with("Onceward-Age: 1"))
		body, sink := io.Pipe()
		req.Body, req.ContentLength = body, -1
		go func() {
			_, _ = io.WriteString(sink, payment.body)
			time.Sleep(90 * time.Second)
			_ = sink.Close()
		}()
		assertRefused(t, s.do(req), 412, "request_too_old")
		s.ran(1)
	})
}

const requestID = "5f0c7a52-9e1b-4d3a-b6c8-2a7e4d91f0ab"

func repeatable(firstSent string) request {
	return post("/rooms", "{}", "Repeatability-Request-ID: "+requestID, "Repeatability-First-Sent: "+firstSent)
}

func dateIn(d time.Duration) string { return time.Now().Add(d).UTC().Format(http.TimeFormat) }

func repeatableSite(t *testing.T, opts oncehttp.Options) *site {
	opts.Profile = oncehttp.Repeatable()
	return serve(t, setup{Options: opts, piped: true})
}

func assertResult(t *testing.T, got reply, status int, result string, code oncehttp.Code) {
	t.Helper()
	p := oncehttp.Repeatable()
	assert.Equal(t, []any{status, []string{result}, code},
		[]any{got.status, got.header["Repeatability-Result"], p.Recognize(got.status, []byte(got.body))}, got.body)
}

func TestRepeatableAnswersAsTheSpecificationSays(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		s, req := repeatableSite(t, oncehttp.Options{}), repeatable(dateIn(0))
		assertResult(t, s.send(post("/rooms", "{}", req.headers[0])), 400, "rejected", oncehttp.CodeAgeInvalid)
		assertResult(t, s.send(post("/rooms", "{}", req.headers[1])), 400, "rejected", oncehttp.CodeKeyMissing)
		for _, date := range []string{"", "now", "946684800", "2000-01-01T00:00:00Z", "Sat, 01 Jan 2000 00:00:00 CST"} {
			assertResult(t, s.send(repeatable(date)), 400, "rejected", oncehttp.CodeAgeInvalid)
		}
		for _, date := range []string{dateIn(-25 * time.Hour), "Mon, 01 Jan 0001 00:00:00 GMT", "Thu, 01 Jan 1970 00:00:00 GMT"} {
			assertResult(t, s.send(repeatable(date)), 412, "rejected", oncehttp.CodeTooOld)
		}
		s.ran(0)

		first := s.send(req)
		assertResult(t, first, 201, "accepted", "")
		for _, retry := range []request{
			req, req.with(req.headers...), req.with("Repeatability-Client-ID: another"),
			post("/rooms", "{}", "repeatability-request-id: "+strings.ToUpper(requestID), req.headers[1]),
			repeatable("Sat, 1 Jan 2000 00:00:00 GMT"), repeatable("Sat, 01 Jan 2000 00:00:00 UTC"),
		} {
			assertReplay(t, first, s.send(retry))
		}
		assertResult(t, s.send(post("/other", "{}", req.headers...)), 400, "rejected", oncehttp.CodeRequestMismatch)
		s.ran(1)

		assert.Empty(t, s.send(request{"GET /rooms", "", []string{req.headers[1]}}).header["Repeatability-Result"])
		assert.Empty(t, s.send(post("/rooms", "{}")).header["Repeatability-Result"])
		s.ran(3)
	})
}

func TestARequestThatMustBeRepeatableDoesNotRunUnguarded(t *testing.T) {
	t.Parallel()
	p := oncehttp.Repeatable()
	p.Routes = []oncehttp.Route{{Pattern: "/payments"}}
	s := serve(t, setup{Options: oncehttp.Options{Profile: p}})
	assertResult(t, s.send(repeatable(dateIn(0))), 501, "rejected", oncehttp.CodeNotRepeatable)
	s.ran(0)
}

func TestNoSkewOfTheClientsClockLetsALateRetryRun(t *testing.T) {
	const ttl = 10 * time.Minute
	for _, skew := range []time.Duration{-9 * time.Minute, 0, 4 * time.Minute, 12 * time.Minute} {
		for _, firstAge := range [][]string{nil, {"Onceward-Age: 0"}} {
			t.Run(skew.String()+strings.Join(firstAge, ""), func(t *testing.T) {
				inBubble(t, func(t *testing.T) {
					s, req := repeatableSite(t, oncehttp.Options{TTL: ttl}), repeatable(dateIn(skew))
					if first := s.send(req.with(firstAge...)); skew > 5*time.Minute && firstAge == nil {
						assertResult(t, first, 412, "rejected", oncehttp.CodeAgeInvalid)
					} else {
						assertResult(t, first, 201, "accepted", "")
					}
					for range 30 {
						time.Sleep(time.Minute)
						s.send(req)
					}
					assertResult(t, s.send(req), 412, "rejected", oncehttp.CodeTooOld)
					s.ran(1)
				})
			})
		}
	}
}

func TestAnAgeOverrulesAWrongWallClock(t *testing.T) {
	for _, skew := range []time.Duration{-400 * day, 400 * day} {
		t.Run(skew.String(), func(t *testing.T) {
			inBubble(t, func(t *testing.T) {
				s, req := repeatableSite(t, oncehttp.Options{}), repeatable(dateIn(skew))
				assertResult(t, s.send(req.with("Onceward-Age: 3000000")), 412, "rejected", oncehttp.CodeTooOld)
				assertResult(t, s.send(req.with("Onceward-Age: 0")), 201, "accepted", "")
				assert.LessOrEqual(t, time.Until(s.recordOf(requestID).ExpiresAt), 31*day)
			})
		})
	}
}

func TestALowerBoundMakesNoRequestYounger(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		s := repeatableSite(t, oncehttp.Options{})
		assertResult(t, s.send(repeatable(dateIn(-2*day)).with("Onceward-Age: >=1")), 412, "rejected", oncehttp.CodeTooOld)
		assertResult(t, s.send(repeatable(dateIn(0)).with("Onceward-Age: >=90000")), 412, "rejected", oncehttp.CodeTooOld)
		assertResult(t, s.send(repeatable(dateIn(day)).with("Onceward-Age: >=1")), 412, "rejected", oncehttp.CodeAgeInvalid)
		s.ran(0)
	})
}

func TestARetryFromBeforeARestoreIsHeldAndItsReconcilerIsTold(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		s, req := repeatableSite(t, oncehttp.Options{}), repeatable(dateIn(4*time.Minute))
		backup := filepath.Join(t.TempDir(), "backup.db")
		require.NoError(t, s.store.Backup(t.Context(), backup, nil))
		s.send(req)
		s.send(payment)
		time.Sleep(5 * time.Minute)

		lookUp := oncehttp.Reconciler(func(_ context.Context, _ http.ResponseWriter, rec *onceward.Record) (onceward.Verdict, error) {
			assert.True(t, rec.OperationIDLost)
			return onceward.Verdict{State: onceward.StateRetryable, Certain: true}, nil // as if it had looked under the ID
		})
		restored := serve(t, setup{
			Options: oncehttp.Options{Profile: oncehttp.Repeatable()}, path: backup, piped: true,
			store: onceward.Options{Reconcilers: map[string]onceward.Reconciler{"": lookUp}},
		})
		_, err := restored.store.AcceptGap(t.Context())
		require.NoError(t, err)
		time.Sleep(time.Second)
		assertResult(t, restored.send(req), 503, "accepted", oncehttp.CodeOutcomeUnknown)
		assertResult(t, restored.send(payment.with("Onceward-Age: 301")), 503, "accepted", oncehttp.CodeOutcomeUnknown)
		restored.ran(0)
		assert.Equal(t, 201, restored.send(post("/", "{}", "Idempotency-Key: new", "Onceward-Age: 0")).status)
	})
}

// assertAges checks that the first of three lost attempts claims an age, and the rest as much more as has passed.
func assertAges(ctx context.Context, t *testing.T, r request, first time.Duration) {
	t.Helper()
	_, link := play(ctx, t, oncehttp.ClientOptions{MaxAttempts: 3}, r)
	require.Len(t, link.requests, 3)
	for i, sent := range link.requests {
		seconds, err := strconv.ParseFloat(sent.Header.Get("Onceward-Age"), 64)
		require.NoError(t, err)
		assert.InDelta(t, (first + link.times[i].Sub(link.times[0])).Seconds(), seconds, 0.001)
	}
}

func TestTheClientClaimsOnlyAnAgeThatItKnows(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		ctx, hourOld := t.Context(), oncehttp.WithFirstSent(t.Context(), time.Now().Add(-time.Hour))
		assertAges(hourOld, t, payment, time.Hour)
		assertAges(ctx, t, keyless, 0)
		assertAges(hourOld, t, keyless.with("Onceward-Age: 500"), 0)
		assertAges(ctx, t, payment.with("Onceward-Age: 60"), time.Minute)
		assertAges(hourOld, t, payment.with("Onceward-Age: 7200"), 2*time.Hour)
		for _, unknown := range []context.Context{ctx, oncehttp.WithFirstSent(ctx, time.Now().Add(time.Hour))} {
			_, link := play(unknown, t, oncehttp.ClientOptions{MaxAttempts: 3}, payment)
			require.Len(t, link.requests, 3)
			assert.NotContains(t, link.requests[0].Header, "Onceward-Age")
			assert.Regexp(t, `^>=0\.[12]\d\d$`, link.requests[1].Header.Get("Onceward-Age"))
		}
	})
}

func TestTheClientSendsNoKeyPastItsRetentionOrWithAnInventedDate(t *testing.T) {
	t.Parallel()
	got, link := play(oncehttp.WithFirstSent(t.Context(), time.Now().Add(-day)), t, oncehttp.ClientOptions{}, payment)
	assert.ErrorIs(t, got.err, onceward.ErrTooOld)
	assert.Empty(t, link.requests)

	opts := oncehttp.ClientOptions{Profile: oncehttp.Repeatable(), MaxAttempts: 1}
	got, link = play(t.Context(), t, opts, payment)
	assert.ErrorIs(t, got.err, onceward.ErrInvalid)
	assert.Empty(t, link.requests)

	date := dateIn(-time.Hour)
	_, link = play(t.Context(), t, opts, repeatable(date))
	assert.Equal(t, date, link.requests[0].Header.Get("Repeatability-First-Sent"))
	assert.NotContains(t, link.requests[0].Header, "Onceward-Age")
}

func TestAnOperationKeepsItsAgeAcrossARedirect(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		_, link := play(t.Context(), t, oncehttp.ClientOptions{Profile: oncehttp.Repeatable()}, keyless,
			answer(503, "", "Retry-After: 60"), answer(307, "", "Location: /elsewhere"), answer(201, ""))
		require.Len(t, link.requests, 3)
		first, redirected, last := link.requests[0].Header, link.requests[1].Header, link.requests[2].Header
		assert.Equal(t, redirected.Get("Onceward-Age"), last.Get("Onceward-Age"))
		assert.Equal(t, first.Get("Repeatability-First-Sent"), last.Get("Repeatability-First-Sent"))
	})
}
