//go:build unix

package cli_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"math/big"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// settingsIn returns the assignments to variables in a file of deploy, but for its comments.
func settingsIn(t *testing.T, name string, replacer *strings.Replacer) []string {
	text, err := os.ReadFile(filepath.Join("../deploy", name))
	require.NoError(t, err)
	live := regexp.MustCompile(`(?m)^#.*`).ReplaceAllString(replacer.Replace(string(text)), "")
	return regexp.MustCompile(`ONCEWARD_\w+=\S+`).FindAllString(live, -1)
}

func withEnv(cmd *exec.Cmd, settings ...string) *exec.Cmd {
	cmd.Env = append(os.Environ(), settings...)
	return cmd
}

func TestTheDeploymentFilesStartAProxy(t *testing.T) {
	t.Parallel()
	for _, file := range []string{"onceward.service", "Dockerfile"} {
		t.Run(file, func(t *testing.T) {
			t.Parallel()
			upstream, folder := newTill(t), t.TempDir()
			local := strings.NewReplacer("/var/lib/onceward", folder, "/data", folder, "http://127.0.0.1:3000", upstream.URL, ":8080", ":0", ":9464", ":0")
			settings := append(settingsIn(t, file, local), settingsIn(t, "onceward.env", local)...)
			p := awaitProxy(t, withEnv(exec.Command("onceward", "proxy"), settings...))
			for range 2 {
				assert.Equal(t, "201 receipt 1", p.pay("k", "pay", "Authorization", "Bearer x"))
			}
			assert.FileExists(t, filepath.Join(folder, "keys.db"))

			health := func() string {
				return finished(withEnv(exec.Command("onceward", "health"), "ONCEWARD_MONITOR_LISTEN="+p.monitor, "HTTP_PROXY=http://127.0.0.1:1"))
			}
			assert.Equal(t, "0 ok\n", health())
			answer := make(chan string)
			go func() { answer <- p.pay("slow", "hold pay", "Authorization", "Bearer x") }()
			<-upstream.held
			require.NoError(t, p.Process.Signal(syscall.SIGTERM))
			p.awaitLog("draining")
			assert.Equal(t, "1 ", health())
			upstream.release()
			assert.Equal(t, "201 receipt 2", <-answer)
			require.NoError(t, p.Wait())
			assert.Equal(t, "1 ", health())
		})
	}
}

func TestVariablesSetFlagsAndTheCommandLineWins(t *testing.T) {
	t.Parallel()
	f, upstream := newStoreFile(t), newTill(t)
	cmd := withEnv(exec.Command("onceward", "proxy", "--kind", "typed"),
		"ONCEWARD_DB="+f.path, "ONCEWARD_LISTEN=127.0.0.1:0", "ONCEWARD_UPSTREAM="+upstream.URL, "ONCEWARD_SCOPE_HEADER=Account",
		"ONCEWARD_KIND=inherited", "ONCEWARD_REQUIRE_KEY=Yes", "ONCEWARD_NOTE_HEADER=X-Order, X-Shop", "ONCEWARD_NOTE_MEMBER=/amount")
	p := awaitProxy(t, cmd)
	assert.Regexp(t, "^400 ", ask(http.MethodPost, "http://"+p.addr+"/pay", "pay"))
	p.pay("k", `{"amount":100,"do":" pay "}`, "X-Order", "o-1", "X-Shop", "s-2")
	record := f.run(0, "inspect", "k", "--json")
	assert.Contains(t, record, `"kind":"typed"`)
	assert.Contains(t, record, `{"/amount":"100","X-Order":"o-1","X-Shop":"s-2"}`)
}

// issue returns a new certificate for loopback and its key, and adds it to roots.
func issue(t *testing.T, serial int64, roots *x509.CertPool) (certPEM, keyPEM []byte) {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(serial), NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	require.NoError(t, err)
	certPEM = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})
	require.True(t, roots.AppendCertsFromPEM(certPEM))
	return certPEM, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})
}

func TestTheProxyServesTLSAndTakesUpARenewal(t *testing.T) {
	t.Parallel()
	upstream, roots := newTill(t), x509.NewCertPool()
	certFile, keyFile := filepath.Join(t.TempDir(), "cert.pem"), filepath.Join(t.TempDir(), "key.pem")
	cert, key := issue(t, 1, roots)
	require.NoError(t, os.WriteFile(certFile, cert, 0o600))
	require.NoError(t, os.WriteFile(keyFile, key, 0o600))
	renewedCert, renewedKey := issue(t, 2, roots)
	p := startProxy(t, proxyDB(t), upstream.URL, "--tls-cert", certFile, "--tls-key", keyFile)

	client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true, ForceAttemptHTTP2: true}}
	pay := func() (serial int64) {
		req, err := http.NewRequest(http.MethodPost, "https://"+p.addr+"/pay", strings.NewReader("pay"))
		require.NoError(t, err)
		req.Header = http.Header{"Account": {"acme"}, "Idempotency-Key": {"k"}}
		resp, err := client.Do(req)
		require.NoError(t, err)
		defer resp.Body.Close()
		assert.Equal(t, http.StatusCreated, resp.StatusCode)
		return resp.TLS.PeerCertificates[0].SerialNumber.Int64()
	}
	assert.EqualValues(t, 1, pay())
	assert.NotContains(t, p.pay("plain", "pay"), "201")

	const recheck = 1100 * time.Millisecond
	require.NoError(t, os.WriteFile(certFile, renewedCert, 0o600))
	time.Sleep(recheck)
	assert.EqualValues(t, 1, pay(), "half a renewal")
	p.awaitLog("the earlier one is still served")
	require.NoError(t, os.WriteFile(keyFile, renewedKey, 0o600))
	time.Sleep(recheck)
	assert.EqualValues(t, 2, pay())
	assert.EqualValues(t, 1, upstream.payments.Load())
}

func TestTheRepeatableProfileRefusesARetryThatIsTooOld(t *testing.T) {
	t.Parallel()
	upstream := newTill(t)
	p := startProxy(t, proxyDB(t), upstream.URL, "--profile", "repeatable", "--ttl", "1h")
	pay := func(id string, firstSent time.Time) string {
		return ask(http.MethodPost, "http://"+p.addr+"/pay", "pay",
			"Repeatability-Request-ID", id, "Repeatability-First-Sent", firstSent.UTC().Format(http.TimeFormat))
	}
	now := time.Now()
	for range 2 {
		assert.Equal(t, "201 receipt 1", pay("6f1c0a52-9d3e-4b7a-8c41-2e5f7a9b0d13", now))
	}
	assert.Regexp(t, "^412 ", pay("0b7e1c34-5a2f-4d68-9e03-7c1d2f4a6b85", now.Add(-2*time.Hour)))
	assert.EqualValues(t, 1, upstream.payments.Load())
}
