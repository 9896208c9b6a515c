package console

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"html"
	"io"
	"log/slog"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/internal/operator"
	"github.com/onceward/onceward/oncekey"
)

// fixture is a console on a store, which it reaches through the admin socket, as the command does.
type fixture struct {
	*testing.T
	*Console
	store  *onceward.Store
	user   string
	access Access
}

func newFixture(t *testing.T) *fixture { return newFixtureWith(t, nil) }

func newFixtureWith(t *testing.T, keys oncekey.Source) *fixture {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "once.db")
	store, err := onceward.Open(path, onceward.Options{Logger: slog.New(slog.DiscardHandler), Keys: keys})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, store.Close()) })
	require.NoError(t, admin.Serve(store))
	remote, err := operator.Dial(t.Context(), path)
	require.NoError(t, err)
	f := &fixture{T: t, store: store, user: "maria", access: Write}
	f.Console, err = New(Config{
		Refusal: "Sign in.", Hosts: []string{"Ops.Example.com:443"}, HostsSetting: "Hosts",
		WithTarget: func(_ context.Context, _ Use, fn func(operator.Target) error) error { return fn(remote) },
		Authorize:  func(*http.Request) (onceward.Actor, Access) { return onceward.Actor{Name: f.user}, f.access },
	})
	require.NoError(t, err)
	return f
}

func request(scope, key, kind string) onceward.Request {
	return onceward.Request{Scope: scope, Key: key, Kind: kind, Fingerprint: onceward.NoFingerprint}
}

// do runs work that returns "done" and failure.
func (f *fixture) do(req onceward.Request, failure error) (string, error) {
	v, _, err := onceward.Do(f.Context(), f.store, req, func(context.Context, *onceward.Claim) (string, error) { return "done", failure })
	return v, err
}

// unknown leaves an unknown record in the scope acme.
func (f *fixture) unknown(key, kind, cause string) *onceward.Record {
	_, err := f.do(request("acme", key, kind), errors.New(cause))
	require.ErrorIs(f, err, onceward.ErrOutcomeUnknown)
	return f.record(key)
}

// many makes n records at once, each with the outcome of failure.
func (f *fixture) many(n int, failure error, req func(i int) onceward.Request) {
	var group errgroup.Group
	for i := range n {
		group.Go(func() error {
			if _, err := f.do(req(i), failure); !errors.Is(err, failure) {
				return fmt.Errorf("record %d: %w", i, err)
			}
			return nil
		})
	}
	require.NoError(f, group.Wait())
}

// checkout runs the steps reserve and charge, of which the second ends with failure. It returns that one's value.
func (f *fixture) checkout(key string, failure error) (string, error) {
	req := request("acme", key, "checkout")
	req.InSteps = true
	v, _, err := onceward.Do(f.Context(), f.store, req, func(ctx context.Context, claim *onceward.Claim) (string, error) {
		if _, err := onceward.Step(ctx, claim, "reserve", func(context.Context, string) (string, error) { return "shelf-9", nil }); err != nil {
			return "", err
		}
		return onceward.Step(ctx, claim, "charge", func(context.Context, string) (string, error) { return "charged again", failure })
	})
	return v, err
}

func (f *fixture) record(key string) *onceward.Record {
	rec, err := f.store.Get(f.Context(), "acme", key)
	require.NoError(f, err)
	return rec
}

func (f *fixture) keysIn(state onceward.State) (keys []string) {
	for rec, err := range f.store.List(f.Context(), onceward.Filter{State: state}) {
		require.NoError(f, err)
		keys = append(keys, rec.Key)
	}
	return keys
}

// page is an answer of the console.
type page struct {
	*fixture
	status int
	header http.Header
	html   string
}

func (f *fixture) send(method, link string, header http.Header, body io.Reader) page {
	link, _, _ = strings.Cut(link, "#")
	r := httptest.NewRequestWithContext(f.Context(), method, "/ops/"+link, body)
	r.Host = "localhost:8081"
	for name, values := range header {
		r.Header[name] = values
	}
	if host := header.Get("Host"); host != "" {
		r.Host = host
	}
	w := httptest.NewRecorder()
	f.ServeHTTP(w, r)
	return page{f, w.Code, w.Header(), w.Body.String()}
}

func (f *fixture) get(link string) page { return f.send(http.MethodGet, link, nil, nil) }

func (f *fixture) post(link string, fields url.Values) page {
	return f.send(http.MethodPost, link, http.Header{"Content-Type": {"application/x-www-form-urlencoded"}}, strings.NewReader(fields.Encode()))
}

// upload sends pairs of names and values in their order. Those named "export" are files.
func (f *fixture) upload(link string, pairs ...string) page {
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	pairs = append(pairs, "end", "")
	for i := 0; i < len(pairs); i += 2 {
		create := form.CreateFormField
		if pairs[i] == "export" {
			create = func(name string) (io.Writer, error) { return form.CreateFormFile(name, "charges.csv") }
		}
		part, err := create(pairs[i])
		require.NoError(f, err)
		_, _ = io.WriteString(part, pairs[i+1])
	}
	require.NoError(f, form.Close())
	return f.send(http.MethodPost, link, http.Header{"Content-Type": {form.FormDataContentType()}}, &body)
}

var (
	tags   = regexp.MustCompile(`<[^>]*>`)
	hidden = regexp.MustCompile(`<input type="hidden" name="(\w+)" value="([^"]*)">`)
	action = regexp.MustCompile(`method="post" action="([^"]*)"`)
	keys   = regexp.MustCompile(`<a class="key"[^>]*>([^<]*)</a> <span class="sub">([^<]*)<`)
)

// text is what a visitor reads.
func (p page) text() string {
	return strings.Join(strings.Fields(html.UnescapeString(tags.ReplaceAllString(p.html, " "))), " ")
}

// has checks the status, and that the text has each part.
func (p page) has(status int, parts ...string) page {
	p.Helper()
	require.Equal(p, status, p.status, p.text())
	for _, part := range parts {
		require.Contains(p, p.text(), part)
	}
	return p
}

// names returns the records that are listed, each as its scope, a slash and its key.
func (p page) names() (names []string) {
	for _, m := range keys.FindAllStringSubmatch(p.html, -1) {
		names = append(names, html.UnescapeString(m[2]+"/"+m[1]))
	}
	return names
}

// link returns the address of the first link whose text begins so, or nothing.
func (p page) link(text string) string {
	m := regexp.MustCompile(`href="([^"]*)"[^>]*>` + regexp.QuoteMeta(text)).FindStringSubmatch(p.html)
	if m == nil {
		return ""
	}
	return html.UnescapeString(m[1])
}

func (p page) follow(text string) page {
	p.Helper()
	require.NotEmpty(p, p.link(text), "no link %q in: %s", text, p.text())
	return p.get(p.link(text))
}

// target is the address to which the page's first form is sent.
func (p page) target() string {
	p.Helper()
	m := action.FindStringSubmatch(p.html)
	require.NotNil(p, m, "no form in: %s", p.text())
	return html.UnescapeString(m[1])
}

// submit sends the first form, with its hidden fields and pairs of names and values, and follows a redirect.
func (p page) submit(pairs ...string) page {
	p.Helper()
	fields := url.Values{}
	for _, m := range hidden.FindAllStringSubmatch(p.html, -1) {
		fields.Set(m[1], html.UnescapeString(m[2]))
	}
	for i := 0; i < len(pairs); i += 2 {
		fields.Set(pairs[i], pairs[i+1])
	}
	next := p.post(p.target(), fields)
	if next.status == http.StatusSeeOther {
		return p.get(next.header.Get("Location"))
	}
	return next
}
