package cli

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/user"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/redact"
)

// verdictFlags is the part of resolve's command line that says what happened.
type verdictFlags struct {
	state            onceward.State
	reason, by, body string
	bodyFile         string
	status           int
	headers          []string
}

func (f *verdictFlags) addFlags(cmd *cobra.Command) {
	addStateFlag(cmd, &f.state, "as", "the `VERDICT`", "completed", "failed", "retryable")
	addFlag(cmd, setText(&f.reason), "reason", "how you know, as `TEXT` that stays on the record")
	addFlag(cmd, setText(&f.by), "by", "the `NAME` of who says so (default your user name)")
	addFlag(cmd, setText(&f.body), "body", "the body that retries get, or the value of Do as JSON `TEXT`")
	cmd.Flags().Func("body-file", "take the body from `FILE`, or with - from standard input", once(setText(&f.bodyFile)))
	cmd.MarkFlagsMutuallyExclusive("body", "body-file")
	cmd.Flags().IntVar(&f.status, "status", 0, "the HTTP status `N` that retries get (default 200 for a completed JSON body)")
	cmd.Flags().StringArrayVar(&f.headers, "header", nil, "a header that retries get, as `'Name: value'`; may be repeated")
	_ = cmd.MarkFlagRequired("as")
	_ = cmd.MarkFlagRequired("reason")
}

var headerLine = regexp.MustCompile("^[ \t]*([-!#$%&'*+.^_`|~0-9A-Za-z]+)[ \t]*:[ \t]*([^\x00-\x08\x0a-\x1f\x7f]*?)[ \t\r\n]*$")

func (f *verdictFlags) build(stdin io.Reader) (onceward.Verdict, error) {
	v := onceward.Verdict{State: f.state, Reason: strings.TrimSpace(f.reason)}
	hasBody := f.body != "" || f.bodyFile != ""
	answers := f.status != 0 || hasBody
	switch {
	case v.Reason == "":
		return v, usagef("--reason is blank; say how you know")
	case f.state == onceward.StateRetryable && (answers || len(f.headers) > 0):
		return v, usagef("a retryable record runs again and has no response, so leave out --status, --header and the body")
	case f.status != 0 && (f.status < 200 || f.status > 599):
		return v, usagef("--status %d is not a final HTTP status, which is from 200 to 599", f.status)
	case hasBody && (f.status == http.StatusNoContent || f.status == http.StatusNotModified):
		return v, usagef("a %d response has no body; leave it out, or give another --status", f.status)
	case !answers && len(f.headers) > 0:
		return v, usagef("--header alone makes no response; add --status")
	}
	header, err := f.header()
	if err != nil {
		return v, err
	}
	body, err := f.readBody(stdin, header.Get("Content-Type"))
	if err != nil {
		return v, err
	}
	// A server would call it plain text. Do ignores the header.
	if header["Content-Type"] == nil && isJSON(body) {
		header.Set("Content-Type", "application/json")
	}
	v.Response = onceward.Response{Status: f.status, Body: body}
	if len(header) > 0 {
		v.Response.Header = header
	}
	return v, nil
}

func (f *verdictFlags) header() (http.Header, error) {
	header := http.Header{}
	for _, line := range f.headers {
		m := headerLine.FindStringSubmatch(line)
		if m == nil {
			return nil, usagef("--header %q is not of the form 'Name: value'", line)
		}
		if redact.CredentialHeader(m[1]) {
			return nil, usagef("cookies and credentials are never stored or replayed; leave out the %s header", m[1])
		}
		header.Add(m[1], m[2])
	}
	return header, nil
}

// readBody returns the body that the flags give, unless it is plainly a mistake.
func (f *verdictFlags) readBody(stdin io.Reader, contentType string) (body []byte, err error) {
	switch {
	case f.bodyFile != "":
		if err := checkPath("--body-file", f.bodyFile); err != nil {
			return nil, err
		}
		if body, err = readBodyFile(f.bodyFile, stdin); err != nil {
			return nil, fmt.Errorf("--body-file %q: %w", f.bodyFile, err)
		}
	case namesFile(f.body):
		return nil, usagef("--body %q looks like the name of a file, and would be stored as that text; use --body-file, also if that text is meant", f.body)
	default:
		body = []byte(f.body)
	}
	if err := checkBody(body, contentType); err != nil {
		return nil, err
	}
	// Not every record tells whether its work ran under Do.
	if f.state == onceward.StateCompleted && len(body) > 0 && !isJSON(body) && f.status == 0 && contentType == "" {
		return nil, usagef(`the body is not JSON, so work under Do could not replay it. Give the value as JSON (a string is in double quotes) or, for an HTTP response, add --status`)
	}
	return body, nil
}

// author is empty if it cannot be told, and the store then says "operator".
func (f *verdictFlags) author() string {
	name := cmp.Or(strings.TrimSpace(f.by), os.Getenv("SUDO_USER"))
	if me, err := user.Current(); name == "" && err == nil {
		return me.Username
	}
	return name
}
