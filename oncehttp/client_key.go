package oncehttp

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/onceward/onceward/internal/uuid"
)

// notResendable is for a request that no key protects. If it has one all the same,
// http.Transport would resend it when a reused connection fails. That looks only
// for the canonical spelling, and to a server any other is the same header.
func notResendable(r *http.Request) *http.Request {
	for _, name := range usualKeyHeaders {
		if values, has := r.Header[name]; has {
			r = r.Clone(r.Context())
			delete(r.Header, name)
			lower := strings.ToLower(name)
			r.Header[lower] = slices.Concat(values, r.Header[lower])
		}
	}
	return r
}

// placeKey sets the operation's key, and sees that the request has it where the profile
// looks for it. A request with no key of its own gets inherited, or else a new one.
func (s *sending) placeKey(inherited string) (generated bool, err error) {
	p, h := &s.Profile, s.req.Header
	s.op.Key, err = s.ownKey()
	if err != nil {
		return false, errUnsendableKey(err)
	}
	if s.op.Key != "" {
		return false, nil
	}

	key, name, err := p.keyIn(h, usualKeyHeaders)
	field := h.Get(name)
	h.Del(name)
	if err == nil && key == "" {
		field, generated = cmp.Or(inherited, p.newKey()), inherited == ""
		key, err = p.parseKey(field)
	}
	if err != nil {
		return false, errUnsendableKey(err)
	}
	s.op.Key = key
	if len(p.KeyHeaders) > 0 {
		h.Set(p.KeyHeaders[0], field)
		return generated, nil
	}
	if h.Get("Content-Type") == "" {
		h.Set("Content-Type", "application/json")
	}
	return generated, s.addKeyMember(key)
}

func errUnsendableKey(cause error) error {
	return invalid("the request's idempotency key cannot be sent: %v", cause)
}

// ownKey returns the key that a request has where the profile looks for one, if any.
func (s *sending) ownKey() (string, error) {
	p, h := &s.Profile, s.req.Header
	// A key put straight into the map, as h["webhook-id"], is still the caller's.
	for name, values := range h {
		canonical := http.CanonicalHeaderKey(name)
		ours := slices.Contains(usualKeyHeaders, canonical) || slices.Contains(p.KeyHeaders, canonical) ||
			canonical == p.TTLHeader || canonical == p.FirstSentHeader || canonical == AgeHeader
		if ours && canonical != name {
			h[canonical] = slices.Concat(h[canonical], values)
			delete(h, name)
		}
	}
	key, _, err := p.keyIn(h, p.KeyHeaders)
	if key != "" || err != nil || p.KeyMember == "" {
		return key, err
	}
	finder := keyFinder{profile: p}
	// A syntax error that may hide a key also stops addKeyMember.
	_ = finder.visitDocument(s.jsonBody())
	return finder.result(nil)
}

// jsonBody returns a new reader of the body, past any byte order mark.
func (s *sending) jsonBody() *io.SectionReader {
	body, start := s.body.Reader(), make([]byte, len(byteOrderMark))
	if n, _ := body.ReadAt(start, 0); string(start[:n]) == byteOrderMark {
		return io.NewSectionReader(body, int64(n), body.Size()-int64(n))
	}
	return body
}

// addKeyMember puts key at KeyMember in the body.
func (s *sending) addKeyMember(key string) error {
	quoted, _ := jsontext.AppendQuote(nil, key) // parseKey has seen that it is UTF-8
	e, err := memberEdit(jsontext.NewDecoder(s.jsonBody()), s.Profile.memberPath(), string(quoted))
	if err != nil {
		return errUnsendableKey(fmt.Errorf("it belongs at %s in a JSON body: %w", s.Profile.KeyMember, err))
	}
	text, old := s.jsonBody(), s.body
	defer old.Close()
	s.body = newBuffer(old.memory, old.temp)
	edited := io.MultiReader(io.NewSectionReader(text, 0, e.start), strings.NewReader(e.text), io.NewSectionReader(text, e.end, text.Size()-e.end))
	if err := fill(s.body, edited, math.MaxInt64); err != nil {
		return errUploadWithoutRoom(err)
	}
	return nil
}

// newKey returns a random UUID, which some servers insist on, without its dashes
// if the profile would refuse it with them.
func (p *Profile) newKey() string {
	key := uuid.New().String()
	if p.checkKey(key) != nil {
		return strings.ReplaceAll(key, "-", "")
	}
	return key
}

// An edit replaces the bytes from start to end of a body with text.
type edit struct {
	start, end int64
	text       string
}

// memberEdit returns the edit that puts value at path in dec's next value, in place of a null or
// of nothing. The rest stays byte for byte, numbers and the order of members included.
func memberEdit(dec *jsontext.Decoder, path []string, value string) (edit, error) {
	token, err := dec.ReadToken()
	open, separator := dec.InputOffset(), ""
	switch {
	case errors.Is(err, io.EOF):
		return edit{text: nested(path, value)}, nil
	case err == nil && token.Kind() == 'n':
		return edit{open - int64(len("null")), open, nested(path, value)}, nil
	case err != nil || token.Kind() != '{' || len(path) == 0:
		return edit{}, errors.New("there is no object to hold it")
	}
	for dec.PeekKind() != '}' {
		name, err := dec.ReadToken()
		if err != nil {
			return edit{}, err
		}
		if name.String() == path[0] {
			return memberEdit(dec, path[1:], value)
		}
		if err := dec.SkipValue(); err != nil {
			return edit{}, err
		}
		separator = ","
	}
	object := nested(path, value)
	return edit{open, open, object[1:len(object)-1] + separator}, nil
}

// nested returns the JSON that has only value, at path.
func nested(path []string, value string) string {
	for _, name := range slices.Backward(path) {
		quoted, _ := jsontext.AppendQuote(nil, name) // a valid pointer is UTF-8
		value = "{" + string(quoted) + ":" + value + "}"
	}
	return value
}
