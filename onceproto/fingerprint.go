package onceproto

// A message's fingerprint is the digest of one particular encoding of it in protobuf's wire
// format. That encoding is part of the file format:
//
//   - Fields come in the order of their numbers, known and unknown together. A field
//     therefore counts the same before and after a server learns of it.
//   - A map's entries are sorted by their bytes.
//   - The message inside an Any is encoded by these rules, if its type is linked.
//   - Every NaN is the same NaN.

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/onceward/onceward"
)

// MaxDepth is how deeply the messages given to [Fingerprint] may nest.
const MaxDepth = 200

var errTooDeep = fmt.Errorf("the message is cyclic, or nested more than %d deep", MaxDepth)

// Fingerprint returns the fingerprint of what m says, however it was encoded. The order of
// fields and of map entries does not count. Unknown fields do, and so does a field that is
// explicitly set to its default, if it has presence.
//
// The fields in ignore do not count. They are paths as in a FieldMask, such as "meta.sent_at".
// The error matches [onceward.ErrInvalid].
func Fingerprint(m proto.Message, ignore ...string) (onceward.Fingerprint, error) {
	if m == nil {
		return onceward.Fingerprint{}, fmt.Errorf("%w: fingerprint: the message is nil", onceward.ErrInvalid)
	}
	wire, err := canonical(m.ProtoReflect(), ignore, 1)
	if err != nil {
		return onceward.Fingerprint{}, fmt.Errorf("%w: fingerprint: %w", onceward.ErrInvalid, err)
	}
	return onceward.FingerprintBytes(wire), nil
}

// An encodedField is all that a field puts on the wire, tags included.
type encodedField struct {
	number protowire.Number
	wire   []byte
}

func canonical(m protoreflect.Message, ignore []string, depth int) ([]byte, error) {
	if depth > MaxDepth {
		return nil, errTooDeep
	}
	fields, err := unknownFields(m.GetUnknown())
	if err != nil {
		return nil, err
	}
	for field, v := range m.Range {
		if slices.Contains(ignore, string(field.Name())) {
			continue
		}
		e := fieldEncoder{ignore: pathsUnder(field.Name(), ignore), depth: depth}
		var wire []byte
		if packed := unpackAny(m, field); packed != nil {
			wire, err = e.appendMessage(nil, field, packed)
		} else {
			wire, err = e.encode(field, v)
		}
		if err != nil {
			return nil, err
		}
		fields = append(fields, encodedField{field.Number(), wire})
	}
	slices.SortStableFunc(fields, func(a, b encodedField) int { return cmp.Compare(a.number, b.number) })
	var out []byte
	for _, f := range fields {
		out = append(out, f.wire...)
	}
	return out, nil
}

func pathsUnder(name protoreflect.Name, paths []string) (under []string) {
	for _, path := range paths {
		if first, rest, ok := strings.Cut(path, "."); ok && first == string(name) {
			under = append(under, rest)
		}
	}
	return under
}

// unpackAny returns the message that a field holds, if it is the value of an Any and can be read.
func unpackAny(m protoreflect.Message, field protoreflect.FieldDescriptor) protoreflect.Message {
	if field.FullName() != "google.protobuf.Any.value" {
		return nil
	}
	url := m.Get(m.Descriptor().Fields().ByName("type_url")).String()
	messageType, err := protoregistry.GlobalTypes.FindMessageByURL(url)
	if err != nil {
		return nil
	}
	packed := messageType.New()
	if (proto.UnmarshalOptions{AllowPartial: true}).Unmarshal(m.Get(field).Bytes(), packed.Interface()) != nil {
		return nil
	}
	return packed
}

// A fieldEncoder encodes one field of a message at some depth.
type fieldEncoder struct {
	ignore []string
	depth  int
}

func (e fieldEncoder) encode(field protoreflect.FieldDescriptor, v protoreflect.Value) (wire []byte, err error) {
	switch {
	case field.IsMap():
		return e.encodeMap(field, v.Map())
	case field.IsPacked():
		for i := range v.List().Len() {
			wire, _ = appendNumber(wire, field.Kind(), v.List().Get(i))
		}
		return appendDelimited(nil, field.Number(), wire), nil
	case field.IsList():
		for i := 0; i < v.List().Len() && err == nil; i++ {
			wire, err = e.appendValue(wire, field, v.List().Get(i))
		}
		return wire, err
	}
	wire, err = e.appendValue(nil, field, v)
	// A message that holds only ignored fields is as good as absent.
	if len(e.ignore) > 0 && field.ContainingOneof() == nil && bytes.Equal(wire, appendDelimited(nil, field.Number(), nil)) {
		return nil, err
	}
	return wire, err
}

