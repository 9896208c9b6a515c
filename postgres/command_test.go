//go:build unix

package postgres_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/cli"
	"github.com/onceward/onceward/postgres"
)

const (
	patience = 2 * time.Minute
	poll     = 10 * time.Millisecond
)

// command runs the CLI in this process, and returns its status and all that it printed.
func command(args ...string) (status int, output string) {
	var out buffer
	root := cli.New(cli.Options{})
	root.SetArgs(args)
	root.SetOut(&out)
	root.SetErr(&out)
	return cli.Execute(root), out.String()
}

// open opens a file or a URL, until the test ends at the latest.
func open(t *testing.T, db string) (s *onceward.Store) {
	t.Helper()
	opts, err := onceward.Options{Logger: slog.New(slog.DiscardHandler)}, error(nil)
	if strings.Contains(db, "://") {
		s, err = postgres.Connect(t.Context(), db, postgres.Options{Store: opts})
	} else {
		s, err = onceward.Open(db, opts)
	}
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

type buffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

// shell returns a shell in dir, on whose PATH is the onceward command.
func shell(t *testing.T, dir, script string, env ...string) *exec.Cmd {
	self, err := os.Executable()
	require.NoError(t, err)
	bin := t.TempDir()
	require.NoError(t, os.Symlink(self, filepath.Join(bin, "onceward")))
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir, cmd.Env = dir, append(append(os.Environ(), env...), asCommand+"=1", "PATH="+bin+":"+os.Getenv("PATH"))
	return cmd
}

// proxy is a process of `onceward proxy`.
type proxy struct {
	cmd *exec.Cmd
	url string
	log buffer
}

// startProxy runs a command line that starts one on a port of its own choice.
func startProxy(t *testing.T, line string, env ...string) *proxy {
	t.Helper()
	p := &proxy{cmd: shell(t, t.TempDir(), "exec "+strings.TrimSpace(line)+" --json", env...)}
	p.cmd.Stderr = &p.log
	require.NoError(t, p.cmd.Start())
	t.Cleanup(p.kill)
	require.Eventually(t, func() bool {
		for line := range strings.Lines(p.log.String()) {
			var entry struct{ Listen string }
			if json.Unmarshal([]byte(line), &entry) == nil && entry.Listen != "" {
				p.url = "http://" + entry.Listen
			}
		}
		return p.url != ""
	}, patience, poll, "the proxy did not start: %s", &p.log)
	return p
}

// kill returns once the log is complete. It may be called again.
func (p *proxy) kill() { _, _ = p.cmd.Process.Kill(), p.cmd.Wait() }

type answer struct {
	status   int
	body     string
	replayed bool
}

func post(ctx context.Context, url, key string) (answer, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url+"/orders", strings.NewReader("tea"))
	if err != nil {
		return answer{}, err
	}
	req.Header.Set("Idempotency-Key", key)
	req.Header.Set("X-Tenant", "acme")
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return answer{}, err
	}
	body, err := io.ReadAll(resp.Body)
	return answer{resp.StatusCode, string(body), resp.Header.Get("Idempotent-Replayed") == "true"}, errors.Join(err, resp.Body.Close())
}

func request(key string) onceward.Request {
	return onceward.Request{Scope: "acme", Key: key, Fingerprint: onceward.FingerprintBytes([]byte("tea"))}
}

// put makes an attempt end in a state, with a response that says who made it.
func put(t *testing.T, s *onceward.Store, req onceward.Request, state onceward.State, by string) {
	t.Helper()
	ctx, resp := t.Context(), onceward.Response{Status: 201, Body: fmt.Append(nil, "by ", by)}
	claim, _, err := s.Reserve(ctx, req)
	require.NoError(t, err)
	switch state {
	case onceward.StateCompleted:
		err = claim.Complete(ctx, resp)
	case onceward.StateFailed:
		err = claim.Fail(ctx, resp, errors.New("declined"))
	case onceward.StateRetryable:
		err = claim.Release(ctx, nil)
	case onceward.StateUnknown:
		err = claim.Abandon(ctx, resp, nil)
	}
	require.NoError(t, err)
}
