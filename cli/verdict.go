package cli

import (
	"cmp"
	"errors"
	"net/http"
	"os"
	"os/user"
	"regexp"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
)

// verdictFlags is the part of resolve's command line that says what happened.
type verdictFlags struct {
	state            onceward.State
	reason, by, body string
	status           int
	headers          []string
}

type verdictState struct{ stateFlag }

func (f verdictState) Set(s string) error {
	if f.stateFlag.Set(s) != nil || *f.to == onceward.StateRunning || *f.to == onceward.StateUnknown {
		return errors.New("use completed, failed or retryable")
	}
	return nil
}

func (f *verdictFlags) addFlags(cmd *cobra.Command) {
	addFlag(cmd, verdictState{stateFlag{&f.state}}, "as", "the `VERDICT`: completed, failed or retryable", "completed", "failed", "retryable")
	addFlag(cmd, textFlag{&f.reason}, "reason", "how you know, as `TEXT` that stays on the record")
	addFlag(cmd, textFlag{&f.by}, "by", "the `NAME` of who says so (default your user name)")
	addFlag(cmd, textFlag{&f.body}, "body", "the body that retries get, or the value of Do as JSON `TEXT`")
	cmd.Flags().IntVar(&f.status, "status", 0, "the HTTP status `N` that retries get (default 200 for a completed body)")
	cmd.Flags().StringArrayVar(&f.headers, "header", nil, "a header that retries get, as `'Name: value'`; may be repeated")
	_ = cmd.MarkFlagRequired("as")
	_ = cmd.MarkFlagRequired("reason")
}

var headerLine = regexp.MustCompile("^[ \t]*([-!#$%&'*+.^_`|~0-9A-Za-z]+)[ \t]*:[ \t]*([^\x00-\x08\x0a-\x1f\x7f]*?)[ \t\r\n]*$")

func (f *verdictFlags) build() (onceward.Verdict, error) {
	v := onceward.Verdict{State: f.state, Reason: f.reason, Response: onceward.Response{Status: f.status, Body: []byte(f.body)}}
	answers := f.status != 0 || f.body != ""
	switch {
	case strings.TrimSpace(f.reason) == "":
		return v, usagef("--reason is blank; say how you know")
	case f.state == onceward.StateRetryable && (answers || len(f.headers) > 0):
		return v, usagef("a retryable record runs again and has no response, so leave out --status, --header and --body")
	case f.status != 0 && (f.status < 200 || f.status > 599):
		return v, usagef("--status %d is not a final HTTP status, which is from 200 to 599", f.status)
	case f.body != "" && (f.status == http.StatusNoContent || f.status == http.StatusNotModified):
		return v, usagef("a %d response has no body; leave out --body, or give another --status", f.status)
	case !answers && len(f.headers) > 0:
		return v, usagef("--header alone makes no response; add --status")
	}
	header := http.Header{}
	for _, line := range f.headers {
		m := headerLine.FindStringSubmatch(line)
		if m == nil {
			return v, usagef("--header %q is not of the form 'Name: value'", line)
		}
		header.Add(m[1], m[2])
	}
	if header["Set-Cookie"] != nil {
		return v, usagef("cookies are never stored or replayed; leave out the Set-Cookie header")
	}
	// A server would call it plain text. Do ignores the header.
	if header["Content-Type"] == nil && jsontext.Value(f.body).IsValid() {
		header.Set("Content-Type", "application/json")
	}
	if len(header) > 0 {
		v.Response.Header = header
	}
	return v, nil
}

// author is empty if it cannot be told, and the store then says "operator".
func (f *verdictFlags) author() string {
	name := cmp.Or(f.by, os.Getenv("SUDO_USER"))
	if me, err := user.Current(); name == "" && err == nil {
		return me.Username
	}
	return name
}

// replayAdvice says so if retries may not get what the operator expects. A record does
// not tell whether it belongs to an HTTP route or to Do.
func replayAdvice(v onceward.Verdict) string {
	switch resp := v.Response; {
	case v.State != onceward.StateCompleted || resp.Status != 0:
	case len(resp.Body) == 0:
		return "with no --status or --body, retries are told that the work ran and its response is gone (410, or ErrResponseGone)"
	case !jsontext.Value(resp.Body).IsValid():
		return "--body is not JSON, so HTTP retries get it with status 200, but Do would return ErrResponseGone"
	}
	return ""
}
