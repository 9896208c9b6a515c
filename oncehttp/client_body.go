package oncehttp

import (
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/onceward/onceward"
)

// bufferBody copies the body of an outgoing request to s.body, and closes it.
func (s *sending) bufferBody(r *http.Request) error {
	if r.Body == nil {
		return nil
	}
	err := s.copyBody(r.Body, r.ContentLength)
	if err == nil && s.body.Len() == 0 && r.GetBody != nil { // this request value has been sent before
		var again io.ReadCloser
		again, err = r.GetBody()
		if err != nil {
			return fmt.Errorf("reading the request body: %w", err)
		}
		err = s.copyBody(again, r.ContentLength)
	}
	if err == nil && r.ContentLength > 0 && r.ContentLength != s.body.Len() {
		return invalid("the request's ContentLength is %d, but its body has %d bytes", r.ContentLength, s.body.Len())
	}
	return err
}

// copyBody refuses a body without reading it if its declared length cannot fit.
func (s *sending) copyBody(body io.ReadCloser, declared int64) error {
	defer body.Close()
	limit := int64(s.MaxRequestBytes)
	if declared > limit {
		return errUploadTooLarge(limit)
	}
	err := s.body.expect(declared)
	if err == nil {
		err = fill(s.body, body, limit)
	}
	switch {
	case errors.Is(err, errTooLarge):
		return errUploadTooLarge(limit)
	case errors.Is(err, errNoRoom):
		return errUploadWithoutRoom(err)
	case err != nil:
		return fmt.Errorf("reading the request body: %w", err)
	}
	return nil
}

func errUploadTooLarge(limit int64) error {
	return invalid("the request body is larger than %d bytes: raise ClientOptions.MaxRequestBytes", limit)
}

func errUploadWithoutRoom(cause error) error {
	return fmt.Errorf("%w: the request was not sent: %w; try again when other uploads have ended, or change ClientOptions.MaxTempBytes or TempDir",
		onceward.ErrUnavailable, cause)
}
