package oncehttp_test

import (
	"compress/zlib"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/oncehttp"
)

func (s *site) sendTo(host string, r request) reply {
	s.t.Helper()
	req := s.build(s.t.Context(), r)
	req.Host = host
	got := s.do(req)
	require.NoError(s.t, got.err)
	return got
}

func onEveryProfile(t *testing.T, test func(*testing.T, oncehttp.Profile, *site)) {
	t.Parallel()
	for _, p := range oncehttp.Profiles() {
		t.Run(p.Name, func(t *testing.T) {
			t.Parallel()
			test(t, p, serve(t, setup{Options: oncehttp.Options{Profile: p}}))
		})
	}
}

func memberProfile(pointer string) oncehttp.Options {
	p := oncehttp.DefaultProfile()
	p.KeyHeaders, p.KeyMember = nil, pointer
	return oncehttp.Options{Profile: p}
}

func TestEveryProfileHonoursTheUsualKeyHeaders(t *testing.T) {
	onEveryProfile(t, func(t *testing.T, _ oncehttp.Profile, s *site) {
		for i, header := range []string{"Idempotency-Key", "X-Idempotency-Key", "X-Idempotency"} {
			req := post(format1Path, "{}", fmt.Sprintf("%s: key-%d", header, i))
			assert.Equal(t, s.send(req).body, s.send(req).body)
			s.ran(i + 1)
		}
	})
}

func TestARepeatedKeyIsThatKey(t *testing.T) {
	onEveryProfile(t, func(t *testing.T, _ oncehttp.Profile, s *site) {
		for _, field := range []string{"b, b", "b", "b,b,b", `"b", "b"`} {
			assert.Less(t, s.send(post(format1Path, "{}", "Idempotency-Key: "+field)).status, 300)
		}
		s.ran(1)
	})
}

func TestKeysMayHaveCommas(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{})
	for _, field := range []string{"a,b", "a,b, a,b", "a,c", "a"} {
		assert.Equal(t, 201, s.send(post("/", "", "Idempotency-Key: "+field)).status)
	}
	s.ran(3)
}

func TestEveryProfileRefusesAMissingValueAsAKey(t *testing.T) {
	onEveryProfile(t, func(t *testing.T, p oncehttp.Profile, s *site) {
		req := post(format1Path, `{"requestId":"undefined"}`)
		if len(p.KeyHeaders) > 0 {
			req = req.with(p.KeyHeaders[0] + ": undefined")
		}
		assert.Equal(t, 400, s.send(req).status)
		s.ran(0)
	})
}

func TestPlaceholdersAreNoKeys(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{})
	for _, key := range []string{
		"undefined", `"undefined"`, "undefined, undefined", "null", "NULL", "None", "NaN", "<nil>", "(null)", "<no value>",
		"[object Object]", "pay-[object Promise]", "order-undefined", "00000000-0000-0000-0000-000000000000",
		"{{$guid}}", "{{ key }}", "order-${id}", "#{key}", "$(uuidgen)", "$IDEMPOTENCY_KEY", "%KEY%", "%s", "{key}", "<your key>",
	} {
		assertRefused(t, s.send(post("/", "", "Idempotency-Key: "+key)), 400, "key_invalid")
	}
	s.ran(0)
	for _, key := range []string{"0", "nullable", "annulled", "order-17-coupon-null", "{6F9619FF-8B86-D011-B42D-00C04FC964FF}", "<a1@mail.example>", "$12"} {
		assert.Equal(t, 201, s.send(post("/", "", "Idempotency-Key: "+key)).status, key)
	}
}

func TestAWebhookWithNoIDIsRefused(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{Options: oncehttp.Options{Profile: oncehttp.Webhook()}})
	assertRefused(t, s.send(post("/hook", "{}")), 400, "key_missing")
	s.ran(0)
}

func TestMidazBlocksAndUnblocksOnce(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{Options: oncehttp.Options{Profile: oncehttp.Midaz()}})
	for _, action := range []string{"block", "unblock", "block", "unblock"} {
		s.send(post(strings.TrimSuffix(format1Path, "json")+action, "{}"))
	}
	s.ran(2)
}

func TestGuardedMethodsThatPassWithNoKeyAreCounted(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{})
	for _, req := range []request{post("/", ""), {line: "DELETE /"}, {line: "GET /"}, payment} {
		s.send(req)
	}
	stats, err := s.store.Stats(t.Context())
	require.NoError(t, err)
	assert.EqualValues(t, 2, stats.Unguarded)
}

func multipartField(name, value string) request {
	body := fmt.Sprintf("--x\r\nContent-Disposition: form-data; name=%q\r\n\r\n%s\r\n--x--\r\n", name, value)
	return post("/", body, "Content-Type: multipart/form-data; boundary=x")
}

