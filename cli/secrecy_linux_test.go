package cli_test

// Each test here also runs without keys, where it must find every marker. So a marker that is not
// found has been encrypted, and not merely overlooked.

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/oncekey"
)

const (
	aMinute = time.Minute
	aMoment = 5 * time.Millisecond
)

func newKeyFile(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "once.key")
	_, err := oncekey.AddToFile(path)
	require.NoError(t, err)
	return path
}

// A markedFile is a store in service, with a marker in every field.
type markedFile struct {
	storeFile
	markers
	store *onceward.Store
}

// newMarkedFile keeps the store's log beside it.
func newMarkedFile(t *testing.T, opts onceward.Options) markedFile {
	f := markedFile{storeFile: newStoreFile(t), markers: markers{}}
	opts.Logger, opts.Resumers = loggerIn(t, filepath.Dir(f.path)), queueResumers
	f.store = f.serveWith(opts)
	f.markRecords(t, f.store)
	f.markQueue(t, f.store)
	f.markData(t, f.store)
	f.markDelivery(t, f.store)
	return f
}

func (f storeFile) serveWith(opts onceward.Options) *onceward.Store {
	store, err := onceward.Open(f.path, opts)
	require.NoError(f, err)
	f.Cleanup(func() { _ = store.Close() })
	require.NoError(f, admin.Serve(store))
	return store
}

// found returns the fields that can be read in the store's folder.
func (f markedFile) found(t *testing.T) []string { return f.in(filesIn(t, filepath.Dir(f.path))...) }

// crashed returns what a kill would leave of the store just now, without its log.
func (f markedFile) crashed(t *testing.T) markedFile {
	left := markedFile{storeFile: newStoreFile(t), markers: f.markers}
	for _, suffix := range []string{"", "-journal"} {
		if data, err := os.ReadFile(f.path + suffix); err == nil {
			require.NoError(t, os.WriteFile(left.path+suffix, data, 0o600))
		}
	}
	return left
}

func TestNoFileBackupOrLogShowsAMarker(t *testing.T) {
	t.Parallel()
	for _, singleFile := range []bool{false, true} {
		keyFile := newKeyFile(t)
		f := newMarkedFile(t, onceward.Options{SingleFile: singleFile, Keys: oncekey.File(keyFile)})
		assert.Empty(t, f.found(t), "in service")

		left := f.crashed(t)
		left.run(0, "backup", left.path+".without-the-key")
		left.run(0, "check")
		assert.Contains(t, left.run(0, "inspect", "--key-file", keyFile, "--scope", "acme", "running"), f.of("a note of running work"))
		left.store = left.serveWith(onceward.Options{Keys: oncekey.File(keyFile), Logger: loggerIn(t, filepath.Dir(left.path))})
		require.NoError(t, left.store.Close())
		assert.Empty(t, left.found(t), "after a crash")

		f.run(0, "backup", f.path+".live")
		f.run(0, "keygen", keyFile)
		f.run(0, "rekey")
		require.NoError(t, f.store.Close())
		f.run(0, "restore", "--key-file", keyFile, "--yes", f.path+".live")
		f.run(0, "copy", "--key-file", keyFile, "--to", f.path+".copy")
		assert.Empty(t, f.found(t), "after a backup, a rekey, a restore and a copy")
	}
}

func TestARekeyLeavesNoMarkerOfAPlainFile(t *testing.T) {
	t.Parallel()
	keyFile := newKeyFile(t)
	plain := newMarkedFile(t, onceward.Options{})
	closed, live := plain.crashed(t), plain.crashed(t)
	require.Equal(t, plain.fields(), closed.found(t))
	logged, err := os.ReadFile(filepath.Join(filepath.Dir(plain.path), "log"))
	require.NoError(t, err)
	require.Subset(t, plain.in(logged), []string{"a reason", "an earlier attempt's error", "a message handler's error"})

	closed.run(0, "rekey", "--key-file", keyFile)
	assert.Empty(t, closed.found(t), "a closed file")

	live.serveWith(onceward.Options{Keys: oncekey.File(keyFile), Logger: quiet})
	live.run(0, "rekey")
	assert.Empty(t, live.found(t), "a live service")
	assert.Contains(t, live.run(0, "rekey"), "is the newest key that the service has", "it must not pass for a rotation")
	assert.Contains(t, live.run(0, "inspect", "--scope", "acme", "declined"), plain.of("an error"))
}

// withAndWithoutKeys runs a scenario, which returns the fields whose markers it could read.
func withAndWithoutKeys(t *testing.T, scenario func(t *testing.T, m markers, flags ...string) []string) {
	t.Parallel()
	m := markers{}
	found := scenario(t, m)
	assert.Equal(t, m.fields(), found, "without keys")
	assert.Empty(t, scenario(t, m, "--key-file", newKeyFile(t)))
}

