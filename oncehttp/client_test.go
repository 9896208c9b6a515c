package oncehttp_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

var errLost = errors.New("the connection was lost")

// losingFirstResponse delivers every request, and loses the answer to the first.
func losingFirstResponse(base http.RoundTripper) http.RoundTripper {
	lost := false
	return roundTripFunc(func(r *http.Request) (*http.Response, error) {
		resp, err := base.RoundTrip(r)
		if err != nil || lost {
			return resp, err
		}
		lost = true
		return nil, errors.Join(errLost, resp.Body.Close())
	})
}

// A result is what the caller of a retrying client ends up with.
type result struct {
	oncehttp.Operation
	status int
	body   string
	err    error
}

func retrying(t *testing.T, opts oncehttp.ClientOptions, req *http.Request) result {
	t.Helper()
	transport, err := oncehttp.NewTransport(opts)
	require.NoError(t, err)
	resp, err := (&http.Client{Transport: transport}).Do(req)
	if failed, ok := errors.AsType[*oncehttp.OperationError](err); ok {
		return result{Operation: failed.Operation, err: err}
	} else if err != nil {
		return result{err: err}
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return result{oncehttp.OperationOf(resp), resp.StatusCode, string(body), err}
}

// A speaker is a site and a retrying client of the same profile.
type speaker struct {
	*site
	*gate
	dialect
	opts oncehttp.ClientOptions
}

func (s *speaker) call(r request) result { return retrying(s.t, s.opts, s.build(s.t.Context(), r)) }

func (s *speaker) resume(firstSent time.Time, r request) result {
	return retrying(s.t, s.opts, s.build(oncehttp.WithFirstSent(s.t.Context(), firstSent), r))
}

var (
	keyless = post(ledger+"/json", `{"amount":1}`)

	conversations = map[string]func(*testing.T, *speaker){
		"a lost response is replayed": func(t *testing.T, s *speaker) {
			s.opts.Base = losingFirstResponse(s.opts.Base)
			got := s.call(keyless)
			require.NoError(t, got.err)
			assert.Contains(t, got.body, "serial")
			assert.Equal(t, 2, got.Attempts)
			assert.Equal(t, s.marker != "" || s.replayStatus != 0, got.Replayed)
			assert.Equal(t, onceward.StateCompleted, s.recordOf(got.Key).State)
			s.ran(1)
		},
		"one request value makes two payments": func(t *testing.T, s *speaker) {
			req := s.build(t.Context(), keyless)
			before := req.Header.Clone()
			first, second := retrying(t, s.opts, req), retrying(t, s.opts, req)
			assert.Equal(t, []int{201, 201}, []int{first.status, second.status})
			assert.NotEqual(t, first.Key, second.Key)
			assert.False(t, first.Replayed || second.Replayed)
			assert.Equal(t, before, req.Header)
			s.ran(2)
		},
		"the caller's key is kept": func(t *testing.T, s *speaker) {
			assert.Equal(t, "k", s.call(s.request("k", 1)).Key)
			assert.Equal(t, "k", s.resume(time.Now(), keyless.with(keyK)).Key)
			assert.Equal(t, "k", s.resume(time.Now(), keyless.with("X-Idempotency-Key: k")).Key)
			s.ran(1)
		},
		"a saved key resumes the operation": func(t *testing.T, s *speaker) {
			var saved []string
			s.opts.Save = func(_ *http.Request, op oncehttp.Operation) error {
				s.ran(0)
				saved = append(saved, op.Key)
				return nil
			}
			first := s.call(keyless)
			assert.Equal(t, first.body, s.resume(first.FirstSent, keyless.with("Idempotency-Key: "+saved[0])).body)
			assert.Equal(t, []string{first.Key}, saved)
			s.ran(1)
		},
		"work in progress is waited out": func(t *testing.T, s *speaker) {
			running := s.hold(s.gate, s.request("k", 1))
			time.AfterFunc(s.dialect.wait+3*time.Second, s.open)
			got := s.call(s.request("k", 1))
			assert.Equal(t, (<-running).body, got.body)
			assert.Greater(t, got.Attempts, 1)
			s.ran(1)
		},
		"a mismatch is final": func(t *testing.T, s *speaker) {
			s.call(s.request("k", 1))
			got := s.call(s.request("k", 2))
			assert.Equal(t, 1, got.Attempts)
			assert.Equal(t, s.mismatch == 201, got.Replayed)
			assert.Equal(t, s.mismatch != 201, got.Refusal == oncehttp.CodeRequestMismatch)
		},
		"an unknown outcome is final": func(t *testing.T, s *speaker) {
			s.opts.MaxAttempts = 4
			got := s.call(keyless.with("Answer: 500"))
			switch s.failures[500] {
			case reruns:
				s.ran(4)
				return
			case heldReplays:
				assert.True(t, got.Replayed)
			default:
				assert.Equal(t, oncehttp.CodeOutcomeUnknown, got.Refusal)
			}
			assert.Equal(t, 2, got.Attempts)
			s.ran(1)
		},
		"a server with a shorter retention does not run a late retry": func(t *testing.T, s *speaker) {
			short := serve(t, setup{Options: oncehttp.Options{Profile: s.opts.Profile, TTL: 5 * time.Second}, piped: true})
			for _, req := range []request{s.request("the-callers", 1), keyless} {
				s.opts.Base, s.opts.MinBackoff = losingFirstResponse(short.client.Transport), 20*time.Second
				got := s.call(req)
				assert.Equal(t, []any{412, oncehttp.CodeTooOld, 2}, []any{got.status, got.Refusal, got.Attempts})
			}
			short.ran(2)
		},
		"no attempt comes after the retention": func(t *testing.T, s *speaker) {
			require.NoError(t, s.store.Close()) // or its sweeper would tick through the days
			ctx, cancel := context.WithTimeout(t.Context(), 100*day)
			defer cancel()
			retention, link, began := s.opts.Profile.TTL, script{}, time.Now()
			if s.clientTTL {
				retention = 100 * time.Second
			}
			s.opts.Base, s.opts.MaxBackoff = &link, retention/10
			got := retrying(t, s.opts, s.build(ctx, keyless.with("X-TTL: 100")))
			require.ErrorIs(t, got.err, errLost)
			assert.WithinRange(t, link.times[len(link.times)-1], began.Add(retention*3/4), got.Expires)
			assert.Less(t, got.Expires.Sub(began), retention)
		},
	}
)

func TestClientSpeaksEveryProfile(t *testing.T) {
	for _, p := range oncehttp.Profiles() {
		for name, check := range conversations {
			t.Run(p.Name+"/"+name, func(t *testing.T) {
				t.Parallel()
				synctest.Test(t, func(t *testing.T) {
					g := newGate(t)
					s := serve(t, setup{Options: oncehttp.Options{Profile: p}, handler: g.handler, piped: true})
					check(t, &speaker{s, g, dialects[p.Name], oncehttp.ClientOptions{Base: s.client.Transport, Profile: p}})
				})
			})
		}
	}
}

// A script is a server that gives its answers in turn, and then loses connections.
type script struct {
	answers  []roundTripFunc
	times    []time.Time
	requests []*http.Request
	bodies   []string
}

func (s *script) RoundTrip(r *http.Request) (*http.Response, error) {
	var body []byte
	if r.Body != nil {
		body, _ = io.ReadAll(r.Body)
	}
	s.times, s.requests, s.bodies = append(s.times, time.Now()), append(s.requests, r), append(s.bodies, string(body))
	if len(s.times) > len(s.answers) {
		return nil, errLost
	}
	return s.answers[len(s.times)-1](r)
}

func answer(status int, body string, headers ...string) roundTripFunc {
	return func(r *http.Request) (*http.Response, error) {
		resp := &http.Response{StatusCode: status, Header: http.Header{}, Body: io.NopCloser(strings.NewReader(body)), Request: r}
		for _, line := range headers {
			name, value, _ := strings.Cut(line, ": ")
			resp.Header.Add(name, value)
		}
		return resp, nil
	}
}

func failing(err error) roundTripFunc {
	return func(*http.Request) (*http.Response, error) { return nil, err }
}

// play sends r through a retrying client to a script of answers.
func play(ctx context.Context, t *testing.T, opts oncehttp.ClientOptions, r request, answers ...roundTripFunc) (result, *script) {
	t.Helper()
	link := &script{answers: answers}
	opts.Base = link
	return retrying(t, opts, r.to(ctx, "http://127.0.0.1")), link
}

func TestClientRetriesOnlyWhatMayChange(t *testing.T) {
	cutOff := func(*http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: http.StatusCreated, Body: io.NopCloser(io.MultiReader(strings.NewReader("pa"), iotest.ErrReader(errLost)))}, nil
	}
	silent := func(r *http.Request) (*http.Response, error) {
		<-r.Context().Done()
		return nil, r.Context().Err()
	}
	for name, c := range map[string]struct {
		first roundTripFunc
		again bool
	}{
		"connection error":        {failing(errLost), true},
		"body cut off":            {cutOff, true},
		"silence":                 {silent, true},
		"500":                     {answer(500, ""), true},
		"502 from a gateway":      {answer(502, "<html>"), true},
		"429":                     {answer(429, ""), true},
		"in progress":             {answer(409, `{"code":"in_progress"}`), true},
		"the handler's 409":       {answer(409, `{"code":"sold_out"}`), false},
		"400":                     {answer(400, ""), false},
		"401":                     {answer(401, ""), false},
		"408":                     {answer(408, ""), true},
		"425":                     {answer(425, ""), true},
		"the draft's 409":         {answer(409, `{"title":"A request is outstanding for this Idempotency-Key"}`), true},
		"an empty 409":            {answer(409, ""), true},
		"a 409 to come back to":   {answer(409, `{"code":"locked"}`, "Retry-After: 1"), true},
		"a nested code's 409":     {answer(409, `{"error":{"code":"sold_out"}}`), false},
		"a replayed 409":          {answer(409, "", "Idempotent-Replayed: true"), false},
		"told to retry":           {answer(400, "", "Stripe-Should-Retry: true"), true},
		"unknown, told to retry":  {answer(409, `{"code":"outcome_unknown"}`, "Stripe-Should-Retry: true"), true},
		"told not to retry":       {answer(500, "", "Stripe-Should-Retry: false"), false},
		"a success told to retry": {answer(200, "", "Stripe-Should-Retry: true"), false},
		"a replay told to retry":  {answer(402, "", "Stripe-Should-Retry: true", "Idempotent-Replayed: true"), false},
		"gone":                    {answer(410, `{"code":"response_gone"}`), false},
		"mismatch":                {answer(422, `{"code":"request_mismatch"}`), false},
		"unknown":                 {answer(409, `{"code":"outcome_unknown"}`, "Retry-After: 10"), false},
		"unknown as a 503":        {answer(503, `{"code":"outcome_unknown"}`), false},
		"a replayed 500":          {answer(500, "", "Idempotent-Replayed: true"), false},
		"a replayed look-alike":   {answer(409, `{"code":"in_progress"}`, "Idempotent-Replayed: True"), false},
		"untrusted certificate":   {failing(&tls.CertificateVerificationError{Err: errLost}), false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				got, link := play(t.Context(), t, oncehttp.ClientOptions{AttemptTimeout: time.Second}, keyless, c.first, answer(201, "paid"))
				assert.Equal(t, c.again, got.body == "paid")
				assert.Len(t, link.requests, got.Attempts)
				for i, sent := range link.requests {
					assert.Equal(t, []string{got.Key, keyless.body}, []string{sent.Header.Get("Idempotency-Key"), link.bodies[i]})
				}
			})
		})
	}
}

