package oncehttp

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/dunglas/httpsfv"
	"github.com/onceward/onceward/adapter"
)

// maxKeyFieldBytes bounds what is parsed at all. It leaves room for the longest
// key with every character escaped.
const maxKeyFieldBytes = 2048

// usualKeyHeaders are honoured by every profile when a request has no key in the
// profile's own place, because a client that sends one expects a retry to be safe.
var usualKeyHeaders = []string{"Idempotency-Key", "X-Idempotency-Key", "X-Idempotency"}

var (
	errTwoKeys     = errors.New("the request has two different keys")
	errPlaceholder = errors.New("it is a missing value or an unexpanded template, which other requests would share; send a key that names this request")
)

// keyIn returns the key in the first of the named headers that h has, and that header's
// name. It returns "" for both if h has none of them.
func (p *Profile) keyIn(h http.Header, names []string) (key, name string, err error) {
	for _, name := range names {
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

// parseKey reads a header value that is a structured-field string or a bare key,
// which may be repeated.
func (p *Profile) parseKey(field string) (string, error) {
	key, err := unquoteKey(adapter.WithoutRepeats(field))
	if err != nil {
		return "", err
	}
	key = adapter.WithoutRepeats(key)
	if p.FoldUUIDs && anyUUID.FindString(key) == key {
		key = strings.ToLower(key)
	}
	return key, p.checkKey(key)
}

func unquoteKey(field string) (string, error) {
	key := strings.Trim(field, " \t")
	if !strings.HasPrefix(key, `"`) || len(key) > maxKeyFieldBytes {
		return key, nil
	}
	item, err := httpsfv.UnmarshalItem([]string{key})
	if err != nil {
		return "", errors.New("it starts with a quote but is not one quoted ASCII string")
	}
	key, _ = item.Value.(string)
	return key, nil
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

func keyInvalid(err error) *problem {
	return &problem{code: CodeKeyInvalid, detail: "The idempotency key is not valid: " + err.Error() + "."}
}

func (p *Profile) keyMissing() *problem {
	var places []string
	for _, name := range p.KeyHeaders {
		places = append(places, "the "+name+" header")
	}
	if p.KeyMember != "" {
		places = append(places, "the body's member "+p.KeyMember)
	}
	return &problem{code: CodeKeyMissing, detail: "This request needs an idempotency key, in " + strings.Join(places, " or ") + "."}
}
