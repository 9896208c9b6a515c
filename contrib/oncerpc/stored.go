package oncerpc

// A call's stored form is a response whose body is a message as onceward.Do would store it:
// the reply of a completed call, or the google.rpc.Status of a failed one. Its status is the
// gRPC code, and its header and trailer are Metadata. So any of the libraries replays what
// another stored, and onceward.Completed makes a verdict.

import (
	"errors"
	"slices"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/status"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/adapter"
	"github.com/onceward/onceward/onceproto"
)

// Failed returns the verdict that a call failed for good, with the status that its retries get.
// For a call that succeeded, give its reply to [onceward.Completed].
func Failed(st *status.Status) (onceward.Verdict, error) {
	if codeOf(st) == code.Code_OK {
		return onceward.Verdict{}, invalid("a failure needs a status other than OK")
	}
	resp, err := encode(&Reply{Status: st})
	return onceward.Verdict{State: onceward.StateFailed, Response: resp}, err
}

// encode returns a response without its body, and an error, if the message cannot be encoded.
func encode(r *Reply) (resp onceward.Response, err error) {
	resp = onceward.Response{Status: int(r.Status.GetCode()), Header: replayable(r.Header), Trailer: replayable(r.Trailer)}
	switch {
	case r.Status != nil:
		message := strings.ToValidUTF8(r.Status.GetMessage(), "\uFFFD")
		resp.Body, err = onceproto.Marshal(&status.Status{Code: r.Status.GetCode(), Message: message, Details: r.Status.GetDetails()})
	case r.Message == nil:
		err = errors.New("the reply is not a protobuf message")
	default:
		resp.Body, err = onceproto.Marshal(r.Message)
	}
	return resp, err
}

// decode filters the metadata again, because verdicts and handlers that settle by hand bypass encode.
func decode(call *Call, state onceward.State, resp onceward.Response) (r *Reply, err error) {
	r = &Reply{Header: replayable(resp.Header), Trailer: replayable(resp.Trailer)}
	schema := call.schema()
	switch {
	case state == onceward.StateFailed:
		r.Status = &status.Status{}
		err = onceproto.Unmarshal(resp.Body, r.Status)
		if err == nil && codeOf(r.Status) == code.Code_OK {
			err = errors.New("the stored status has no code")
		}
	case schema == nil:
		r.Message, err = onceproto.UnmarshalNew(resp.Body)
	default:
		r.Message = newMessage(schema.Output())
		// A verdict need not spell out a reply that has no fields.
		if len(resp.Body) > 0 || schema.Output().Fields().Len() > 0 {
			err = onceproto.Unmarshal(resp.Body, r.Message)
		}
	}
	return r, err
}

// transportNames describe one response's way over one connection.
var transportNames = []string{
	"connection", "content-encoding", "content-length", "content-type", "date", "keep-alive",
	"proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", ReplayedMetadata,
}

// replayable returns a copy of metadata without what is only for the first caller.
func replayable(metadata map[string][]string) Metadata {
	kept := Metadata{}
	for name, values := range metadata {
		name = strings.ToLower(name)
		reserved := strings.HasPrefix(name, "grpc-") || strings.HasPrefix(name, "connect-") || slices.Contains(transportNames, name)
		if !reserved && !adapter.IsCredentialHeader(strings.TrimSuffix(name, "-bin")) {
			kept.Append(name, values...)
		}
	}
	return kept
}