func TestClientWaitsOutABare409WhileItsWorkMayBeRunning(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conflicts := append(slices.Repeat([]roundTripFunc{answer(409, "")}, 6), answer(201, "paid"))
		got, _ := play(t.Context(), t, oncehttp.ClientOptions{}, keyless, append([]roundTripFunc{failing(errLost)}, conflicts...)...)
		assert.Equal(t, "paid", got.body, "after a lost attempt")
		got, _ = play(t.Context(), t, oncehttp.ClientOptions{}, keyless.with(keyK), conflicts...)
		assert.Equal(t, "paid", got.body, "under the caller's key")

		got, _ = play(t.Context(), t, oncehttp.ClientOptions{}, keyless, conflicts...)
		assert.Equal(t, []int{409, 4}, []int{got.status, got.Attempts}, "nobody else has a new key")
		got, _ = play(t.Context(), t, oncehttp.ClientOptions{Profile: oncehttp.Midaz()}, keyless.with(keyK), conflicts...)
		assert.Equal(t, 1, got.Attempts, "this dialect has a code for work in progress")
		got, _ = play(t.Context(), t, oncehttp.ClientOptions{}, request{line: "GET /"}, conflicts...)
		assert.Equal(t, 1, got.Attempts, "a request without a key")
	})
}

