package onceproto_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
)

// schema has an order with every kind of field, and the same order as an older server knows it.
const schema = `
name: "test.proto"
message_type {
  name: "Order"
  field { number: 1 name: "account" type: TYPE_INT64 }
  field { number: 2 name: "items" type: TYPE_STRING label: LABEL_REPEATED }
  field { number: 3 name: "labels" type: TYPE_MESSAGE type_name: ".Order.LabelsEntry" label: LABEL_REPEATED }
  field { number: 4 name: "parent" type: TYPE_MESSAGE type_name: ".Order" }
  field { number: 5 name: "sizes" type: TYPE_SINT32 label: LABEL_REPEATED options { packed: true } }
  field { number: 6 name: "rate" type: TYPE_DOUBLE }
  field { number: 7 name: "ratio" type: TYPE_FLOAT }
  field { number: 8 name: "urgent" type: TYPE_BOOL }
  field { number: 9 name: "blob" type: TYPE_BYTES }
  field { number: 10 name: "a" type: TYPE_INT32 }
  field { number: 11 name: "b" type: TYPE_UINT64 }
  field { number: 12 name: "c" type: TYPE_FIXED32 }
  field { number: 13 name: "d" type: TYPE_SFIXED32 }
  field { number: 14 name: "e" type: TYPE_FIXED64 }
  field { number: 15 name: "f" type: TYPE_SFIXED64 }
  field { number: 16 name: "mode" type: TYPE_ENUM type_name: ".Order.Mode" }
  field { number: 17 name: "extra" type: TYPE_GROUP type_name: ".Order.Extra" }
  field { number: 18 name: "note" type: TYPE_STRING }
  nested_type {
    name: "LabelsEntry" options { map_entry: true }
    field { number: 1 name: "key" type: TYPE_STRING }
    field { number: 2 name: "value" type: TYPE_STRING }
  }
  nested_type { name: "Extra" field { number: 1 name: "n" type: TYPE_INT32 } }
  enum_type { name: "Mode" value { name: "SLOW" number: 0 } value { name: "FAST" number: 1 } }
}
message_type {
  name: "OldOrder"
  field { number: 1 name: "account" type: TYPE_INT64 }
  field { number: 18 name: "note" type: TYPE_STRING }
}`

func newMessage(t *testing.T, name protoreflect.Name) proto.Message {
	var source descriptorpb.FileDescriptorProto
	require.NoError(t, prototext.Unmarshal([]byte(schema), &source))
	file, err := protodesc.NewFile(&source, nil)
	require.NoError(t, err)
	return dynamicpb.NewMessage(file.Messages().ByName(name))
}

func order(t *testing.T, json string) proto.Message {
	m := newMessage(t, "Order")
	require.NoError(t, protojson.Unmarshal([]byte(json), m))
	return m
}

func wireOf(t *testing.T, messages ...proto.Message) (wire []byte) {
	for _, m := range messages {
		var err error
		wire, err = proto.MarshalOptions{}.MarshalAppend(wire, m)
		require.NoError(t, err)
	}
	return wire
}

// received returns what a server with the named schema makes of orders that are sent as one.
func received(t *testing.T, name protoreflect.Name, orders ...string) proto.Message {
	m := newMessage(t, name)
	for _, json := range orders {
		require.NoError(t, proto.UnmarshalOptions{Merge: true}.Unmarshal(wireOf(t, order(t, json)), m))
	}
	return m
}
