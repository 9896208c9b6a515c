package cli

// This file is how a command is stored: its fingerprint, and its output as a response. Both are
// formats, which later releases must read as they are.

import (
	"errors"
	"io"
	"strconv"
	"strings"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/job"
)

const (
	// maxOutputBytes is for both streams together. It fits in a request to the admin socket.
	maxOutputBytes = 10 << 20
	maxStatus      = 255
)

// The parts of a command's fingerprint.
const (
	partArguments = "arguments"
	partInput     = "input"
)

// inputNotMatched stands for standard input without --match-stdin.
var inputNotMatched = onceward.FingerprintBytes(nil)

// commandFingerprint leaves out the environment and the working folder, which differ between
// cron and the shell in which somebody tries a job again.
func commandFingerprint(args []string, input onceward.Fingerprint) onceward.Fingerprint {
	return onceward.FingerprintParts(
		// No argument can hold a NUL.
		onceward.Part{Name: partArguments, Fingerprint: onceward.FingerprintBytes([]byte(strings.Join(args, "\x00")))},
		onceward.Part{Name: partInput, Fingerprint: input},
	)
}

// A response's body is standard output and then standard error. So the body of an operator's
// verdict, which has neither header, is standard output.
const (
	statusHeader = "Exit-Status"
	stderrHeader = "Stderr-Length"
)

// A transcript is what a repeat gets.
type transcript struct {
	status         int
	stdout, stderr []byte
}

func (t transcript) response() onceward.Response {
	header := map[string][]string{}
	if t.status > 0 {
		header[statusHeader] = []string{strconv.Itoa(t.status)}
	}
	if len(t.stderr) > 0 {
		header[stderrHeader] = []string{strconv.Itoa(len(t.stderr))}
	}
	return onceward.Response{Header: header, Body: append(t.stdout, t.stderr...)}
}

// transcriptOf reads a final record. Its status is 0 if, and only if, the record is completed.
func transcriptOf(rec *onceward.Record) transcript {
	number := func(header string) int {
		n, _ := strconv.Atoi(strings.Join(rec.Response.Header[header], ",")) // zero if there is none
		return max(n, 0)
	}
	body := rec.Response.Body
	split := max(len(body)-number(stderrHeader), 0)
	t := transcript{stdout: body[:split], stderr: body[split:]}
	if rec.State == onceward.StateFailed {
		t.status = number(statusHeader)
		if t.status == 0 || t.status > maxStatus {
			t.status = 1
		}
	}
	return t
}

func (t transcript) replay(stdout, stderr io.Writer) error {
	write := func(to io.Writer, data []byte) error {
		if len(data) == 0 {
			return nil
		}
		_, err := to.Write(data)
		return job.UnlessHungUp(err)
	}
	return errors.Join(write(stdout, t.stdout), write(stderr, t.stderr))
}
