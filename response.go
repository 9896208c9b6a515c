package onceward

import (
	"maps"
	"slices"
	"strings"
)

// Response is an outcome as it is stored and replayed. Work that is not HTTP may
// use Body alone. An http.Header can be assigned to Header and Trailer.
type Response struct {
	Status  int
	Header  map[string][]string
	Body    []byte
	Trailer map[string][]string
}

const (
	// maxHeaderBytes bounds the header and trailer together, as net/http does a request's.
	maxHeaderBytes   = 1 << 20
	maxLocationBytes = 8 << 10
)

func (r *Response) empty() bool {
	return r.Status == 0 && len(r.Header) == 0 && len(r.Body) == 0 && len(r.Trailer) == 0
}

func (r *Response) clone() Response {
	fields := func(from map[string][]string) map[string][]string {
		to := maps.Clone(from)
		for name, values := range to {
			to[name] = slices.Clone(values)
		}
		return to
	}
	return Response{Status: r.Status, Header: fields(r.Header), Body: slices.Clone(r.Body), Trailer: fields(r.Trailer)}
}

// fits reports whether the response may be stored whole.
func (r *Response) fits(maxBody int) bool {
	size := 0
	for _, fields := range [...]map[string][]string{r.Header, r.Trailer} {
		for name, values := range fields {
			size += len(name) + 1
			for _, v := range values {
				size += len(v) + 1
			}
		}
	}
	return size <= maxHeaderBytes && len(r.Body) <= maxBody
}

// reference returns what outlives the response: its status and where the result is.
func (r *Response) reference() Response {
	ref := Response{Status: r.Status}
	for name, values := range r.Header {
		if strings.EqualFold(name, "Location") && len(values) > 0 && len(values[0]) <= maxLocationBytes {
			ref.Header = map[string][]string{"Location": {values[0]}}
		}
	}
	return ref
}
