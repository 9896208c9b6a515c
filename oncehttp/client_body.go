package oncehttp

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"

	"github.com/onceward/onceward"
)

// defaultMaxKeyedBody is the default limit of a body that holds the key, and so is read in memory.
const defaultMaxKeyedBody = 10 << 20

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
	limit := min(int64(s.MaxRequestBytes), math.MaxInt64-1)
	if declared > limit {
		return errUploadTooLarge(limit)
	}
	if declared > maxMemoryFallback {
		if err := s.temp.checkRoom(declared); err != nil {
			return errUploadWithoutRoom(err)
		}
	}
	s.body.expected = declared
	n, err := io.Copy(s.body, io.LimitReader(body, limit+1))
	switch {
	case errors.Is(err, errNoRoom):
		return errUploadWithoutRoom(err)
	case err != nil:
		return fmt.Errorf("reading the request body: %w", err)
	case n > limit:
		return errUploadTooLarge(limit)
	}
	return nil
}

// replaceBody makes text the body that is sent.
func (s *sending) replaceBody(text []byte) error {
	s.body.Close()
	s.body.expected = int64(len(text))
	if _, err := s.body.Write(text); err != nil {
		return errUploadWithoutRoom(err)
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
