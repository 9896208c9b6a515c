package oncehttp

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/dunglas/httpsfv"
	"github.com/go-json-experiment/json/jsontext"
)

// maxKeyFieldBytes bounds what is parsed at all. It leaves room for the longest
// key with every character escaped.
const maxKeyFieldBytes = 2048

var (
	errTwoKeys    = errors.New("the request has two different keys")
	errBrokenJSON = errors.New("it cannot be read, because the body is not valid JSON")
	errCompressed = errors.New("it cannot be read from a compressed body; send the body without a Content-Encoding")
)

// headerKey returns the key in h and the header that held it, or "" for both.
func (p *Profile) headerKey(h http.Header) (key, name string, err error) {
	for _, name := range p.KeyHeaders {
		for _, field := range h[name] {
			next, err := p.parseKey(field)
			if err != nil {
				return "", "", err
			}
			if key != "" && next != key {
				return "", "", errTwoKeys
			}
			key = next
		}
		if key != "" {
			return key, name, nil
		}
	}
	return "", "", nil
}

// parseKey reads a header value that is a structured-field string or a bare key.
func (p *Profile) parseKey(field string) (string, error) {
	key := strings.Trim(field, " \t")
	if strings.HasPrefix(key, `"`) && len(key) <= maxKeyFieldBytes {
		item, err := httpsfv.UnmarshalItem([]string{key})
		if err != nil {
			return "", errors.New("it starts with a quote but is not one quoted ASCII string")
		}
		key, _ = item.Value.(string)
	}
	return key, p.checkKey(key)
}

func (p *Profile) checkKey(key string) error {
	switch {
	case strings.TrimSpace(key) == "":
		return errors.New("it is blank")
	case utf8.RuneCountInString(key) > p.MaxKeyLength:
		return fmt.Errorf("it is longer than %d characters", p.MaxKeyLength)
	case !utf8.ValidString(key) || strings.ContainsFunc(key, unicode.IsControl):
		return errors.New("it has control characters or is not UTF-8")
	case p.KeyAlphabet != "" && strings.Trim(key, p.KeyAlphabet) != "":
		return fmt.Errorf("it has characters other than %s", p.KeyAlphabet)
	}
	return nil
}

// bodyKey returns the key at KeyMember, or "" if there is none. It is as lenient
// as a handler's decoder may be, since a body that the handler accepts and we
// gave up on would run unguarded.
func (p *Profile) bodyKey(body []byte) (string, error) {
	body = bytes.TrimPrefix(body, []byte("\uFEFF"))
	key, err := p.memberKey(body, func(a, b string) bool { return a == b })
	if key == "" && err == nil {
		return p.memberKey(body, strings.EqualFold) // as encoding/json and ASP.NET do
	}
	return key, err
}

func (p *Profile) memberKey(body []byte, same func(a, b string) bool) (string, error) {
	dec := jsontext.NewDecoder(bytes.NewBuffer(body), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	path := slices.Collect(jsontext.Pointer(p.KeyMember).Tokens())
	isObject := dec.PeekKind() == '{'
	var key string
	var err error
	broken := visitMember(dec, path, same, func(kind jsontext.Kind, text string) {
		switch {
		case err != nil || kind == 'n':
		case kind != '"' && kind != '0':
			err = errors.New("it is not a string or a number")
		case key != "" && text != key:
			err = errTwoKeys
		default:
			key, err = text, p.checkKey(text)
		}
	})
	// A syntax error is the handler's to report, unless it may hide a key: Python
	// writes and reads NaN, and other decoders allow comments.
	if key == "" && err == nil && broken != nil && isObject && mentions(body, path[len(path)-1]) {
		return "", errBrokenJSON
	}
	return key, err
}

// mentions reports whether name is anywhere in body, in any letter case.
func mentions(body []byte, name string) bool {
	for want := []byte(name); len(body) >= len(want); body = body[1:] {
		if bytes.EqualFold(body[:len(want)], want) {
			return true
		}
	}
	return false
}

// visitMember consumes one value, and calls visit for each member at path in it.
func visitMember(dec *jsontext.Decoder, path []string, same func(a, b string) bool, visit func(jsontext.Kind, string)) error {
	kind := dec.PeekKind()
	if len(path) == 0 && (kind == '{' || kind == '[') {
		visit(kind, "")
		return dec.SkipValue()
	}
	if len(path) > 0 && kind != '{' {
		return dec.SkipValue()
	}
	tok, err := dec.ReadToken()
	if err != nil {
		return err
	}
	if len(path) == 0 {
		visit(kind, tok.String())
		return nil
	}
	for {
		name, err := dec.ReadToken()
		if err != nil || name.Kind() == '}' {
			return err
		}
		if same(name.String(), path[0]) {
			err = visitMember(dec, path[1:], same, visit)
		} else {
			err = dec.SkipValue()
		}
		if err != nil {
			return err
		}
	}
}

// compressed reports whether body is still in a content coding, which may hide a
// key. A decompressor in front of us may have left the header.
func compressed(h http.Header, body []byte) bool {
	coding := h.Get("Content-Encoding")
	return coding != "" && !strings.EqualFold(coding, "identity") && len(body) > 0 && !jsontext.Value(body).IsValid()
}

func keyInvalid(err error) *problem {
	return &problem{code: CodeKeyInvalid, detail: "The idempotency key is not valid: " + err.Error() + "."}
}

func (p *Profile) keyMissing() *problem {
	var places []string
	for _, name := range p.KeyHeaders {
		places = append(places, "the "+name+" header")
	}
	if p.KeyMember != "" {
		places = append(places, "the JSON member "+p.KeyMember)
	}
	return &problem{code: CodeKeyMissing, detail: "This request needs an idempotency key, in " + strings.Join(places, " or ") + "."}
}
