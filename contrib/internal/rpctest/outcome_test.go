package rpctest

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/genproto/googleapis/rpc/status"
	grpcstatus "google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/oncerpc"
	"github.com/onceward/onceward/oncehttp"
)

// absent stands for a record that was discarded.
const absent onceward.State = 0

func (r *rig) state(key string) onceward.State {
	rec, err := r.store.Get(r.t.Context(), "shared", key)
	if errors.Is(err, onceward.ErrNotFound) {
		return absent
	}
	require.NoError(r.t, err)
	return rec.State
}

var codeStates = map[code.Code]onceward.State{
	code.Code_INVALID_ARGUMENT: onceward.StateFailed, code.Code_NOT_FOUND: onceward.StateFailed,
	code.Code_ALREADY_EXISTS: onceward.StateFailed, code.Code_FAILED_PRECONDITION: onceward.StateFailed,
	code.Code_ABORTED: onceward.StateFailed, code.Code_OUT_OF_RANGE: onceward.StateFailed,
	code.Code_UNIMPLEMENTED: onceward.StateFailed, code.Code_PERMISSION_DENIED: onceward.StateFailed,
	code.Code_UNAUTHENTICATED: onceward.StateFailed,

	code.Code_CANCELLED: onceward.StateUnknown, code.Code_UNKNOWN: onceward.StateUnknown,
	code.Code_DEADLINE_EXCEEDED: onceward.StateUnknown, code.Code_RESOURCE_EXHAUSTED: onceward.StateUnknown,
	code.Code_INTERNAL: onceward.StateUnknown, code.Code_UNAVAILABLE: onceward.StateUnknown,
	code.Code_DATA_LOSS: onceward.StateUnknown,
}

func TestTheHandlersCodeDecidesItsRecord(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		r := start(t, p, config{handler: func(_ context.Context, in *invocation) (*payment, error) {
			return nil, in.fail(newStatus(code.Code(in.req.(*charge).GetCents())))
		}})
		for c, want := range codeStates {
			req, before := &charge{RequestId: c.String(), Cents: int64(c)}, r.runs.Load()
			assert.Equal(t, c, r.send(chargeMethod, req, nil).code())
			assert.Equal(t, want, r.state(c.String()), c)
			retry := r.send(chargeMethod, req, nil)
			assert.Equal(t, before+1, r.runs.Load(), "%v: the retry must not run", c)
			if want == onceward.StateUnknown {
				refused(t, retry, oncerpc.ReasonOutcomeUnknown, code.Code_UNKNOWN)
			} else {
				assert.Equal(t, c, retry.code())
			}
		}
	})
}

func TestTheHTTPMiddlewareJudgesEachCodeAlike(t *testing.T) {
	r := start(t, anyPair(t), config{})
	guard, err := oncehttp.Middleware(r.store, oncehttp.Options{Scope: oncehttp.SharedScope})
	require.NoError(t, err)
	for c, want := range codeStates {
		if c == code.Code_UNAUTHENTICATED || c == code.Code_PERMISSION_DENIED {
			want = absent // the middleware stands in front of the interceptors that authenticate
		}
		req := httptest.NewRequest(http.MethodPost, chargeMethod, nil)
		req.Header.Set("Idempotency-Key", c.String())
		guard(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Grpc-Status", strconv.Itoa(int(c)))
			w.WriteHeader(http.StatusOK)
		})).ServeHTTP(httptest.NewRecorder(), req)
		assert.Equal(t, want, r.state(c.String()), c)
	}
}

