package outbox

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/onceward/onceward"
)

const (
	// quotedBytes is how much of a refusal's body is kept for the operator.
	quotedBytes = 200
	// drainedBytes is how much of a response is read so that its connection can be reused.
	drainedBytes = 64 << 10
	// tokenChars are those of a header's name.
	tokenChars = "!#$%&'*+-.^_`|~0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
)

// WebhookOptions configures [Webhook]. Only Secrets is required.
type WebhookOptions struct {
	// Secrets each sign every request. Give two while a secret is being replaced.
	Secrets []Secret
	// Header is added to each request. Content-Type is application/json unless it is set here.
	Header http.Header
	// Transport sends the requests. Default: [http.DefaultTransport]. If strangers
	// choose the endpoint, give one that keeps them out of your own network.
	Transport http.RoundTripper
}

// Webhook returns a [Deliver] that posts each message's body to endpoint, signed as
// Standard Webhooks specifies and with its ID in the header webhook-id, which
// oncehttp's webhook profile reads.
//
// Only a 2xx response counts as delivered. A redirect is a failure and is never
// followed, 410 parks the message, and Retry-After lengthens the next delay.
func Webhook(endpoint string, opts WebhookOptions) (Deliver, error) {
	endpoint = strings.TrimSpace(endpoint)
	// An endpoint may hold a token, so no error repeats it.
	if u, err := url.Parse(endpoint); err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" {
		return nil, invalid("the endpoint is not a URL that starts with https:// or http:// and names a host")
	}
	if err := checkSecrets(opts.Secrets); err != nil {
		return nil, err
	}
	w := &webhook{endpoint: endpoint, secrets: slices.Clone(opts.Secrets), header: http.Header{"Content-Type": {"application/json"}}}
	for name, values := range opts.Header {
		if name == "" || strings.Trim(name, tokenChars) != "" {
			return nil, invalid("Header has a name with a colon, a space or the like; give each name apart from its value")
		}
		w.header.Del(name)
		for _, value := range values {
			// A token read from a file ends in a newline, which would fail every delivery.
			value = strings.TrimSpace(value)
			if strings.ContainsAny(value, "\r\n\x00") {
				return nil, invalid("the header %q has a line break or a NUL inside its value", name)
			}
			w.header.Add(name, value)
		}
	}
	w.client.Transport = opts.Transport
	w.client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return w.deliver, nil
}

type webhook struct {
	endpoint string
	secrets  []Secret
	header   http.Header
	client   http.Client
}

func (w *webhook) deliver(ctx context.Context, d Delivery) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, w.endpoint, bytes.NewReader(d.Body))
	if err != nil {
		return err
	}
	timestamp := strconv.FormatInt(time.Now().Unix(), 10)
	signatures := make([]string, len(w.secrets))
	for i, secret := range w.secrets {
		signatures[i] = secret.sign(d.ID, timestamp, d.Body)
	}
	req.Header = w.header.Clone()
	req.Header.Set(headerID, d.ID)
	req.Header.Set(headerTimestamp, timestamp)
	req.Header.Set(headerSignature, strings.Join(signatures, " "))

	resp, err := w.client.Do(req)
	if err != nil {
		if withURL, ok := errors.AsType[*url.Error](err); ok {
			err = withURL.Err
		}
		return fmt.Errorf("posting to %s: %w", req.URL.Host, err)
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(resp.Body, drainedBytes)) // the status is the answer
	if resp.StatusCode/100 == 2 {
		return nil
	}
	err = fmt.Errorf("%s answered %d %q", req.URL.Host, resp.StatusCode, body[:min(len(body), quotedBytes)])
	if resp.StatusCode == http.StatusGone {
		return onceward.Final(err)
	}
	return &retryAfterError{retryAfter(resp.Header.Get("Retry-After")), err}
}

// retryAfterError is a failure whose receiver has said how long to wait before the next attempt.
type retryAfterError struct {
	atLeast time.Duration
	error
}

func (p *retryAfterError) Unwrap() error { return p.error }

func retryAfter(value string) time.Duration {
	if seconds, err := strconv.ParseUint(value, 10, 32); err == nil || errors.Is(err, strconv.ErrRange) {
		return time.Duration(seconds) * time.Second
	}
	if at, err := http.ParseTime(value); err == nil {
		return time.Until(at)
	}
	return 0
}
