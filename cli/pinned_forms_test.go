//go:build unix

package cli_test

// These tests hold what run and proxy store to literals that are in users' stores. If one fails,
// mend the code, not the literal.

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func TestPinnedRecordsOfCommands(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		script      string
		flags       []string
		fingerprint string
		state       onceward.State
		header      map[string][]string
		body        string
		// answer is the exit status and standard output.
		answer, stderr string
	}{
		"completed": {
			script: "printf out", fingerprint: "ec76add18b61628122339586da7ca57e8761ae1e893693671254cae0a2ef9db3",
			state: onceward.StateCompleted, body: "out", answer: "0 out",
		},
		"failed, with its input matched": {
			script: "printf error >&2; printf out; exit 3", flags: []string{"--match-stdin", "--final-status", "3"},
			fingerprint: "145e639358688ee7dd0bc9159c59d7438242b88ed2b74daa0555a9ba55b078b2",
			state:       onceward.StateFailed, header: map[string][]string{"Exit-Status": {"3"}, "Stderr-Length": {"5"}}, body: "outerror",
			answer: "3 out", stderr: "error",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			needProgram(t, "sh")
			f, stored := newStoreFile(t), onceward.Response{Header: c.header, Body: []byte(c.body)}
			earlier := onceward.Request{Scope: "cron", Key: "read", Kind: "command"}
			store := f.serve()
			run := func(key string) {
				var stderr strings.Builder
				cmd := f.job(key, c.script, c.flags...)
				cmd.Stdin, cmd.Stderr = strings.NewReader("invoices\n"), &stderr
				assert.Equal(t, c.answer, finished(cmd), key)
				assert.Equal(t, c.stderr, impatience.ReplaceAllString(stderr.String(), ""), key)
			}

			run("written")
			rec, err := store.Get(t.Context(), "cron", "written")
			require.NoError(t, err)
			assert.Equal(t, c.fingerprint, rec.Fingerprint.String())
			assert.Equal(t, stored, rec.Response)

			require.NoError(t, earlier.Fingerprint.UnmarshalText([]byte(c.fingerprint)))
			claim, _, err := store.Reserve(t.Context(), earlier)
			require.NoError(t, err)
			require.NoError(t, claim.Settle(t.Context(), c.state, stored, assert.AnError))
			run("read")
		})
	}
}

// A proxy that spelled the same flags in another way would refuse to start on its own store.
func TestPinnedDescriptionsOfAProxysKeying(t *testing.T) {
	t.Parallel()
	for flags, want := range map[string]string{
		"--shared-scope": "--shared-scope --profile default",
		"--scope-credential authorization --key-member /id --key-header request-id --kind payments": "--scope-credential Authorization " +
			"--profile default --key-header Request-Id --key-member /id --kind payments",
		"--auth-url UPSTREAM/whoami --former-scope-credential account --profile midaz --match-header b --match-header a": "--auth-url " +
			"--former-scope-credential Account --profile midaz --match-header A --match-header B",
	} {
		t.Run(strings.Fields(flags)[0], func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t)
			d.run(flags, func(*proxyProcess) {})
			declared, err := storeFile{t, d.db}.open().DeclaredKeying(t.Context(), "")
			require.NoError(t, err)
			assert.Equal(t, want, declared)
		})
	}
}