func TestDetailsDeclarationsAndThePolicyComeBeforeTheCode(t *testing.T) {
	p := anyPair(t)
	later := &errdetails.RetryInfo{}
	marked := func(then handler) handler {
		return func(ctx context.Context, in *invocation) (*payment, error) {
			assert.NoError(t, oncerpc.ClaimFrom(ctx).MarkNoReturn(ctx))
			return then(ctx, in)
		}
	}
	policy := func(state onceward.State) oncerpc.Options {
		return oncerpc.Options{Policy: func(*oncerpc.Call, *status.Status) onceward.State { return state }}
	}
	declares := oncerpc.Options{Methods: map[string]oncerpc.MethodOptions{chargeMethod: {MarksNoReturn: true}}}
	for name, tc := range map[string]struct {
		handler handler
		opts    oncerpc.Options
		want    onceward.State
	}{
		"a quota":        {handler: failFirst(newStatus(code.Code_RESOURCE_EXHAUSTED, &errdetails.QuotaFailure{})), want: onceward.StateRetryable},
		"a passing lock": {handler: failFirst(newStatus(code.Code_ABORTED, later)), want: onceward.StateRetryable},
		"an outage":      {handler: failFirst(newStatus(code.Code_UNAVAILABLE, later)), want: onceward.StateUnknown},
		"another guard's refusal": {
			handler: failFirst(newStatus(code.Code_ALREADY_EXISTS, &errdetails.ErrorInfo{Domain: "onceward", Reason: "RESPONSE_GONE"})),
			want:    onceward.StateUnknown,
		},
		"before the point of no return": {failFirst(newStatus(code.Code_INTERNAL)), declares, onceward.StateRetryable},
		"after it":                      {marked(failFirst(newStatus(code.Code_INTERNAL))), declares, onceward.StateUnknown},
		"a rate limit after it":         {handler: marked(failFirst(newStatus(code.Code_RESOURCE_EXHAUSTED, later))), want: onceward.StateUnknown},
		"a policy":                      {failFirst(newStatus(code.Code_INTERNAL)), policy(onceward.StateFailed), onceward.StateFailed},
		"a policy that defers":          {failFirst(newStatus(code.Code_NOT_FOUND)), policy(0), onceward.StateFailed},
		"a policy that makes no sense":  {failFirst(newStatus(code.Code_NOT_FOUND)), policy(onceward.StateCompleted), onceward.StateUnknown},
	} {
		r := start(t, p, config{handler: tc.handler, guard: tc.opts})
		r.charge("k")
		assert.Equal(t, tc.want, r.state("k"), name)
	}
}

// A googleError has its status as the errors of Google's client libraries do.
type googleError struct{ error }

func (e googleError) GRPCStatus() *grpcstatus.Status { return grpcstatus.Convert(e.error) }

// The handler may have had its effect before the call that met the limit.
func TestAnotherServersRateLimitDoesNotFreeTheKey(t *testing.T) {
	t.Parallel()
	limited := grpcstatus.ErrorProto(newStatus(code.Code_RESOURCE_EXHAUSTED, &errdetails.RetryInfo{}))
	detail, err := connect.NewErrorDetail(&errdetails.RetryInfo{})
	require.NoError(t, err)
	received := connect.NewWireError(connect.CodeResourceExhausted, errors.New("slow down"))
	received.AddDetail(detail)

	for name, tc := range map[string]struct {
		library string
		err     error
	}{
		"wrapped":          {"grpc", fmt.Errorf("posting to the ledger: %w", limited)},
		"a client library": {"grpc", googleError{limited}},
		"from the wire":    {"connect", received},
	} {
		r := start(t, pairs[tc.library], config{handler: func(context.Context, *invocation) (*payment, error) { return nil, tc.err }})
		assert.Equal(t, code.Code_RESOURCE_EXHAUSTED, r.charge("k").code(), name)
		assert.Equal(t, oncerpc.ReasonOutcomeUnknown, r.charge("k").reason, name)
	}
}

func TestTheHandlersOwnRateLimitLetsTheRetryRun(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		r := start(t, p, config{handler: failFirst(newStatus(code.Code_RESOURCE_EXHAUSTED, &errdetails.RetryInfo{}))})
		assert.Equal(t, code.Code_RESOURCE_EXHAUSTED, r.charge("k").code())
		paid(t, r.charge("k"), "payment-2")
	})
}

func TestRetryableAndFinalKeepTheHandlersStatus(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		want := newStatus(code.Code_UNAVAILABLE)
		r := start(t, p, config{handler: func(_ context.Context, in *invocation) (*payment, error) {
			if in.run == 1 {
				return nil, onceward.Retryable(in.fail(want))
			}
			return nil, onceward.Final(in.fail(want))
		}})
		for range 3 {
			got := r.charge("k").status
			assert.True(t, proto.Equal(want, got), "%v", got)
		}
		assert.EqualValues(t, 2, r.runs.Load())
	})
}

