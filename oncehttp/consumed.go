package oncehttp

// This file tells whether something in front of the guard has read a request's
// body and not put it back. A fingerprint of what is left would let a changed
// amount pass as a retry.

import (
	"bytes"
	"io"
	"net/http"
	"reflect"
	"strings"
)

// maxBodyWrappers is how many readers deep inspectBody looks.
const maxBodyWrappers = 8

// A bodyOrigin is what can be told of a body before the guard reads it.
type bodyOrigin struct {
	// direct means that only net/http's own readers lie between the guard and the
	// connection, so that nothing can have decoded the body or put part of it back.
	direct bool
	// chunked means that net/http's chunk decoder was found, and started that
	// somebody has read from it.
	chunked, started bool
}

// inspectBody follows a body through its wrappers. It needs reflection because an
// empty chunked body and a consumed one behave alike. If net/http's types change it
// finds nothing, and consumed refuses both.
func inspectBody(body io.Reader) bodyOrigin {
	origin := bodyOrigin{direct: true}
	v := reflect.ValueOf(body)
	for range maxBodyWrappers {
		v = reflect.Indirect(v)
		if v.Kind() != reflect.Struct || body == http.NoBody {
			break
		}
		t := v.Type()
		fromHTTP := strings.HasPrefix(t.PkgPath(), "net/http")
		if fromHTTP && t.Name() == "chunkedReader" {
			origin.chunked = true
			// All its state starts at zero, except for the connection's reader.
			for _, field := range v.Fields() {
				origin.started = origin.started || field.Kind() != reflect.Pointer && !field.IsZero()
			}
			return origin
		}
		origin.direct = origin.direct && fromHTTP
		inner := wrappedReader(v)
		if !inner.IsValid() || fromHTTP && inner.Type() == reflect.TypeFor[*io.LimitedReader]() {
			return origin
		}
		v = inner
	}
	return bodyOrigin{}
}

// wrappedReader returns the first reader that a struct holds in an interface.
func wrappedReader(v reflect.Value) reflect.Value {
	for i := range v.NumField() {
		if field := v.Field(i); field.Kind() == reflect.Interface && field.Type().Implements(reflect.TypeFor[io.Reader]()) {
			return field.Elem()
		}
	}
	return reflect.Value{}
}

// consumed reports whether read, which is all that r's body gave, is known or
// likely to be less than the client sent.
func (o bodyOrigin) consumed(r *http.Request, read *buffer) bool {
	if o.direct && (o.started || read.Len() < r.ContentLength) {
		return true
	}
	if read.Len() > 0 {
		// A JSON decoder leaves the line end that follows its value.
		return !o.direct && read.Len() <= int64(len("\r\n")) && len(bytes.TrimSpace(read.data)) == 0 &&
			(o.started || read.Len() < r.ContentLength)
	}
	switch {
	case r.MultipartForm != nil || r.ContentLength > 0:
		return true
	case r.ContentLength == 0:
		return false
	case o.chunked:
		return o.started
	}
	return r.Header.Get("Content-Type") != ""
}

func bodyConsumed() *problem {
	return &problem{code: CodeBodyUnreadable, status: http.StatusInternalServerError,
		detail: "The server consumed the request body before its idempotency check, so nothing was done. " +
			"Whatever reads the body first must put it back. Send a request that has no body with Content-Length: 0."}
}
