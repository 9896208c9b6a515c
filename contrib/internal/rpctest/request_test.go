package rpctest

import (
	"context"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/code"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/oncerpc"
)

func TestTheKeyMayBeInTheMessageOrTheMetadata(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		r := start(t, p, config{})
		first := r.charge("k")
		paid(t, first, "payment-1")
		assert.False(t, first.replayed())
		for _, md := range []metadata{keyed("k"), keyed("k", "k"), keyed("k, k"), keyed(`"k"`), {"x-idempotency-key": {"k"}}} {
			retry := r.send(chargeMethod, &charge{Cents: 100}, md)
			paid(t, retry, "payment-1")
			assert.True(t, retry.replayed())
		}
		paid(t, r.send(chargeMethod, &charge{RequestId: "k", Cents: 100}, keyed("k")), "payment-1")
		paid(t, r.charge("other"), "payment-2")
	})
}

func TestABadKeyIsRefused(t *testing.T) {
	r := start(t, anyPair(t), config{})
	for _, key := range []string{" ", "a\nb", strings.Repeat("k", 256), "undefined", "00000000-0000-0000-0000-000000000000"} {
		refused(t, r.charge(key), oncerpc.ReasonKeyInvalid, code.Code_INVALID_ARGUMENT)
	}
	for _, md := range []metadata{keyed(""), keyed("a", "b")} {
		refused(t, r.send(refundMethod, &ref{}, md), oncerpc.ReasonKeyInvalid, code.Code_INVALID_ARGUMENT)
	}
	refused(t, r.send(chargeMethod, &charge{RequestId: "a"}, keyed("b")), oncerpc.ReasonKeyInvalid, code.Code_INVALID_ARGUMENT)
	assert.Zero(t, r.runs.Load())
}

func TestAFieldThatIsNotTheKeyCountsUnlessItIsIgnored(t *testing.T) {
	p := anyPair(t)
	r := start(t, p, config{guard: oncerpc.Options{KeyField: "-"}})
	paid(t, r.send(chargeMethod, &charge{RequestId: "trace-1"}, keyed("k")), "payment-1")
	refused(t, r.send(chargeMethod, &charge{RequestId: "trace-2"}, keyed("k")), oncerpc.ReasonRequestMismatch, code.Code_INVALID_ARGUMENT)

	methods := map[string]oncerpc.MethodOptions{chargeMethod: {IgnoreFields: []string{"request_id"}}}
	r = start(t, p, config{guard: oncerpc.Options{KeyField: "-", Methods: methods}})
	paid(t, r.send(chargeMethod, &charge{RequestId: "trace-1"}, keyed("k")), "payment-1")
	paid(t, r.send(chargeMethod, &charge{RequestId: "trace-2"}, keyed("k")), "payment-1")
}

func TestCallsWithoutAKeyAllRunAndAreCounted(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		r := start(t, p, config{handler: func(ctx context.Context, in *invocation) (*payment, error) {
			assert.Nil(t, oncerpc.ClaimFrom(ctx))
			assert.EqualValues(t, 100, in.req.(*charge).GetCents())
			in.setHeader("x-set", "1")
			return pay(ctx, in)
		}})
		paid(t, r.charge(""), "payment-1")
		second := r.charge("")
		paid(t, second, "payment-2")
		assert.Equal(t, []string{"1"}, second.header["x-set"])
		stats, err := r.store.Stats(t.Context())
		require.NoError(t, err)
		assert.EqualValues(t, 2, stats.Unguarded)
	})
}

func TestMethodsWithoutSideEffectsPassThrough(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		methods := map[string]oncerpc.MethodOptions{refundMethod: {Unguarded: true}}
		r := start(t, p, config{guard: oncerpc.Options{RequireKey: true, Methods: methods}})
		refused(t, r.charge(""), oncerpc.ReasonKeyMissing, code.Code_INVALID_ARGUMENT)
		for _, method := range []string{getMethod, refundMethod} {
			for _, md := range []metadata{nil, keyed("k"), keyed("k")} {
				assert.Nil(t, r.send(method, &ref{}, md).status)
			}
		}
		assert.EqualValues(t, 6, r.runs.Load())
	})
}

func TestAKeyCanBeRequiredForOneMethod(t *testing.T) {
	r := start(t, anyPair(t), config{guard: oncerpc.Options{Methods: map[string]oncerpc.MethodOptions{chargeMethod: {RequireKey: true}}}})
	refused(t, r.charge(""), oncerpc.ReasonKeyMissing, code.Code_INVALID_ARGUMENT)
	paid(t, r.send(refundMethod, &ref{}, nil), "payment-1")
}

