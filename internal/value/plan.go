package value

import (
	"encoding"
	stdjson "encoding/json"
	"errors"
	"fmt"
	"math/big"
	"reflect"
	"slices"
	"sync"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// A purpose says whether the JSON has to be decoded again.
type purpose uint8

const (
	roundTrip purpose = iota
	oneWay
)

// A form is how a type is written.
type form uint8

const (
	byKind      form = iota
	byMarshaler      // by its own methods
	asRaw            // it is JSON already
	asNumber         // json.Number
	asBase64
	asMessage // by the MessageCodec
)

// A plan says how to encode a type that has been found to lose nothing.
type plan struct {
	typ       reflect.Type
	form      form
	key, elem *plan
	fields    []field
	hidden    []hiddenField
	// leftOut has the Go names of the fields tagged `onceward:"-"`, at any depth.
	leftOut map[string]bool
}

func (p *plan) nullable() bool {
	kind := p.typ.Kind()
	return p.form == byMarshaler || kind == reflect.Pointer || kind == reflect.Slice || kind == reflect.Map
}

var plans [oneWay + 1]sync.Map // reflect.Type to *plan or error

func planFor(t reflect.Type, use purpose) (*plan, error) {
	cached, ok := plans[use].Load(t)
	if !ok {
		p, err := planner{use, map[reflect.Type]*plan{}, map[string]bool{}}.plan(t)
		cached = p
		if err != nil {
			cached = at(t.String(), err)
		}
		plans[use].Store(t, cached)
	}
	if err, ok := cached.(error); ok {
		return nil, err
	}
	return cached.(*plan), nil
}

type planner struct {
	use     purpose
	seen    map[reflect.Type]*plan // also those still being made, for recursive types
	leftOut map[string]bool
}

func (pl planner) plan(t reflect.Type) (p *plan, err error) {
	if p := pl.seen[t]; p != nil {
		return p, nil
	}
	p = &plan{typ: t, leftOut: pl.leftOut}
	pl.seen[t] = p

	switch {
	case t == reflect.TypeFor[stdjson.RawMessage](), t == reflect.TypeFor[jsontext.Value]():
		p.form = asRaw
		return p, nil
	case t == reflect.TypeFor[stdjson.Number]():
		p.form = asNumber
		return p, nil
	case isMessage(t) && pl.use == roundTrip && Messages != nil:
		planMessage(p)
		return p, nil
	case isMessage(t) && !marshals(t):
		if pl.use == oneWay {
			return nil, errMessageOneWay
		}
		return nil, errNoMessageCodec
	case marshals(t), unmarshals(t) && pl.use == roundTrip:
		p.form = byMarshaler
		// A struct's own marshaler is trusted with its hidden fields. An embedded one cannot see them.
		if t.Kind() == reflect.Struct && slices.ContainsFunc(slices.Collect(t.Fields()), embedsMarshaler) {
			p.hidden = pl.hiddenFields(t, nil)
		}
		return p, pl.checkMarshaler(t)
	}

	switch kind := t.Kind(); kind {
	case reflect.Struct:
		p.fields, err = pl.structFields(t)
		p.hidden = pl.hiddenFields(t, nil)
	case reflect.Pointer:
		p.elem, err = pl.plan(t.Elem())
	case reflect.Slice, reflect.Array:
		if t.Elem() == reflect.TypeFor[byte]() {
			p.form = asBase64
		} else if p.elem, err = pl.plan(t.Elem()); err != nil {
			err = at("[]", err)
		}
	case reflect.Map:
		if p.key, err = pl.mapKey(t.Key()); err != nil {
			return nil, err
		}
		if p.elem, err = pl.plan(t.Elem()); err != nil {
			err = at("[]", err)
		}
	case reflect.Interface:
		if pl.use == roundTrip {
			err = errors.New("an interface loses the type of what it holds; use a concrete type or json.RawMessage")
		}
	default:
		if !isScalar(kind) {
			err = fmt.Errorf("a %v has no JSON form; use another type, or %s", kind, leaveOutAdvice)
		}
	}
	return p, err
}

func (pl planner) mapKey(t reflect.Type) (*plan, error) {
	plain := (t.Kind() == reflect.String || isInteger(t.Kind())) && !has(t, jsonMarshalers)
	if !plain && !has(t, textMarshalers) && t != reflect.TypeFor[stdjson.Number]() {
		return nil, fmt.Errorf("a map key of type %v has no JSON form; use a string, an integer or a type with MarshalText", t)
	}
	return pl.plan(t)
}

func (pl planner) checkMarshaler(t reflect.Type) error {
	if pl.use == roundTrip {
		switch {
		case t == reflect.TypeFor[big.Float]():
			return errors.New("a big.Float loses its precision as text; use big.Rat or a string")
		case !marshals(t):
			return fmt.Errorf("%v has an unmarshaler but no marshaler; add MarshalJSON or MarshalText to match it", t)
		case has(t, jsonMarshalers) && !has(t, jsonUnmarshalers):
			return fmt.Errorf("%v has a JSON marshaler but no unmarshaler; add UnmarshalJSON", t)
		case !unmarshals(t):
			return fmt.Errorf("%v has a text marshaler but no unmarshaler; add UnmarshalText", t)
		}
	}
	if t.Kind() != reflect.Struct {
		return nil
	}
	// Reflection cannot tell a promoted method from a declared one, so a struct
	// that embeds a marshaler is taken to be written by it alone.
	fields := slices.DeleteFunc(slices.Collect(t.Fields()), func(f reflect.StructField) bool {
		return !f.Anonymous && hasNoMember(f)
	})
	for _, f := range fields {
		inner := indirect(f.Type)
		if !f.Anonymous || !marshals(inner) && !unmarshals(inner) && inner.Kind() != reflect.Interface {
			continue
		}
		if len(fields) > 1 || f.Type.Kind() == reflect.Pointer || inner.Kind() == reflect.Interface {
			return at("."+f.Name, fmt.Errorf("the embedded %v lends its JSON methods to the whole struct, so the rest is lost; give the field a name", f.Type))
		}
		if err := pl.checkMarshaler(inner); err != nil {
			return at("."+f.Name, err)
		}
	}
	return nil
}

var (
	jsonMarshalers   = []reflect.Type{reflect.TypeFor[json.Marshaler](), reflect.TypeFor[json.MarshalerTo]()}
	jsonUnmarshalers = []reflect.Type{reflect.TypeFor[json.Unmarshaler](), reflect.TypeFor[json.UnmarshalerFrom]()}
	textMarshalers   = []reflect.Type{reflect.TypeFor[encoding.TextMarshaler](), reflect.TypeFor[encoding.TextAppender]()}
	textUnmarshalers = []reflect.Type{reflect.TypeFor[encoding.TextUnmarshaler]()}
)

// has reports whether *t implements one of the interfaces. It is false if t is
// itself a pointer or an interface.
func has(t reflect.Type, interfaces []reflect.Type) bool {
	return slices.ContainsFunc(interfaces, reflect.PointerTo(t).Implements)
}

func embedsMarshaler(f reflect.StructField) bool { return f.Anonymous && marshals(f.Type) }

func marshals(t reflect.Type) bool   { return has(t, jsonMarshalers) || has(t, textMarshalers) }
func unmarshals(t reflect.Type) bool { return has(t, jsonUnmarshalers) || has(t, textUnmarshalers) }

func isInteger(k reflect.Kind) bool { return reflect.Int <= k && k <= reflect.Uintptr }
func isNumber(k reflect.Kind) bool {
	return isInteger(k) || k == reflect.Float32 || k == reflect.Float64
}
func isScalar(k reflect.Kind) bool { return isNumber(k) || k == reflect.Bool || k == reflect.String }

func indirect(t reflect.Type) reflect.Type {
	if t.Kind() == reflect.Pointer {
		return t.Elem()
	}
	return t
}