func TestTheKeyMemberIsFoundInArraysFormsAndCompressedBodies(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		pointer string
		request request
	}{
		"array":          {"/entry/0/id", post("/", `{"entry":[{"id":"m1"},{"id":"m2"}]}`)},
		"outer array":    {"/1/id", post("/", `[{"id":"m0"},{"ID":"m1"}]`)},
		"form":           {"/MessageSid", post("/", "Body=a;b%&MessageSid=m%31\r\n", formType)},
		"form, any case": {"/MessageSid", post("/", "messagesid=m1", formType)},
		"nested form":    {"/entry/0/id", post("/", "entry%5B0%5D%5Bid%5D=m1", formType)},
		"list in a form": {"/entry/0/id", post("/", "entry[][id]=m1", formType)},
		"JSON as a form": {"/id", post("/", `{"id":"m1"}`, formType)},
		"multipart":      {"/MessageSid", multipartField("MessageSid", "m1")},
		"gzip":           {"/id", post("/", gzipNamed(`{"id":"m1"}`, ""), "Content-Encoding: gzip")},
		"large":          {"/id", post("/", `{"id":"m1","file":"`+strings.Repeat("f", 10<<20)+`"}`)},
		"header instead": {"/id", post("/", "<id>x</id>", "Content-Type: text/xml", "Idempotency-Key: m1")},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := serve(t, setup{Options: memberProfile(c.pointer)})
			assertReplay(t, s.send(c.request), s.send(c.request))
			_, err := s.store.Get(t.Context(), "acme", "m1")
			assert.NoError(t, err)
		})
	}
}

func TestABodyThatCouldHideTheKeyIsRefused(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{Options: memberProfile("/sid")})
	cut := multipartField("other", "a")
	cut.body = strings.TrimSuffix(cut.body, "--x--\r\n")
	for name, req := range map[string]request{
		"bad escape":     post("/", "sid=%zz", formType),
		"semicolon":      post("/", "a=1;sid=m1", formType),
		"two values":     post("/", "sid=a&sid=b", formType),
		"JSON in a form": post("/", "payload=%7B%22sid%22%3A%22m1%22%7D", formType),
		"form as JSON":   post("/", "sid=m1"),
		"cut multipart":  cut,
		"XML":            post("/", "<message><Sid>m1</Sid></message>", "Content-Type: application/xml"),
		"UTF-16":         post("/", strings.Join(strings.Split(`{"sid":"m1"}`, ""), "\x00")+"\x00"),
		"comment":        post("/", `/* a */ {"sid":"m1"}`),
		"protobuf":       post("/", "\x0a\x02m1", "Content-Type: application/x-protobuf"),
		"unknown coding": post("/", "\x0b\x05\x80", "Content-Encoding: br"),
		"unmarked gzip":  post("/", gzipNamed(`{"sid":"m1"}`, "")),
		"cut gzip":       post("/", gzipNamed(`{"sid":"m1"}`, "")[:15], "Content-Encoding: gzip"),
		"too far in":     post("/", `{"file":"`+strings.Repeat("f", 10<<20)+`","sid":"m1"}`),
	} {
		got := s.send(req)
		assert.Equal(t, "key_invalid", got.json()["code"], name)
	}
	s.ran(0)
	for _, keyless := range []request{
		post("/", "a=1", formType), multipartField("other", "a"), post("/", `{"a":{"sid":1}}`),
		post("/", "\x89PNG\r\n\x1a\n sid=", "Content-Type: image/png"),
	} {
		assert.Equal(t, 201, s.send(keyless).status, keyless.body)
	}
}

func TestAnotherHostGetsNeitherTheAnswerNorARun(t *testing.T) {
	onEveryProfile(t, func(t *testing.T, _ oncehttp.Profile, s *site) {
		req := post(format1Path, "{}", keyK)
		first := s.sendTo("north.example", req)
		got := s.sendTo("south.example", req)
		assert.GreaterOrEqual(t, got.status, 400)
		assert.Contains(t, got.body, "its destination")
		for _, same := range []string{"NORTH.example:8443", "north.example.", "10.0.0.1", "[::1]:80", "localhost:80"} {
			assert.Equal(t, first.body, s.sendTo(same, req).body, same)
		}
		s.ran(1)
	})
}

func TestHostNamesCanBeOneService(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{Options: oncehttp.Options{IgnoreHost: true}})
	assertReplay(t, s.sendTo("pod-0.example", payment), s.sendTo("pod-1.example", payment))
}

func TestStripeAccountsHaveKeysOfTheirOwn(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{Options: oncehttp.Options{Profile: oncehttp.Stripe()}})
	for _, req := range []request{payment, payment.with("Stripe-Account: a"), payment.with("Stripe-Account: b"), payment.with("Stripe-Context: a")} {
		status := request{line: "GET /status", headers: req.headers}
		assert.Equal(t, 404, s.send(status).status)
		assertReplay(t, s.send(req), s.send(req))
		assert.Equal(t, 200, s.send(status).status)
	}
	assert.Equal(t, 400, s.send(payment.with("Account: acme/Stripe-Account=a")).status)
	s.ran(4)
}

