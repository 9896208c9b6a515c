package value

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// A Message is a pointer to a struct that the protobuf compiler generated.
type Message interface{ ProtoMessage() }

// A MessageCodec turns messages into JSON and back.
type MessageCodec interface {
	// Marshal returns an object whose only member is [MessageMember].
	Marshal(Message) ([]byte, error)
	// Unmarshal reads that object, or the message in protobuf's JSON mapping.
	Unmarshal([]byte, Message) error
	// Members returns the names that the JSON mapping accepts, or nil if they cannot be listed.
	Members(Message) []string
}

// Messages is set when package onceproto is initialized, and is nil in a program that does
// not import it. That keeps protobuf out of the programs that have no messages.
var Messages MessageCodec

// MessageMember is the member of a JSON object that holds a message in binary form.
const MessageMember = "onceward:protobuf"

const messagePackage = `"github.com/onceward/onceward/onceproto"`

var (
	errNoMessageCodec = errors.New("a protobuf message needs one more import: _ " + messagePackage)
	errMessageOneWay  = errors.New("a protobuf message has no canonical JSON; use Fingerprint from " + messagePackage)
)

// isMessage is false for a struct that only embeds a message, and for the plain structs
// that generators wrote before 2020.
func isMessage(t reflect.Type) bool {
	if t.Kind() != reflect.Struct || t.NumField() == 0 {
		return false
	}
	state := t.Field(0).Type
	return state.Name() == "MessageState" && state.PkgPath() == "google.golang.org/protobuf/internal/impl" &&
		reflect.PointerTo(t).Implements(reflect.TypeFor[Message]())
}

// planMessage lists a message's members, for its shape alone.
func planMessage(p *plan) {
	p.form = asMessage
	names := Messages.Members(reflect.New(p.typ).Interface().(Message))
	if names == nil || unmarshals(p.typ) {
		return
	}
	anything := &plan{typ: reflect.TypeFor[jsontext.Value](), form: asRaw}
	for _, name := range append(names, MessageMember) {
		if !slices.ContainsFunc(p.fields, func(f field) bool { return foldName(f.name) == foldName(name) }) {
			p.fields = append(p.fields, field{name: name, plan: anything})
		}
	}
}

func (e *encoder) message(v reflect.Value) error {
	text, err := Messages.Marshal(addressable(v).Addr().Interface().(Message))
	e.out = append(e.out, text...)
	return err
}

// decodeMessage leaves to a message that has its own unmarshaler, as structpb.Struct does,
// whatever is not in binary form. A program without the codec stores such a message that way.
func decodeMessage(dec *jsontext.Decoder, m Message) error {
	t := reflect.TypeOf(m).Elem()
	if !isMessage(t) {
		return errors.ErrUnsupported // the decoder goes on by its own rules
	}
	text, err := dec.ReadValue()
	switch {
	case err != nil:
		return err
	case unmarshals(t) && !bytes.HasPrefix(text, []byte(`{"`+MessageMember+`":`)):
		return json.Unmarshal(text, m)
	case Messages == nil:
		return fmt.Errorf("%v: %w", t, errNoMessageCodec)
	}
	return Messages.Unmarshal(text, m)
}
