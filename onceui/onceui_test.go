package onceui_test

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/onceui"
)

var quiet = slog.New(slog.DiscardHandler)

func openStore(tb testing.TB) *onceward.Store {
	store, err := onceward.Open(filepath.Join(tb.TempDir(), "once.db"), onceward.Options{Logger: quiet})
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, store.Close()) })
	return store
}

func consoleFor(tb testing.TB, store *onceward.Store, access onceui.Access) http.Handler {
	console, err := onceui.Handler(store, onceui.Options{Authorize: func(*http.Request) (string, onceui.Access) { return "maria", access }})
	require.NoError(tb, err)
	return console
}

var errTimeout = errors.New("the bank did not answer")

// pay runs work that returns "paid again" and failure.
func pay(store *onceward.Store, key, kind string, failure error) (string, error) {
	req := onceward.Request{Scope: "acme", Key: key, Kind: kind, Fingerprint: onceward.NoFingerprint}
	v, _, err := onceward.Do(context.Background(), store, req, func(context.Context, *onceward.Claim) (string, error) { return "paid again", failure })
	return v, err
}

func TestThereIsNoConsoleWithoutAuthorize(t *testing.T) {
	_, err := onceui.Handler(openStore(t), onceui.Options{})
	require.ErrorIs(t, err, onceward.ErrInvalid)
	assert.ErrorContains(t, err, "Authorize")
}

func TestTheConsoleWorksUnderAnyPrefix(t *testing.T) {
	t.Parallel()
	console := consoleFor(t, openStore(t), onceui.Read)
	mux := http.NewServeMux()
	mux.Handle("/", console)
	mux.Handle("/kept/deep/", console)
	mux.Handle("/stripped/", http.StripPrefix("/stripped", console))
	mux.Handle("/slash/", http.StripPrefix("/slash/", console))
	mux.Handle("/exact", http.StripPrefix("/exact", console))
	server := httptest.NewServer(mux)
	defer server.Close()

	for start, folder := range map[string]string{
		"/": "/", "/kept/deep": "/kept/deep/", "/stripped/": "/stripped/", "/slash/": "/slash/", "/exact": "/exact/", "/mounted?x=1": "/mounted/",
	} {
		resp, err := http.Get(server.URL + start)
		require.NoError(t, err, start)
		html, err := io.ReadAll(resp.Body)
		require.NoError(t, errors.Join(err, resp.Body.Close()))
		require.Equal(t, folder, resp.Request.URL.Path)
		links := regexp.MustCompile(`(?:href|src|action)="([^"]*)"`).FindAllSubmatch(html, -1)
		require.Greater(t, len(links), 10)
		for _, link := range links {
			address, err := resp.Request.URL.Parse(string(link[1]))
			require.NoError(t, err)
			assert.Regexp(t, "^"+folder+"[^/]*$", address.Path)
			answer := httptest.NewRecorder()
			mux.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, server.URL+address.RequestURI(), nil))
			assert.Equal(t, http.StatusOK, answer.Code, address)
		}
	}
}

func TestAServiceThatDoesNotImportTheConsoleLinksNoneOfIt(t *testing.T) {
	t.Parallel()
	dependencies := func(packages ...string) string {
		out, err := exec.CommandContext(t.Context(), "go", append([]string{"list", "-deps"}, packages...)...).Output()
		require.NoError(t, err)
		return string(out)
	}
	const console = `(?m)/onceui$|/internal/console$|^html/template$`
	assert.NotRegexp(t, console, dependencies("..", "../admin", "../oncehttp", "../onceprom", "../oncetest", "../outbox", "../postgres"))
	assert.Len(t, regexp.MustCompile(console).FindAllString(dependencies("."), -1), 3)
}
