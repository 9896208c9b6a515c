//go:build unix

package cli_test

import (
	"context"
	"errors"
	"net/http"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/proxy"
)

// A deployment is a store and an upstream, whose proxy is restarted with one set of
// flags after another. UPSTREAM in the flags stands for the upstream's URL.
type deployment struct {
	t        *testing.T
	db       string
	upstream *till
}

func newDeployment(t *testing.T) *deployment { return &deployment{t, proxyDB(t), newTill(t)} }

func (d *deployment) args(flags string) []string {
	args := []string{"proxy", "--db", d.db, "--listen", "127.0.0.1:0", "--upstream", d.upstream.URL}
	return append(args, strings.Fields(strings.ReplaceAll(flags, "UPSTREAM", d.upstream.URL))...)
}

// run has a proxy running for as long as use takes.
func (d *deployment) run(flags string, use func(*proxyProcess)) {
	d.t.Helper()
	p := awaitProxy(d.t, exec.Command("onceward", d.args(flags)...))
	use(p)
	require.NoError(d.t, p.Process.Kill())
	require.Error(d.t, p.Wait())
}

// pay sends the same payment through a proxy with those flags.
func (d *deployment) pay(flags string) (answer string) {
	d.t.Helper()
	d.run(flags, func(p *proxyProcess) { answer = p.pay("k", "pay") })
	return answer
}

// refusal returns what a proxy says as it refuses to start.
func (d *deployment) refusal(flags string) string {
	d.t.Helper()
	ctx, cancel := context.WithTimeout(d.t.Context(), 20*time.Second)
	defer cancel()
	cmd := exec.CommandContext(ctx, "onceward", d.args(flags)...)
	out, _ := cmd.CombinedOutput()
	assert.Equal(d.t, 1, cmd.ProcessState.ExitCode(), "%s: %s", flags, out)
	return string(out)
}

func TestProxyRefusesFlagsUnderWhichLiveKeysWouldRerun(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	assert.Equal(t, "201 receipt 1", d.pay("--scope-header Account"))
	for _, flags := range []string{
		"--shared-scope", "--scope-credential Account", "--scope-header Tenant", "--auth-url UPSTREAM/whoami",
		"--scope-header Account --profile matcher", "--scope-header Account --key-header Request-Id", "--scope-header Account --key-member /id",
	} {
		assert.Regexp(t, "--scope-header Account --profile default.*--accept-reruns", d.refusal(flags))
	}
	assert.Equal(t, "201 receipt 1", d.pay("--scope-header ACCOUNT --profile Default --key-header idempotency-key --ttl 7d"), "the same, spelled otherwise")

	assert.Equal(t, "201 receipt 2", d.pay("--shared-scope --accept-reruns"))
	assert.Equal(t, "201 receipt 2", d.pay("--shared-scope"))
}

func TestProxyTakesOtherFlagsOnceNoRecordIsLive(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.run("--shared-scope", func(*proxyProcess) {})
	assert.Equal(t, "201 receipt 1", d.pay("--scope-header Account"))
}

func TestProxyRefusesAnotherMatchHeaderWhereKeysAreDerived(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.run("--shared-scope --profile midaz", func(p *proxyProcess) {
		assert.Equal(t, "201 receipt 1", ask("POST", "http://"+p.addr+"/transactions/json", "pay"))
	})
	assert.Contains(t, d.refusal("--shared-scope --profile midaz --match-header Account"), "--match-header Account")
}

func TestProxyJudgesAStoreWithNoDeclarationByItsScopes(t *testing.T) {
	scopes := map[string]string{
		"--shared-scope":             "shared/%2Fhooks",
		"--scope-header Account":     "acme",
		"--scope-credential Account": "sha256:" + strings.Repeat("0f", 32),
	}
	for earlier, scope := range scopes {
		t.Run(earlier, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t)
			store, err := onceward.Open(d.db, onceward.Options{})
			require.NoError(t, err)
			claim, _, err := store.Reserve(t.Context(), onceward.Request{Scope: scope, Key: "old", Fingerprint: onceward.NoFingerprint})
			require.NoError(t, err)
			require.NoError(t, claim.Complete(t.Context(), onceward.Response{Status: 201}))
			require.NoError(t, store.Close())

			shown := "stored by " + strings.Fields(earlier)[0]
			assert.Contains(t, d.refusal("--auth-url UPSTREAM/whoami"), shown)
			for flags := range scopes {
				if flags != earlier {
					assert.Contains(t, d.refusal(flags), shown)
				}
			}
			assert.Equal(t, "201 receipt 1", d.pay(earlier))
		})
	}
}

func TestProxyKeepsItsRecordsWhenItIsGivenAKind(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.run("--shared-scope", func(p *proxyProcess) {
		assert.Equal(t, "201 receipt 1", p.pay("k", "pay"))
		assert.Contains(t, p.pay("lost", "pay crash"), "upstream_failed")
	})
	d.run("--shared-scope --kind payments --reconcile-url UPSTREAM/reconcile", func(p *proxyProcess) {
		assert.Eventually(t, func() bool { return inspected(t, d.db, "lost").State == "completed" }, time.Minute, 20*time.Millisecond, "with no retry")
		assert.Equal(t, []string{"201 receipt 1", "201 receipt 2"}, []string{p.pay("k", "pay"), p.pay("lost", "pay crash")})
	})
	assert.Contains(t, d.refusal("--shared-scope --kind refunds"), "--kind payments")
}

func TestProxyMovesFromCredentialsToAnAuthEndpointWithNoRerun(t *testing.T) {
	t.Parallel()
	const moving = "--auth-url UPSTREAM/whoami --former-scope-credential account"
	d := newDeployment(t)
	assert.Equal(t, "201 receipt 1", d.pay("--scope-credential Account"))
	assert.Contains(t, d.refusal("--auth-url UPSTREAM/whoami"), "--former-scope-credential NAME")
	d.refusal("--auth-url UPSTREAM/whoami --former-scope-credential Authorization")
	d.run(moving, func(p *proxyProcess) {
		assert.Equal(t, []string{"201 receipt 1", "201 receipt 2"}, []string{p.pay("k", "pay"), p.pay("new", "pay")})
	})
	d.refusal("--auth-url UPSTREAM/whoami")

	store, err := onceward.Open(d.db, onceward.Options{})
	require.NoError(t, err)
	digest, err := proxy.CredentialScope("Account")
	require.NoError(t, err)
	_, err = store.Purge(t.Context(), onceward.Filter{Scope: digest(&http.Request{Header: http.Header{"Account": {"acme"}}})})
	require.NoError(t, errors.Join(err, store.Close()))
	d.run("--auth-url UPSTREAM/whoami", func(p *proxyProcess) { assert.Equal(t, "201 receipt 2", p.pay("new", "pay")) })
}

func TestProxyRefusesARandomKeyFromAnotherCredential(t *testing.T) {
	t.Parallel()
	const random = "6f1c0a52-9d3e-4b7a-8c41-2e5f7a9b0d13"
	newDeployment(t).run("--scope-credential Authorization", func(p *proxyProcess) {
		assert.Equal(t, "201 receipt 1", p.pay(random, "pay", "Authorization", "Bearer old"))
		assert.Regexp(t, "^422 .*request_mismatch", p.pay(random, "pay", "Authorization", "Bearer new"))
		assert.Equal(t, "201 receipt 2", p.pay("close-month-2026-12", "pay", "Authorization", "Bearer alice"))
		assert.Equal(t, "201 receipt 3", p.pay("close-month-2026-12", "pay", "Authorization", "Bearer bob"))
	})
}