func TestMediaTypeParametersCountIfTheyCarryMeaning(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{})
	for i, c := range []struct {
		first, second string
		same          bool
	}{
		{"application/json; version=1", "application/json; version=2", false},
		{"application/json", "application/json; version=2", false},
		{"text/plain", "text/plain; charset=iso-8859-1", false},
		{"text/csv; header", "text/csv; other", false},
		{"text/plain;", `text/plain; Charset="UTF-8"`, true},
		{"text/csv; a=1; charset=Latin1", `TEXT/CSV;charset=latin1;A="1"`, true},
	} {
		key := fmt.Sprint("Idempotency-Key: ", i)
		first, second := s.send(post("/", "1", key, "Content-Type: "+c.first)), s.send(post("/", "1", key, "Content-Type: "+c.second))
		if c.same {
			assertReplay(t, first, second)
		} else {
			assertRefused(t, second, 422, "request_mismatch")
		}
	}
}

func TestACompressedBodyCountsByWhatItDecodesTo(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{Options: oncehttp.Options{MaxRequestBytes: 1000}, handler: func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprintf(w, "%x", body)
	}})
	zipped := func(key, text, name string) request {
		return post("/", gzipNamed(text, name), "Idempotency-Key: "+key, "Content-Encoding: gzip")
	}
	req := zipped("k", `{"a":1,"b":2}`, "first")
	first := s.send(req)
	assert.Equal(t, fmt.Sprintf("%x", req.body), first.body, "the handler gets what was sent")

	var deflated strings.Builder
	zip := zlib.NewWriter(&deflated)
	_, _ = io.WriteString(zip, `{"a":1,"b":2}`)
	require.NoError(t, zip.Close())
	for _, same := range []request{
		zipped("k", `{"b":2,"a":1}`, "second"), post("/", `{"a":1,"b":2}`, keyK), post("/", deflated.String(), keyK, "Content-Encoding: Deflate"),
	} {
		assertReplay(t, first, s.send(same))
	}
	assertRefused(t, s.send(zipped("k", `{"a":1,"b":3}`, "first")), 422, "request_mismatch")

	// Past the limit it counts byte for byte, and not by the part that fits.
	long := strings.Repeat("0", 2000)
	assertReplay(t, s.send(zipped("long", long+"1", "")), s.send(zipped("long", long+"1", "")))
	assertRefused(t, s.send(zipped("long", long+"2", "")), 422, "request_mismatch")
	assertRefused(t, s.send(zipped("long", long+"1", "again")), 422, "request_mismatch")
}

// sendChunked sends r with no Content-Length, even if its body is empty.
func (s *site) sendChunked(r request) reply {
	req := s.build(s.t.Context(), r)
	req.ContentLength, req.Body = -1, io.NopCloser(strings.NewReader(r.body))
	return s.do(req)
}

func serveBehind(t *testing.T, http2 bool, before func(http.ResponseWriter, *http.Request)) *site {
	return serve(t, setup{http2: http2, outer: func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			r = r.WithContext(r.Context())
			before(w, r)
			next.ServeHTTP(w, r)
		})
	}})
}

func TestABodyThatWasConsumedInFrontIsRefused(t *testing.T) {
	t.Parallel()
	for name, consume := range map[string]func(http.ResponseWriter, *http.Request){
		"drained": func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) },
		"decoded": func(_ http.ResponseWriter, r *http.Request) { _ = json.NewDecoder(r.Body).Decode(new(any)) },
		"replaced": func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			r.Body = http.NoBody
		},
		"wrapped": func(_ http.ResponseWriter, r *http.Request) {
			r.Body = io.NopCloser(r.Body)
			_, _ = io.ReadFull(r.Body, make([]byte, len(payment.body)))
		},
		"in part": func(w http.ResponseWriter, r *http.Request) {
			r.Body = http.MaxBytesReader(w, r.Body, 1000)
			_, _ = io.ReadFull(r.Body, make([]byte, 12))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			req := post("/payments", payment.body+"\n", keyK)
			s := serveBehind(t, false, consume)
			assertRefused(t, s.send(req), 500, "body_unreadable")
			assertRefused(t, s.sendChunked(req), 500, "body_unreadable")
			s.ran(0)

			s = serveBehind(t, true, consume)
			assertRefused(t, s.send(req), 500, "body_unreadable")
			if name != "in part" {
				assertRefused(t, s.sendChunked(payment), 500, "body_unreadable")
			}
			s.ran(0)
		})
	}
}

func TestAChunkedBodyThatIsEmptyOrWasPutBackRuns(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		body   string
		before func(http.ResponseWriter, *http.Request)
	}{
		"empty":          {"", func(http.ResponseWriter, *http.Request) {}},
		"empty, wrapped": {"", func(_ http.ResponseWriter, r *http.Request) { r.Body = io.NopCloser(r.Body) }},
		"put back": {payment.body, func(_ http.ResponseWriter, r *http.Request) {
			head := make([]byte, 5)
			_, _ = io.ReadFull(r.Body, head)
			r.Body = io.NopCloser(io.MultiReader(strings.NewReader(string(head)), r.Body))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, req := serveBehind(t, false, c.before), post("/payments", c.body, keyK)
			assertReplay(t, s.sendChunked(req), s.send(req))
		})
	}
}
