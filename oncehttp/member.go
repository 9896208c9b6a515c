package oncehttp

// This file finds the key at Profile.KeyMember. It is as lenient as a handler's
// decoder may be, since a body that the handler accepts and we gave up on would
// run unguarded.

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/httpmsg"
)

const (
	formMediaType = "application/x-www-form-urlencoded"
	// sniffBytes is how much of a body tells text from binary data.
	sniffBytes    = 512
	gzipMagic     = "\x1f\x8b"
	byteOrderMark = "\uFEFF"
)

var (
	errBrokenJSON  = errors.New("it cannot be read, because the body is not valid JSON")
	errBrokenForm  = errors.New("it cannot be read, because the body is not a valid form")
	errOtherFormat = errors.New("it can only be read from a JSON body in UTF-8 or from a form's own field; send one of those, or the key in a header")
	errCompressed  = errors.New("it cannot be read from this compressed body; send it uncompressed, or the key in a header")
	errNotScalar   = errors.New("it is not a string or a number")
	errKeyTooDeep  = fmt.Errorf("it is not in the first %d bytes of the body; send it earlier, or in a header", onceward.MaxParsedBytes)
)

// binaryEncoding matches the media types of structured data that cannot be searched as text.
var binaryEncoding = regexp.MustCompile(`proto|grpc|msgpack|cbor|bson|avro|thrift`)

// findMemberKey reads the body, and sets in.key if it holds one.
func (in *incoming) findMemberKey() *problem {
	if refused := in.readBody(); refused != nil {
		return refused
	}
	size := min(in.content.Len(), onceward.MaxParsedBytes)
	release, refused := in.claimForParsing(size)
	if refused != nil {
		return refused
	}
	defer release()
	head := make([]byte, size)
	if _, err := io.ReadFull(in.content.Reader(), head); err != nil {
		return in.bufferFailed(err)
	}
	key, err := in.keyInContent(head)
	if err == nil {
		in.key = key
		return nil
	}
	// A key that cannot be read does no harm if a header names one.
	unread := []error{errBrokenJSON, errBrokenForm, errOtherFormat, errCompressed, errKeyTooDeep}
	if usual, _, _ := in.Profile.keyIn(in.original.Header, usualKeyHeaders); usual != "" && slices.Contains(unread, err) {
		return nil
	}
	return keyInvalid(err)
}

// keyInContent returns the key, or "" if the body has none. The body begins with head.
func (in *incoming) keyInContent(head []byte) (string, error) {
	p, h := &in.Profile, in.original.Header
	if len(head) == 0 {
		return "", nil
	}
	mediaType := mediaTypeOf(h.Get("Content-Type"))
	// The media type does not decide this: curl sends JSON as a form unless told otherwise.
	isJSON := startsLikeJSON(head)
	isForm := mediaType == formMediaType
	truncated := int64(len(head)) < in.content.Len()
	if truncated && isJSON {
		head = head[:bytes.LastIndexByte(head, ',')+1] // a number that is cut short is another number
	} else if truncated && isForm {
		head = head[:bytes.LastIndexByte(head, '&')+1]
	}

	var key string
	var err error
	switch {
	case isJSON:
		key, err = p.bodyKey(head)
	case isForm:
		key, err = p.formKey(string(head))
	case mediaType == "multipart/form-data":
		return p.multipartKey(h.Get("Content-Type"), in.content.Reader())
	}
	switch {
	case key == "" && truncated && (isJSON || isForm) && (err == nil || errors.Is(err, errBrokenJSON)):
		return "", errKeyTooDeep
	case key != "" || err != nil:
		return key, err
	case httpmsg.Coding(h) != "" && in.content == in.sent && !jsontext.Value(head).IsValid(),
		isJSONType(mediaType) && bytes.HasPrefix(head, []byte(gzipMagic)):
		return "", errCompressed
	case isJSON && bytes.IndexByte(head, 0) < 0:
		return "", nil
	case isForm && !isJSON:
		// A field may hold a JSON document, as "payload" does for GitHub and Slack.
		if text, _ := url.QueryUnescape(string(head)); assignsInText([]byte(text), `"`+p.memberName()) {
			return "", errOtherFormat
		}
	case binaryEncoding.MatchString(mediaType) || assignsInText(head, p.memberName()):
		return "", errOtherFormat
	}
	return "", nil
}

