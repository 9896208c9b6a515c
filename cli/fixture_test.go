package cli_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/cli"
	"github.com/onceward/onceward/internal/testing/pgtest"
)

// storeFile is the path of a store that a test runs commands on.
type storeFile struct {
	testing.TB
	path string
}

func newStoreFile(tb testing.TB) storeFile {
	return storeFile{tb, filepath.Join(tb.TempDir(), "once.db")}
}

func (f storeFile) open() *onceward.Store {
	store, err := onceward.Open(f.path, onceward.Options{Logger: quiet, LockWait: time.Minute})
	require.NoError(f, err)
	f.Cleanup(func() { _ = store.Close() })
	return store
}

func (f storeFile) serve() *onceward.Store {
	store := f.open()
	require.NoError(f, admin.Serve(store))
	return store
}

func keyed(scope, key string) onceward.Request {
	return onceward.Request{Scope: scope, Key: key, Fingerprint: onceward.NoFingerprint}
}

// outage leaves n unknown records, and the file closed.
func (f storeFile) outage(n int) {
	store := f.open()
	var group errgroup.Group
	group.SetLimit(2000)
	for i := range n {
		group.Go(func() error {
			claim, _, err := store.Reserve(context.Background(), keyed("acme", fmt.Sprintf("order-%07d", i)))
			if err != nil {
				return err
			}
			return claim.Abandon(context.Background(), onceward.Response{}, errors.New("connection refused"))
		})
	}
	require.NoError(f, group.Wait())
	require.NoError(f, store.Close())
}

// execute runs a command in this process.
func (f storeFile) execute(ctx context.Context, opts onceward.Options, in io.Reader, out io.Writer, args ...string) int {
	root := cli.New(cli.Options{Store: opts})
	root.SetArgs(append([]string{"--db", f.path}, args...))
	root.SetContext(ctx)
	root.SetIn(in)
	root.SetOut(out)
	root.SetErr(out)
	return cli.Execute(root)
}

// impatience is what a command may say on a busy machine.
var impatience = regexp.MustCompile(`(?m)^onceward: .*has not answered; waiting.*\n`)

// run returns all that a command prints, and checks its exit status.
func (f storeFile) run(status int, args ...string) string {
	f.Helper()
	var out strings.Builder
	got := f.execute(f.Context(), onceward.Options{}, strings.NewReader(""), &out, args...)
	require.Equal(f, status, got, "%q printed: %s", args, &out)
	return impatience.ReplaceAllString(out.String(), "")
}

// sh returns all that a shell command prints, which must succeed.
func (f storeFile) sh(line string) string {
	f.Helper()
	needProgram(f, "sh")
	cmd := exec.Command("sh", "-ec", line)
	cmd.Dir, cmd.Env = filepath.Dir(f.path), append(os.Environ(), "ONCEWARD_DB="+f.path)
	out, err := cmd.CombinedOutput()
	require.NoError(f, err, "%s printed: %s", line, out)
	return impatience.ReplaceAllString(string(out), "")
}

func needProgram(tb testing.TB, name string) {
	if _, err := exec.LookPath(name); err != nil {
		pgtest.Unavailable(tb, err)
	}
}
