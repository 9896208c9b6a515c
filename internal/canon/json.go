package canon

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/go-json-experiment/json/jsontext"
)

// The canonical form of a JSON value, in which no value is a prefix of another:
//
//	null, true, false   'n', 't', 'f'
//	string              's' field(unescaped text)
//	number              see appendNumber
//	array               '[' value... ']', with '_' for an ignored element
//	object              '{' field(members), or '#' Sum(kindObject, members) if they exceed maxInline
//	members             (field(name) value)..., in the byte order of the names
//
// Replacing a long object by its digest is what keeps the work linear: sorting
// the members of its parent moves 33 bytes, not everything nested below.
const maxInline = 256

// MaxDepth is how deeply arrays and objects may nest.
const MaxDepth = 1000

// maxPooled is the longest input whose buffers are kept for the next call.
const maxPooled = 256 << 10

var (
	errTooDeep   = fmt.Errorf("nested more than %d deep", MaxDepth)
	errDuplicate = errors.New("an object has two members of one name")
	errTrailing  = errors.New("data follows the value")
)

type jsonParser struct {
	in      bytes.Buffer // the decoder reads a bytes.Buffer in place
	dec     jsontext.Decoder
	out     []byte
	scratch []byte
	members []entry // of all open objects, innermost last
}

var jsonParsers = sync.Pool{New: func() any { return new(jsonParser) }}

// JSON returns the digest of one JSON text, or an error if the text does not
// parse without loss. Rules may be nil.
func JSON(text []byte, rules *Rules) (Digest, error) {
	p := jsonParsers.Get().(*jsonParser)
	var d Digest
	err := p.parse(text, rules)
	if err == nil {
		d = Sum(kindJSON, p.out)
	}
	if len(text) <= maxPooled {
		p.reset(nil) // let go of the caller's bytes
		jsonParsers.Put(p)
	}
	return d, err
}

func (p *jsonParser) reset(text []byte) {
	p.in = *bytes.NewBuffer(text)
	// Duplicates show for free once the members are sorted.
	p.dec.Reset(&p.in, jsontext.AllowDuplicateNames(true))
	p.out, p.members = slices.Grow(p.out[:0], len(text)), p.members[:0]
}

// parse leaves the canonical form of text in p.out.
func (p *jsonParser) parse(text []byte, rules *Rules) error {
	p.reset(text)
	if err := p.value(rules); err != nil {
		return err
	}
	if _, err := p.dec.ReadToken(); !errors.Is(err, io.EOF) {
		return errTrailing
	}
	return nil
}

func (p *jsonParser) value(rules *Rules) error {
	kind := p.dec.PeekKind()
	if kind == '{' || kind == '[' {
		if p.dec.StackDepth() == MaxDepth {
			return errTooDeep
		}
		if _, err := p.dec.ReadToken(); err != nil {
			return err
		}
		if kind == '{' {
			return p.object(rules)
		}
		return p.array(rules)
	}
	raw, err := p.dec.ReadValue()
	if err != nil {
		return err
	}
	switch kind {
	case '"':
		text, err := p.unquote(raw)
		p.out = AppendField(append(p.out, 's'), text)
		return err
	case '0':
		p.out = appendNumber(p.out, raw)
	default:
		p.out = append(p.out, raw[0])
	}
	return nil
}

// unquote returns the text of a valid JSON string, good until the next read.
func (p *jsonParser) unquote(raw []byte) (text []byte, err error) {
	if bytes.IndexByte(raw, '\\') < 0 {
		return raw[1 : len(raw)-1], nil
	}
	p.scratch, err = jsontext.AppendUnquote(p.scratch[:0], raw)
	return p.scratch, err
}

func (p *jsonParser) array(rules *Rules) error {
	p.out = append(p.out, '[')
	for i := 0; p.dec.PeekKind() != ']'; i++ {
		start, rule := len(p.out), rules.element(i)
		if err := p.value(rule); err != nil {
			return err
		}
		if rule != nil && rule.ignored {
			p.out = append(p.out[:start], '_')
		}
	}
	p.out = append(p.out, ']')
	_, err := p.dec.ReadToken()
	return err
}

func (p *jsonParser) object(rules *Rules) error {
	start, first := len(p.out), len(p.members)
	for p.dec.PeekKind() != '}' {
		if err := p.member(rules); err != nil {
			return err
		}
	}
	if _, err := p.dec.ReadToken(); err != nil {
		return err
	}

	members := p.members[first:]
	p.members = p.members[:first]
	sortEntries(p.out, members)
	sorted := slices.Grow(p.scratch[:0], len(p.out)-start)
	var previous []byte
	for i, m := range members {
		name := p.out[m.name:m.value]
		if i > 0 && bytes.Equal(name, previous) {
			return errDuplicate
		}
		previous = name
		if !rules.member(name).drops(p.out[m.value:m.end]) {
			sorted = append(sorted, p.out[m.start:m.end]...)
		}
	}
	p.scratch = sorted

	if len(sorted) <= maxInline {
		p.out = AppendField(append(p.out[:start], '{'), sorted)
		return nil
	}
	d := Sum(kindObject, sorted)
	p.out = append(append(p.out[:start], '#'), d[:]...)
	return nil
}

func (p *jsonParser) member(rules *Rules) error {
	raw, err := p.dec.ReadValue()
	if err != nil {
		return err
	}
	name, err := p.unquote(raw)
	if err != nil {
		return err
	}
	var m entry
	p.out, m = beginEntry(p.out, name)
	if err := p.value(rules.member(name)); err != nil {
		return err
	}
	m.end = len(p.out)
	p.members = append(p.members, m)
	return nil
}
