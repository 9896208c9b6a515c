package value

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"
)

// Conforms returns an error if [Decode] is certain to refuse body as a value of the
// type that has this shape. A shape that is empty or cannot be read refuses nothing.
func Conforms(shape string, body []byte) error {
	node, nullable := strings.CutPrefix(shape, "?")
	hashes, hashed := strings.CutPrefix(node, "#")
	if hashed {
		node = `"o"`
	}
	var tree any
	if len(shape) > MaxShapeBytes || json.Unmarshal([]byte(node), &tree) != nil {
		return nil //nolint:nilerr // such a shape says nothing about the body
	}
	body = bytes.TrimSpace(body)
	switch {
	case len(body) == 0:
		return errors.New("it is empty, and the value is stored as JSON")
	case string(body) == "null" && !nullable:
		return errors.New("it is null, which the value's type cannot be")
	}
	target := reflect.New(standIn(tree))
	if err := json.Unmarshal(body, target.Interface(), decodeOptions); err != nil {
		return explain(err)
	}
	if !hashed {
		return nil
	}
	known := slices.Collect(slices.Chunk([]byte(hashes), nameHashSize))
	for _, name := range target.Elem().MapKeys() {
		hash := nameHash(name.String())
		if !slices.ContainsFunc(known, func(h []byte) bool { return string(h) == hash }) {
			return fmt.Errorf("the value's type has no member %.200q", "/"+name.String())
		}
	}
	return nil
}

// standIn builds a type from a decoded node, so that the real decoder judges the body.
func standIn(node any) reflect.Type {
	switch node := node.(type) {
	case string:
		if t, ok := leafTypes[node]; ok {
			return t
		}
	case []any:
		if len(node) == 1 {
			return reflect.SliceOf(standIn(node[0]))
		}
		if len(node) == 2 && standIn(node[0]).Comparable() {
			return reflect.MapOf(standIn(node[0]), standIn(node[1]))
		}
	case map[string]any:
		return standInStruct(node)
	}
	return leafTypes["*"]
}

func standInStruct(members map[string]any) reflect.Type {
	tags := slices.Sorted(maps.Keys(members))
	fields := make([]reflect.StructField, len(tags))
	seen := map[string]bool{}
	for i, tag := range tags {
		name, _, _ := strings.Cut(tag, ",")
		// Among names that differ only in case, the choice depends on the order of the
		// fields, which a shape does not keep.
		if seen[foldName(name)] {
			return leafTypes["o"]
		}
		seen[foldName(name)] = true
		fields[i] = reflect.StructField{
			Name: "F" + strconv.Itoa(i), Type: standIn(members[tag]), Tag: reflect.StructTag("json:" + strconv.Quote(tag)),
		}
	}
	return reflect.StructOf(fields)
}

// explain rewords a decoder's error, which would name the stand-in type.
func explain(err error) error {
	semantic, ok := errors.AsType[*json.SemanticError](err)
	switch {
	case !ok:
		return fmt.Errorf("it is not valid JSON: %w", err)
	case errors.Is(err, json.ErrUnknownName):
		return fmt.Errorf("the value's type has no member %.200q", semantic.JSONPointer)
	case semantic.GoType == nil:
		return err
	case semantic.JSONPointer == "":
		return fmt.Errorf("it must be %s", expected(semantic.GoType))
	}
	return fmt.Errorf("%.200q must be %s", semantic.JSONPointer, expected(semantic.GoType))
}

func expected(t reflect.Type) string {
	switch kind := t.Kind(); {
	case t == leafTypes["t"]:
		return "a time in RFC 3339 form, as a string"
	case t == leafTypes["y"]:
		return "a string in base64"
	case t == leafTypes["n"]:
		return "a number"
	case kind == reflect.Struct, kind == reflect.Map:
		return "an object"
	case kind == reflect.Slice:
		return "an array"
	case kind == reflect.Bool:
		return "true or false"
	case kind == reflect.String:
		return "a string, in double quotes"
	}
	return fmt.Sprintf("a number that fits Go's %v, in quotes only if it is a map's key or its field has the \"string\" option", t)
}
