package oncesql

// A stored result or message is a line of JSON and then a body, passed through Store.Encrypt.
// Text in that line is a []byte, and so base64, because JSON would change what is not UTF-8.

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/onceward/onceward"
)

const receiptPlace = "oncesql receipt"

// A result is what a committed receipt holds.
type result struct {
	resp onceward.Response
	// gone means that resp has only its status and its Location header.
	gone bool
	// request is the fingerprint of the request that committed. A receipt without one answers any request.
	request *onceward.Fingerprint
}

// withoutResponse keeps what a record keeps of a response that is not stored.
func (r result) withoutResponse() result {
	header := maps.Clone(r.resp.Header)
	maps.DeleteFunc(header, func(name string, _ []string) bool { return !strings.EqualFold(name, "Location") })
	r.resp, r.gone = onceward.Response{Status: r.resp.Status, Header: header}, true
	return r
}

// answers is false for the result of an earlier request, which the store has forgotten.
func (r result) answers(request onceward.Fingerprint) bool {
	return r.request == nil || request.Equal(*r.request)
}

type resultHead struct {
	Status  int                   `json:"status,omitempty"`
	Header  map[string][][]byte   `json:"header,omitempty"`
	Trailer map[string][][]byte   `json:"trailer,omitempty"`
	Gone    bool                  `json:"gone,omitempty"`
	Request *onceward.Fingerprint `json:"request,omitempty"`
}

func (a *attachment) encodeResult(ctx context.Context, id string, r result) ([]byte, error) {
	head := resultHead{
		Status: r.resp.Status, Header: convertFields[[]byte](r.resp.Header), Trailer: convertFields[[]byte](r.resp.Trailer),
		Gone: r.gone, Request: r.request,
	}
	return pack(ctx, a.store, head, r.resp.Body, receiptPlace, id)
}

func (a *attachment) decodeResult(ctx context.Context, id string, stored []byte) (result, error) {
	head, body, err := unpack[resultHead](ctx, a.store, stored, receiptPlace, id)
	if err != nil {
		return result{}, fmt.Errorf("the work has committed, and its receipt cannot be read: %w", err)
	}
	resp := onceward.Response{Status: head.Status, Header: convertFields[string](head.Header), Body: body, Trailer: convertFields[string](head.Trailer)}
	return result{resp: resp, gone: head.Gone, request: head.Request}, nil
}

func convertFields[To, From string | []byte](from map[string][]From) map[string][]To {
	if len(from) == 0 {
		return nil
	}
	to := make(map[string][]To, len(from))
	for name, values := range from {
		to[name] = nil // a name without values is kept: it stands for a header that was removed
		for _, v := range values {
			to[name] = append(to[name], To(v))
		}
	}
	return to
}

func pack[Head resultHead | messageHead](ctx context.Context, store *onceward.Store, head Head, body []byte, place ...string) ([]byte, error) {
	line, err := json.Marshal(head)
	if err != nil {
		return nil, err
	}
	return store.Encrypt(ctx, slices.Concat(line, []byte{'\n'}, body), place...)
}

func unpack[Head resultHead | messageHead](ctx context.Context, store *onceward.Store, stored []byte, place ...string) (head Head, body []byte, err error) {
	plain, err := store.Decrypt(ctx, stored, place...)
	if err != nil {
		return head, nil, err
	}
	line, body, whole := bytes.Cut(plain, []byte{'\n'})
	if !whole || json.Unmarshal(line, &head) != nil {
		return head, nil, fmt.Errorf("%w: the row is not as it was written", onceward.ErrDamaged)
	}
	return head, body, nil
}
