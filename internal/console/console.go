// Package console is the operator's web console, behind package onceui and the command
// "onceward ui". Each page is a file here and a template. Whatever a page reads or changes,
// it does by an operation of package operator.
package console

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

// Access is what a user may do.
type Access uint8

// Each level includes those before it.
const (
	None Access = iota
	Read
	Write
)

// Use is what the console wants a store for.
type Use uint8

const (
	// Reading changes nothing.
	Reading Use = iota
	// Writing may change records and messages.
	Writing
	// Watching reads the counters of a running service. It fails if there is none.
	Watching
)

// Config says what a console shows, and to whom.
type Config struct {
	// Name tells this store from others.
	Name string
	// WithTarget calls fn with the store. The console keeps each call short, and holds
	// nothing in between.
	WithTarget func(ctx context.Context, use Use, fn func(operator.Target) error) error
	// Authorize is asked about each request.
	Authorize func(*http.Request) (onceward.Actor, Access)
	// Refusal tells a user without access how to get it.
	Refusal string
	// Hosts are the names under which the console answers, beside localhost and IP addresses.
	// HostsSetting is what its user calls them.
	Hosts        []string
	HostsSetting string
}

// Console serves the pages.
type Console struct {
	config  Config
	origins http.CrossOriginProtection
	traffic trafficLog
	// Tests shorten these.
	sliceTime, requestTime time.Duration
}

// New returns a console. Its plot of traffic needs [Console.Watch].
func New(config Config) (*Console, error) {
	c := &Console{config: config, sliceTime: sliceTime, requestTime: requestTime}
	c.config.Hosts = nil
	for _, host := range config.Hosts {
		name := hostName(host)
		if name == "" || strings.ContainsAny(host, "/*,@") || human.Word(name) != name {
			return nil, fmt.Errorf("%w: %s has %q, which is no host's name; give one such as ops.example.com", onceward.ErrInvalid, config.HostsSetting, host)
		}
		c.config.Hosts = append(c.config.Hosts, name)
	}
	return c, nil
}

// A route is a page. All are in one folder and link to each other by name alone, so the
// console works under any prefix, whether or not something strips that on the way.
type route struct {
	get, post func(*visit) error
}

var routes = map[string]route{
	"":        {get: (*visit).overview},
	"records": {get: (*visit).records},
	"record":  {get: (*visit).record, post: (*visit).resolveOne},
	"batch":   {get: (*visit).batch, post: (*visit).previewBatch},
	"confirm": {post: (*visit).resolveBatch},
	"outbox":  {get: (*visit).outbox, post: (*visit).changeMessages},
	"audit":   {get: (*visit).audit},
}

// maxPostBytes holds a body and a plan of the largest sizes, as a browser encodes them.
const maxPostBytes = 3*operator.MaxBodyBytes + maxPlanBytes + 1<<20

var safetyHeaders = map[string]string{
	"Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; " +
		"form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
	"X-Content-Type-Options":       "nosniff",
	"Cross-Origin-Opener-Policy":   "same-origin",
	"Cross-Origin-Resource-Policy": "same-origin",
	// With no-referrer, browsers would send the console's own forms with the origin "null".
	"Referrer-Policy": "same-origin",
	"Cache-Control":   "no-store",
}

func (c *Console) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	for name, value := range safetyHeaders {
		w.Header().Set(name, value)
	}
	if !c.answersTo(r.Host) {
		http.Error(w, fmt.Sprintf("The console does not answer to the name %s. If that name is yours, add it to %s.",
			human.Word(hostName(r.Host)), c.config.HostsSetting), http.StatusMisdirectedRequest)
		return
	}
	_, name := path.Split(r.URL.Path)
	if asset, ok := assets()[name]; ok {
		asset.serve(w, r)
		return
	}
	v := &visit{Console: c, w: w, r: r, query: r.URL.Query()}
	if err := v.serve(name); err != nil && r.Context().Err() == nil {
		v.fail(err)
	}
}

// answersTo guards against DNS rebinding, by which a stranger's site takes the console's
// address under a name of its own.
func (c *Console) answersTo(host string) bool {
	name := hostName(host)
	_, err := netip.ParseAddr(name)
	return err == nil || name == "localhost" || strings.HasSuffix(name, ".localhost") || slices.Contains(c.config.Hosts, name)
}