// The libraries differ in what they send for such errors, and a replay must not show more.
func TestAnErrorWithoutACodeReplaysAsItWasSent(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		r := start(t, p, config{handler: func(_ context.Context, in *invocation) (*payment, error) {
			return nil, onceward.Final([]error{
				errors.New("internal detail"), fmt.Errorf("bank: %w", context.DeadlineExceeded), context.Canceled,
				fmt.Errorf("bank: %w", in.fail(newStatus(code.Code_NOT_FOUND))),
			}[in.run-1])
		}})
		for _, key := range []string{"plain", "deadline", "cancelled", "wrapped"} {
			first, retry := r.charge(key), r.charge(key)
			assert.True(t, retry.replayed())
			assert.True(t, proto.Equal(first.status, retry.status), "%v, then %v", first.status, retry.status)
		}
	})
}

func TestAReplayHasTheSameReplyAndMetadata(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		declined := newStatus(code.Code_FAILED_PRECONDITION, &errdetails.ErrorInfo{Reason: "DECLINED", Domain: "bank"}, &payment{Id: "tried"})
		r := start(t, p, config{handler: func(_ context.Context, in *invocation) (*payment, error) {
			in.setHeader("x-link", "<a>, <b>", "<c>")
			in.setHeader("x-proof-bin", "AP8")
			in.setTrailer("x-cost", "1", "2")
			switch in.req.(*charge).GetRequestId() {
			case "declined":
				return nil, in.fail(declined)
			case "empty":
				return &payment{}, nil
			}
			return &payment{Id: "é", Cents: 1<<53 + 1}, nil
		}})
		for _, key := range []string{"paid", "empty", "declined"} {
			first, retry := r.charge(key), r.charge(key)
			assert.True(t, retry.replayed(), key)
			assert.True(t, proto.Equal(first.payment, retry.payment), key)
			assert.True(t, proto.Equal(first.status, retry.status), key)
			assert.Equal(t, key == "declined", proto.Equal(declined, retry.status), key)
			assert.Equal(t, custom(first.header), custom(retry.header), key)
			assert.Equal(t, custom(first.trailer), custom(retry.trailer), key)
			assert.Equal(t, []string{"AP8"}, retry.header["x-proof-bin"], key)
			assert.NotEmpty(t, retry.trailer["x-cost"], key)
			assert.Equal(t, []string{strconv.FormatInt(r.calls.Load(), 10)}, retry.trailer["x-call"], "an earlier interceptor's is the retry's own")
		}
		assert.EqualValues(t, 3, r.runs.Load())
	})
}

func TestSecretsAreNeitherStoredNorReplayed(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		r := start(t, p, config{handler: func(ctx context.Context, in *invocation) (*payment, error) {
			in.setHeader("set-cookie", "SECRET-cookie")
			in.setTrailer("x-session-token-bin", "SECRETtokenA")
			return pay(ctx, in)
		}})
		req, md := &charge{RequestId: "findable", Labels: map[string]string{"card": "SECRET-4242"}}, metadata{"authorization": {"SECRET-bearer"}}
		first, retry := r.send(chargeMethod, req, md), r.send(chargeMethod, req, md)
		assert.Equal(t, "SECRET-cookie", first.header.Get("set-cookie"))
		assert.Equal(t, "SECRETtokenA", first.trailer.Get("x-session-token-bin"))
		paid(t, retry, "payment-1")
		assert.NotContains(t, fmt.Sprint(retry.header, retry.trailer), "SECRET")
		assert.NotContains(t, fmt.Sprint(r.record("findable")), "SECRET")

		require.NoError(t, r.store.Close())
		file, err := os.ReadFile(r.path)
		require.NoError(t, err)
		assert.True(t, strings.Contains(string(file), "findable"))
		assert.False(t, strings.Contains(string(file), "SECRET"))
	})
}

func TestAReplyThatIsNotKeptReachesItsFirstCallerAndNeverRunsAgain(t *testing.T) {
	large := strings.Repeat("x", 64<<10)
	r := start(t, anyPair(t), config{
		store: onceward.Options{MaxResponseBytes: len(large) / 2},
		handler: func(ctx context.Context, in *invocation) (*payment, error) {
			switch in.req.(*charge).GetRequestId() {
			case "large":
				return &payment{Id: large}, nil
			case "not UTF-8":
				return &payment{Id: "\xff"}, nil
			}
			oncerpc.ClaimFrom(ctx).OmitResponse()
			return nil, in.fail(newStatus(code.Code_NOT_FOUND))
		},
	})
	paid(t, r.charge("large"), large)
	refused(t, r.charge("large"), oncerpc.ReasonResponseGone, code.Code_ALREADY_EXISTS)
	assert.Equal(t, code.Code_INTERNAL, r.charge("not UTF-8").code())
	refused(t, r.charge("not UTF-8"), oncerpc.ReasonResponseGone, code.Code_ALREADY_EXISTS)
	assert.Equal(t, code.Code_NOT_FOUND, r.charge("secret").code())
	refused(t, r.charge("secret"), oncerpc.ReasonRequestFailed, code.Code_FAILED_PRECONDITION)
	assert.NotContains(t, r.record("secret").Error, "the bank says")
	assert.EqualValues(t, 3, r.runs.Load())
}

