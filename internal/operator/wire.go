package operator

// A request is POST /v1/NAME with the operation's input as JSON. The answer is a
// stream of frames, whose last is an end: without one, the stream was cut short.

import (
	"errors"
	"io/fs"
	"net/url"
	"slices"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	jsonv1 "github.com/go-json-experiment/json/v1"

	"github.com/onceward/onceward"
)

const (
	routePrefix     = "/v1/"
	maxRequestBytes = 16 << 20
)

// frame has one of its fields set.
type frame[Out any] struct {
	Item     *Out
	Progress *progress
	End      *end
}

type progress struct{ Done, Total int64 }

type end struct{ Fault *Fault }

// wire percent-encodes every string, because JSON cannot hold invalid UTF-8 and a key
// can. Zero fields are left out, so that an older service refuses only the requests
// that use what it lacks. A state travels as its number, which every release reads.
var wire = json.JoinOptions(
	json.OmitZeroStructFields(true),
	jsonv1.FormatDurationAsNano(true),
	json.WithMarshalers(json.JoinMarshalers(
		json.MarshalFunc(func(s string) ([]byte, error) { return jsontext.AppendQuote(nil, url.QueryEscape(s)) }),
		json.MarshalFunc(func(s onceward.State) ([]byte, error) { return json.Marshal(uint8(s)) }),
	)),
	json.WithUnmarshalers(json.JoinUnmarshalers(
		json.UnmarshalFunc(unescapeString),
		json.UnmarshalFunc(func(number []byte, s *onceward.State) error { return json.Unmarshal(number, (*uint8)(s)) }),
	)),
)

func unescapeString(quoted []byte, s *string) error {
	escaped, err := jsontext.AppendUnquote(nil, quoted)
	if err != nil {
		return err
	}
	*s, err = url.QueryUnescape(string(escaped))
	return err
}

// sentinels are the errors that still match after crossing the socket.
var sentinels = map[string]error{
	"invalid": onceward.ErrInvalid, "not_found": onceward.ErrNotFound, "changed": onceward.ErrChanged,
	"in_progress": onceward.ErrInProgress, "damaged": onceward.ErrDamaged, "closed": onceward.ErrClosed,
	"unsupported": errors.ErrUnsupported, "exists": fs.ErrExist, "key_needed": onceward.ErrKeyNeeded,
}

// Fault is an error as data, which can be part of an operation's result.
type Fault struct {
	Text  string
	Kinds []string
}

// faultOf returns nil for nil.
func faultOf(err error) *Fault {
	if err == nil {
		return nil
	}
	f := &Fault{Text: err.Error()}
	for kind, sentinel := range sentinels {
		if errors.Is(err, sentinel) {
			f.Kinds = append(f.Kinds, kind)
		}
	}
	return f
}

func (f *Fault) Error() string { return f.Text }

// Is matches the sentinels that the original error did.
func (f *Fault) Is(target error) bool {
	return slices.ContainsFunc(f.Kinds, func(kind string) bool { return errors.Is(sentinels[kind], target) })
}

// Err returns f as an error, which is nil if f is.
func (f *Fault) Err() error {
	if f == nil {
		return nil
	}
	return f
}
