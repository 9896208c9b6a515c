package cli

import (
	"time"
	"unicode/utf8"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/operator"
)

// nameJSON names a record. JSON cannot hold invalid UTF-8, so such a scope or key is
// also given in base64, which is what resolve reads.
type nameJSON struct {
	Scope      string `json:"scope"`
	Key        string `json:"key"`
	ScopeBytes []byte `json:"scope_base64,omitzero"`
	KeyBytes   []byte `json:"key_base64,omitzero"`
}

func nameObject(scope, key string) nameJSON {
	inexact := func(s string) []byte {
		if utf8.ValidString(s) {
			return nil
		}
		return []byte(s)
	}
	return nameJSON{scope, key, inexact(scope), inexact(key)}
}

type recordJSON struct {
	nameJSON
	State       onceward.State    `json:"state"`
	Revision    uint64            `json:"revision"`
	Kind        string            `json:"kind"`
	Attempt     int               `json:"attempt"`
	OperationID string            `json:"operation_id"`
	Fingerprint string            `json:"fingerprint"`
	Notes       map[string]string `json:"notes,omitempty"`

	Label           string        `json:"label,omitzero"`
	InputBytes      int           `json:"input_bytes,omitzero"`
	OperationIDLost bool          `json:"operation_id_lost,omitzero"`
	Unfinished      bool          `json:"unfinished,omitzero"`
	InSteps         bool          `json:"in_steps,omitzero"`
	Steps           []stepJSON    `json:"steps,omitzero"`
	History         []historyJSON `json:"history,omitzero"`

	Error      string    `json:"error,omitzero"`
	ErrorAt    time.Time `json:"error_at,omitzero"`
	ResolvedBy string    `json:"resolved_by,omitzero"`
	Reason     string    `json:"reason,omitzero"`
	ResolvedAt time.Time `json:"resolved_at,omitzero"`

	CreatedAt time.Time `json:"created_at"`
	UpdatedAt time.Time `json:"updated_at"`
	Deadline  time.Time `json:"deadline,omitzero"`
	Overdue   bool      `json:"overdue,omitzero"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
	TTL       float64   `json:"ttl_seconds"`

	Response responseJSON `json:"response,omitzero"`
}

type responseJSON struct {
	Gone   bool                `json:"gone,omitzero"`
	Status int                 `json:"status,omitzero"`
	Header map[string][]string `json:"header,omitempty"`
	bodyJSON
	Trailer map[string][]string `json:"trailer,omitempty"`
}

// bodyJSON has a body as text or, if it is not valid UTF-8, in base64.
type bodyJSON struct {
	Body      string `json:"body,omitzero"`
	BodyBytes []byte `json:"body_base64,omitzero"`
}

func bodyObject(body []byte) bodyJSON {
	if utf8.Valid(body) {
		return bodyJSON{Body: string(body)}
	}
	return bodyJSON{BodyBytes: body}
}

// recordObject leaves out the input, which is a request and may hold secrets.
func recordObject(e operator.Entry) recordJSON {
	r := e.Record
	response := responseJSON{Gone: r.ResponseGone, Status: r.Response.Status, bodyJSON: bodyObject(r.Response.Body)}
	if len(r.Response.Header) > 0 || len(r.Response.Trailer) > 0 {
		response.Header, response.Trailer = operator.WithoutCredentials(r.Response.Header), operator.WithoutCredentials(r.Response.Trailer)
	}
	return recordJSON{
		nameJSON: nameObject(r.Scope, r.Key), State: r.State, Revision: r.Revision, Kind: r.Kind,
		Attempt: r.Attempt, OperationID: r.OperationID, Fingerprint: r.Fingerprint.String(), Notes: r.Notes,
		Error: r.Error, ErrorAt: r.ErrorAt.UTC(), ResolvedBy: r.ResolvedBy, Reason: r.Reason, ResolvedAt: r.ResolvedAt.UTC(),
		CreatedAt: r.CreatedAt.UTC(), UpdatedAt: r.UpdatedAt.UTC(), Deadline: r.Deadline.UTC(), Overdue: r.Overdue,
		ExpiresAt: r.ExpiresAt.UTC(), TTL: r.TTL.Seconds(), Response: response,
		Label: r.Label, InputBytes: e.InputBytes, OperationIDLost: r.OperationIDLost, Unfinished: r.Unfinished,
		InSteps: r.InSteps, Steps: stepObjects(r.Steps), History: historyObjects(r.History),
	}
}
