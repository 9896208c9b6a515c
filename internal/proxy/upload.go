package proxy

import (
	"io"
	"net/http"
	"sync/atomic"
)

// An upload is the body of a client's request.
type upload struct {
	io.ReadCloser
	ended     atomic.Bool
	forwarded bool // it is the transport's to read
}

func (u *upload) Read(p []byte) (int, error) {
	// http.Transport reads once more after the end, by when the server may have
	// closed the body. That error would cut off the response.
	if u.ended.Load() {
		return 0, io.EOF
	}
	n, err := u.ReadCloser.Read(p)
	u.ended.Store(err == io.EOF)
	return n, err
}

// withUploads gives next each body as an upload, and reads out that of a request
// which was refused. Many clients send all of it before they look for an answer,
// and would get a broken pipe in place of a 413 or 503. The body timeout bounds this.
func withUploads(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength == 0 {
			next.ServeHTTP(w, r)
			return
		}
		body := &upload{ReadCloser: r.Body}
		r = r.WithContext(r.Context()) // a copy: the server looks at its own's Body
		r.Body = body
		next.ServeHTTP(w, r)
		if !body.forwarded && !body.ended.Load() && http.NewResponseController(w).Flush() == nil {
			_, _ = io.Copy(io.Discard, body) // however it ends, the client has had its answer
		}
	})
}
