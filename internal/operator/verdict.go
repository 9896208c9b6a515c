package operator

// A verdict's body is replayed for as long as the record is kept. So what is plainly a
// mistake is refused here, whichever kind of work the record is of.

import (
	"bytes"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/redact"
)

// MaxBodyBytes is the largest body of a verdict. It fits in a request to the admin socket.
const MaxBodyBytes = 10 << 20

// Terms are what a front end calls its inputs, so that a message can say which to correct.
type Terms struct {
	Reason, Status, Header string
	// PlainText is how to say that a body is plain text.
	PlainText string
	// Retryable and Completed are the choices of those verdicts.
	Retryable, Completed string
	// These name the fields of an [Export].
	AbsentFrom, FoundIn, Child, NoChildren, AllowNoneFound string
}

// mistake is input that cannot be what was meant. It matches [onceward.ErrInvalid].
type mistake string

func (m mistake) Error() string      { return string(m) }
func (mistake) Is(target error) bool { return target == onceward.ErrInvalid }

func mistakef(format string, args ...any) error { return mistake(fmt.Sprintf(format, args...)) }

// Draft is a verdict as an operator types it.
type Draft struct {
	State  onceward.State
	Reason string
	Status int
	// Headers each have the form "Name: value".
	Headers []string
	Body    []byte
	// OfStep means that it is a step's, and Amend that it corrects an earlier verdict.
	OfStep, Amend bool
}

// Verdict returns what the draft says, or an error that matches [onceward.ErrInvalid].
func (d *Draft) Verdict(terms *Terms) (onceward.Verdict, error) {
	v := onceward.Verdict{State: d.State, Reason: strings.TrimSpace(d.Reason)}
	hasBody := len(d.Body) > 0
	answers := d.Status != 0 || hasBody
	switch {
	case v.Reason == "":
		return v, mistakef("%s is blank; say how you know", terms.Reason)
	case d.Amend && d.State == onceward.StateRetryable:
		return v, mistakef("an amendment corrects a response, and never lets work run again; it does not go with %s", terms.Retryable)
	case d.Amend && d.State == onceward.StateCompleted && !answers:
		return v, mistakef("an amendment replaces the whole response, so this one would erase it; give the body, or %s", terms.Status)
	case d.OfStep && (d.Status != 0 || len(d.Headers) > 0):
		return v, mistakef("a step has a value, and no status or headers; leave out %s and %s", terms.Status, terms.Header)
	case d.OfStep && hasBody && d.State != onceward.StateCompleted:
		return v, mistakef("only a step that has completed has a value; leave out the body")
	case d.OfStep && hasBody && !IsJSON(d.Body):
		return v, mistakef("the body is not JSON; give the step's value as JSON (a string is in double quotes)")
	case d.OfStep:
		v.Response.Body = d.Body
		return v, nil
	case d.State == onceward.StateRetryable && (answers || len(d.Headers) > 0):
		return v, mistakef("a retryable record runs again and has no response, so leave out %s, %s and the body", terms.Status, terms.Header)
	case d.Status != 0 && (d.Status < 200 || d.Status > 599):
		return v, mistakef("%s %d is not a final HTTP status, which is from 200 to 599", terms.Status, d.Status)
	case hasBody && (d.Status == http.StatusNoContent || d.Status == http.StatusNotModified):
		return v, mistakef("a %d response has no body; leave it out, or change %s", d.Status, terms.Status)
	case !answers && len(d.Headers) > 0:
		return v, mistakef("%s alone makes no response; add %s", terms.Header, terms.Status)
	}
	header, err := d.header(terms)
	if err != nil {
		return v, err
	}
	if err := d.checkBody(header.Get("Content-Type"), terms); err != nil {
		return v, err
	}
	// A server would call it plain text. Do ignores the header.
	if header["Content-Type"] == nil && IsJSON(d.Body) {
		header.Set("Content-Type", "application/json")
	}
	v.Response = onceward.Response{Status: d.Status, Body: d.Body}
	if len(header) > 0 {
		v.Response.Header = header
	}
	return v, nil
}

var headerLine = regexp.MustCompile("^[ \t]*([-!#$%&'*+.^_`|~0-9A-Za-z]+)[ \t]*:[ \t]*([^\x00-\x08\x0a-\x1f\x7f]*?)[ \t\r\n]*$")

func (d *Draft) header(terms *Terms) (http.Header, error) {
	header := http.Header{}
	for _, line := range d.Headers {
		m := headerLine.FindStringSubmatch(line)
		if m == nil {
			return nil, mistakef("%s %q is not of the form 'Name: value'", terms.Header, line)
		}
		if redact.CredentialHeader(m[1]) {
			return nil, mistakef("cookies and credentials are never stored or replayed; leave out the %s header", m[1])
		}
		header.Add(m[1], m[2])
	}
	return header, nil
}

// checkBody refuses a body that is not JSON and seems meant to be. A Content-Type of
// another kind says that it is meant as it stands.
func (d *Draft) checkBody(contentType string, terms *Terms) error {
	declaredJSON := strings.Contains(strings.ToLower(contentType), "json")
	if len(d.Body) == 0 || IsJSON(d.Body) || contentType != "" && !declaredJSON {
		return nil
	}
	var flaw string
	switch text := bytes.TrimSpace(d.Body); {
	case len(text) == 0:
		flaw = "is blank"
	case human.Unexpanded(string(text)):
		flaw = "is a variable that no shell has expanded"
	case bytes.HasPrefix(text, []byte("HTTP/")):
		flaw = fmt.Sprintf("begins with a status line, which belongs in %s, and the headers in %s", terms.Status, terms.Header)
	case human.Stray(string(text)) != "":
		flaw = human.Stray(string(text))
	case isJSONLines(text) && declaredJSON:
		return nil
	case declaredJSON || text[0] == '{' || text[0] == '[':
		flaw = "is not valid JSON, perhaps because it was cut short or a shell took its quotes"
	case d.State == onceward.StateCompleted && d.Status == 0:
		// Not every record tells whether its work ran under Do.
		return mistakef("the body is not JSON, so work under Do could not replay it. Give the value as JSON "+
			"(a string is in double quotes) or, for an HTTP response, add %s", terms.Status)
	default:
		return nil
	}
	return mistakef("the body %s. Correct it or, if it is meant as it stands, give its type, as in %s", flaw, terms.PlainText)
}

// IsJSON reports whether body is one JSON value.
func IsJSON(body []byte) bool { return jsontext.Value(body).IsValid() }

func isJSONLines(text []byte) bool {
	for line := range bytes.Lines(text) {
		if !IsJSON(line) {
			return false
		}
	}
	return true
}

// WithoutCredentials hides the values of the fields that carry credentials. An earlier
// release stored them, and so can a program that makes its own responses.
func WithoutCredentials(fields map[string][]string) map[string][]string {
	shown := maps.Clone(fields)
	for name := range shown {
		// The middleware stores a field that its handler added to under this suffix.
		if redact.CredentialHeader(strings.TrimSuffix(name, " (added)")) {
			shown[name] = []string{"***"}
		}
	}
	return shown
}
