package rpctest

// These tests hold what each library's interceptor stores to literals that are in users' records.
// If one fails, mend the code, not the literal.

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/protobuf/proto"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/oncerpc"
)

const (
	pinnedKind        = "/payments.v1.Payments/Charge"
	pinnedFingerprint = "73e6b3df91b7e9d93964f3228158ddb409ab1062ffcca63993c0d0efa7fd4f58"
	pinnedInput       = `{"onceward:protobuf":{"type":"payments.v1.ChargeRequest","bytes":"Cgljb21wbGV0ZWQQZBoKCgVvcmRlchIBNw=="}}`
	pinnedPayment     = `{"onceward:protobuf":{"type":"payments.v1.Payment","bytes":"CglwYXltZW50LTEQZA=="}}`
	pinnedFailure     = `{"onceward:protobuf":{"type":"google.rpc.Status","bytes":"CAkSGXRoZSBiYW5rIHNheXMgMTAwJSBubzogw6kaNgoodHlwZS5nb29nbGVhcGlzLmNvbS9nb29nbGUucnBjLkVycm9ySW5mbxIKCghERUNMSU5FRA=="}}`
)

func pinnedCharge(key string) *charge {
	return &charge{RequestId: key, Cents: 100, Labels: map[string]string{"order": "7"}}
}

func TestPinnedRecordsOfCalls(t *testing.T) {
	t.Parallel()
	header, trailer := metadata{"x-receipt": {"a", "b"}, "x-proof-bin": {"AP8"}}, metadata{"x-cost": {"3"}}
	declined := newStatus(code.Code_FAILED_PRECONDITION, &errdetails.ErrorInfo{Reason: "DECLINED"})
	responses := map[onceward.State]onceward.Response{
		onceward.StateCompleted: {Header: header, Trailer: trailer, Body: []byte(pinnedPayment)},
		onceward.StateFailed:    {Status: 9, Body: []byte(pinnedFailure)},
	}
	for name, server := range map[string]library{"grpc": grpcGo{}, "connect": connectV1{}, "connectv2": connectV2{}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var r *rig
			inputs := make(chan string, 4)
			r = start(t, pair{server, grpcGo{}}, config{
				guard: oncerpc.Options{
					FingerprintMetadata: []string{"X-Version", "x-absent", "x-account-bin"},
					Methods:             map[string]oncerpc.MethodOptions{chargeMethod: {KeepRequest: true}},
				},
				handler: func(ctx context.Context, in *invocation) (*payment, error) {
					if in.req.(*charge).GetRequestId() == "failed" {
						return nil, in.fail(declined)
					}
					if running, err := r.store.Get(ctx, "shared", "completed"); assert.NoError(t, err) {
						inputs <- string(running.Input)
					}
					in.setHeader("x-receipt", "a", "b")
					in.setHeader("x-proof-bin", "AP8")
					in.setTrailer("x-cost", "3")
					return &payment{Id: "payment-1", Cents: 100}, nil
				},
			})
			send := func(key string) answer {
				return r.send(chargeMethod, pinnedCharge(key), metadata{"x-version": {"1", "2"}, "x-account-bin": {"\x00\xff"}})
			}

			for state, want := range responses {
				send(state.String())
				rec := r.record(state.String())
				assert.Equal(t, state, rec.State)
				assert.Equal(t, pinnedKind, rec.Kind)
				assert.Equal(t, pinnedFingerprint, rec.Fingerprint.String())
				assert.Equal(t, string(want.Body), string(rec.Response.Body))
				assert.Equal(t, want, rec.Response)
			}
			require.Len(t, inputs, 1)
			assert.Equal(t, pinnedInput, <-inputs)

			replay := func(state onceward.State) answer {
				req := onceward.Request{Scope: "shared", Key: "earlier " + state.String(), Kind: pinnedKind}
				require.NoError(t, req.Fingerprint.UnmarshalText([]byte(pinnedFingerprint)))
				claim, _, err := r.store.Reserve(t.Context(), req)
				require.NoError(t, err)
				require.NoError(t, claim.Settle(t.Context(), state, responses[state], assert.AnError))
				return send(req.Key)
			}
			got := replay(onceward.StateCompleted)
			paid(t, got, "payment-1")
			assert.Equal(t, header, custom(got.header))
			assert.Equal(t, trailer, custom(got.trailer))
			got = replay(onceward.StateFailed)
			assert.True(t, proto.Equal(declined, got.status), "%v", got.status)
			assert.EqualValues(t, 2, r.runs.Load())
		})
	}
}

func TestPinnedInputReachesAResumer(t *testing.T) {
	t.Parallel()
	resume := oncerpc.Resumer(func(_ context.Context, req *charge) (*payment, error) {
		assert.True(t, proto.Equal(pinnedCharge("completed"), req), "%v", req)
		return &payment{Id: "payment-1", Cents: 100}, nil
	})
	resp, err := resume(t.Context(), nil, []byte(pinnedInput))
	require.NoError(t, err)
	assert.Equal(t, pinnedPayment, string(resp.Body))
}