func (e fieldEncoder) encodeMap(field protoreflect.FieldDescriptor, m protoreflect.Map) ([]byte, error) {
	entries := make([][]byte, 0, m.Len())
	for key, v := range m.Range {
		entry, _ := e.appendValue(nil, field.MapKey(), key.Value()) // only a message can fail
		entry, err := e.appendValue(entry, field.MapValue(), v)
		if err != nil {
			return nil, err
		}
		entries = append(entries, appendDelimited(nil, field.Number(), entry))
	}
	slices.SortFunc(entries, bytes.Compare)
	return bytes.Join(entries, nil), nil
}

func (e fieldEncoder) appendValue(dst []byte, field protoreflect.FieldDescriptor, v protoreflect.Value) ([]byte, error) {
	switch field.Kind() {
	case protoreflect.MessageKind, protoreflect.GroupKind:
		return e.appendMessage(dst, field, v.Message())
	case protoreflect.StringKind:
		return appendDelimited(dst, field.Number(), []byte(v.String())), nil
	case protoreflect.BytesKind:
		return appendDelimited(dst, field.Number(), v.Bytes()), nil
	}
	number, wireType := appendNumber(nil, field.Kind(), v)
	return append(protowire.AppendTag(dst, field.Number(), wireType), number...), nil
}

func (e fieldEncoder) appendMessage(dst []byte, field protoreflect.FieldDescriptor, m protoreflect.Message) ([]byte, error) {
	wire, err := canonical(m, e.ignore, e.depth+1)
	if field.Kind() == protoreflect.GroupKind {
		return protowire.AppendGroup(protowire.AppendTag(dst, field.Number(), protowire.StartGroupType), field.Number(), wire), err
	}
	return appendDelimited(dst, field.Number(), wire), err
}

func appendDelimited(dst []byte, number protowire.Number, content []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(dst, number, protowire.BytesType), content)
}

// The quiet NaNs that most languages write. Go's own has a further bit set.
const (
	nan32 = 0x7fc0_0000
	nan64 = 0x7ff8_0000_0000_0000
)

func appendNumber(dst []byte, kind protoreflect.Kind, v protoreflect.Value) ([]byte, protowire.Type) {
	var bits uint64
	switch kind {
	case protoreflect.BoolKind:
		bits = protowire.EncodeBool(v.Bool())
	case protoreflect.EnumKind:
		bits = uint64(v.Enum())
	case protoreflect.Sint32Kind, protoreflect.Sint64Kind:
		bits = protowire.EncodeZigZag(v.Int())
	case protoreflect.Int32Kind, protoreflect.Int64Kind, protoreflect.Sfixed32Kind, protoreflect.Sfixed64Kind:
		bits = uint64(v.Int())
	case protoreflect.FloatKind:
		bits = nan32
		if !math.IsNaN(v.Float()) {
			bits = uint64(math.Float32bits(float32(v.Float())))
		}
	case protoreflect.DoubleKind:
		bits = nan64
		if !math.IsNaN(v.Float()) {
			bits = math.Float64bits(v.Float())
		}
	default:
		bits = v.Uint()
	}
	switch kind {
	case protoreflect.FloatKind, protoreflect.Fixed32Kind, protoreflect.Sfixed32Kind:
		return protowire.AppendFixed32(dst, uint32(bits)), protowire.Fixed32Type
	case protoreflect.DoubleKind, protoreflect.Fixed64Kind, protoreflect.Sfixed64Kind:
		return protowire.AppendFixed64(dst, bits), protowire.Fixed64Type
	}
	return protowire.AppendVarint(dst, bits), protowire.VarintType
}

// unknownFields groups a message's unknown records by their numbers. Records of one number
// keep their order, as the items of a list must, unless they have the form of a map.
func unknownFields(raw []byte) ([]encodedField, error) {
	records := map[protowire.Number][][]byte{}
	for len(raw) > 0 {
		number, _, size := protowire.ConsumeField(raw)
		if size < 0 {
			return nil, fmt.Errorf("an unknown field is malformed: %w", protowire.ParseError(size))
		}
		records[number] = append(records[number], raw[:size])
		raw = raw[size:]
	}
	var fields []encodedField
	for number, list := range records {
		if looksLikeMap(list) {
			slices.SortFunc(list, bytes.Compare)
		}
		fields = append(fields, encodedField{number, bytes.Join(list, nil)})
	}
	return fields, nil
}

// looksLikeMap reports whether each record holds a field 1 that no other has, a field 2, and
// nothing else. Only the schema could tell such a list from a map, and a client that encodes
// its retry afresh sends a map in a new order.
func looksLikeMap(records [][]byte) bool {
	keys := map[string]bool{}
	for _, record := range records {
		_, wireType, tagSize := protowire.ConsumeTag(record)
		if wireType != protowire.BytesType {
			return false
		}
		entry, _ := protowire.ConsumeBytes(record[tagSize:])
		first, _, keySize := protowire.ConsumeField(entry)
		if first != 1 || keySize < 0 || keys[string(entry[:keySize])] {
			return false
		}
		keys[string(entry[:keySize])] = true
		second, _, valueSize := protowire.ConsumeField(entry[keySize:])
		if second != 2 || keySize+valueSize != len(entry) {
			return false
		}
	}
	return true
}
