package oncehttp

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

// callerKeyHeaders are where a caller may put its key whatever the profile. They are
// also the ones that let http.Transport resend a request.
var callerKeyHeaders = []string{"Idempotency-Key", "X-Idempotency-Key"}

// notResendable is for a request that no key protects. If it has one all the same,
// http.Transport would resend it when a reused connection fails. That looks only
// for the canonical spelling, and to a server any other is the same header.
func notResendable(r *http.Request) *http.Request {
	for _, name := range callerKeyHeaders {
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
	var body []byte
	if p.KeyMember != "" {
		body, err = s.body.Bytes()
		if err != nil {
			return false, fmt.Errorf("reading the request body: %w", err)
		}
	}
	s.op.Key, err = p.ownKey(h, body)
	if err != nil {
		return false, errUnsendableKey(err)
	}
	if s.op.Key != "" {
		return false, nil
	}

	fields := takeCallerKeys(h)
	if len(fields) == 0 {
		fields, generated = []string{cmp.Or(inherited, p.newKey())}, inherited == ""
	}
	s.op.Key, err = p.soleKey(fields)
	if err != nil {
		return false, errUnsendableKey(err)
	}
	if len(p.KeyHeaders) > 0 {
		h.Set(p.KeyHeaders[0], fields[0])
		return generated, nil
	}
	body, err = p.withKeyMember(body, s.op.Key)
	if err != nil {
		return false, errUnsendableKey(err)
	}
	if h.Get("Content-Type") == "" {
		h.Set("Content-Type", "application/json")
	}
	return generated, s.replaceBody(body)
}

func errUnsendableKey(cause error) error {
	return invalid("the request's idempotency key cannot be sent: %v", cause)
}

// ownKey returns the key that a request has where the profile looks for one, if any.
func (p *Profile) ownKey(h http.Header, body []byte) (string, error) {
	// A key put straight into the map, as h["webhook-id"], is still the caller's.
	for name, values := range h {
		canonical := http.CanonicalHeaderKey(name)
		ours := slices.Contains(callerKeyHeaders, canonical) || canonical == p.TTLHeader || slices.Contains(p.KeyHeaders, canonical)
		if ours && canonical != name {
			h[canonical] = slices.Concat(h[canonical], values)
			delete(h, name)
		}
	}
	if slices.ContainsFunc(p.KeyHeaders, func(name string) bool { return len(h[name]) > 0 }) {
		key, _, err := p.headerKey(h)
		return key, err
	}
	if p.KeyMember != "" {
		return p.bodyKey(body)
	}
	return "", nil
}

// takeCallerKeys removes the first of callerKeyHeaders that h has, and returns its values.
func takeCallerKeys(h http.Header) []string {
	for _, name := range callerKeyHeaders {
		if fields := h[name]; len(fields) > 0 {
			h.Del(name)
			return fields
		}
	}
	return nil
}

// soleKey returns the one key that all the fields hold.
func (p *Profile) soleKey(fields []string) (string, error) {
	var key string
	for _, field := range fields {
		next, err := p.parseKey(field)
		if err != nil {
			return "", err
		}
		if key != "" && next != key {
			return "", errTwoKeys
		}
		key = next
	}
	return key, nil
}

// withKeyMember returns body with key at KeyMember.
func (p *Profile) withKeyMember(body []byte, key string) ([]byte, error) {
	quoted, _ := jsontext.AppendQuote(nil, key) // parseKey has seen that it is UTF-8
	path := slices.Collect(jsontext.Pointer(p.KeyMember).Tokens())
	body, err := withMember(bytes.TrimPrefix(body, []byte("\uFEFF")), path, quoted)
	if err != nil {
		return nil, fmt.Errorf("it belongs at %s in a JSON body: %w", p.KeyMember, err)
	}
	return body, nil
}

// newKey returns a random UUID, which some servers insist on, without its dashes
// if the profile would refuse it with them.
func (p *Profile) newKey() string {
	var u [16]byte
	rand.Read(u[:])
	u[6], u[8] = u[6]&0x0f|0x40, u[8]&0x3f|0x80
	key := fmt.Sprintf("%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:])
	if p.checkKey(key) != nil {
		return strings.ReplaceAll(key, "-", "")
	}
	return key
}

// withMember returns the JSON object with value at path, in place of a null or of
// nothing. The rest stays byte for byte, numbers and the order of members included.
func withMember(object []byte, path []string, value []byte) ([]byte, error) {
	if len(path) == 0 {
		return value, nil
	}
	if text := bytes.TrimSpace(object); len(text) == 0 || string(text) == "null" {
		object = []byte("{}")
	}
	dec := jsontext.NewDecoder(bytes.NewBuffer(object))
	if tok, err := dec.ReadToken(); err != nil || tok.Kind() != '{' {
		return nil, errors.New("there is no object to hold it")
	}
	open, separator := dec.InputOffset(), ""
	for dec.PeekKind() != '}' {
		name, err := dec.ReadToken()
		if err != nil {
			return nil, err
		}
		found := name.String() == path[0]
		member, err := dec.ReadValue()
		if err != nil {
			return nil, err
		}
		if separator = ","; found {
			end := int(dec.InputOffset())
			inner, err := withMember(member, path[1:], value)
			return slices.Concat(object[:end-len(member)], inner, object[end:]), err
		}
	}
	name, _ := jsontext.AppendQuote(nil, path[0]) // a valid pointer is UTF-8
	inner, err := withMember(nil, path[1:], value)
	return slices.Concat(object[:open], name, []byte(":"), inner, []byte(separator), object[open:]), err
}