func hostName(host string) string {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	return strings.ToLower(strings.Trim(host, "[]. \t\r\n"))
}

// visit is one request.
type visit struct {
	*Console
	w      http.ResponseWriter
	r      *http.Request
	query  url.Values
	actor  onceward.Actor
	access Access
}

func (v *visit) serve(name string) error {
	if v.origins.Check(v.r) != nil {
		return refusal{http.StatusForbidden, "This request came from another site, so nothing was changed."}
	}
	v.actor, v.access = v.config.Authorize(v.r)
	if v.access != Read && v.access != Write {
		v.access = None
		return refusal{http.StatusForbidden, v.config.Refusal}
	}
	page, known := routes[name]
	asked, _, _ := strings.Cut(v.r.RequestURI, "?")
	if !known || name == "" && asked != "" && !strings.HasSuffix(asked, "/") {
		return v.enterFolder(path.Base(asked))
	}
	switch method := v.r.Method; {
	case (method == http.MethodGet || method == http.MethodHead) && page.get != nil:
		return page.get(v)
	case method != http.MethodPost || page.post == nil:
		return refusal{http.StatusMethodNotAllowed, "This page cannot be reached in that way. Start again from the overview."}
	case v.access != Write:
		return refusal{http.StatusForbidden, "Your access is read-only, so nothing was changed."}
	case strings.TrimSpace(v.actor.Name) == "":
		return refusal{http.StatusForbidden, "The audit trail needs your name, and Authorize gave none, so nothing was changed."}
	}
	return page.post(v)
}

// enterFolder answers a name that is no page. It may be the console's prefix without its slash.
func (v *visit) enterFolder(name string) error {
	if strings.Contains(name, ".") {
		return refusal{http.StatusNotFound, "There is no such page."}
	}
	return v.redirect("./" + name + "/")
}

// redirect leaves the link relative, as http.Redirect would not.
func (v *visit) redirect(link string) error {
	v.w.Header().Set("Location", link)
	v.w.WriteHeader(http.StatusSeeOther)
	return nil
}

// use calls fn with the store, on behalf of the visitor.
func (v *visit) use(use Use, fn func(context.Context, operator.Target) error) error {
	ctx := onceward.WithActor(v.r.Context(), v.actor)
	return v.config.WithTarget(ctx, use, func(t operator.Target) error { return fn(ctx, t) })
}

// call runs one operation.
func call[In, Out any](v *visit, use Use, op operator.Op[In, Out], in In) (out Out, err error) {
	err = v.use(use, func(ctx context.Context, t operator.Target) (err error) {
		out, err = op.Call(ctx, t, in)
		return err
	})
	return out, err
}

// form returns the fields of a form that has no files.
func (v *visit) form() (url.Values, error) {
	v.r.Body = http.MaxBytesReader(v.w, v.r.Body, maxPostBytes)
	if err := v.r.ParseForm(); err != nil {
		return nil, badInput("the form cannot be read: %v", err)
	}
	return v.r.PostForm, nil
}

// refusal is an error with a status of its own.
type refusal struct {
	status int
	text   string
}

func (r refusal) Error() string { return r.text }

func badInput(format string, args ...any) error {
	return refusal{http.StatusBadRequest, fmt.Sprintf(format, args...)}
}

func statusOf(err error) int {
	refused, ok := errors.AsType[refusal](err)
	switch {
	case err == nil:
		return http.StatusOK
	case ok:
		return refused.status
	case errors.Is(err, onceward.ErrInvalid):
		return http.StatusBadRequest
	case errors.Is(err, onceward.ErrNotFound):
		return http.StatusNotFound
	case errors.Is(err, errors.ErrUnsupported):
		return http.StatusNotImplemented
	}
	return http.StatusServiceUnavailable
}

func (v *visit) fail(err error) {
	status := statusOf(err)
	title := map[int]string{
		http.StatusBadRequest: "That cannot be right", http.StatusForbidden: "Not allowed", http.StatusNotFound: "Not found",
		http.StatusServiceUnavailable: "The store did not answer",
	}[status]
	if title == "" {
		title = http.StatusText(status)
	}
	_ = render(v, status, "error", title, err) // there is no other page to fall back on
}
