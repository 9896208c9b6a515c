package onceproto_test

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"path/filepath"
	"testing"

	metrics "github.com/prometheus/client_model/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/timestamppb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/onceproto"
)

func open(t *testing.T) *onceward.Store {
	store, err := onceward.Open(filepath.Join(t.TempDir(), "once.db"), onceward.Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	return store
}

func do[T any](store *onceward.Store, key string, v T, err error) (T, bool, error) {
	req := onceward.Request{Scope: "acme", Key: key, Fingerprint: onceward.NoFingerprint}
	return onceward.Do(context.Background(), store, req, func(context.Context, *onceward.Claim) (T, error) { return v, err })
}

// replayOf stores v, and returns what a retry gets.
func replayOf[T any](t *testing.T, store *onceward.Store, key string, v T) T {
	_, _, err := do(store, key, v, nil)
	require.NoError(t, err)
	got, replayed, err := do(store, key, *new(T), nil)
	require.NoError(t, err)
	require.True(t, replayed)
	return got
}

func replaysWhole[T proto.Message](t *testing.T, store *onceward.Store, key string, m T) {
	got := replayOf(t, store, key, m)
	assert.True(t, proto.Equal(m, got), "%s: %v came back as %v", key, m, got)
}

func TestDoReplaysAMessageWhole(t *testing.T) {
	store := open(t)
	newer := &durationpb.Duration{Seconds: 1}
	newer.ProtoReflect().SetUnknown([]byte{9 << 3, 7})

	replaysWhole(t, store, "unknown fields", newer)
	replaysWhole(t, store, "a oneof with NaN", structpb.NewNumberValue(math.NaN()))
	replaysWhole(t, store, "a oneof with null", structpb.NewNullValue())
	replaysWhole(t, store, "an Any of a type that is not linked", &anypb.Any{TypeUrl: "x/not.Linked", Value: []byte{8, 1}})
	replaysWhole(t, store, "a value that the JSON mapping refuses", &timestamppb.Timestamp{Nanos: -1})
	replaysWhole(t, store, "presence", &metrics.Gauge{Value: new(0.0)})
	replaysWhole(t, store, "empty", &emptypb.Empty{})
	assert.Nil(t, replayOf(t, store, "nil", (*emptypb.Empty)(nil)))
}

func TestDoReplaysMessagesInsideOtherValues(t *testing.T) {
	type result struct {
		Name   string
		Rates  []*wrapperspb.DoubleValue
		ByName map[string]*durationpb.Duration
		Direct durationpb.Duration
	}
	got := replayOf(t, open(t), "k", &result{
		Name: "n", Rates: []*wrapperspb.DoubleValue{nil, {Value: math.Inf(-1)}},
		ByName: map[string]*durationpb.Duration{"a": {Seconds: 2}}, Direct: durationpb.Duration{Nanos: 3},
	})
	assert.Equal(t, "n", got.Name)
	assert.Nil(t, got.Rates[0])
	assert.True(t, math.IsInf(got.Rates[1].GetValue(), -1))
	assert.EqualValues(t, 2, got.ByName["a"].GetSeconds())
	assert.EqualValues(t, 3, got.Direct.GetNanos())
}

func TestAnEmbeddedMessageIsRefusedBeforeTheWork(t *testing.T) {
	type result struct {
		*durationpb.Duration
		Name string
	}
	_, _, err := do(open(t), "k", result{}, nil)
	require.ErrorIs(t, err, onceward.ErrInvalid)
	assert.ErrorContains(t, err, "give the field a name")
}

func TestACyclicMessageReachesItsFirstCallerAndIsNotStored(t *testing.T) {
	store, cycle := open(t), &structpb.Struct{}
	cycle.Fields = map[string]*structpb.Value{
		"self": structpb.NewListValue(&structpb.ListValue{Values: []*structpb.Value{structpb.NewStructValue(cycle)}}),
	}
	got, _, err := do(store, "k", cycle, nil)
	require.NoError(t, err)
	assert.True(t, got == cycle)
	_, _, err = do(store, "k", cycle, nil)
	assert.ErrorIs(t, err, onceward.ErrResponseGone)
}

func TestAMessageNeverReplaysAsAnotherType(t *testing.T) {
	store := open(t)
	replayOf(t, store, "k", &durationpb.Duration{Seconds: 1})
	_, _, err := do(store, "k", &timestamppb.Timestamp{}, nil)
	require.ErrorIs(t, err, onceward.ErrResponseGone)
	assert.ErrorContains(t, err, "google.protobuf.Duration")
}

func resolve(store *onceward.Store, key, body string) error {
	verdict := onceward.Verdict{State: onceward.StateCompleted, Reason: "seen", Response: onceward.Response{Body: []byte(body)}}
	_, err := store.Resolve(context.Background(), onceward.Resolution{Scope: "acme", Key: key, Verdict: verdict})
	return err
}

func resolvesTo[T proto.Message](t *testing.T, store *onceward.Store, body string, want T) {
	_, _, err := do(store, body, want, errors.New("cut off"))
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	require.NoError(t, resolve(store, body, body))
	got, _, err := do(store, body, *new(T), nil)
	require.NoError(t, err)
	assert.True(t, proto.Equal(want, got), "%s came back as %v", body, got)
}

func TestAVerdictMayBeInTheJSONMapping(t *testing.T) {
	store := open(t)
	summary := &metrics.Summary{SampleCount: new(uint64(3))}
	resolvesTo(t, store, `{"sampleCount":"3"}`, summary)
	resolvesTo(t, store, `{"sample_count":3}`, summary)
	resolvesTo(t, store, `"1.5s"`, &durationpb.Duration{Seconds: 1, Nanos: 5e8})
	resolvesTo(t, store, `true`, structpb.NewBoolValue(true))
	// The stored form, which this also pins.
	resolvesTo(t, store, `{ "onceward:protobuf": {"type": "io.prometheus.client.Summary", "bytes": "CAM="} }`, summary)
}

func TestAVerdictWithAMistypedFieldIsRefused(t *testing.T) {
	store := open(t)
	_, _, err := do(store, "k", &metrics.Summary{}, errors.New("cut off"))
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	assert.ErrorContains(t, resolve(store, "k", `{"sampleCont":3}`), `no member "/sampleCont"`)
}

func TestAReconcilersValueIsWhatMarshalWrites(t *testing.T) {
	want := &durationpb.Duration{Seconds: 1}
	verdict, err := onceward.Completed(want)
	require.NoError(t, err)
	got, err := onceproto.UnmarshalNew(verdict.Response.Body)
	require.NoError(t, err)
	assert.True(t, proto.Equal(want, got))
}
