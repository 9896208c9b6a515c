package cli

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/operator"
)

// verdictFlags is the part of resolve's command line that says what happened.
type verdictFlags struct {
	state          onceward.State
	reason, body   string
	bodyFile, step string
	amend          bool
	status         int
	headers        []string
}

func (f *verdictFlags) addFlags(cmd *cobra.Command) {
	addStateFlag(cmd, &f.state, "as", "the `VERDICT`", "completed", "failed", "retryable")
	addFlag(cmd, setText(&f.reason), "reason", "how you know, as `TEXT` that stays on the record")
	addFlag(cmd, setText(&f.step), "step", "give the verdict on the step `NAME`, and not on the whole record")
	cmd.Flags().BoolVar(&f.amend, "amend", false, "correct the response of an earlier verdict")
	cmd.MarkFlagsMutuallyExclusive("step", "amend")
	addFlag(cmd, setText(&f.body), "body", "the body that retries get, or the value of Do or of a step as JSON `TEXT`")
	cmd.Flags().Func("body-file", "take the body from `FILE`, or with - from standard input", once(setText(&f.bodyFile)))
	cmd.MarkFlagsMutuallyExclusive("body", "body-file")
	cmd.Flags().IntVar(&f.status, "status", 0, "the HTTP status `N` that retries get (default 200 for a completed JSON body)")
	cmd.Flags().StringArrayVar(&f.headers, "header", nil, "a header that retries get, as `'Name: value'`; may be repeated")
	_ = cmd.MarkFlagRequired("as")
	_ = cmd.MarkFlagRequired("reason")
}

// flagTerms names the flags of resolve in messages.
var flagTerms = &operator.Terms{
	Reason: "--reason", Status: "--status", Header: "--header", PlainText: "--header 'Content-Type: text/plain'",
	Retryable: "--as retryable", Completed: "--as completed",
	AbsentFrom: "--absent-from", FoundIn: "--found-in", Child: "--child", NoChildren: "--no-children", AllowNoneFound: "--allow-none-found",
}

func (f *verdictFlags) build(stdin io.Reader) (onceward.Verdict, error) {
	body, err := f.readBody(stdin)
	if err != nil {
		return onceward.Verdict{}, err
	}
	draft := operator.Draft{State: f.state, Reason: f.reason, Status: f.status, Headers: f.headers, Body: body, OfStep: f.step != "", Amend: f.amend}
	return draft.Verdict(flagTerms)
}

// readBody returns the body that the flags give.
func (f *verdictFlags) readBody(stdin io.Reader) ([]byte, error) {
	if namesFile(f.body) {
		return nil, usagef("--body %q looks like the name of a file, and would be stored as that text; use --body-file, also if that text is meant", f.body)
	}
	if f.bodyFile == "" {
		return []byte(f.body), nil
	}
	if err := checkPath("--body-file", f.bodyFile); err != nil {
		return nil, err
	}
	body, err := readBodyFile(f.bodyFile, stdin)
	if err != nil {
		return nil, fmt.Errorf("--body-file %q: %w", f.bodyFile, err)
	}
	return body, nil
}