func TestAKeyedStreamIsRefused(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		r := start(t, p, config{})
		refused(t, r.client.stream(t.Context(), &charge{}, keyed("k")), oncerpc.ReasonKeyUnsupported, code.Code_UNIMPLEMENTED)
		refused(t, r.client.stream(t.Context(), &charge{RequestId: "k"}, nil), oncerpc.ReasonKeyUnsupported, code.Code_UNIMPLEMENTED)
		paid(t, r.client.stream(t.Context(), &charge{}, nil), "payment-1")

		r = start(t, p, config{guard: oncerpc.Options{Methods: map[string]oncerpc.MethodOptions{streamMethod: {Unguarded: true}}}})
		paid(t, r.client.stream(t.Context(), &charge{RequestId: "k"}, nil), "payment-1")
	})
}

func TestOneCallerNeverGetsAnothersAnswer(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		r := start(t, p, config{guard: oncerpc.Options{Scope: func(_ context.Context, call *oncerpc.Call) string { return call.Metadata.Get("Account") }}})
		as := func(account, key string) answer {
			return r.send(chargeMethod, &charge{RequestId: key}, metadata{"account": {account}})
		}
		paid(t, as("a:b", "k"), "payment-1")
		paid(t, as("a", "b:k"), "payment-2")
		paid(t, as("a", "k"), "payment-3")
		refused(t, as("", "k"), oncerpc.ReasonScopeMissing, code.Code_UNAUTHENTICATED)
		refused(t, as(strings.Repeat("a", onceward.MaxScopeBytes+1), "k"), oncerpc.ReasonScopeMissing, code.Code_UNAUTHENTICATED)
	})
}

func TestAnotherRequestUnderTheKeyIsAMismatch(t *testing.T) {
	r := start(t, anyPair(t), config{guard: oncerpc.Options{FingerprintMetadata: []string{"Dry-Run"}}})
	paid(t, r.send(chargeMethod, &charge{}, keyed("k")), "payment-1")
	newer := &charge{}
	newer.ProtoReflect().SetUnknown([]byte{9 << 3, 1})
	for _, tc := range []struct {
		part string
		got  answer
	}{
		{"message", r.send(chargeMethod, &charge{Cents: 1}, keyed("k"))},
		{"message", r.send(chargeMethod, newer, keyed("k"))},
		{"method", r.send(refundMethod, &ref{}, keyed("k"))},
		{"metadata dry-run", r.send(chargeMethod, &charge{RequestId: "k"}, metadata{"dry-run": {"1"}})},
	} {
		refused(t, tc.got, oncerpc.ReasonRequestMismatch, code.Code_INVALID_ARGUMENT)
		assert.Contains(t, tc.got.status.GetMessage(), "differs in its "+tc.part)
	}
	assert.EqualValues(t, 1, r.runs.Load())
}

func TestARetryMayComeByAnotherLibraryAndEncoding(t *testing.T) {
	r := start(t, anyPair(t), config{handler: func(ctx context.Context, in *invocation) (*payment, error) {
		in.req.(*charge).Labels["edited"] = "by the handler"
		in.setTrailer("x-proof-bin", "AP8")
		return pay(ctx, in)
	}})
	req := &charge{RequestId: "k", Cents: 1<<53 + 1, Labels: map[string]string{}}
	var members []string
	for i := range 20 {
		req.Labels[strconv.Itoa(i)] = "v"
		members = append(members, `"`+strconv.Itoa(19-i)+`": "v"`)
	}
	paid(t, r.send(chargeMethod, req, nil), "payment-1")
	for name, p := range pairs {
		retry := p.client.dial(t, r.listen(p.server), nil).call(t.Context(), chargeMethod, req, nil)
		paid(t, retry, "payment-1")
		assert.Equal(t, []string{"AP8"}, retry.trailer["x-proof-bin"], name)
	}

	body := `{"labels": {` + strings.Join(members, ", ") + `}, "cents": 9007199254740993, "request_id": "k"}`
	res, err := httpClient(t, false).Post("http://"+r.listen(connectV1{})+chargeMethod, "application/json", strings.NewReader(body))
	require.NoError(t, err)
	defer res.Body.Close()
	text, err := io.ReadAll(res.Body)
	require.NoError(t, err)
	assert.Equal(t, http.StatusOK, res.StatusCode)
	assert.JSONEq(t, `{"id": "payment-1"}`, string(text))
}

