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

// These notes are part of the file format.
const (
	// redirectNote begins the name of a note, which ends in the fingerprint of the request that
	// was redirected. Its value is the status, that request's host name, which may be empty, and
	// the location, with a space between each two.
	redirectNote = "redirect of "
	// redirectHostNote is the host name of the request whose response is a redirect.
	redirectHostNote = "redirect at"
)

// keepsMethod reports whether a client may follow a redirect with the same request. Many
// keep PUT and DELETE after a 301.
func keepsMethod(status int) bool {
	return status == http.StatusTemporaryRedirect || status == http.StatusPermanentRedirect || status == http.StatusMovedPermanently
}

// noteRedirectHost comes before a response is stored. A record has only a digest of its
// host's name, and the request that replaces it may go to another.
func (c *call) noteRedirectHost(ctx context.Context, claim *onceward.Claim, status int) {
	if host := hostName(c.r); host != "" && keepsMethod(status) {
		_ = claim.Note(ctx, redirectHostNote, host) // without it, the redirect is replayed to any host
	}
}

// runPastRedirects is Store.Run for a key whose record may be a redirect, or have replaced one.
func (c *call) runPastRedirects(ctx context.Context, req onceward.Request, work func(context.Context, *onceward.Claim) error) (*onceward.Record, error) {
	rec, err := c.store.Run(ctx, req, work)
	if c.out != nil {
		return nil, err
	}
	holder := rec
	mismatch, _ := errors.AsType[*onceward.MismatchError](err)
	if mismatch != nil {
		holder, _ = c.store.Get(ctx, req.Scope, req.Key) // without it, the mismatch stands
	}
	switch {
	case holder == nil:
		return rec, err
	case c.followsRedirect(holder, mismatch):
		return c.store.Run(ctx, replacing(req, holder), work)
	case mismatch == nil:
		return rec, err
	}
	if redirect := notedRedirect(holder, req); redirect != nil {
		return redirect, nil
	}
	if holder.Kind == req.Kind && holder.Fingerprint.Equal(req.Fingerprint) {
		return c.store.Run(ctx, req, work) // a duplicate may just have replaced a redirect
	}
	return rec, err
}

// followsRedirect reports whether rec holds a redirect to the URL of this request. The
// mismatch is nil if the store took the request for a retry.
func (c *call) followsRedirect(rec *onceward.Record, mismatch *onceward.MismatchError) bool {
	status := rec.Response.Status
	if rec.State != onceward.StateCompleted || !keepsMethod(status) {
		return false
	}
	if n := len(rec.History); n > 0 && rec.History[n-1].By != "" {
		return false // a verdict gave it, and said that the work has happened
	}
	if status == http.StatusMovedPermanently && mismatch == nil {
		return false // it leads back to a form, for a GET
	}
	target, err := url.Parse(fieldValue(rec.Response.Header, "Location"))
	if err != nil || *target == (url.URL{}) || target.Query().Encode() != c.r.URL.Query().Encode() {
		return false
	}
	if target.Host != "" && !sentTo(c.r, target.Hostname()) {
		return false
	}
	if target.Host == "" && mismatch != nil && mismatch.Part == "destination" {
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
	return mismatch != nil && strings.HasSuffix(requestPath(c.r), strings.TrimLeft(targetPath, "./"))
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
	notes[name] = fmt.Sprintf("%d %s %s", redirect.Response.Status, notes[redirectHostNote], fieldValue(redirect.Response.Header, "Location"))
	delete(notes, redirectHostNote)
	if validate(onceward.Request{Notes: notes}) != nil {
		notes = req.Notes // a retry at the first URL is then refused as a mismatch
	}
	req.Replaces, req.OperationID, req.Notes = redirect.Revision, redirect.OperationID, notes
	return req
}

// notedRedirect returns, as a record to replay, the redirect that req got before rec
// replaced it. It returns nil if there was none.
func notedRedirect(rec *onceward.Record, req onceward.Request) *onceward.Record {
	for _, digest := range []string{req.Fingerprint.String(), req.Fingerprint.Former().String()} {
		code, rest, _ := strings.Cut(rec.Notes[redirectNote+digest], " ")
		host, location, _ := strings.Cut(rest, " ")
		status, err := strconv.Atoi(code)
		if err == nil && (host == "" || req.Destination == "" || host == req.Destination) {
			resp := onceward.Response{Status: status, Header: http.Header{"Location": {location}}}
			return &onceward.Record{State: onceward.StateCompleted, Response: resp}
		}
	}
	return nil
}
