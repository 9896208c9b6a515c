// Package value encodes Go values as JSON without losing any part of them.
//
// JSON libraries drop what they cannot see or consider empty. Here a type that
// would lose data is refused, and a value that would is an error. That takes an
// encoder of our own; what it writes is ordinary JSON, which a library decodes.
// A type's own marshaler is trusted to keep whatever matters about it.
package value

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"

	"github.com/go-json-experiment/json"
	jsonv1 "github.com/go-json-experiment/json/v1"
)

// Check returns an error, which names the field at fault, if values of type T
// cannot be encoded and decoded without loss. The answer is cached.
func Check[T any]() error {
	_, err := planFor(reflect.TypeFor[T](), roundTrip)
	return err
}

// Encode returns v as JSON from which [Decode] makes an equal value. If v has set a
// field tagged `json:"-"`, the JSON holds the rest, and Decode fails with [ErrIncomplete].
func Encode[T any](v T) ([]byte, error) {
	e := encoder{use: roundTrip}
	if err := e.encode(reflect.ValueOf(&v).Elem()); err != nil {
		return nil, err
	}
	return seal(e.out, e.hidden)
}

// Describe returns v as JSON that is never decoded, only compared. So it also takes
// marshalers without unmarshalers, interfaces with plain JSON values, and fields tagged
// `json:"-"`. File format 1 left those fields out: if v has set one, former is the text
// without them, and otherwise it is nil.
func Describe(v any) (text, former []byte, err error) {
	if v == nil {
		return []byte("null"), nil, nil
	}
	whole := encoder{use: oneWay}
	if err := whole.encode(reflect.ValueOf(v)); err != nil {
		return nil, nil, err
	}
	if len(whole.hidden) == 0 {
		return whole.out, nil, nil
	}
	visible := encoder{use: oneWay, skipHidden: true}
	if err := visible.encode(reflect.ValueOf(v)); err != nil {
		return nil, nil, err
	}
	return whole.out, visible.out, nil
}

var decodeOptions = json.JoinOptions(
	// A field that was renamed since, or mistyped by an operator, must not read as zero.
	json.RejectUnknownMembers(true),
	json.MatchCaseInsensitiveNames(true),
	jsonv1.FormatDurationAsNano(true),
	json.WithUnmarshalers(json.JoinUnmarshalers(json.UnmarshalFromFunc(decodeNumber), json.UnmarshalFromFunc(decodeMessage))),
)

// Decode reads what [Encode] wrote, or an operator supplied in its place. No
// text at all is accepted only for a type that holds nothing, such as struct{}.
func Decode[T any](b []byte) (v T, err error) {
	t := reflect.TypeFor[T]()
	p, err := planFor(t, roundTrip)
	if err != nil {
		return v, err
	}
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("an unmarshaler panicked: %v", r)
		}
		if err != nil {
			v, err = *new(T), fmt.Errorf("cannot decode %v: %w", t, err)
		}
	}()
	b, err = p.unseal(bytes.TrimSpace(b))
	if err != nil {
		return v, err
	}
	switch null := string(b) == "null"; {
	case (null || len(b) == 0) && t.Size() == 0:
		return v, nil
	case len(b) == 0:
		return v, errors.New("the stored value is empty, not JSON")
	case null && !p.nullable():
		return v, errors.New("the stored value is null")
	}
	err = json.Unmarshal(b, &v, decodeOptions)
	return v, err
}

// A pathError says where in a type or value something would be lost.
type pathError struct {
	path string
	err  error
}

func (e *pathError) Error() string { return e.path + ": " + e.err.Error() }
func (e *pathError) Unwrap() error { return e.err }

// at puts step in front of the path of err.
func at(step string, err error) error {
	if errors.Is(err, errTooDeep) {
		return err // its path would be a thousand steps long
	}
	if e, ok := err.(*pathError); ok { //nolint:errorlint // only our own outermost error has a path to extend
		return &pathError{step + e.path, e.err}
	}
	return &pathError{step, err}
}
