package proxy

import (
	"bytes"
	"fmt"
	"io"
	"mime"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/onceward/onceward/internal/httpmsg"
	"github.com/onceward/onceward/internal/redact"
)

// Notes go to the reconcile endpoint in its URL, so they are few and short.
const (
	maxNotes         = 16
	maxNoteNameBytes = 128
	maxNoteBytes     = 256
	// maxDecodedBytes is how much of a compressed body is searched. The middleware has the same limit for a plain one.
	maxDecodedBytes = 10 << 20
)

var (
	// secretName matches names of secrets that redact does not know as headers, by their letters alone.
	secretName = regexp.MustCompile(`(token|signature|hmac(sha)?|credentials?|passphrase|passcode|passwd|pwd|sessionid|` +
		`cardnumber|cardno|ccnumber|cvv|cvc|securitycode)$|^(pan|pin|otp|ssn)$`)
	// secretValue matches a credential under any name: one with its scheme, or a JSON Web Token.
	secretValue = regexp.MustCompile(`(?i:^(bearer|basic) +[\w.~+/=-]{12,}$)|eyJ[\w-]{8,}\.[\w-]+\.`)
)

func namesSecret(name string) bool {
	return redact.CredentialHeader(name) || secretName.MatchString(letters(name))
}

// Notes picks the parts of a request that are kept on its record, for an operator or the
// reconcile endpoint to look it up by. The zero value picks none.
type Notes struct {
	headers []string
	members []jsontext.Pointer
}

// AddHeader notes a header under its name. credentials are the headers that this proxy is
// known to get credentials in.
func (n *Notes) AddHeader(text string, credentials ...string) error {
	name, err := HeaderName(text)
	if err != nil {
		return err
	}
	known := slices.ContainsFunc(credentials, func(c string) bool { return c != "" && letters(c) == letters(name) })
	if known || namesSecret(name) {
		return fmt.Errorf("%s holds a credential, and notes are stored in the clear; leave it out", name)
	}
	n.headers = append(n.headers, name)
	return n.check(name)
}

// AddMember notes a member of a JSON body, or a form's field, under its JSON Pointer.
func (n *Notes) AddMember(text string) error {
	pointer := jsontext.Pointer(strings.TrimSpace(text))
	if pointer == "" || !pointer.IsValid() {
		return fmt.Errorf("%q is not a JSON Pointer such as /amount or /order/id", text)
	}
	parent := ""
	for name := range pointer.Tokens() {
		if namesSecret(name) || namesSecret(parent+name) { // as in /card/number
			return fmt.Errorf("%q names a secret, and notes are stored in the clear; leave it out", pointer)
		}
		parent = name
	}
	n.members = append(n.members, pointer)
	return n.check(string(pointer))
}

func (n *Notes) check(name string) error {
	switch {
	case len(name) > maxNoteNameBytes:
		return fmt.Errorf("a name has %d bytes, and the limit is %d", len(name), maxNoteNameBytes)
	case len(n.headers)+len(n.members) > maxNotes:
		return fmt.Errorf("at most %d headers and members can be noted", maxNotes)
	}
	return nil
}

// Pick is for [oncehttp.Options.Notes]. It leaves out what the request does not have, and never
// refuses one: judging a body is the upstream's business.
func (n *Notes) Pick(r *http.Request, body []byte) map[string]string {
	notes := map[string]string{}
	add := func(name, value string) {
		if value != "" {
			notes[name] = noteValue(value)
		}
	}
	for _, name := range n.headers {
		if name == "Host" { // net/http moves it out of the header
			add(name, r.Host)
		} else {
			add(name, strings.Join(r.Header[name], ", "))
		}
	}
	if len(n.members) > 0 {
		find := memberFinder(r.Header, body)
		for _, pointer := range n.members {
			add(string(pointer), find(slices.Collect(pointer.Tokens())))
		}
	}
	return notes
}

func noteValue(value string) string {
	const ellipsis = "..."
	// A value can be as large as the body, and only its start is kept.
	value = value[:min(len(value), redact.MaxTextBytes)]
	if secretValue.MatchString(value) {
		return "REDACTED"
	}
	value = redact.URLs(value)
	if len(value) > maxNoteBytes {
		return strings.ToValidUTF8(value[:maxNoteBytes-len(ellipsis)], "") + ellipsis
	}
	return strings.Clone(value)
}

// memberFinder returns a function that gives the value at a path in the body, or "".
func memberFinder(h http.Header, body []byte) func(path []string) string {
	if coding := httpmsg.Coding(h); coding != "" {
		content, err := httpmsg.Decode(coding, bytes.NewReader(body))
		body = nil
		if err == nil {
			body, _ = io.ReadAll(io.LimitReader(content, maxDecodedBytes+1)) // what is cut short is not valid
		}
	}
	if len(body) > maxDecodedBytes {
		body = nil
	}
	body = bytes.TrimLeft(body, "\uFEFF \t\r\n")
	// The media type does not decide this: curl sends JSON as a form unless told otherwise.
	if bytes.HasPrefix(body, []byte("{")) || bytes.HasPrefix(body, []byte("[")) {
		return func(path []string) string { return jsonMember(body, path) }
	}
	var form url.Values
	if mediaType, _, _ := mime.ParseMediaType(h.Get("Content-Type")); mediaType == "application/x-www-form-urlencoded" {
		form, _ = url.ParseQuery(string(body)) // the fields that are sound still count
	}
	return func(path []string) string {
		field := path[0]
		for _, name := range path[1:] {
			field += "[" + name + "]"
		}
		return strings.Join(form[field], ", ")
	}
}

// jsonMember returns a string's text, or a number or a boolean as it is written. An object or an
// array gives nothing, because a secret could be anywhere in it.
func jsonMember(value jsontext.Value, path []string) string {
	for _, name := range path {
		value = jsonChild(value, name)
	}
	switch value.Kind() {
	case '"':
		text, _ := jsontext.AppendUnquote(nil, value) // invalid UTF-8 is replaced
		return string(text)
	case '0', 't', 'f':
		return string(value)
	}
	return ""
}

// jsonChild returns a member or an element, or nil. Of two members with one name it takes the
// last, as most decoders do.
func jsonChild(parent jsontext.Value, name string) (child jsontext.Value) {
	dec := jsontext.NewDecoder(bytes.NewBuffer(parent), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	first, err := dec.ReadToken()
	container := first.Kind()
	if err != nil || container != '{' && container != '[' {
		return nil
	}
	for i := 0; dec.PeekKind() != '}' && dec.PeekKind() != ']'; i++ {
		here := strconv.Itoa(i)
		if container == '{' {
			token, err := dec.ReadToken()
			if err != nil {
				return nil
			}
			here = token.String()
		}
		value, err := dec.ReadValue()
		if err != nil {
			return nil
		}
		if here == name {
			end := int(dec.InputOffset())
			child = parent[end-len(value) : end]
		}
	}
	return child
}
