package value

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/structpb"
)

// These tests are of a program that does not import onceproto.

func TestAMessageIsRefusedWithTheImportThatItNeeds(t *testing.T) {
	const advice = `import: _ "github.com/onceward/onceward/onceproto"`
	require.ErrorContains(t, Check[*durationpb.Duration](), advice)
	require.ErrorContains(t, Check[struct{ All []*durationpb.Duration }](), advice)
	_, _, err := Describe(&durationpb.Duration{})
	assert.ErrorContains(t, err, "use Fingerprint from")
}

func TestAMessageWithJSONMethodsNeedsNoImportUnlessItWasStoredInBinary(t *testing.T) {
	text, err := Encode(structpb.NewStringValue("a"))
	require.NoError(t, err)
	got, err := Decode[*structpb.Value](text)
	require.NoError(t, err)
	assert.Equal(t, "a", got.GetStringValue())

	_, err = Decode[*structpb.Value]([]byte(`{"onceward:protobuf":{"type":"google.protobuf.Value","bytes":""}}`))
	assert.ErrorContains(t, err, "onceproto")
}

type earlyMessage struct{ Name string }

func (*earlyMessage) ProtoMessage() {}

func TestAMessageFromAnEarlyGeneratorIsAPlainStruct(t *testing.T) {
	got, err := Decode[*earlyMessage]([]byte(`{"Name":"a"}`))
	require.NoError(t, err)
	assert.Equal(t, "a", got.Name)
}
