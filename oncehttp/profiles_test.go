package oncehttp_test

import (
	"cmp"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

const (
	day      = 24 * time.Hour
	ledger   = "/v1/organizations/o1/ledgers/l1/transactions"
	ietfMark = "Idempotent-Replayed"
	xMark    = "X-Idempotency-Replayed"
)

// What the retries of a request get, after it was answered with some status.
const (
	replays     = "replays"
	heldReplays = "replays, but stays unknown"
	held        = "outcome_unknown"
	reruns      = "runs again"
	freed       = "runs again, also with another body"
)

// A dialect is what docs/profiles.md says of one profile. Zero fields are the default's.
type dialect struct {
	keyIn        []string // headers; none means the body's requestId
	derives      bool
	requiresKey  bool
	dateIn       string // the header that must come with the key
	narrowKeys   bool   // up to 128 of A-Za-z0-9:_-
	ttl          time.Duration
	clientTTL    bool
	marker       string
	firstMarker  string
	replayStatus int
	methods      string
	scopedBy     string
	mismatch     int // the status; 201 is a replay
	wait         time.Duration
	running      string // the code
	busy         int    // the status of that
	unknown      int    // the status of outcome_unknown
	members      []string
	errorType    string // of a mismatch, and of a duplicate that is still running
	shouldRetry  string // on the latter
	failures     map[int]string
}

var defaultFailures = map[int]string{
	200: replays, 303: replays, 400: replays, 401: freed, 403: freed, 404: replays, 408: reruns,
	409: replays, 422: replays, 425: reruns, 421: reruns, 429: reruns, 500: held, 502: held, 503: held, 504: held,
}

// failuresBut returns the default table with the statuses from..to changed.
func failuresBut(from, to int, fate string) map[int]string {
	table := map[int]string{}
	for status, usual := range defaultFailures {
		if table[status] = usual; from <= status && status <= to {
			table[status] = fate
		}
	}
	return table
}

// except returns table with some statuses changed.
func except(table map[int]string, fate string, statuses ...int) map[int]string {
	for _, status := range statuses {
		table[status] = fate
	}
	return table
}

var dialects = map[string]dialect{
	"default": {keyIn: []string{"Idempotency-Key"}, marker: ietfMark},
	"stripe": {keyIn: []string{"Idempotency-Key"}, marker: ietfMark, mismatch: 400, wait: 30 * time.Second,
		errorType: "idempotency_error", shouldRetry: "true",
		running: "idempotency_key_in_use", members: []string{"type", "code", "message"}, failures: except(failuresBut(500, 599, heldReplays), freed, 400)},
	"midaz": {keyIn: []string{"X-Idempotency"}, ttl: 300 * time.Second, clientTTL: true, marker: xMark, firstMarker: "false",
		methods: "POST", scopedBy: "ledger", mismatch: 201, running: "0084", members: []string{"code", "title", "message"},
		derives: true, unknown: 503, failures: failuresBut(400, 499, freed)},
	"matcher": {keyIn: []string{"X-Idempotency-Key", "Idempotency-Key"}, ttl: 7 * day, marker: xMark, methods: "POST PUT PATCH",
		narrowKeys: true, scopedBy: "method endpoint ledger", running: "MTCH-0018", failures: failuresBut(400, 499, freed)},
	"ted":          {keyIn: []string{"X-Idempotency-Key"}, marker: xMark},
	"pix-indirect": {keyIn: []string{"X-Idempotency"}, clientTTL: true, marker: xMark},
	"pix-direct":   {keyIn: []string{"Idempotency-Key"}},
	"reporter":     {keyIn: []string{"X-Idempotency"}, marker: xMark, running: "TPL-0039"},
	"tracer":       {replayStatus: 200},
	"webhook": {keyIn: []string{"webhook-id"}, requiresKey: true, ttl: 7 * day, marker: ietfMark, scopedBy: "endpoint ledger", mismatch: 201,
		failures: except(failuresBut(300, 599, reruns), held, 502, 504)},
	"repeatable": {keyIn: []string{"Repeatability-Request-ID"}, dateIn: "Repeatability-First-Sent", marker: ietfMark, mismatch: 400,
		wait: 30 * time.Second, busy: 503, unknown: 503, errorType: "api_error", members: []string{"code", "message"}},
}

func (d dialect) request(key string, amount int) request {
	if len(d.keyIn) == 0 {
		return post(ledger+"/json", fmt.Sprintf(`{"amount":%d,"requestId":%q}`, amount, key))
	}
	req := post(ledger+"/json", fmt.Sprintf(`{"amount":%d}`, amount), d.keyIn[0]+": "+key)
	if d.dateIn != "" {
		return req.with(d.dateIn + ": " + time.Now().UTC().Format(http.TimeFormat))
	}
	return req
}

// reaches reports whether req reaches the handler.
func (s *site) reaches(req request) bool {
	before := s.runs.Load()
	s.send(req)
	return s.runs.Load() > before
}

func (s *site) recordOf(key string) *onceward.Record {
	for _, rec := range s.records() {
		if rec.Key == key {
			return rec
		}
	}
	return &onceward.Record{}
}

func errorType(r reply) string {
	nested, _ := r.json()["error"].(map[string]any)
	name, _ := nested["type"].(string)
	return name
}

var columns = map[string]func(*testing.T, dialect, *site, *gate, oncehttp.Profile){
	"key": func(t *testing.T, d dialect, s *site, _ *gate, _ oncehttp.Profile) {
		for i, header := range []string{"Idempotency-Key", "X-Idempotency-Key", "X-Idempotency", "webhook-id"} {
			s.send(post(ledger+"/json", fmt.Sprint(i), header+": "+header))
			assert.Equal(t, header != "webhook-id" || slices.Contains(d.keyIn, header), s.recordOf(header).Key != "", header)
		}
		s.send(post(ledger+"/json", `{"requestId":"member"}`))
		assert.Equal(t, len(d.keyIn) == 0, s.recordOf("member").Key != "")
	},
	"no key": func(t *testing.T, d dialect, s *site, _ *gate, _ oncehttp.Profile) {
		first := s.send(post(ledger+"/json", "{}"))
		if d.requiresKey {
			assertRefused(t, first, 400, "key_missing")
			s.ran(0)
			return
		}
		assert.Equal(t, d.derives, !s.reaches(post(ledger+"/json", "{}")))
		assert.True(t, s.reaches(post(ledger+"/json", `{"amount":2}`)))
	},
	"key syntax": func(t *testing.T, d dialect, s *site, _ *gate, _ oncehttp.Profile) {
		for key, valid := range map[string]bool{
			"aZ9:_-" + strings.Repeat("k", 122): true, "a.b": !d.narrowKeys,
			strings.Repeat("k", 129): !d.narrowKeys, strings.Repeat("k", 255): !d.narrowKeys, strings.Repeat("k", 256): false,
		} {
			assert.Equal(t, valid, s.reaches(d.request(key, 1)), key)
		}
	},
	"key where the user says": func(t *testing.T, _ dialect, _ *site, _ *gate, p oncehttp.Profile) {
		p.KeyHeaders, p.KeyMember, p.FirstSentHeader = []string{"X-Delivery"}, "/event/id", ""
		s := serve(t, setup{Options: oncehttp.Options{Profile: p}, piped: true})
		s.send(post(ledger+"/json", "{}", "X-Delivery: header"))
		s.send(post(ledger+"/json", `{"event":{"id":"member"}}`))
		assert.Equal(t, []string{"header", "member"}, []string{s.recordOf("header").Key, s.recordOf("member").Key})
	},
	"methods": func(t *testing.T, d dialect, s *site, _ *gate, _ oncehttp.Profile) {
		for _, method := range []string{"GET", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"} {
			req := d.request(method, 1)
			req.line = method + " " + ledger + "/json"
			s.send(req)
			assert.Equal(t, strings.Contains(cmp.Or(d.methods, "POST PUT PATCH DELETE"), method), !s.reaches(req), method)
		}
	},
	// fetch sends "patch" as it was typed, and Flask and Django take it for PATCH.
	"a method in lower case": func(t *testing.T, d dialect, s *site, _ *gate, _ oncehttp.Profile) {
		req := d.request("k", 1)
		req.line = "post " + ledger + "/json"
		assert.True(t, s.reaches(req))
		assert.False(t, s.reaches(req))
		assert.False(t, s.reaches(d.request("k", 1)))
	},
	"retention": func(t *testing.T, d dialect, s *site, _ *gate, p oncehttp.Profile) {
		usual := cmp.Or(d.ttl, day)
		assert.Equal(t, usual, p.TTL)
		for i, c := range []struct {
			header string
			want   time.Duration
		}{{"", usual}, {"60", time.Minute}, {"soon", usual}, {"0", usual}, {"-5", usual}, {"2592001", 30 * day}, {strings.Repeat("9", 30), 30 * day}} {
			key := fmt.Sprint(i)
			s.send(d.request(key, 1).with("X-TTL: " + c.header))
			s.send(d.request(key, 1).with("X-TTL: 7"))
			if !d.clientTTL {
				c.want = usual
			}
			assert.Equal(t, c.want, s.recordOf(key).TTL, c.header)
		}
	},
	"replay marker": func(t *testing.T, d dialect, s *site, _ *gate, p oncehttp.Profile) {
		first, replay := s.send(d.request("k", 1)), s.send(d.request("k", 1))
		assert.Equal(t, d.marker, p.ReplayHeader)
		assert.Equal(t, first.body, replay.body)
		assert.Equal(t, []int{201, cmp.Or(d.replayStatus, 201)}, []int{first.status, replay.status})
		for _, name := range []string{ietfMark, xMark} {
			want := []string{"", ""}
			if name == d.marker {
				want = []string{d.firstMarker, "true"}
			}
			assert.Equal(t, want, []string{first.header.Get(name), replay.header.Get(name)}, name)
		}
	},
	"scope": func(t *testing.T, d dialect, s *site, _ *gate, _ oncehttp.Profile) {
		req := d.request("k", 1)
		s.send(req)
		assert.True(t, s.reaches(req.with("Account: other")), "the caller's scope always applies")
		for _, c := range [][3]string{{"ledger", "/l1/", "/l2/"}, {"ledger", "/o1/", "/o2/"}, {"endpoint", "/json", "/dsl"}, {"method", "POST", "PUT"}} {
			other := req
			other.line = strings.Replace(req.line, c[1], c[2], 1)
			before := len(s.records())
			s.send(other)
			assert.Equal(t, strings.Contains(d.scopedBy, c[0]), len(s.records()) > before, other.line)
		}
	},
	"another body": func(t *testing.T, d dialect, s *site, _ *gate, p oncehttp.Profile) {
		first, other := s.send(d.request("k", 1)), s.send(d.request("k", 2))
		assert.Equal(t, cmp.Or(d.mismatch, 422), other.status)
		if d.mismatch == 201 {
			assert.Equal(t, first.body, other.body)
		} else {
			assert.Equal(t, oncehttp.CodeRequestMismatch, p.Recognize(other.status, []byte(other.body)))
		}
		assert.Equal(t, d.errorType, errorType(other))
		s.ran(1)
	},
	"still running": func(t *testing.T, d dialect, s *site, g *gate, p oncehttp.Profile) {
		running, began := s.hold(g, d.request("k", 1)), time.Now()
		got := s.send(d.request("k", 1))
		assert.Equal(t, d.wait, time.Since(began))
		assert.Equal(t, cmp.Or(d.busy, 409), got.status)
		assert.Equal(t, d.firstMarker, got.header.Get(d.marker))
		assert.Equal(t, []string{d.errorType, d.shouldRetry}, []string{errorType(got), got.header.Get("Stripe-Should-Retry")})
		members := got.json()
		if nested, ok := members["error"].(map[string]any); ok {
			members = nested
		}
		assert.Equal(t, cmp.Or(d.running, "in_progress"), members["code"])
		for _, name := range d.members {
			assert.NotEmpty(t, members[name], name)
		}
		assert.Equal(t, d.members == nil, got.header.Get("Content-Type") == "application/problem+json")
		assert.Equal(t, oncehttp.CodeInProgress, p.Recognize(got.status, []byte(got.body)))
		g.open()
		<-running
	},
	"failures": func(t *testing.T, d dialect, s *site, _ *gate, p oncehttp.Profile) {
		want, got := d.failures, map[int]string{}
		if want == nil {
			want = defaultFailures
		}
		for status := range want {
			key := fmt.Sprint(status)
			first := s.send(d.request(key, 1).with("Answer: " + key))
			assert.Equal(t, status, first.status)
			state, retry := s.recordOf(key).State, s.send(d.request(key, 1))
			switch {
			case retry.status == 201 && state == onceward.StateRetryable:
				got[status] = reruns
			case retry.status == 201 && state == 0:
				got[status] = freed
			case retry.status == status && retry.body == first.body && state == onceward.StateUnknown:
				got[status] = heldReplays
			case retry.status == status && retry.body == first.body:
				got[status] = replays
			default:
				got[status] = string(p.Recognize(retry.status, []byte(retry.body)))
			}
		}
		assert.Equal(t, want, got)
	},
	"a 4xx that says come back": func(t *testing.T, d dialect, s *site, _ *gate, _ oncehttp.Profile) {
		assert.Equal(t, 409, s.send(d.request("k", 1).with("Answer: 409", "Answer-Retry-After: 1")).status)
		assert.True(t, s.reaches(d.request("k", 1)))
		assert.False(t, s.reaches(d.request("k", 1)))
	},
	"a redirect to the final slash": func(t *testing.T, d dialect, s *site, _ *gate, _ oncehttp.Profile) {
		first := d.request("k", 1).with("Answer: 307", "Answer-Location: "+ledger+"/json/")
		following := d.request("k", 1)
		following.line += "/"
		assert.Equal(t, 307, s.send(first).status)
		paid := s.send(following)
		assert.Equal(t, 201, paid.status)

		retry := s.send(first)
		if retry.status == 307 {
			retry = s.send(following)
		}
		assert.Equal(t, paid.body, retry.body)
	},
	"a retry that comes too late": func(t *testing.T, d dialect, s *site, _ *gate, p oncehttp.Profile) {
		aged := func(key string, age time.Duration) request {
			return d.request(key, 1).with(fmt.Sprint("Onceward-Age: ", int(age.Seconds())))
		}
		got := s.send(aged("late", p.TTL+time.Second))
		assert.Equal(t, 412, got.status)
		assert.Equal(t, oncehttp.CodeTooOld, p.Recognize(got.status, []byte(got.body)))
		assert.Empty(t, got.header.Get("Retry-After"))
		assert.Equal(t, d.shouldRetry != "", got.header.Get("Stripe-Should-Retry") == "false")
		assert.Empty(t, s.records())

		first := s.send(aged("k", p.TTL/2))
		assert.Equal(t, first.body, s.send(aged("k", 2*p.TTL)).body, "a record answers at any age")
		s.ran(1)
	},
	"crash": func(t *testing.T, d dialect, s *site, g *gate, p oncehttp.Profile) {
		running := s.hold(g, d.request("k", 1))
		restarted := serve(t, setup{Options: oncehttp.Options{Profile: p}, path: s.crashed(), piped: true})
		got := restarted.send(d.request("k", 1))
		assert.Equal(t, cmp.Or(d.unknown, 409), got.status)
		assert.Equal(t, oncehttp.CodeOutcomeUnknown, p.Recognize(got.status, []byte(got.body)))
		restarted.ran(0)
		g.open()
		<-running
	},
}

func TestEveryCellOfEveryProfile(t *testing.T) {
	require.Len(t, oncehttp.Profiles(), len(dialects))
	for name, d := range dialects {
		for column, check := range columns {
			t.Run(name+"/"+column, func(t *testing.T) {
				t.Parallel()
				p, err := oncehttp.ProfileByName(strings.ToUpper(name))
				require.NoError(t, err)
				p.Name = "renamed" // nothing may depend on it
				synctest.Test(t, func(t *testing.T) {
					g := newGate(t)
					check(t, d, serve(t, setup{Options: oncehttp.Options{Profile: p}, handler: g.handler, piped: true}), g, p)
				})
			})
		}
	}
}

func TestUnknownProfileNameListsTheChoices(t *testing.T) {
	_, err := oncehttp.ProfileByName("strype")
	assert.ErrorIs(t, err, onceward.ErrInvalid)
	assert.ErrorContains(t, err, "default, stripe, midaz")
}

func TestEditedProfileAffectsNoOther(t *testing.T) {
	p := oncehttp.DefaultProfile()
	p.KeyHeaders[0], p.Methods[0] = "request-token", "post"
	p.Refusals[oncehttp.CodeRequestMismatch] = oncehttp.Refusal{Status: 409, Code: "E42"}
	s := serve(t, setup{Options: oncehttp.Options{Profile: p}})
	p.KeyHeaders[0] = "Too-Late"
	clear(p.Refusals)
	s.send(post("/", "1", "Request-Token: k"))
	assertRefused(t, s.send(post("/", "2", "Request-Token: k")), 409, "E42")
	assert.Equal(t, []string{"Idempotency-Key"}, oncehttp.DefaultProfile().KeyHeaders)
}

func TestStripeRefusalsAndRetryAdvice(t *testing.T) {
	g, p := newGate(t), oncehttp.Stripe()
	p.Wait = 0
	s := serve(t, setup{Options: oncehttp.Options{Profile: p, RequireKey: true, MaxRequestBytes: 20}, handler: g.handler})
	check := func(got reply, status int, errorType, shouldRetry string) {
		t.Helper()
		nested, _ := got.json()["error"].(map[string]any)
		assert.Equal(t, status, got.status)
		assert.Equal(t, errorType, nested["type"])
		assert.NotEmpty(t, nested["code"])
		assert.NotEmpty(t, nested["message"])
		assert.Equal(t, shouldRetry, got.header.Get("Stripe-Should-Retry"))
	}
	running := s.hold(g, payment.with("Answer: 500"))
	check(s.send(payment), 409, "idempotency_error", "true")
	check(s.send(post("/payments", "other", keyK)), 400, "idempotency_error", "")
	check(s.send(post("/payments", "")), 400, "invalid_request_error", "")
	check(s.send(post("/payments", strings.Repeat("x", 21), keyK)), 413, "invalid_request_error", "")
	g.open()

	first, replay := <-running, s.send(payment)
	assert.Equal(t, "k", first.header.Get("Idempotency-Key"))
	assert.Equal(t, "false", replay.header.Get("Stripe-Should-Retry"))
	replay.header.Del("Stripe-Should-Retry")
	assertReplay(t, first, replay)

	reconciled := serve(t, setup{Options: oncehttp.Options{Profile: p}, path: s.crashed(), store: verdictOf(onceward.StateCompleted)})
	check(reconciled.send(payment), 410, "api_error", "false")
	require.NoError(t, s.store.Close())
	check(s.send(payment), 503, "api_error", "true")

	assert.Equal(t, oncehttp.CodeRequestMismatch, p.Recognize(400, []byte(`{"error":{"type":"idempotency_error"}}`)))
	assert.Empty(t, p.Recognize(400, []byte(`{"error":{"type":"card_error","code":"declined"}}`)))
}

func TestMatcherKeysAndLongPaths(t *testing.T) {
	s := serve(t, setup{Options: oncehttp.Options{Profile: oncehttp.Matcher()}})
	assert.True(t, s.reaches(post("/", "", "X-Idempotency-Key: a", "Idempotency-Key: b")))
	assert.False(t, s.reaches(post("/", "", "Idempotency-Key: a")))
	assert.True(t, s.reaches(post("/", "", "Idempotency-Key: aZ9:_-"+strings.Repeat("k", 122))))
	for _, bad := range []string{"a.b", "a b", "é", strings.Repeat("k", 129)} {
		assertRefused(t, s.send(post("/", "", "Idempotency-Key: "+bad)), 400, "key_invalid")
	}
	long := "/" + strings.Repeat("p", 2*onceward.MaxScopeBytes)
	assert.True(t, s.reaches(post(long+"1", "", keyK)))
	assert.True(t, s.reaches(post(long+"2", "", keyK)))
	assert.Equal(t, "true", s.send(post(long+"1", "", keyK)).header.Get(xMark))
}

func TestABodyKeyThatTheHandlerWouldFindIsNotMissed(t *testing.T) {
	s := serve(t, setup{Options: oncehttp.Options{Profile: oncehttp.Tracer()}})
	for key, body := range map[string]string{"a": `{"RequestID":"a"}`, "b": `{"REQUESTID":"x","requestId":"b"}`} {
		assert.True(t, s.reaches(post("/", body)), body)
		assert.False(t, s.reaches(post("/", body)), body)
		assert.Equal(t, key, s.recordOf(key).Key)
	}

	var packed strings.Builder
	zip := gzip.NewWriter(&packed)
	_, err := io.WriteString(zip, `{"requestId":"c"}`)
	require.NoError(t, errors.Join(err, zip.Close()))
	got := s.send(post("/", packed.String(), "Content-Encoding: br"))
	assertRefused(t, got, 400, "key_invalid")
	assert.Contains(t, got.body, "compressed")
	for _, lenient := range []string{`{"rate":NaN,"requestId":"c"}`, ` {/* a */"RequestID":"c"}`, `{'requestId':'c'}`, "{\"memo\":\"a\nb\",\"requestId\":\"c\"}"} {
		assertRefused(t, s.send(post("/", lenient)), 400, "key_invalid")
	}
	s.ran(2)
	for _, keyless := range []string{`{"rate":NaN}`, "a text about a requestId"} {
		assert.True(t, s.reaches(post("/", keyless)), keyless)
	}
	// A decompressor in front may leave the header.
	for _, req := range []request{post("/", `{"requestId":"c"}`, "Content-Encoding: gzip"), post("/", "{}", "Content-Encoding: gzip"), post("/", "text", "Content-Encoding: Identity")} {
		assert.True(t, s.reaches(req), req.body)
	}
}

func TestMidazDerivesKeysOnlyWhereTransactionsAreCreated(t *testing.T) {
	s := serve(t, setup{Options: oncehttp.Options{Profile: oncehttp.Midaz()}})
	for _, path := range []string{"/json", "/dsl", "/inflow", "/outflow", "/annotation", "/block", "/unblock", "/1/revert", "/2/revert", "/JSON/"} {
		assert.True(t, s.reaches(post(ledger+path, `{"a":1,"b":2}`)), path)
		assert.False(t, s.reaches(post(ledger+path, `{"b":2,"a":1}`)), path)
		assert.True(t, s.reaches(post(ledger+path, `{"a":2}`)), path)
	}
	for _, line := range []string{"PATCH " + ledger + "/1", "POST " + ledger, "POST /v1/organizations"} {
		for _, edit := range []string{"A", "B", "A"} {
			assert.True(t, s.reaches(request{line: line, body: edit}), line)
		}
	}
}

func TestUnknownUnderADerivedKeyLastsOnlyItsRetention(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serve(t, setup{Options: oncehttp.Options{Profile: oncehttp.Midaz()}, piped: true})
		derived := post(ledger+"/json", "{}", "Answer: 500")
		chosen := derived.with("X-Idempotency: k")
		s.send(derived)
		s.send(chosen)
		time.Sleep(299 * time.Second)
		assert.False(t, s.reaches(derived))
		time.Sleep(2 * time.Second)
		assert.True(t, s.reaches(derived))
		assert.False(t, s.reaches(chosen))
	})
}