func (p *Profile) memberPath() []string {
	return slices.Collect(jsontext.Pointer(p.KeyMember).Tokens())
}

// memberName returns the last name in KeyMember that is not an array's index.
func (p *Profile) memberName() string {
	path := p.memberPath()
	for len(path) > 1 && strings.Trim(path[len(path)-1], "0123456789") == "" {
		path = path[:len(path)-1]
	}
	return path[len(path)-1]
}

// A keyFinder collects the values that a body has for the member. A name as it is
// written in KeyMember wins; failing that, one in another letter case counts, as it
// does for encoding/json and ASP.NET.
type keyFinder struct {
	profile       *Profile
	exact, folded foundKey
}

type foundKey struct {
	key string
	err error
}

func (f *keyFinder) add(exact bool, key string, err error) {
	found := &f.folded
	if exact {
		found = &f.exact
	}
	switch {
	case found.err != nil:
	case err != nil:
		found.err = err
	case found.key != "" && found.key != key:
		found.err = errTwoKeys
	default:
		found.key, found.err = key, f.profile.checkKey(key)
	}
}

// result returns what was found, or else ifNone as the error.
func (f *keyFinder) result(ifNone error) (string, error) {
	for _, found := range []foundKey{f.exact, f.folded} {
		if found.key != "" || found.err != nil {
			return found.key, found.err
		}
	}
	return "", ifNone
}

func withoutBOM(body []byte) []byte { return bytes.TrimPrefix(body, []byte(byteOrderMark)) }

func startsLikeJSON(body []byte) bool {
	body = bytes.TrimLeft(withoutBOM(body), " \t\r\n")
	return len(body) > 0 && (body[0] == '{' || body[0] == '[')
}

// bodyKey returns the key at KeyMember in a JSON body, or "" if there is none.
func (p *Profile) bodyKey(body []byte) (string, error) {
	finder := keyFinder{profile: p}
	broken := finder.visitDocument(bytes.NewBuffer(withoutBOM(body)))
	// A syntax error is the handler's to report, unless it may hide a key: Python
	// writes and reads NaN, and other decoders allow comments.
	if broken != nil && bytes.Contains(bytes.ToLower(body), []byte(strings.ToLower(p.memberName()))) {
		return finder.result(errBrokenJSON)
	}
	return finder.result(nil)
}

