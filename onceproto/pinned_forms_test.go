package onceproto_test

// These tests hold fingerprints and stored messages to literals that are in users' records.
// If one fails, mend the code, not the literal.

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/onceward/onceward"
)

// In these cases the fingerprint is not simply the digest of what protobuf's own encoder writes.
func TestPinnedFingerprints(t *testing.T) {
	const unevenMap = `{"labels":{"z":"2","long":"","a":"333"}}`
	nanosFirst := &anypb.Any{TypeUrl: "type.googleapis.com/google.protobuf.Duration", Value: []byte{2 << 3, 2, 1 << 3, 1}}
	for name, c := range map[string]struct {
		message proto.Message
		ignore  []string
		want    string
	}{
		"a map":               {order(t, unevenMap), nil, "cf29579740ac2583b113c5e558c61df96650cc0366ef9d9183bc18d3f9479078"},
		"an unknown map":      {received(t, "OldOrder", unevenMap), nil, "cf29579740ac2583b113c5e558c61df96650cc0366ef9d9183bc18d3f9479078"},
		"a NaN of 64 bits":    {wrapperspb.Double(math.NaN()), nil, "49b75b3686630129eaba92f5fa4516bc7ada3ba2b19715a8853acfbc1ac3be98"},
		"a NaN of 32 bits":    {wrapperspb.Float(float32(math.NaN())), nil, "d6bedfd8d94a6322d323b4851931803d0478497febe9f15dc3dcd791d94e6d42"},
		"an Any":              {nanosFirst, nil, "94b1c37eedf149b6d8830b224815606a3a3fc00bd805b9248793f03a250fd3c3"},
		"only ignored fields": {order(t, `{"b":1,"note":"x","parent":{"a":2}}`), []string{"note", "parent.a"}, "4ded76996431f43bf7385931c1039eaa7d39520ee8330e78fdd41a014d6b116f"},
	} {
		assert.Equal(t, c.want, fingerprint(t, c.message, c.ignore...), name)
	}
}

func TestPinnedFormOfAMessageInsideAValue(t *testing.T) {
	const stored = `{"Delay":{"onceward:protobuf":{"type":"google.protobuf.Duration","bytes":"CP//Aw=="}}}`
	type result struct{ Delay *durationpb.Duration }
	store, want := open(t), &durationpb.Duration{Seconds: 65535}

	_, _, err := do(store, "written", result{want}, nil)
	require.NoError(t, err)
	rec, err := store.Get(t.Context(), "acme", "written")
	require.NoError(t, err)
	assert.Equal(t, stored, string(rec.Response.Body))

	claim, _, err := store.Reserve(t.Context(), onceward.Request{Scope: "acme", Key: "read", Fingerprint: onceward.NoFingerprint})
	require.NoError(t, err)
	require.NoError(t, claim.Complete(t.Context(), onceward.Response{Body: []byte(stored)}))
	got, _, err := do(store, "read", result{}, nil)
	require.NoError(t, err)
	assert.True(t, proto.Equal(want, got.Delay), "%v", got.Delay)
}
