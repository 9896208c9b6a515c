package cli

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/go-json-experiment/json"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/operator"
)

// All of the input is held, so that a bad line can change nothing.
const (
	maxRefs      = 1_000_000
	maxNameBytes = 256 << 20 // their scopes, keys, kinds, labels and operation IDs together
	maxLineBytes = 16 << 20
)

// maxListedIDBytes allows for JSON's three bytes in place of each that is not UTF-8.
const maxListedIDBytes = 3 * 255

// readListed reads the output of list --json. A line that repeats another counts once.
// With forExport, each must also have what the search of an export needs, for step if that is not empty.
func readListed(r io.Reader, forExport bool, step string, limit int) ([]operator.Sought, error) {
	lines := bufio.NewScanner(transform.NewReader(r, unicode.BOMOverride(transform.Nop)))
	lines.Buffer(nil, maxLineBytes)
	searched := 0 // ScanLines alone would search a long line from its start after each read
	lines.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		if !atEOF && bytes.IndexByte(data[searched:], '\n') < 0 {
			searched = len(data)
			return 0, nil, nil
		}
		searched = 0
		return bufio.ScanLines(data, atEOF)
	})
	var (
		refs      []operator.Sought
		seen      = map[operator.Ref]bool{}
		nameBytes int
	)
	n := 1
	for ; lines.Scan(); n++ {
		// Files that were joined have a byte order mark each.
		line := bytes.TrimSpace(bytes.TrimPrefix(lines.Bytes(), []byte("\ufeff")))
		if len(line) == 0 {
			continue
		}
		ref, err := parseListed(line, forExport, step)
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", n, err)
		}
		if seen[ref.Ref] {
			continue
		}
		nameBytes += len(ref.Scope) + len(ref.Key) + len(ref.Kind) + len(ref.Label) + len(ref.OperationID)
		if len(refs) == limit || nameBytes > maxNameBytes {
			return nil, fmt.Errorf("line %d: one run takes %d records and %d MiB of names; resolve the lines before it first",
				n, limit, maxNameBytes>>20)
		}
		refs = append(refs, ref)
		seen[ref.Ref] = true
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return nil, fmt.Errorf("line %d: it is longer than %d MiB; give the output of list --json", n, maxLineBytes>>20)
	}
	return refs, lines.Err()
}

func parseListed(line []byte, forExport bool, step string) (ref operator.Sought, err error) {
	var listed struct {
		nameJSON
		Revision uint64 `json:"revision"`
	}
	if err := decodeLine(line, &listed); err != nil {
		return ref, err
	}
	ref.Ref = operator.Ref{Scope: listed.Scope, Key: listed.Key, Revision: listed.Revision}
	if listed.ScopeBytes != nil {
		ref.Scope = string(listed.ScopeBytes)
	}
	if listed.KeyBytes != nil {
		ref.Key = string(listed.KeyBytes)
	}
	switch {
	case ref.Scope == "" || ref.Key == "":
		return ref, errors.New(`it needs a "scope" and a "key"`)
	case len(ref.Scope) > onceward.MaxScopeBytes || len(ref.Key) > onceward.MaxKeyBytes:
		return ref, errors.New("its scope or key is longer than any record's")
	case ref.Revision == 0:
		return ref, errors.New(`it needs the "revision" that list gave, or the verdict could land on a later attempt`)
	case forExport:
		err = parseOperation(line, step, &ref)
	}
	return ref, err
}

// parseOperation reads the members that the search of an export needs.
func parseOperation(line []byte, step string, r *operator.Sought) error {
	var listed struct {
		Kind        string     `json:"kind"`
		Label       string     `json:"label"`
		OperationID *string    `json:"operation_id"`
		UpdatedAt   time.Time  `json:"updated_at"`
		IDLost      bool       `json:"operation_id_lost"`
		InSteps     bool       `json:"in_steps"`
		Steps       []stepJSON `json:"steps"`
	}
	switch err := decodeLine(line, &listed); {
	case err != nil:
		return err
	case listed.OperationID == nil || listed.UpdatedAt.IsZero():
		return errors.New(`it needs the "operation_id" and "updated_at" that list gave, to be looked for in an export`)
	case len(*listed.OperationID) > maxListedIDBytes:
		return errors.New("its operation ID is longer than any record's")
	}
	rec := onceward.Record{
		Scope: r.Scope, Key: r.Key, Revision: r.Revision, Kind: listed.Kind, Label: listed.Label, UpdatedAt: listed.UpdatedAt,
		OperationID: *listed.OperationID, OperationIDLost: listed.IDLost, InSteps: listed.InSteps,
	}
	for _, s := range listed.Steps {
		rec.Steps = append(rec.Steps, onceward.StepRecord{Name: s.Name, ID: s.ID, State: s.State})
	}
	*r = operator.SoughtOf(&rec, step)
	if len(r.OperationID) > maxListedIDBytes {
		return errors.New("its step's ID is longer than any step's")
	}
	return nil
}

func decodeLine[T any](line []byte, into *T) error {
	err := json.Unmarshal(line, into, json.MatchCaseInsensitiveNames(true))
	if err == nil {
		return nil
	}
	if wrong := new(json.SemanticError); errors.As(err, &wrong) && wrong.JSONPointer != "" {
		return fmt.Errorf("its %q is not as list --json gives it", wrong.JSONPointer.LastToken())
	}
	return errors.New("it is not one whole JSON object in UTF-8; give the output of list --json, and use -c with jq")
}