func (f *keyFinder) visitDocument(body io.Reader) error {
	dec := jsontext.NewDecoder(body, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	return f.visit(dec, f.profile.memberPath(), true)
}

// visit consumes one JSON value, and adds each value that is at path in it. The names
// that led to it were as written if exact is set.
func (f *keyFinder) visit(dec *jsontext.Decoder, path []string, exact bool) error {
	if len(path) == 0 {
		return f.addValue(dec, exact)
	}
	kind := dec.PeekKind()
	if kind != '{' && kind != '[' {
		return dec.SkipValue()
	}
	if _, err := dec.ReadToken(); err != nil {
		return err
	}
	wantedIndex, err := strconv.Atoi(path[0])
	if err != nil {
		wantedIndex = -1
	}
	for index := 0; dec.PeekKind() != '}' && dec.PeekKind() != ']'; index++ {
		matches, asWritten := index == wantedIndex, true
		if kind == '{' {
			token, err := dec.ReadToken()
			if err != nil {
				return err
			}
			name := token.String()
			matches, asWritten = strings.EqualFold(name, path[0]), name == path[0]
		}
		if matches {
			err = f.visit(dec, path[1:], exact && asWritten)
		} else {
			err = dec.SkipValue()
		}
		if err != nil {
			return err
		}
	}
	_, err = dec.ReadToken()
	return err
}

// addValue consumes the member's value. A null is no key.
func (f *keyFinder) addValue(dec *jsontext.Decoder, exact bool) error {
	if kind := dec.PeekKind(); kind == '{' || kind == '[' {
		f.add(exact, "", errNotScalar)
		return dec.SkipValue()
	}
	token, err := dec.ReadToken()
	switch token.Kind() {
	case '"', '0':
		f.add(exact, token.String(), nil)
	case 't', 'f':
		f.add(exact, "", errNotScalar)
	}
	return err
}

// fieldMatcher returns a function that tells whether a form's field is the member,
// and whether it is so as written. The member /event/id is event[id] or event.id,
// and /entry/0/id is also entry[][id].
func (p *Profile) fieldMatcher() func(name string) (matches, exact bool) {
	dotted := strings.NewReplacer("[]", ".0", "[", ".", "]", "")
	want := dotted.Replace(strings.Join(p.memberPath(), "."))
	return func(name string) (bool, bool) {
		name = dotted.Replace(name)
		return strings.EqualFold(name, want), name == want
	}
}

// formKey returns the key in a urlencoded form, or "" if there is none.
func (p *Profile) formKey(form string) (string, error) {
	finder, isMember := keyFinder{profile: p}, p.fieldMatcher()
	field := func(pair string) (matches, exact bool, value string) {
		name, value, _ := strings.Cut(pair, "=")
		name, _ = url.QueryUnescape(name)
		matches, exact = isMember(name)
		return matches, exact, value
	}
	var hidden error
	for pair := range strings.SplitSeq(strings.TrimRight(strings.TrimPrefix(form, byteOrderMark), "\r\n"), "&") {
		// Servers disagree on whether a semicolon separates fields.
		if strings.Contains(pair, ";") {
			for piece := range strings.SplitSeq(pair, ";") {
				if matches, _, _ := field(piece); matches {
					hidden = errBrokenForm
				}
			}
			continue
		}
		if matches, exact, value := field(pair); matches {
			key, err := url.QueryUnescape(value)
			if err != nil {
				err = errBrokenForm
			}
			finder.add(exact, key, err)
		}
	}
	return finder.result(hidden)
}

// multipartKey returns the key in a multipart form of any size, or "" if there is none.
func (p *Profile) multipartKey(contentType string, body io.Reader) (string, error) {
	_, params, err := mime.ParseMediaType(contentType)
	if err != nil {
		return "", errBrokenForm
	}
	finder, isMember := keyFinder{profile: p}, p.fieldMatcher()
	parts := multipart.NewReader(body, params["boundary"])
	for {
		part, err := parts.NextPart()
		if err == io.EOF { // a wrapped EOF is a body that was cut short
			return finder.result(nil)
		}
		if err != nil {
			return finder.result(errBrokenForm)
		}
		if matches, exact := isMember(part.FormName()); matches {
			key, err := io.ReadAll(io.LimitReader(part, maxKeyFieldBytes))
			if err != nil {
				return finder.result(errBrokenForm)
			}
			finder.add(exact, string(key), nil)
		}
	}
}

// assignsInText reports whether body is text that gives name a value, as XML, YAML
// or JSON in UTF-16 would.
func assignsInText(body []byte, name string) bool {
	withoutNULs := func(b []byte) []byte { return bytes.ReplaceAll(b, []byte{0}, nil) }
	if name == "" || !strings.HasPrefix(http.DetectContentType(withoutNULs(body[:min(len(body), sniffBytes)])), "text/") {
		return false
	}
	rest, want := bytes.ToLower(withoutNULs(body)), []byte(strings.ToLower(name))
	for {
		before, after, found := bytes.Cut(rest, want)
		if !found {
			return false
		}
		inWord := len(before) > 0 && 'a' <= before[len(before)-1] && before[len(before)-1] <= 'z'
		rest = after
		after = bytes.TrimLeft(after, "\"' \t")
		if !inWord && len(after) > 0 && strings.IndexByte(":=>", after[0]) >= 0 {
			return true
		}
	}
}
