package value

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// A hidden field is one tagged `json:"-"`. The tag often keeps a secret out of an API's
// responses, so such a field is never stored. But it does not say that the field means
// nothing: a description includes it, and an encoding notes that it is incomplete.
// Only a field that is also tagged `onceward:"-"` is left out without a trace.
type hiddenField struct {
	name   string // in Go
	goName string // with a leading dot, and the embedded structs on the way
	index  []int
}

const leaveOutAdvice = "tag the field `json:\"-\" onceward:\"-\"` to leave it out"

func isHidden(f reflect.StructField) bool  { return f.Tag.Get("json") == "-" }
func isLeftOut(f reflect.StructField) bool { return f.Tag.Get("onceward") == "-" }

// hiddenFields lists the hidden fields of t and of the structs that it embeds, and
// notes those that are left out.
func (pl planner) hiddenFields(t reflect.Type, outer []reflect.Type) []hiddenField {
	if slices.Contains(outer, t) {
		return nil
	}
	var all []hiddenField
	for sf := range t.Fields() {
		name, _, _ := strings.Cut(sf.Tag.Get("json"), ",")
		inner := indirect(sf.Type)
		switch {
		case isLeftOut(sf):
			pl.leftOut[sf.Name] = true
		case isHidden(sf):
			if sf.Name != "_" && pl.holdsData(inner) {
				all = append(all, hiddenField{name: sf.Name, goName: "." + sf.Name, index: sf.Index})
			}
		case sf.Anonymous && name == "" && inner.Kind() == reflect.Struct && !marshals(inner):
			for _, f := range pl.hiddenFields(inner, append(outer, t)) {
				f.goName, f.index = "."+sf.Name+f.goName, slices.Concat(sf.Index, f.index)
				all = append(all, f)
			}
		}
	}
	return all
}

// holdsData reports whether a hidden field of type t could matter. A lock never does.
// A callback, channel or context is not what a request asks for, but a result's caller
// would miss it.
func (pl planner) holdsData(t reflect.Type) bool {
	if t.PkgPath() == "sync" && t.Name() != "Map" {
		return false
	}
	isPlumbing := t.Kind() == reflect.Func || t.Kind() == reflect.Chan || t == reflect.TypeFor[context.Context]()
	return pl.use == roundTrip || !isPlumbing
}

// hiddenMembers deals with the hidden fields of v that are not zero. In a description
// each becomes a member of the object whose members begin at start.
func (e *encoder) hiddenMembers(p *plan, v reflect.Value, start, depth int) error {
	if e.skipHidden {
		return nil
	}
	for _, f := range p.hidden {
		fv, nilEmbedded := v.FieldByIndexErr(f.index)
		if nilEmbedded != nil || fv.IsZero() {
			continue
		}
		if !slices.Contains(e.hidden, f.name) {
			e.hidden = append(e.hidden, f.name)
		}
		if e.use == roundTrip {
			continue
		}
		e.separate(len(e.out) > start)
		// No other field's JSON name has a backslash.
		if err := e.text(`\` + f.goName); err != nil {
			return at(f.goName, err)
		}
		e.out = append(e.out, ':')
		if err := e.hiddenValue(addressable(v).FieldByIndex(f.index), depth); err != nil {
			return at(f.goName, err)
		}
	}
	return nil
}

// hiddenValue describes an addressable hidden field. Its type is planned only here,
// because one that has no JSON form is no obstacle while the field is zero.
func (e *encoder) hiddenValue(v reflect.Value, depth int) error {
	// The field may be unexported, and reflection then calls no marshaler on it.
	v = reflect.NewAt(v.Type(), v.Addr().UnsafePointer()).Elem()
	p, err := planFor(v.Type(), oneWay)
	if err == nil {
		e.hiddenDepth++
		err = e.value(p, v, depth)
		e.hiddenDepth--
	}
	if err == nil || e.hiddenDepth > 0 {
		return err
	}
	// Not wrapped, so that the path to this field is kept even for a cycle.
	return fmt.Errorf("a field tagged `json:\"-\"` counts, but this one cannot (%s); %s", err.Error(), leaveOutAdvice)
}

// ErrIncomplete matches the error of [Decode] for a value that was encoded without a
// hidden field that it had set.
var ErrIncomplete = errors.New("the value had set a field tagged `json:\"-\"`, which is never stored")

// An envelope is the encoding of a value whose hidden fields were set.
type envelope struct {
	Omitted []string       `json:"onceward:omitted"`
	Value   jsontext.Value `json:"value"`
}

var envelopePrefix = []byte(`{"onceward:omitted":`)

// seal puts an encoding in an envelope if it is incomplete, or could be taken for one.
func seal(text []byte, omitted []string) ([]byte, error) {
	if len(omitted) == 0 && !bytes.HasPrefix(text, envelopePrefix) {
		return text, nil
	}
	names, err := json.Marshal(omitted)
	return slices.Concat(envelopePrefix, names, []byte(`,"value":`), text, []byte("}")), err
}

// unseal reverses seal. An incomplete value is accepted once its type has been changed
// to leave out the fields that it lacks.
func (p *plan) unseal(text []byte) ([]byte, error) {
	if !bytes.HasPrefix(text, envelopePrefix) {
		return text, nil
	}
	var sealed envelope
	if err := json.Unmarshal(text, &sealed, json.RejectUnknownMembers(true)); err != nil {
		return nil, err
	}
	for _, name := range sealed.Omitted {
		if !p.leftOut[name] {
			return nil, fmt.Errorf("%s: %w; to replay the rest, %s", name, ErrIncomplete, leaveOutAdvice)
		}
	}
	return sealed.Value, nil
}