func TestARetryOlderThanTheRetentionDoesNotRun(t *testing.T) {
	r := start(t, anyPair(t), config{guard: oncerpc.Options{TTL: time.Hour}})
	aged := func(key, age string) answer {
		return r.send(chargeMethod, &charge{RequestId: key}, metadata{oncerpc.AgeMetadata: {age}})
	}
	for _, age := range []string{"3601", strings.Repeat("9", 400)} {
		refused(t, aged("k", age), oncerpc.ReasonRequestTooOld, code.Code_FAILED_PRECONDITION)
	}
	for _, age := range []string{"", "-1", "1h", "NaN"} {
		refused(t, aged("k", age), oncerpc.ReasonAgeInvalid, code.Code_INVALID_ARGUMENT)
	}
	paid(t, aged("k", "12.5"), "payment-1")
	paid(t, aged("k", "3601"), "payment-1")
}

func TestARunningRecordSaysWhatItIs(t *testing.T) {
	var r *rig
	r = start(t, anyPair(t), config{
		guard: oncerpc.Options{Notes: func(_ context.Context, call *oncerpc.Call) map[string]string {
			return map[string]string{"for": call.Message.(*charge).GetLabels()["for"]}
		}},
		handler: func(ctx context.Context, in *invocation) (*payment, error) {
			rec := r.record("k")
			assert.Equal(t, []string{chargeMethod, chargeMethod, "tea"}, []string{rec.Kind, rec.Label, rec.Notes["for"]})
			assert.Empty(t, rec.Input)
			return pay(ctx, in)
		},
	})
	paid(t, r.send(chargeMethod, &charge{Labels: map[string]string{"for": "tea"}}, keyed("k")), "payment-1")
	long := &charge{Labels: map[string]string{"for": strings.Repeat("x", 5000)}}
	refused(t, r.send(chargeMethod, long, keyed("long")), oncerpc.ReasonRequestInvalid, code.Code_INVALID_ARGUMENT)
}

func TestNothingRunsWhenTheStoreCannotRecordIt(t *testing.T) {
	r := start(t, anyPair(t), config{})
	require.NoError(t, r.store.Close())
	refused(t, r.charge("k"), oncerpc.ReasonStoreUnavailable, code.Code_UNAVAILABLE)
	assert.Zero(t, r.runs.Load())
}

func TestMistakesInTheOptionsAreNamed(t *testing.T) {
	r := start(t, anyPair(t), config{})
	method := func(name string, m oncerpc.MethodOptions) oncerpc.Options {
		return oncerpc.Options{Scope: oncerpc.SharedScope, Methods: map[string]oncerpc.MethodOptions{name: m}}
	}
	for want, opts := range map[string]oncerpc.Options{
		"Scope is nil":             {},
		"Wait is negative":         {Scope: oncerpc.SharedScope, Wait: -1},
		`KeyField is "meta.id"`:    {Scope: oncerpc.SharedScope, KeyField: "meta.id"},
		"full name has the form":   method("Charge", oncerpc.MethodOptions{}),
		"has no such method":       method(chargeMethod+"s", oncerpc.MethodOptions{}),
		`has no field "cents.all"`: method(chargeMethod, oncerpc.MethodOptions{IgnoreFields: []string{"cents.all"}}),
	} {
		_, err := oncerpc.NewGuard(r.store, opts)
		require.ErrorIs(t, err, onceward.ErrInvalid)
		assert.ErrorContains(t, err, want)
	}
	for _, opts := range []oncerpc.ClientOptions{{MaxAttempts: -1}, {MinBackoff: 2, MaxBackoff: 1}, {KeyField: "a.b"}} {
		_, err := oncerpc.NewClient(opts)
		assert.ErrorIs(t, err, onceward.ErrInvalid)
	}
}

func TestOnlyAStringFieldIsAKeyByEitherOfItsNames(t *testing.T) {
	p := anyPair(t)
	r := start(t, p, config{guard: oncerpc.Options{KeyField: "requestId"}})
	paid(t, r.charge("k"), "payment-1")
	paid(t, r.send(chargeMethod, &charge{Cents: 100}, keyed("k")), "payment-1")

	r = start(t, p, config{guard: oncerpc.Options{KeyField: "cents"}})
	paid(t, r.send(chargeMethod, &charge{Cents: 1}, keyed("k")), "payment-1")
	refused(t, r.send(chargeMethod, &charge{Cents: 2}, keyed("k")), oncerpc.ReasonRequestMismatch, code.Code_INVALID_ARGUMENT)
}
