package value

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// MaxDepth is how deeply a value may nest. It is also what stops a cycle.
const MaxDepth = 1000

var errTooDeep = fmt.Errorf("the value is cyclic, or nested more than %d deep", MaxDepth)

type encoder struct {
	out []byte
	use purpose

	skipHidden  bool     // ignore hidden fields, as file format 1 did
	hidden      []string // the Go names of the hidden fields that were set
	hiddenDepth int      // how many hidden fields enclose the current value
}

// encode leaves the JSON of v in e.out.
func (e *encoder) encode(v reflect.Value) (err error) {
	p, err := planFor(v.Type(), e.use)
	if err != nil {
		return err
	}
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("%v: a marshaler panicked: %v", v.Type(), r)
		}
	}()
	e.out = make([]byte, 0, 128)
	if err := e.value(p, v, 0); err != nil {
		return at(v.Type().String(), err)
	}
	return nil
}

func (e *encoder) value(p *plan, v reflect.Value, depth int) error {
	if depth > MaxDepth {
		return errTooDeep
	}
	if p.form == byMarshaler {
		return e.marshalerAndHidden(p, v, depth)
	}
	kind := v.Kind()
	if (kind == reflect.Interface || p.nullable()) && v.IsNil() {
		e.out = append(e.out, "null"...)
		return nil
	}
	switch {
	case p.form == asRaw:
		return e.raw(v.Bytes())
	case p.form == asMessage:
		return e.message(v)
	case p.form == asNumber:
		return e.number(v.String())
	case p.form == asBase64:
		e.out = append(base64.StdEncoding.AppendEncode(append(e.out, '"'), addressable(v).Bytes()), '"')
		return nil
	case kind == reflect.Pointer:
		return e.pointer(p, v, depth)
	case kind == reflect.Interface:
		return e.dynamic(v.Elem(), depth)
	case kind == reflect.Struct:
		return e.object(p, v, depth+1)
	case kind == reflect.Map:
		return e.entries(p, v, depth+1)
	case kind == reflect.Slice, kind == reflect.Array:
		return e.array(p, v, depth+1)
	}
	return e.scalar(v)
}

func (e *encoder) scalar(v reflect.Value) error {
	switch {
	case v.Kind() == reflect.String:
		return e.text(v.String())
	case v.Kind() == reflect.Bool:
		e.out = strconv.AppendBool(e.out, v.Bool())
	case v.CanInt():
		e.out = strconv.AppendInt(e.out, v.Int(), 10)
	case v.CanUint():
		e.out = strconv.AppendUint(e.out, v.Uint(), 10)
	default:
		f, format := v.Float(), byte('f')
		if math.IsNaN(f) || math.IsInf(f, 0) {
			return fmt.Errorf("JSON has no %v; use a string or a nil pointer for it", f)
		}
		if abs := math.Abs(f); abs >= 1e21 || abs != 0 && abs < 1e-6 {
			format = 'e'
		}
		e.out = strconv.AppendFloat(e.out, f, format, -1, v.Type().Bits())
	}
	return nil
}

func (e *encoder) text(s string) (err error) {
	if e.out, err = jsontext.AppendQuote(e.out, s); err != nil {
		return errors.New("the string is not valid UTF-8; use []byte for binary data")
	}
	return nil
}

func (e *encoder) raw(text jsontext.Value) error {
	if !text.IsValid() {
		return errors.New("it is not valid JSON, or has duplicate members; use []byte for arbitrary data")
	}
	e.out = append(e.out, bytes.TrimSpace(text)...)
	return nil
}

// marshalerAndHidden writes what v's marshaler does. If a description has hidden
// fields to add, they follow it in an object of their own, and an array holds both.
func (e *encoder) marshalerAndHidden(p *plan, v reflect.Value, depth int) error {
	start := len(e.out)
	if err := e.marshaler(v); err != nil {
		return err
	}
	end := len(e.out)
	if err := e.hiddenMembers(p, v, end, depth+1); err != nil {
		return err
	}
	if len(e.out) > end {
		e.out = slices.Concat(e.out[:start], []byte("["), e.out[start:end], []byte(",{"), e.out[end:], []byte("}]"))
	}
	return nil
}

func (e *encoder) marshaler(v reflect.Value) error {
	m := addressable(v).Addr().Interface()
	// RFC 3339 drops the seconds of an offset, which moves the instant.
	if t, ok := m.(interface{ Zone() (string, int) }); ok {
		if _, offset := t.Zone(); offset%60 != 0 {
			return errors.New("the time's offset is not a whole number of minutes; convert it to UTC")
		}
	}
	text, err := json.Marshal(m)
	e.out = append(e.out, text...)
	return err
}

