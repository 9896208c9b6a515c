package cli_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
)

// visitor uses the console of a running "onceward ui".
type visitor struct {
	testing.TB
	client  *http.Client
	printed *url.URL
}

func (f storeFile) ui(args ...string) visitor {
	ctx, stop := context.WithCancel(context.Background())
	printed, out := io.Pipe()
	status := make(chan int)
	go func() {
		code := f.execute(ctx, onceward.Options{}, nil, out, append([]string{"ui"}, args...)...)
		_ = out.Close()
		status <- code
	}()
	f.Cleanup(func() {
		stop()
		assert.Zero(f, <-status)
	})
	line, _ := bufio.NewReader(printed).ReadString('\n')
	go io.Copy(io.Discard, printed) //nolint:errcheck // it ends with the command
	address, err := url.Parse(regexp.MustCompile(`http://127\.0\.0\.1:\S+`).FindString(line))
	require.NoError(f, err)
	require.NotEmpty(f, address.Host, line)
	jar, err := cookiejar.New(nil)
	require.NoError(f, err)
	return visitor{f, &http.Client{Jar: jar}, address}
}

// visit posts the form, unless that is nil, and returns the page that it ends at.
func (v visitor) visit(status int, link string, form url.Values) string {
	v.Helper()
	address, err := v.printed.Parse(link)
	require.NoError(v, err)
	var resp *http.Response
	if form == nil {
		resp, err = v.client.Get(address.String())
	} else {
		resp, err = v.client.PostForm(address.String(), form)
	}
	require.NoError(v, err)
	page, err := io.ReadAll(resp.Body)
	require.NoError(v, errors.Join(err, resp.Body.Close()))
	require.Equal(v, status, resp.StatusCode, string(page))
	return string(page)
}

func (v visitor) resolve(status int, key string) {
	v.Helper()
	link := "record?scope=acme&key=" + key
	revision := regexp.MustCompile(`Revision</dt><dd>(\d+)`).FindStringSubmatch(v.visit(http.StatusOK, link, nil))[1]
	v.visit(status, link, url.Values{"do": {"confirm"}, "as": {"retryable"}, "reason": {"never sent"}, "revision": {revision}})
}

func TestTheConsoleLetsInOnlyWhoeverHasItsToken(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	f.outage(1)
	v := f.ui("--read-only")
	assert.NotContains(t, v.visit(http.StatusNotFound, "/", nil), v.printed.Path)
	v.visit(http.StatusForbidden, "records", nil)
	v.visit(http.StatusForbidden, "records?token=", nil)
	v.client.Jar.SetCookies(v.printed, []*http.Cookie{{Name: "onceward", Value: "guess"}})
	v.visit(http.StatusForbidden, "records?token=guess", nil)

	assert.NotContains(t, v.visit(http.StatusOK, v.printed.String(), nil), v.printed.Query().Get("token"))
	assert.Contains(t, v.visit(http.StatusOK, "records", nil), "order-0000000")
	assert.Empty(t, v.client.Jar.Cookies(&url.URL{Scheme: "http", Host: "127.0.0.1:1", Path: "/"}), "another program on this host would get it")
	v.resolve(http.StatusForbidden, "order-0000000")
}

func TestTheConsoleFollowsAServiceThatStartsAndStops(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	f.outage(300)
	v := f.ui("--by", "maria")
	assert.Contains(t, v.visit(http.StatusOK, v.printed.String(), nil), "not connected to one")
	v.resolve(http.StatusOK, "order-0000000")
	_, err := os.Stat(f.path + "-journal")
	assert.ErrorIs(t, err, os.ErrNotExist)

	// The service has the default options, and starts while the console is kept busy.
	ctx, calm := context.WithCancel(t.Context())
	var busy, started sync.WaitGroup
	for range 4 {
		started.Add(1)
		busy.Go(func() {
			for once := sync.OnceFunc(started.Done); ctx.Err() == nil; once() {
				if resp, err := v.client.Get(v.printed.String()); err == nil {
					_ = resp.Body.Close()
				}
			}
		})
	}
	started.Wait()
	store, err := onceward.Open(f.path, onceward.Options{Logger: quiet})
	calm()
	require.NoError(t, err)
	require.NoError(t, admin.Serve(store))
	busy.Wait()

	assert.Contains(t, v.visit(http.StatusOK, "./", nil), "Commit latency")
	v.resolve(http.StatusOK, "order-0000001")
	require.NoError(t, store.Close())
	assert.Regexp(t, `(?s)order-0000001.*maria.*socket:.*order-0000000.*maria.*os:`, v.visit(http.StatusOK, "audit", nil))
	assert.Contains(t, f.run(0, "stats", "--json"), `"unknown":298`)
}

func TestTheConsoleRefusesWhatItCannotServe(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	assert.Contains(t, f.run(1, "ui"), "there is no store")
	f.outage(1)
	for _, args := range []string{"--listen=localhost", "--listen=http://localhost:1", "--host=https://ops.example.com"} {
		assert.Contains(t, f.run(2, "ui", args), strings.Split(args, "=")[0])
	}
}

func TestAnExportCanRuleOutWorkThatACrashCutShort(t *testing.T) {
	t.Parallel()
	live, crashed := newStoreFile(t), newStoreFile(t)
	_, _, err := live.open().Reserve(t.Context(), keyed("acme", "unsent"))
	require.NoError(t, err)
	for _, suffix := range []string{"", "-journal"} {
		data, err := os.ReadFile(live.path + suffix)
		require.NoError(t, errors.Join(err, os.WriteFile(crashed.path+suffix, data, 0o600)))
	}
	v := crashed.ui()
	v.visit(http.StatusOK, v.printed.String(), nil)

	var body strings.Builder
	for _, field := range []string{"as=retryable", "reason=x", "pick=absent", "none_found=on", `export"; filename="a.csv=id`, "exported=1h", "end="} {
		cut := strings.LastIndex(field, "=")
		fmt.Fprintf(&body, "--b\r\nContent-Disposition: form-data; name=\"%s\"\r\n\r\n%s\r\n", field[:cut], field[cut+1:])
	}
	resp, err := v.client.Post("http://"+v.printed.Host+v.printed.Path+"batch", "multipart/form-data; boundary=b", strings.NewReader(body.String()+"--b--\r\n"))
	require.NoError(t, err)
	page, err := io.ReadAll(resp.Body)
	require.NoError(t, errors.Join(err, resp.Body.Close()))
	assert.Contains(t, string(page), "export again")
	assert.NoFileExists(t, crashed.path+"-journal", "the record would become unknown anew for the next export too")
}
