package operator

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// Remote is a store that a service holds, reached through its admin socket.
type Remote struct{ transport *http.Transport }

var ping = define("ping", func(context.Context, *onceward.Store, None, Sink[None]) error { return nil })

// ErrNoService means that nothing listens on the socket, or that there is none.
var ErrNoService = errors.New("no service listens on the admin socket")

// Dial reaches the service that holds the database file at db, and waits until it answers.
func Dial(ctx context.Context, db string) (*Remote, error) {
	path, err := socketPath(db)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoService, err)
	}
	r := &Remote{&http.Transport{
		DisableKeepAlives: true, // so a request is never resent, and a restarted service is found
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			conn, err := dial(ctx, path)
			if err != nil && ctx.Err() == nil {
				err = fmt.Errorf("%w: %w", ErrNoService, err)
			}
			return conn, err
		},
	}}
	if _, err := ping.Call(ctx, r, None{}); err != nil {
		return nil, err
	}
	return r, nil
}

// Close does nothing, because each request has a connection of its own.
func (r *Remote) Close() error { return nil }

func (op Op[In, Out]) runRemotely(ctx context.Context, r *Remote, in In, out Sink[Out]) error {
	body, err := json.Marshal(&in, wire)
	if err != nil {
		return err
	}
	if len(body) > maxRequestBytes {
		return fmt.Errorf("%w: the request has %d bytes, and the admin socket takes %d", onceward.ErrInvalid, len(body), maxRequestBytes)
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://onceward"+routePrefix+op.name, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set(nameHeader, url.QueryEscape(driver.ActorOf(ctx).Name))
	resp, err := r.transport.RoundTrip(req)
	if errors.Is(err, ErrNoService) {
		return err
	} else if err != nil {
		return incompleteAnswer(ctx, err)
	}
	defer resp.Body.Close()
	for dec := jsontext.NewDecoder(resp.Body, wire); ; {
		var f frame[Out]
		switch err := json.UnmarshalDecode(dec, &f); {
		case err != nil:
			return incompleteAnswer(ctx, err)
		case f.End != nil:
			return f.End.Fault.Err()
		case f.Progress != nil:
			out.Progress(f.Progress.Done, f.Progress.Total)
		case f.Item != nil:
			if err := out.Item(*f.Item); err != nil {
				return err
			}
		}
	}
}

func incompleteAnswer(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return fmt.Errorf("the service stopped before it had answered in full, and may have done part of the work; try again: %w", err)
}
