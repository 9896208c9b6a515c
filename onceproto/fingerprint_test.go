package onceproto_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/onceproto"
)

const everyKind = `{"account":"9007199254740993","items":["x","y"],"labels":{"a":"1","b":"2","c":"3"},"parent":{"a":1},
	"sizes":[-1,2],"rate":0.5,"ratio":-2,"urgent":true,"blob":"AP8=","a":-1,"b":"18446744073709551615","c":1,"d":-1,"e":"1",
	"f":"-1","mode":"FAST","extra":{"n":1},"note":"n"}`

func fingerprint(t *testing.T, m proto.Message, ignore ...string) string {
	f, err := onceproto.Fingerprint(m, ignore...)
	require.NoError(t, err)
	return f.String()
}

// This pins the format as well: the library's output for such a message is fixed by protobuf's specification.
func TestAFingerprintIsTheDigestOfTheFieldsInOrder(t *testing.T) {
	m := order(t, everyKind)
	wire, err := proto.MarshalOptions{Deterministic: true}.Marshal(m)
	require.NoError(t, err)
	assert.Equal(t, onceward.FingerprintBytes(wire).String(), fingerprint(t, m))
}

func TestTheOrderOfFieldsAndMapEntriesDoesNotCount(t *testing.T) {
	parts := []string{`{"account":1}`, `{"labels":{"a":"1"}}`, `{"urgent":true}`, `{"labels":{"long":""}}`, `{"labels":{"z":"2"}}`}
	want := fingerprint(t, order(t, `{"urgent":true,"labels":{"z":"2","a":"1","long":""},"account":"1"}`))
	for _, server := range []protoreflect.Name{"Order", "OldOrder"} {
		assert.Equal(t, want, fingerprint(t, received(t, server, parts...)), server)
		assert.Equal(t, want, fingerprint(t, received(t, server, parts[4], parts[3], parts[2], parts[1], parts[0])), server)
	}
}

func TestAFieldCountsTheSameBeforeAndAfterTheServerLearnsOfIt(t *testing.T) {
	assert.Equal(t, fingerprint(t, order(t, everyKind)), fingerprint(t, received(t, "OldOrder", everyKind)))
}

func TestDifferentRequestsDifferWhetherOrNotTheirFieldsAreKnown(t *testing.T) {
	for _, server := range []protoreflect.Name{"Order", "OldOrder"} {
		seen := map[string]string{}
		for _, json := range []string{
			`{}`, `{"account":0}`, `{"account":"9007199254740992"}`, `{"account":"9007199254740993"}`,
			`{"items":["x","y"]}`, `{"items":["y","x"]}`, `{"items":["xy"]}`, `{"items":["x","y",""]}`,
			`{"labels":{"a":"b"}}`, `{"labels":{"b":"a"}}`, `{"labels":{"ab":""}}`, `{"sizes":[1,2]}`, `{"sizes":[2,1]}`,
			`{"parent":{}}`, `{"parent":{"a":1}}`, `{"parent":{},"a":1}`, `{"a":1}`, `{"b":1}`, `{"rate":"NaN"}`, `{"rate":"Infinity"}`,
		} {
			f := fingerprint(t, received(t, server, json))
			assert.Empty(t, seen[f], "%s looks like %s", json, seen[f])
			seen[f] = json
		}
	}
}

func TestUnknownRecordsThatCannotBeAMapKeepTheirOrder(t *testing.T) {
	unknown := func(records ...string) string {
		m := &durationpb.Duration{}
		for _, content := range records {
			m.ProtoReflect().SetUnknown(append(append(m.ProtoReflect().GetUnknown(), 3<<3|2, byte(len(content))), content...))
		}
		return fingerprint(t, m)
	}
	for name, other := range map[string]string{"the same key": "\x08\x01\x10\x02", "a third field": "\x08\x02\x10\x01\x18\x01", "no value": "\x08\x02"} {
		assert.NotEqual(t, unknown("\x08\x01\x10\x01", other), unknown(other, "\x08\x01\x10\x01"), name)
	}
}

func TestAnAnyCountsByWhatItHolds(t *testing.T) {
	seconds, nanos := &durationpb.Duration{Seconds: 1}, &durationpb.Duration{Nanos: 2}
	packed := func(typeName string, parts ...proto.Message) string {
		return fingerprint(t, &anypb.Any{TypeUrl: "type.googleapis.com/" + typeName, Value: wireOf(t, parts...)})
	}
	const linked = "google.protobuf.Duration"
	assert.Equal(t, packed(linked, seconds, nanos), packed(linked, nanos, seconds))
	assert.NotEqual(t, packed(linked, seconds), packed(linked, nanos))
	assert.NotEqual(t, packed(linked, seconds), packed("not.Linked", seconds))
	assert.NotEqual(t, packed("not.Linked", seconds), packed("not.Linked", nanos))
}

func TestEveryNaNIsTheSame(t *testing.T) {
	assert.Equal(t, fingerprint(t, wrapperspb.Double(math.NaN())), fingerprint(t, wrapperspb.Double(math.Float64frombits(0xfff8<<48))))
}

func TestIgnoredFieldsDoNotCountAtTheirPathAlone(t *testing.T) {
	of := func(json string) string { return fingerprint(t, order(t, json), "note", "parent.a") }
	assert.Equal(t, of(`{"b":1}`), of(`{"b":1,"note":"x","parent":{"a":2}}`))
	assert.NotEqual(t, of(`{}`), of(`{"a":1}`))
	assert.NotEqual(t, of(`{}`), of(`{"parent":{"note":"x"}}`))
}

func TestAMessageThatCannotBeWalkedIsRefused(t *testing.T) {
	cycle := &structpb.ListValue{}
	cycle.Values = []*structpb.Value{structpb.NewListValue(cycle)}
	malformed := &durationpb.Duration{}
	malformed.ProtoReflect().SetUnknown([]byte{0xff})
	for reason, m := range map[string]proto.Message{"nested more than 200 deep": cycle, "malformed": malformed, "nil": nil} {
		_, err := onceproto.Fingerprint(m)
		require.ErrorIs(t, err, onceward.ErrInvalid)
		assert.ErrorContains(t, err, reason)
	}
}
