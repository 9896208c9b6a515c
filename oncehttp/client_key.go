package oncehttp

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

// callerKeyHeader is where a caller may put its key whatever the profile.
const callerKeyHeader = "Idempotency-Key"

// notResendable is for a request that no key protects. If it has one all the same,
// http.Transport would resend it when a reused connection fails. That looks only
// for the canonical spelling, and to a server any other is the same header.
func notResendable(r *http.Request) *http.Request {
	for _, name := range [...]string{"Idempotency-Key", "X-Idempotency-Key"} {
		if values, has := r.Header[name]; has {
			r = r.Clone(r.Context())
			delete(r.Header, name)
			lower := strings.ToLower(name)
			r.Header[lower] = slices.Concat(values, r.Header[lower])
		}
	}
	return r
}

// bufferBody reads and closes the body of an outgoing request.
func bufferBody(r *http.Request, limit int) ([]byte, error) {
	if r.Body == nil {
		return nil, nil
	}
	read := func(body io.ReadCloser) ([]byte, error) {
		defer body.Close()
		return io.ReadAll(io.LimitReader(body, max(int64(limit), int64(limit)+1)))
	}
	body, err := read(r.Body)
	if err == nil && len(body) == 0 && r.GetBody != nil { // this request value has been sent before
		var again io.ReadCloser
		if again, err = r.GetBody(); err == nil {
			body, err = read(again)
		}
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("reading the request body: %w", err)
	case len(body) > limit:
		return nil, invalid("the request body is larger than %d bytes: raise ClientOptions.MaxRequestBytes", limit)
	case r.ContentLength > 0 && r.ContentLength != int64(len(body)):
		return nil, invalid("the request's ContentLength is %d, but its body has %d bytes", r.ContentLength, len(body))
	}
	return body, nil
}

// ownKey returns the key that a request has where the profile looks for one, if any.
func (p *Profile) ownKey(h http.Header, body []byte) (string, error) {
	// A key put straight into the map, as h["webhook-id"], is still the caller's.
	for name, values := range h {
		canonical := http.CanonicalHeaderKey(name)
		ours := canonical == callerKeyHeader || canonical == p.TTLHeader || slices.Contains(p.KeyHeaders, canonical)
		if ours && canonical != name {
			h[canonical] = slices.Concat(h[canonical], values)
			delete(h, name)
		}
	}
	key, _, err := p.headerKey(h)
	if key == "" && err == nil && p.KeyMember != "" {
		return p.bodyKey(body)
	}
	return key, err
}

// moveKey takes the key out of callerKeyHeader, and puts it where the profile
// looks for it. It returns the key and the body to send.
func (p *Profile) moveKey(h http.Header, body []byte) (string, []byte, error) {
	field := h.Get(callerKeyHeader)
	key, err := p.parseKey(field)
	if err != nil {
		return "", nil, err
	}
	h.Del(callerKeyHeader)
	if len(p.KeyHeaders) > 0 {
		h.Set(p.KeyHeaders[0], field)
		return key, body, nil
	}
	quoted, _ := jsontext.AppendQuote(nil, key) // parseKey has seen that it is UTF-8
	path := slices.Collect(jsontext.Pointer(p.KeyMember).Tokens())
	if body, err = withMember(bytes.TrimPrefix(body, []byte("\uFEFF")), path, quoted); err != nil {
		return "", nil, fmt.Errorf("it belongs at %s in a JSON body: %w", p.KeyMember, err)
	}
	if h.Get("Content-Type") == "" {
		h.Set("Content-Type", "application/json")
	}
	return key, body, nil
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