func TestAnOperationErrorHidesTheSecretsInURLs(t *testing.T) {
	cause := &url.Error{Op: "Post", URL: "https://auth.example/token?api_key=sk_1", Err: errLost}
	got, _ := play(t.Context(), t, oncehttp.ClientOptions{MaxAttempts: 1}, keyless, failing(cause))
	require.ErrorIs(t, got.err, errLost)
	assert.ErrorContains(t, got.err, "https://auth.example/token")
	assert.NotContains(t, got.err.Error(), "sk_1")
}

func TestClientBacksOffWithJitterWithinItsDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
		defer cancel()
		got, link := play(ctx, t, oncehttp.ClientOptions{}, keyless)
		require.ErrorIs(t, got.err, errLost)
		assert.ErrorContains(t, got.err, got.Key)
		assert.NoError(t, ctx.Err(), "it does not sleep into the deadline")
		ceiling, waits := 200*time.Millisecond, map[time.Duration]bool{}
		for i, at := range link.times[1:] {
			assert.WithinRange(t, at, link.times[i].Add(ceiling/2), link.times[i].Add(ceiling))
			ceiling, waits[at.Sub(link.times[i])] = min(2*ceiling, 10*time.Second), true
		}
		assert.Greater(t, len(waits), 25)

		got, _ = play(t.Context(), t, oncehttp.ClientOptions{}, keyless)
		assert.Equal(t, 10, got.Attempts, "with no deadline")
	})
}

func TestClientStopsWhenItsCallerDoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		got, link := play(ctx, t, oncehttp.ClientOptions{}, keyless, answer(503, "", "Retry-After: 60"))
		require.ErrorIs(t, got.err, context.Canceled)
		assert.Equal(t, time.Second, time.Since(link.times[0]))
		assert.NotEmpty(t, got.Key)
	})
}

func TestClientHonoursRetryAfter(t *testing.T) {
	const never = -1
	for value, want := range map[string]time.Duration{
		"7": 7 * time.Second, " 1.5 ": 1500 * time.Millisecond, "soon": 0, "-3": 0, "NaN": 0,
		"Wed, 01 Jan 2031 00:00:30 GMT": 30 * time.Second, "Wed Jan  1 00:00:30 2031": 30 * time.Second, "Tue, 01 Jan 2030 00:00:00 GMT": 0,
		"86400": never, strings.Repeat("9", 40): never,
	} {
		synctest.Test(t, func(t *testing.T) {
			got, link := play(t.Context(), t, oncehttp.ClientOptions{}, keyless,
				answer(429, "slow down", "Retry-After: "+value, "Date: Wed, 01 Jan 2031 00:00:00 GMT"), answer(201, "paid"))
			if want == never {
				assert.Equal(t, "slow down", got.body, "a wait past the retention")
				return
			}
			assert.InDelta(t, want+150*time.Millisecond, link.times[1].Sub(link.times[0]), float64(50*time.Millisecond), value)
		})
	}
}

