package value

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/go-json-experiment/json"
)

// A field is one member of a struct's JSON object.
type field struct {
	name     string
	goName   string // with a leading dot, and the embedded structs on the way
	index    []int
	plan     *plan
	omitZero bool
	quoted   bool
}

func hasNoMember(f reflect.StructField) bool {
	return isHidden(f) || f.Name == "_" || !f.IsExported() && f.Type.Size() == 0
}

func (pl planner) structFields(t reflect.Type) ([]field, error) {
	fields, err := pl.flatten(t, nil)
	if err != nil {
		return nil, err
	}
	names := map[string]string{}
	for _, f := range fields {
		if other, taken := names[f.name]; taken {
			return nil, at(f.goName, fmt.Errorf("its JSON name %q is also that of %s; give one of them another in a json tag", f.name, other[1:]))
		}
		names[f.name] = f.goName
	}
	if pl.use == roundTrip {
		// The decoder has rules of its own for tags. Hear of them before the work runs.
		if err := json.Unmarshal([]byte("{}"), reflect.New(t).Interface(), decodeOptions); err != nil {
			return nil, err
		}
	}
	return fields, nil
}

// flatten lists the fields of t, which is embedded in the outer structs.
func (pl planner) flatten(t reflect.Type, outer []reflect.Type) ([]field, error) {
	if slices.Contains(outer, t) {
		return nil, errors.New("the struct embeds itself; give the field a name")
	}
	var all []field
	for sf := range t.Fields() {
		if hasNoMember(sf) {
			continue
		}
		fields, err := pl.members(sf, append(outer, t))
		if err != nil {
			return nil, at("."+sf.Name, err)
		}
		for _, f := range fields {
			f.goName, f.index = "."+sf.Name+f.goName, slices.Concat(sf.Index, f.index)
			all = append(all, f)
		}
	}
	return all, nil
}

// members returns the one member that sf becomes, or all those that it embeds.
func (pl planner) members(sf reflect.StructField, outer []reflect.Type) ([]field, error) {
	name, options, _ := strings.Cut(sf.Tag.Get("json"), ",")
	inner, kind := indirect(sf.Type), sf.Type.Kind()
	switch {
	case isLeftOut(sf):
		return nil, errors.New("only a field that JSON leaves out can be left out; " + leaveOutAdvice)
	case sf.Anonymous && name == "" && inner.Kind() == reflect.Struct:
		return pl.embedded(sf, outer)
	case !sf.IsExported():
		return nil, errors.New("an unexported field would be lost; export it, give the struct JSON methods, or " + leaveOutAdvice)
	case strings.ContainsAny(name, "'\"`\\"):
		return nil, errors.New("its JSON name has quotes or backslashes; choose a plain one")
	}
	p, err := pl.plan(sf.Type)
	if err != nil {
		return nil, err
	}
	// An absent member is the one way to tell a nil json.RawMessage from null.
	f := field{name: cmp.Or(name, sf.Name), plan: p, omitZero: p.form == asRaw}
	for option := range strings.SplitSeq(options, ",") {
		option, _, _ = strings.Cut(option, ":")
		switch option {
		case "omitzero":
			f.omitZero = true
		case "omitempty": // an empty slice or map is still written, or it would come back nil
			f.omitZero = f.omitZero || kind != reflect.Struct && kind != reflect.Array
		case "string":
			f.quoted = isNumber(inner.Kind()) && !marshals(inner)
			if !f.quoted {
				return nil, errors.New(`the "string" option is for plain numbers only; remove it`)
			}
		case "embed", "inline", "unknown", "format":
			return nil, fmt.Errorf("the %q option is not supported; remove it", option)
		}
	}
	return []field{f}, nil
}

func (pl planner) embedded(sf reflect.StructField, outer []reflect.Type) ([]field, error) {
	inner := indirect(sf.Type)
	if isMessage(inner) {
		return nil, fmt.Errorf("the embedded %v is a protobuf message, which is stored as one piece; give the field a name", sf.Type)
	}
	if marshals(inner) {
		return nil, fmt.Errorf("the embedded %v has a marshaler, which would not be used; give the field a name", sf.Type)
	}
	fields, err := pl.flatten(inner, outer)
	if err != nil || sf.Type.Kind() != reflect.Pointer {
		return fields, err
	}
	if !sf.IsExported() && pl.use == roundTrip {
		return nil, errors.New("an embedded pointer to an unexported struct cannot be decoded; export the struct or embed it by value")
	}
	// The pointer is nil exactly if all of its members are absent, so one must always be written.
	for i, f := range fields {
		if f.plan.form != asRaw && !behindPointer(inner, f.index) {
			fields[i].omitZero = false
			return fields, nil
		}
	}
	return nil, errors.New("nothing would tell whether the embedded pointer is nil; give the field a name")
}

func behindPointer(t reflect.Type, index []int) bool {
	_, err := reflect.Zero(t).FieldByIndexErr(index)
	return err != nil
}