func (e *encoder) pointer(p *plan, v reflect.Value, depth int) error {
	if kind := p.elem.typ.Kind(); kind == reflect.Pointer || kind == reflect.Interface {
		depth++ // a cycle need not pass through an array or object
	}
	start := len(e.out)
	if err := e.value(p.elem, v.Elem(), depth); err != nil {
		return err
	}
	if string(e.out[start:]) == "null" {
		return errors.New("a pointer to a null value cannot be told from a nil pointer; make the pointer nil, or do without it")
	}
	return nil
}

// dynamic writes what an interface holds. Its type is not written, so only types
// that mean no more than their JSON does are taken: Charge{5} and Refund{5} would
// look the same.
func (e *encoder) dynamic(v reflect.Value, depth int) error {
	p, err := planFor(v.Type(), oneWay)
	if err != nil {
		return at(" holding ", err)
	}
	if !p.plain() {
		return fmt.Errorf("an interface loses the type of the %v that it holds; use a field of that type, or convert it to plain strings, numbers, slices and maps", v.Type())
	}
	return e.value(p, v, depth)
}

func (p *plan) plain() bool {
	switch {
	case p.form == asRaw, p.form == asNumber:
		return true
	case p.form != byKind, p.typ.PkgPath() != "", p.typ.Kind() == reflect.Struct:
		return false
	case p.key != nil && p.key.typ != reflect.TypeFor[string]():
		return false
	}
	return p.elem == nil || p.elem.plain()
}

func (e *encoder) array(p *plan, v reflect.Value, depth int) error {
	e.out = append(e.out, '[')
	for i := range v.Len() {
		e.separate(i > 0)
		if err := e.value(p.elem, v.Index(i), depth); err != nil {
			return at("["+strconv.Itoa(i)+"]", err)
		}
	}
	e.out = append(e.out, ']')
	return nil
}

func (e *encoder) object(p *plan, v reflect.Value, depth int) error {
	e.out = append(e.out, '{')
	start := len(e.out)
	for _, f := range p.fields {
		fv, nilEmbedded := v.FieldByIndexErr(f.index)
		if nilEmbedded != nil || f.omitZero && fv.IsZero() {
			continue
		}
		e.separate(len(e.out) > start)
		if err := e.text(f.name); err != nil {
			return at(f.goName, err)
		}
		e.out = append(e.out, ':')
		valueStart := len(e.out)
		if err := e.value(f.plan, fv, depth); err != nil {
			return at(f.goName, err)
		}
		if f.quoted && string(e.out[valueStart:]) != "null" {
			e.quoteFrom(valueStart)
		}
	}
	if err := e.hiddenMembers(p, v, start, depth); err != nil {
		return err
	}
	e.out = append(e.out, '}')
	return nil
}

func (e *encoder) entries(p *plan, v reflect.Value, depth int) error {
	type entry struct {
		name  []byte
		value reflect.Value
	}
	entries := make([]entry, 0, v.Len())
	names := encoder{use: e.use, skipHidden: true}
	for it := v.MapRange(); it.Next(); {
		start := len(names.out)
		if err := names.value(p.key, it.Key(), depth); err != nil {
			return at("[key]", err)
		}
		if names.out[start] != '"' {
			if p.key.form == byMarshaler {
				return at("[key]", errors.New("its marshaler does not write a string; use another type of key"))
			}
			names.quoteFrom(start)
		}
		entries = append(entries, entry{names.out[start:], it.Value()})
	}
	slices.SortFunc(entries, func(a, b entry) int { return bytes.Compare(a.name, b.name) })

	e.out = append(e.out, '{')
	for i, en := range entries {
		if i > 0 && bytes.Equal(en.name, entries[i-1].name) {
			return errors.New("two keys of the map are written alike; use another type of key")
		}
		e.separate(i > 0)
		e.out = append(append(e.out, en.name...), ':')
		if err := e.value(p.elem, en.value, depth); err != nil {
			return at("["+string(en.name)+"]", err)
		}
	}
	e.out = append(e.out, '}')
	return nil
}

func (e *encoder) separate(needed bool) {
	if needed {
		e.out = append(e.out, ',')
	}
}

// quoteFrom makes a string of the number that begins at start.
func (e *encoder) quoteFrom(start int) {
	e.out = append(slices.Insert(e.out, start, '"'), '"')
}

func addressable(v reflect.Value) reflect.Value {
	if v.CanAddr() {
		return v
	}
	c := reflect.New(v.Type()).Elem()
	c.Set(v)
	return c
}