func TestARetryMustLeaveWithinTheRetentionButMayEndAfterIt(t *testing.T) {
	for _, slowDial := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			const delay = 400 * time.Second // midaz keeps a key for 300
			var s *site
			s = serve(t, setup{Options: oncehttp.Options{Profile: oncehttp.Midaz(), Timeout: time.Hour}, piped: true, handler: func(w http.ResponseWriter, _ *http.Request) {
				if !slowDial && s.runs.Load() == 1 {
					w.WriteHeader(http.StatusTooManyRequests)
				} else if !slowDial {
					time.Sleep(delay)
				}
			}})
			base := s.client.Transport.(*http.Transport)
			dial := base.DialContext
			base.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
				if slowDial && s.runs.Load() > 0 {
					time.Sleep(delay)
				}
				return dial(ctx, network, address)
			}
			got := retrying(t, oncehttp.ClientOptions{Base: losingFirstResponse(base), Profile: oncehttp.Midaz()}, s.build(t.Context(), keyless))
			if !slowDial {
				assert.Equal(t, http.StatusOK, got.status, got.err)
				return
			}
			assert.ErrorContains(t, got.err, "retention ended")
			time.Sleep(delay)
			s.ran(1)
		})
	}
}

func TestClientNeverRepeatsWhatTheServerDoesNotGuard(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, c := range []struct {
			line  string
			first roundTripFunc
			sent  int
		}{
			{"GET /v1/organizations", failing(errLost), 2},
			{"POST /v1/organizations", failing(errLost), 1},
			{"PATCH " + ledger + "/1", answer(503, ""), 1},
			{"POST " + ledger + "/1/commit", failing(errLost), 1},
			{"POST " + ledger + "/1/commit", answer(500, ""), 1},
			{"POST " + ledger + "/1/commit", answer(409, ""), 1},
			{"POST " + ledger + "/1/commit", answer(408, "", "Stripe-Should-Retry: true"), 1},
			{"POST " + ledger + "/1/commit", answer(409, `{"code":"0084"}`), 2},
		} {
			_, link := play(t.Context(), t, oncehttp.ClientOptions{Profile: oncehttp.Midaz()}, request{line: c.line}, c.first, answer(200, ""))
			assert.Len(t, link.requests, c.sent, c.line)
			assert.Empty(t, link.requests[0].Header["X-Idempotency"], c.line)
		}
	})
}

// http.Transport takes either header for leave to resend when a reused connection fails.
func TestAKeyThatTheServerIgnoresDoesNotLetTheBaseResend(t *testing.T) {
	for _, header := range []string{"Idempotency-Key", "X-Idempotency-Key"} {
		for _, r := range []request{post("/v1/organizations", "{}"), post("/v1/organizations", ""), post(ledger+"/1/commit", "")} {
			synctest.Test(t, func(t *testing.T) {
				s := serve(t, setup{Options: oncehttp.Options{Profile: oncehttp.Midaz()}, piped: true, keepAlive: true, handler: func(_ http.ResponseWriter, r *http.Request) {
					if r.Method == http.MethodPost {
						assert.Equal(t, "k", r.Header.Get(header))
						panic(http.ErrAbortHandler)
					}
				}})
				s.send(request{line: "GET /"})
				synctest.Wait() // for its connection to be idle
				req := s.build(t.Context(), r.with(header+": k"))
				before := req.Header.Clone()
				require.Error(t, retrying(t, oncehttp.ClientOptions{Base: s.client.Transport, Profile: oncehttp.Midaz()}, req).err)
				assert.EqualValues(t, 1, s.runs.Load()-1, "runs of %s with %s", r.line, header)
				assert.Equal(t, before, req.Header)
			})
		}
	}
}

