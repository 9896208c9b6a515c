// Package onceproto lets work return protobuf messages, and makes fingerprints of them.
//
// Importing it is enough for [onceward.Do], [onceward.DoTx] and steps to store a generated
// message, alone or inside a struct, slice or map:
//
//	import _ "github.com/onceward/onceward/onceproto"
//
// Without the import such a type is refused before its work runs.
//
// A message is stored in binary form, inside JSON, so its unknown fields survive and its
// fields can be renamed. Where a person supplies the value, as in a verdict, it may be in
// protobuf's JSON mapping instead.
package onceproto

import (
	"fmt"
	"strings"

	"github.com/go-json-experiment/json"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/onceward/onceward/internal/value"
)

func init() { value.Messages = codec{} }

// An envelope is a stored message. It is part of the file format.
type envelope struct {
	Message *binaryMessage `json:"onceward:protobuf"`
}

type binaryMessage struct {
	Type  protoreflect.FullName `json:"type"`
	Bytes []byte                `json:"bytes"`
}

// Marshal returns the body that [onceward.Do] stores for m.
func Marshal(m proto.Message) ([]byte, error) {
	wire, err := proto.MarshalOptions{AllowPartial: true}.Marshal(m)
	if err != nil {
		return nil, err
	}
	return json.Marshal(envelope{&binaryMessage{Type: proto.MessageName(m), Bytes: wire}})
}

// Unmarshal reads into m what [Marshal] wrote for its type, or its JSON mapping.
func Unmarshal(body []byte, m proto.Message) error {
	if stored := unwrap(body); stored != nil {
		return stored.unmarshal(m)
	}
	return protojson.Unmarshal(body, m)
}

// UnmarshalNew reads what [Marshal] wrote for any type that the program links.
func UnmarshalNew(body []byte) (proto.Message, error) {
	stored := unwrap(body)
	if stored == nil {
		return nil, fmt.Errorf("the body has no member %q to name its type", value.MessageMember)
	}
	messageType, err := protoregistry.GlobalTypes.FindMessageByName(stored.Type)
	if err != nil {
		return nil, fmt.Errorf("the stored message's type %q: %w", stored.Type, err)
	}
	m := messageType.New().Interface()
	return m, stored.unmarshal(m)
}

// unwrap returns nil for a body that is not an envelope.
func unwrap(body []byte) *binaryMessage {
	var e envelope
	if json.Unmarshal(body, &e, json.RejectUnknownMembers(true)) != nil {
		return nil
	}
	return e.Message
}

func (b *binaryMessage) unmarshal(m proto.Message) error {
	// The bytes of one type often parse as another, with other meanings.
	if want := proto.MessageName(m); b.Type != want {
		return fmt.Errorf("the stored message is a %q, not a %q", b.Type, want)
	}
	return proto.UnmarshalOptions{AllowPartial: true}.Unmarshal(b.Bytes, m)
}

type codec struct{}

func (codec) Marshal(m value.Message) ([]byte, error) {
	message := m.(proto.Message)
	// A cycle would overflow the stack of protobuf's encoder, which ends the process.
	if deeperThan(message.ProtoReflect(), value.MaxDepth) {
		return nil, fmt.Errorf("the message is cyclic, or nested more than %d deep", value.MaxDepth)
	}
	return Marshal(message)
}

func deeperThan(m protoreflect.Message, limit int) bool {
	if limit == 0 {
		return true
	}
	for field, v := range m.Range {
		for _, inner := range messagesIn(field, v) {
			if deeperThan(inner, limit-1) {
				return true
			}
		}
	}
	return false
}

func messagesIn(field protoreflect.FieldDescriptor, v protoreflect.Value) (messages []protoreflect.Message) {
	switch {
	case field.Message() == nil, field.IsMap() && field.MapValue().Message() == nil:
	case field.IsMap():
		for _, entry := range v.Map().Range {
			messages = append(messages, entry.Message())
		}
	case field.IsList():
		for i := range v.List().Len() {
			messages = append(messages, v.List().Get(i).Message())
		}
	default:
		messages = append(messages, v.Message())
	}
	return messages
}

func (codec) Unmarshal(body []byte, m value.Message) error { return Unmarshal(body, m.(proto.Message)) }

func (codec) Members(m value.Message) []string {
	descriptor := m.(proto.Message).ProtoReflect().Descriptor()
	// Well-known types have JSON forms of their own, and extensions have any name.
	if descriptor.FullName().Parent() == "google.protobuf" || descriptor.ExtensionRanges().Len() > 0 {
		return nil
	}
	var names []string
	for i := range descriptor.Fields().Len() {
		field := descriptor.Fields().Get(i)
		if strings.ContainsAny(field.JSONName(), ",'\"`\\") {
			return nil // a shape cannot spell it
		}
		names = append(names, field.JSONName(), field.TextName())
	}
	return names
}
