package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strings"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

const maxVerdictBytes = 10 << 20

// Reconciler returns a reconciler that asks endpoint what became of an operation.
// Only a response that has the verdict header decides anything, and for work that
// completed or failed, that response is what retries get.
func Reconciler(endpoint *url.URL) onceward.Reconciler {
	client := &http.Client{
		Transport: newTransport(nil),
		// Whatever a redirect leads to, such as a login page, was not asked.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return oncehttp.Reconciler(func(ctx context.Context, w http.ResponseWriter, rec *onceward.Record) (onceward.Verdict, error) {
		req, err := question(ctx, *endpoint, rec)
		if err != nil {
			return onceward.Verdict{}, withoutURL(err)
		}
		resp, err := client.Do(req)
		if err != nil {
			return onceward.Verdict{}, withoutURL(err)
		}
		defer resp.Body.Close()
		return verdict(w, resp)
	})
}

// question names the operation twice. No client can send the header through the
// proxy, so an endpoint that reads it answers nobody else. The query keeps a
// cache on the way from giving one operation's verdict for another.
func question(ctx context.Context, endpoint url.URL, rec *onceward.Record) (*http.Request, error) {
	if endpoint.RawQuery != "" {
		endpoint.RawQuery += "&"
	}
	query := url.Values{"operation_id": {rec.OperationID}, "scope": {rec.Scope}, "key": {rec.Key}}
	if rec.Label != "" {
		query.Set("label", rec.Label)
	}
	for name, value := range rec.Notes {
		query.Set("note["+name+"]", value)
	}
	if rec.OperationIDLost {
		query.Set("operation_id_lost", "true")
	}
	endpoint.RawQuery += query.Encode()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, endpoint.String(), nil)
	if err != nil {
		return nil, err
	}
	req.Header.Set(operationHeader, rec.OperationID)
	req.Header.Set("Cache-Control", "no-cache, no-store")
	req.Header.Set("Accept-Encoding", "identity")
	return req, nil
}

// withoutURL keeps the endpoint, which may hold a token, out of the log.
func withoutURL(err error) error {
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		err = wrapped.Err
	}
	return fmt.Errorf("asking the reconcile endpoint: %w", err)
}

func verdict(w http.ResponseWriter, resp *http.Response) (onceward.Verdict, error) {
	var none onceward.Verdict
	outcome, err := outcomeIn(resp.Header, verdictHeader)
	if err != nil {
		return none, err
	}
	if outcome == 0 {
		return none, fmt.Errorf("the reconcile endpoint answered %d with no %s header", resp.StatusCode, verdictHeader)
	}
	if outcome == oncehttp.Complete || outcome == oncehttp.Fail { // only these have their body replayed
		detectTruncation(resp)
		defer resp.Body.Close()
	}
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxVerdictBytes+1))
	if err != nil {
		return none, fmt.Errorf("the reconcile endpoint's response was cut off: %w", err)
	}
	v := onceward.Verdict{State: outcome.State(), Reason: resp.Header.Get(causeHeader)}
	switch v.State {
	case onceward.StateUnknown:
		return none, nil
	case onceward.StateRetryable:
		v.Certain, v.WithoutID = affirms(resp.Header, certainHeader), affirms(resp.Header, withoutIDHeader)
		v.MayHaveHappened = affirms(resp.Header, repeatHeader)
		return v, nil
	}
	if omitsResponse(resp.Header) || len(body) > maxVerdictBytes {
		return v, nil // the verdict stands, with no response to replay
	}
	removePrivate(resp.Header)
	resp.Header.Del("Date")
	maps.Copy(w.Header(), resp.Header)
	w.WriteHeader(resp.StatusCode)
	_, err = w.Write(body)
	return v, err
}

// affirms takes only a plain yes, since a wrong one lets the work run twice.
func affirms(h http.Header, name string) bool {
	return strings.EqualFold(strings.Join(h[name], ","), "true")
}
