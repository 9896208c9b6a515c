package value

import (
	"encoding/base64"
	stdjson "encoding/json"
	"hash/crc32"
	"reflect"
	"strings"
	"sync"
	"time"

	"github.com/go-json-experiment/json/jsontext"
)

// A shape describes the JSON that decodes into a type. Records store it, so this
// grammar is part of the file format:
//
//	shape   ['?'] (node | '#' hash...)   '?' if the whole value may be null
//	node    '"' code '"'                 see leafTypes
//	        '[' node ']'                 an array
//	        '[' node ',' node ']'        a map, with its key and its element
//	        '{' (tag ':' node)... '}'    a struct, as a JSON object by its fields' json tags
//	hash    see nameHash                 one for each field of a struct that is too wide for a node

// MaxShapeBytes is the length of the longest shape.
const MaxShapeBytes = 256

// maxShapeDepth is how many levels of a type a shape describes, if they fit.
const maxShapeDepth = 6

// leafTypes gives, for each code, a type that decodes whatever the described one does.
var leafTypes = map[string]reflect.Type{
	"*": reflect.TypeFor[jsontext.Value](),
	"o": reflect.TypeFor[map[string]jsontext.Value](),
	"a": reflect.TypeFor[[]jsontext.Value](),
	"s": reflect.TypeFor[string](),
	"b": reflect.TypeFor[bool](),
	"y": reflect.TypeFor[[]byte](),
	"t": reflect.TypeFor[time.Time](),
	"n": reflect.TypeFor[stdjson.Number](),
	"f": reflect.TypeFor[float64](), "f32": reflect.TypeFor[float32](),
	"i": reflect.TypeFor[int64](), "i32": reflect.TypeFor[int32](), "i16": reflect.TypeFor[int16](), "i8": reflect.TypeFor[int8](),
	"u": reflect.TypeFor[uint64](), "u32": reflect.TypeFor[uint32](), "u16": reflect.TypeFor[uint16](), "u8": reflect.TypeFor[uint8](),
}

var kindCodes = map[reflect.Kind]string{
	reflect.Struct: "o", reflect.Map: "o", reflect.Slice: "a", reflect.Array: "a",
	reflect.String: "s", reflect.Bool: "b", reflect.Float64: "f", reflect.Float32: "f32",
	reflect.Int: "i", reflect.Int64: "i", reflect.Int32: "i32", reflect.Int16: "i16", reflect.Int8: "i8",
	reflect.Uint: "u", reflect.Uintptr: "u", reflect.Uint64: "u", reflect.Uint32: "u32", reflect.Uint16: "u16", reflect.Uint8: "u8",
}

var shapes sync.Map // reflect.Type to string

// Shape describes the JSON that decodes into T, for [Conforms] to use where T is not
// known. The deeper levels of a large or recursive type are left out. It is empty for
// struct{}, whose body is never read, and for a type that [Check] refuses.
func Shape[T any]() string {
	t := reflect.TypeFor[T]()
	if cached, ok := shapes.Load(t); ok {
		return cached.(string)
	}
	var shape string
	if p, err := planFor(t, roundTrip); err == nil && t != reflect.TypeFor[struct{}]() {
		shape = p.shape()
	}
	shapes.Store(t, shape)
	return shape
}

func (p *plan) shape() string {
	var prefix []byte
	if p.nullable() || p.typ.Size() == 0 {
		prefix = []byte("?")
	}
	for depth := maxShapeDepth; depth > 0; depth-- {
		if shape := p.appendNode(prefix, depth); len(shape) <= MaxShapeBytes {
			return string(shape)
		}
	}
	if fields := p.pointee().fields; len(fields) > 0 {
		shape := string(prefix) + "#"
		for _, f := range fields {
			shape += nameHash(f.name)
		}
		if len(shape) <= MaxShapeBytes {
			return shape
		}
	}
	return string(p.appendNode(prefix, 0))
}

// pointee follows pointers. It gives up on a type that points to itself.
func (p *plan) pointee() *plan {
	for i := 0; i < maxShapeDepth && p.typ.Kind() == reflect.Pointer; i++ {
		p = p.elem
	}
	return p
}

// appendNode describes depth levels of p. It may stop early once dst is too long.
func (p *plan) appendNode(dst []byte, depth int) []byte {
	p = p.pointee()
	if len(dst) > MaxShapeBytes {
		return dst
	}
	if p.form == asMessage && len(p.fields) > 0 && depth > 0 {
		return p.appendStruct(dst, depth)
	}
	if p.form == byKind && depth > 0 {
		switch p.typ.Kind() {
		case reflect.Slice, reflect.Array:
			return append(p.elem.appendNode(append(dst, '['), depth-1), ']')
		case reflect.Map:
			key := p.key.code()
			if p.key.form != byKind {
				key = "s"
			}
			dst = append(dst, `["`+key+`",`...)
			return append(p.elem.appendNode(dst, depth-1), ']')
		case reflect.Struct:
			return p.appendStruct(dst, depth)
		}
	}
	return append(dst, `"`+p.code()+`"`...)
}

func (p *plan) appendStruct(dst []byte, depth int) []byte {
	dst = append(dst, '{')
	for i, f := range p.fields {
		if i > 0 {
			dst = append(dst, ',')
		}
		tag := f.name
		if f.quoted {
			tag += ",string"
		}
		dst, _ = jsontext.AppendQuote(dst, tag) // the decoder has accepted the name
		dst = f.plan.appendNode(append(dst, ':'), depth-1)
	}
	return append(dst, '}')
}

// code returns the key in leafTypes for p.
func (p *plan) code() string {
	switch {
	case p.typ == reflect.TypeFor[time.Time]():
		return "t"
	case p.form == asNumber:
		return "n"
	case p.form == asBase64:
		return "y"
	case p.form == byMarshaler && !has(p.typ, jsonUnmarshalers):
		return "s"
	case p.form != byKind, p.typ.Kind() == reflect.Pointer:
		return "*"
	}
	return kindCodes[p.typ.Kind()]
}

const nameHashSize = 2

var nameDelimiters = strings.NewReplacer("_", "", "-", "")

// foldName is the same for names that the decoder takes for the same.
func foldName(name string) string {
	return strings.ToLower(strings.ToUpper(nameDelimiters.Replace(name)))
}

// nameHash returns 12 bits of a folded name's CRC-32, in base64.
func nameHash(name string) string {
	sum := crc32.ChecksumIEEE([]byte(foldName(name)))
	return base64.RawStdEncoding.EncodeToString([]byte{byte(sum), byte(sum >> 8)})[:nameHashSize]
}
