package oncehttp

// A client follows a 307 or a 308 by sending its request again, key and all, to another URL.
// The redirect is stored like any response, because a handler may have worked before it sent
// it. The request that follows it then takes over the key, and keeps the redirect in a note,
// so that a retry which starts again at the first URL is led to the same answer.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/onceward/onceward"
)

// redirectNote begins the name of a note, which ends in the fingerprint of the request that
// was redirected. Its value is the status, a space and the location. It is part of the file format.
const redirectNote = "redirect of "

// runPastRedirects is Store.Run for a key whose record may be a redirect, or have replaced one.
func (c *call) runPastRedirects(ctx context.Context, req onceward.Request, work func(context.Context, *onceward.Claim) error) (*onceward.Record, error) {
	rec, err := c.store.Run(ctx, req, work)
	if c.out != nil {
		return nil, err
	}
	holder, mismatch := rec, errors.Is(err, onceward.ErrMismatch)
	if mismatch {
		holder, _ = c.store.Get(ctx, req.Scope, req.Key) // without it, the mismatch stands
	}
	switch {
	case holder == nil:
	case c.followsRedirect(holder, mismatch):
		return c.store.Run(ctx, replacing(req, holder), work)
	case !mismatch:
	case holder.Kind == req.Kind && holder.Fingerprint.Equal(req.Fingerprint):
		return c.store.Run(ctx, req, work) // a duplicate has just replaced the redirect
	default:
		if redirect := notedRedirect(holder, req.Fingerprint); redirect != nil {
			return redirect, nil
		}
	}
	return rec, err
}

// followsRedirect reports whether rec holds a redirect to the URL of this request.
func (c *call) followsRedirect(rec *onceward.Record, mismatch bool) bool {
	status := rec.Response.Status
	keepsMethod := status == http.StatusTemporaryRedirect || status == http.StatusPermanentRedirect
	// Many clients keep PUT and DELETE after a 301. But one that leads back to the same
	// request is a form's way to a GET, and a retry must not pass for following it.
	follows := keepsMethod || status == http.StatusMovedPermanently && mismatch
	if rec.State != onceward.StateCompleted || !follows {
		return false
	}
	target, err := url.Parse(fieldValue(rec.Response.Header, "Location"))
	if err != nil || *target == (url.URL{}) || target.Query().Encode() != c.r.URL.Query().Encode() {
		return false
	}
	if target.Host != "" && !sentTo(c.r, target.Hostname()) {
		return false
	}
	targetPath := normalPath(target.EscapedPath())
	switch {
	case strings.HasPrefix(targetPath, "/"):
		return targetPath == requestPath(c.r)
	case target.Host != "":
		return targetPath == "" && requestPath(c.r) == "/"
	}
	// The record does not have the URL that a relative location starts from.
	return mismatch && strings.HasSuffix(requestPath(c.r), strings.TrimLeft(targetPath, "./"))
}

// sentTo reports whether r's client asked for a host of this name.
func sentTo(r *http.Request, name string) bool {
	for _, host := range []string{r.Host, r.Header.Get("X-Forwarded-Host")} {
		if strings.EqualFold((&url.URL{Host: host}).Hostname(), name) {
			return true
		}
	}
	return false
}

// replacing returns req as the successor of a redirect. It is still the same operation.
func replacing(req onceward.Request, redirect *onceward.Record) onceward.Request {
	notes := map[string]string{}
	maps.Copy(notes, redirect.Notes)
	maps.Copy(notes, req.Notes)
	name := redirectNote + redirect.Fingerprint.String()
	notes[name] = fmt.Sprintf("%d %s", redirect.Response.Status, fieldValue(redirect.Response.Header, "Location"))
	if checks.Notes(notes) != nil {
		notes = req.Notes // a retry at the first URL is then refused as a mismatch
	}
	req.Replaces, req.OperationID, req.Notes = redirect.Revision, redirect.OperationID, notes
	return req
}

// notedRedirect returns, as a record to replay, the redirect that a request with this
// fingerprint got before rec replaced it. It returns nil if there was none.
func notedRedirect(rec *onceward.Record, fingerprint onceward.Fingerprint) *onceward.Record {
	for _, digest := range []string{fingerprint.String(), fingerprint.Former().String()} {
		code, location, _ := strings.Cut(rec.Notes[redirectNote+digest], " ")
		if status, err := strconv.Atoi(code); err == nil {
			resp := onceward.Response{Status: status, Header: http.Header{"Location": {location}}}
			return &onceward.Record{State: onceward.StateCompleted, Response: resp}
		}
	}
	return nil
}