func TestAPanicOrTheTimeLimitLeavesTheOutcomeUnknown(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		r := start(t, p, config{handler: func(context.Context, *invocation) (*payment, error) { panic("after the charge") }})
		assert.Equal(t, code.Code_INTERNAL, r.charge("k").code())
		refused(t, r.charge("k"), oncerpc.ReasonOutcomeUnknown, code.Code_UNKNOWN)

		r = start(t, p, config{handler: newGate().pay, guard: oncerpc.Options{Timeout: 20 * time.Millisecond}})
		assert.Equal(t, code.Code_DEADLINE_EXCEEDED, r.charge("k").code())
		refused(t, r.charge("k"), oncerpc.ReasonOutcomeUnknown, code.Code_UNKNOWN)
	})
}

func TestRetriesGetTheVerdict(t *testing.T) {
	r := start(t, anyPair(t), config{handler: func(context.Context, *invocation) (*payment, error) { return nil, errors.New("cut off") }})
	after := func(key string, v onceward.Verdict) answer {
		r.charge(key)
		r.resolve(key, v)
		return r.charge(key)
	}
	withBody := func(state onceward.State, body string) onceward.Verdict {
		header := map[string][]string{"Content-Type": {"application/json"}, "Grpc-Status": {"13"}, "Set-Cookie": {"s"}}
		return onceward.Verdict{State: state, Response: onceward.Response{Header: header, Body: []byte(body)}}
	}
	completed, err := onceward.Completed(&payment{Id: "found"})
	require.NoError(t, err)
	failed, err := oncerpc.Failed(newStatus(code.Code_NOT_FOUND))
	require.NoError(t, err)

	paid(t, after("message", completed), "found")
	typed := after("JSON", withBody(onceward.StateCompleted, `{"id": "typed", "cents": 5}`))
	paid(t, typed, "typed")
	assert.Empty(t, typed.header["set-cookie"])
	assert.True(t, proto.Equal(newStatus(code.Code_NOT_FOUND), after("status", failed).status))
	assert.Equal(t, code.Code_ABORTED, after("JSON status", withBody(onceward.StateFailed, `{"code": 10, "message": "no"}`)).code())

	for key, body := range map[string]string{"no body": "", "mistyped": `{"ident": "x"}`} {
		refused(t, after(key, withBody(onceward.StateCompleted, body)), oncerpc.ReasonResponseGone, code.Code_ALREADY_EXISTS)
	}
	for key, body := range map[string]string{"no status": "", "no code": `{"message": "no"}`} {
		refused(t, after(key, withBody(onceward.StateFailed, body)), oncerpc.ReasonRequestFailed, code.Code_FAILED_PRECONDITION)
	}
	assert.EqualValues(t, 8, r.runs.Load())
}

func TestAMethodsReconcilerAnswersItsRetry(t *testing.T) {
	lookUp := func(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
		return onceward.Completed(&payment{Id: rec.OperationID})
	}
	r := start(t, anyPair(t), config{
		handler: failFirst(newStatus(code.Code_DEADLINE_EXCEEDED)),
		store:   onceward.Options{Reconcilers: map[string]onceward.Reconciler{chargeMethod: lookUp}},
	})
	r.charge("k")
	paid(t, r.charge("k"), r.record("k").OperationID)
}

func TestAGuardThatIsInstalledTwiceActsOnce(t *testing.T) {
	forEachPair(t, func(t *testing.T, p pair) {
		r := start(t, p, config{twice: true, handler: func(ctx context.Context, in *invocation) (*payment, error) {
			in.setHeader("x-set", "1")
			return pay(ctx, in)
		}})
		for range 2 {
			got := r.charge("k")
			paid(t, got, "payment-1")
			assert.Equal(t, []string{"1"}, got.header["x-set"])
		}
	})
}
