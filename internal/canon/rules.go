package canon

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"
)

// Rules says what does not count in a JSON value and, through its children, in
// the values inside it. A nil *Rules has no rules. It is never changed once built.
type Rules struct {
	children map[string]*Rules
	ignored  bool
	standard []byte // the canonical form of the default, if there is one
}

// NewRules builds rules from JSON Pointers to ignore, and from JSON Pointers
// with the JSON texts of their defaults.
func NewRules(ignore []string, defaults map[string]string) (*Rules, error) {
	root := new(Rules)
	for _, pointer := range ignore {
		rule, err := root.add(pointer)
		if err != nil {
			return nil, err
		}
		rule.ignored = true
	}
	// A default is itself subject to the rules below it, so those come first.
	for _, pointer := range slices.Backward(slices.Sorted(maps.Keys(defaults))) {
		rule, err := root.add(pointer)
		if err != nil {
			return nil, err
		}
		if rule.ignored {
			return nil, fmt.Errorf("%q is ignored and also has a default; keep one of the two", pointer)
		}
		var p jsonParser
		if err := p.parse([]byte(defaults[pointer]), rule); err != nil {
			return nil, fmt.Errorf("the default of %q is not a JSON text (a string needs its quotes): %w", pointer, err)
		}
		rule.standard = p.out
	}
	return root, nil
}

func (r *Rules) add(pointer string) (*Rules, error) {
	if pointer == "" || !jsontext.Pointer(pointer).IsValid() {
		return nil, fmt.Errorf(`%q is not a JSON Pointer to a member; write it like "/meta/sent_at", with ~0 for ~ and ~1 for / in a name`, pointer)
	}
	for name := range jsontext.Pointer(pointer).Tokens() {
		if r.children == nil {
			r.children = map[string]*Rules{}
		}
		if r.children[name] == nil {
			r.children[name] = new(Rules)
		}
		r = r.children[name]
	}
	return r, nil
}

func (r *Rules) member(name []byte) *Rules {
	if r == nil {
		return nil
	}
	return r.children[string(name)]
}

func (r *Rules) element(i int) *Rules {
	if r == nil {
		return nil
	}
	var buf [20]byte
	return r.member(strconv.AppendInt(buf[:0], int64(i), 10))
}

// drops reports whether a member with this canonical value counts as absent.
// Dropping a default, rather than filling it in, means that a new rule does not
// change the fingerprints of earlier requests, which lacked the member.
func (r *Rules) drops(value []byte) bool {
	return r != nil && (r.ignored || bytes.Equal(value, r.standard))
}