func TestClientKeepsItsOperationAcrossRedirects(t *testing.T) {
	saves := 0
	opts := oncehttp.ClientOptions{MaxAttempts: 1, Save: func(*http.Request, oncehttp.Operation) error { saves++; return nil }}
	got, link := play(t.Context(), t, opts, keyless,
		answer(307, "", "Location: /new"), answer(303, "", "Location: /receipt", "Idempotent-Replayed: true"), answer(200, "receipt"))
	assert.Equal(t, []any{"receipt", true, 1}, []any{got.body, got.Replayed, saves})
	for i, want := range []string{got.Key, got.Key, ""} {
		assert.Equal(t, want, link.requests[i].Header.Get("Idempotency-Key"))
	}

	got, link = play(t.Context(), t, opts, keyless, answer(303, "", "Location: /receipt"))
	require.ErrorIs(t, got.err, errLost)
	assert.Equal(t, link.requests[0].Header.Get("Idempotency-Key"), got.Key, "the payment was made")
}

func TestClientAddsAKeyToABodyAndChangesNothingElse(t *testing.T) {
	p := oncehttp.Tracer()
	p.KeyMember = "/meta/id"
	for body, want := range map[string]string{
		``:                                   `{"meta":{"id":"k"}}`,
		"\uFEFF{}":                           `{"meta":{"id":"k"}}`,
		`{"n": 9007199254740993, "a":1.0}`:   `{"meta":{"id":"k"},"n": 9007199254740993, "a":1.0}`,
		`{"meta": {"b":[{"id":1}]}, "id":2}`: `{"meta": {"id":"k","b":[{"id":1}]}, "id":2}`,
		`{"meta":{"id": null }}`:             `{"meta":{"id": "k" }}`,
		`{"meta":{"id":7}}`:                  `{"meta":{"id":7}}`,
		`{"Meta":{"ID":7}}`:                  `{"Meta":{"ID":7}}`,
	} {
		_, link := play(t.Context(), t, oncehttp.ClientOptions{Profile: p}, post("/", body, keyK), answer(201, ""))
		assert.Equal(t, []string{want}, link.bodies)
	}
}

func TestClientSendsNothingThatItCannotProtect(t *testing.T) {
	for want, c := range map[string]struct {
		opts oncehttp.ClientOptions
		req  request
	}{
		"it is blank":           {req: keyless.with("Idempotency-Key: ")},
		"two different keys":    {req: keyless.with("Idempotency-Key: a", "Idempotency-Key: b")},
		"characters other than": {oncehttp.ClientOptions{Profile: oncehttp.Matcher()}, keyless.with("Idempotency-Key: a.b")},
		"no object to hold it":  {oncehttp.ClientOptions{Profile: oncehttp.Tracer()}, post("/", "[1]")},
		"raise ClientOptions":   {oncehttp.ClientOptions{MaxRequestBytes: 3}, keyless},
		"saving the key":        {oncehttp.ClientOptions{Save: func(*http.Request, oncehttp.Operation) error { return errLost }}, keyless},
	} {
		got, link := play(t.Context(), t, c.opts, c.req)
		assert.ErrorContains(t, got.err, want)
		assert.Empty(t, link.requests, want)
	}
	for _, opts := range []oncehttp.ClientOptions{
		{MaxAttempts: -1}, {MinBackoff: time.Hour, MaxBackoff: time.Second}, {Profile: oncehttp.Profile{DeriveKey: true}},
	} {
		_, err := oncehttp.NewTransport(opts)
		assert.ErrorIs(t, err, onceward.ErrInvalid)
	}
}

func TestClientFindsAKeyUnderAnySpellingOfItsHeader(t *testing.T) {
	link, req := &script{answers: []roundTripFunc{answer(200, "")}}, keyless.to(t.Context(), "http://127.0.0.1")
	req.Header["webhook-id"] = []string{"k"}
	assert.Equal(t, "k", retrying(t, oncehttp.ClientOptions{Base: link, Profile: oncehttp.Webhook()}, req).Key)
}

func TestClientPassesOnAResponseLargerThanItReadsAhead(t *testing.T) {
	large := strings.Repeat("0123456789", 11<<20/10)
	got, _ := play(t.Context(), t, oncehttp.ClientOptions{}, keyless, answer(200, large))
	assert.True(t, large == got.body)
}
