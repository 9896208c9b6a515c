package canon

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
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

// These bound the memory of a parse, and have no effect on its result.
const (
	maxPending  = 16 << 10 // bytes of an object that are gathered before they are hashed
	manyMembers = 4096     // open members past which room is made for all the rest
)

var (
	errTooDeep   = fmt.Errorf("nested more than %d deep", MaxDepth)
	errDuplicate = errors.New("an object has two members of one name")
	errTrailing  = errors.New("data follows the value")
)

type jsonParser struct {
	text    []byte
	in      bytes.Buffer // the decoder reads a bytes.Buffer in place
	dec     jsontext.Decoder
	out     []byte
	scratch []byte
	members []int // where the members of all open objects begin in out, innermost last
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
	p.text, p.in = text, *bytes.NewBuffer(text)
	// Duplicates show for free once the members are sorted.
	p.dec.Reset(&p.in, jsontext.AllowDuplicateNames(true))
	size := len(text)
	if size > maxPooled {
		// Growing would copy all of out. Only short numbers get longer: "10," takes five bytes.
		size += min(2*bytes.Count(text, []byte(",")), size*2/3) + maxInline
	}
	p.out, p.members = slices.Grow(p.out[:0], size), p.members[:0]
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
	slices.SortFunc(members, func(a, b int) int {
		nameA, _ := cutField(p.out[a:])
		nameB, _ := cutField(p.out[b:])
		return bytes.Compare(nameA, nameB)
	})
	return p.closeObject(start, members, rules)
}

// closeObject replaces the members that begin at start with the form of their object.
// A long object is hashed piece by piece, so there is never a second copy of it.
func (p *jsonParser) closeObject(start int, sorted []int, rules *Rules) error {
	var long hash.Hash // nil while all the members are in pending
	var previous []byte
	pending := p.scratch[:0]
	for i, offset := range sorted {
		name, rest := cutField(p.out[offset:])
		if i > 0 && bytes.Equal(name, previous) {
			return errDuplicate
		}
		previous = name
		after := skipValue(rest)
		if rules.member(name).drops(rest[:len(rest)-len(after)]) {
			continue
		}
		member := p.out[offset : len(p.out)-len(after)]
		if len(pending)+len(member) <= maxPending {
			pending = append(pending, member...)
			continue
		}
		if long == nil {
			long = newHash(kindObject)
		}
		long.Write(pending)
		long.Write(member)
		pending = pending[:0]
	}
	p.scratch = pending

	switch {
	case long != nil:
		long.Write(pending)
		p.out = long.Sum(append(p.out[:start], '#'))
	case len(pending) > maxInline:
		d := Sum(kindObject, pending)
		p.out = append(append(p.out[:start], '#'), d[:]...)
	default:
		p.out = AppendField(append(p.out[:start], '{'), pending)
	}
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
	if len(p.members) == cap(p.members) && len(p.members) >= manyMembers {
		// Make room for all that can follow, as growing in steps leaves several copies
		// behind. Each member has a colon, and is at least as long as this one:
		const shortest = len(`"":0,`)
		rest := p.text[p.dec.InputOffset():]
		p.members = slices.Grow(p.members, 1+min(bytes.Count(rest, []byte(":")), len(rest)/shortest))
	}
	p.members = append(p.members, len(p.out))
	p.out = AppendField(p.out, name)
	return p.value(rules.member(name))
}

// cutField splits b after the field that it begins with.
func cutField(b []byte) (text, rest []byte) {
	size, n := binary.Uvarint(b)
	return b[n:][:size], b[n:][size:]
}

// skipValue returns what follows the canonical value that b begins with. It does not
// look inside objects, so each array is walked only for the object nearest to it.
func skipValue(b []byte) []byte {
	for depth := 0; ; {
		kind := b[0]
		b = b[1:]
		switch kind {
		case '[':
			depth++
		case ']':
			depth--
		case 's', '{':
			_, b = cutField(b)
		case '#':
			b = b[len(Digest{}):]
		case '+', '-':
			b = b[bytes.IndexByte(b, ';')+1:]
		}
		if depth == 0 {
			return b
		}
	}
}