func TestAKilledProxyLeavesNoMarker(t *testing.T) {
	withAndWithoutKeys(t, func(t *testing.T, m markers, flags ...string) []string {
		const repeats = 30_000 // too many for memory
		upload, response := strings.Repeat(m.of("a large upload"), repeats), strings.Repeat(m.of("a large response"), repeats)
		cause, garbage, credential := m.of("a cause"), m.of("a malformed response"), "basic "+base64.StdEncoding.EncodeToString([]byte("ann:hunter2"))
		sum := sha256.Sum256([]byte("onceward scope\x00" + credential))
		m.digest("a credential's digest", hex.EncodeToString(sum[:]))

		upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			switch r.URL.Path {
			case "/unclear":
				w.Header().Set("Onceward-Cause", cause)
				w.WriteHeader(http.StatusInternalServerError)
			case "/garbled":
				conn, _, _ := http.NewResponseController(w).Hijack()
				_, _ = io.WriteString(conn, garbage+"\r\n\r\n")
				_ = conn.(*net.TCPConn).Close()
			case "/large":
				w.Header().Set("Content-Length", fmt.Sprint(len(response)+1))
				_, _ = io.WriteString(w, response)
				<-r.Context().Done()
			}
		}))
		defer upstream.Close()
		f := newStoreFile(t)
		p := awaitProxy(t, exec.Command("onceward", append([]string{
			"proxy", "--db", f.path, "--listen", "127.0.0.1:0", "--upstream", upstream.URL, "--scope-credential", "Authorization",
		}, flags...)...))
		send := func(path, body string) string {
			return ask(http.MethodPost, "http://"+p.addr+path, body, "Authorization", credential, "Idempotency-Key", path)
		}
		send("/unclear", "")
		send("/garbled", "")
		go send("/large", upload)

		var left [][]byte
		require.Eventually(t, func() bool {
			left = temporaryFilesOf(t, p.Process.Pid)
			return len(left) == 2 && min(len(left[0]), len(left[1])) > 200<<10
		}, aMinute, aMoment, "the upload and the response are spooled")
		require.NoError(t, p.Process.Kill())
		for p.log.Scan() {
			left = append(left, []byte(p.log.Text()))
		}
		return m.in(append(left, filesIn(t, filepath.Dir(f.path))...)...)
	})
}

func TestAKilledJobLeavesNoMarker(t *testing.T) {
	withAndWithoutKeys(t, func(t *testing.T, m markers, flags ...string) []string {
		f, input := newStoreFile(t), strings.Repeat(m.of("standard input"), 10_000)
		flags = append(flags, "--match-stdin")
		job := f.job("finished", "wc -c; echo "+m.of("output")+"; echo "+m.of("error output")+" >&2", flags...)
		job.Stdin = strings.NewReader(input)
		require.Equal(t, fmt.Sprintf("0 %d\n%s\n", len(input), m.of("output")), finished(job))

		j := f.start(f.job("killed", "echo begun; exec sleep 600", flags...))
		_, err := io.WriteString(j.in, input)
		require.NoError(t, err)
		require.NoError(t, j.in.Close())
		require.Equal(t, "begun", j.line())
		left := temporaryFilesOf(t, j.Process.Pid)
		require.Len(t, left, 1)
		require.NoError(t, j.Process.Kill())
		j.end()
		return m.in(append(left, filesIn(t, filepath.Dir(f.path))...)...)
	})
}

func TestAJobWithoutKeysSpoolsNoPlaintextForAnEncryptedService(t *testing.T) {
	t.Parallel()
	f, m := newStoreFile(t), markers{}
	f.serveWith(onceward.Options{Keys: oncekey.Static(oncekey.Generate()), Logger: quiet})
	j := f.start(f.job("import", "echo begun; exec sleep 600", "--match-stdin"))
	_, err := io.WriteString(j.in, strings.Repeat(m.of("standard input"), 10_000))
	require.NoError(t, err)
	require.NoError(t, j.in.Close())
	require.Equal(t, "begun", j.line())
	left := temporaryFilesOf(t, j.Process.Pid)
	require.Len(t, left, 1)
	assert.Empty(t, m.in(left...))
}

func TestAJobThatLacksItsKeySpoolsNoPlaintextBeforeItIsRefused(t *testing.T) {
	t.Parallel()
	f, m := newStoreFile(t), markers{}
	require.NoError(t, f.serveWith(onceward.Options{Keys: oncekey.Static(oncekey.Generate()), Logger: quiet}).Close())
	j := f.start(f.job("import", "true", "--match-stdin"))
	_, err := io.WriteString(j.in, strings.Repeat(m.of("standard input"), 20_000)) // most has been read when this returns
	require.NoError(t, err)
	left := temporaryFilesOf(t, j.Process.Pid)
	require.Len(t, left, 1)
	require.NotEmpty(t, left[0])
	assert.Empty(t, m.in(left...))
}

func TestAJobNeedNotReadItsEncryptedInput(t *testing.T) {
	t.Parallel()
	job := newStoreFile(t).job("import", "head -c 2", "--match-stdin", "--key-file", newKeyFile(t))
	job.Stdin = strings.NewReader(strings.Repeat("ab", 1<<20))
	assert.Equal(t, "0 ab", finished(job))
}

// A pipe ends only when all of its writers have closed it.
func TestTheSupervisorKeepsEncryptedInputFromEndingWithItsOwner(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	j := f.start(f.job("import", `echo $$ $PPID; exec sleep 600`, "--match-stdin", "--key-file", newKeyFile(t)))
	_, err := j.in.Write(make([]byte, 2<<20)) // more than a pipe holds
	require.NoError(t, err)
	require.NoError(t, j.in.Close())
	pids := j.pids()
	input, err := os.Readlink(fmt.Sprintf("/proc/%d/fd/0", pids[0]))
	require.NoError(t, err)
	writes := func(pid int) bool {
		links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
		return slices.ContainsFunc(links, func(link string) bool {
			target, _ := os.Readlink(link)
			info, err := os.Lstat(link)
			return err == nil && target == input && info.Mode()&0o200 != 0
		})
	}
	assert.True(t, writes(pids[1]), "the supervisor")
	assert.False(t, writes(pids[0]), "the command would wait for itself")
}
