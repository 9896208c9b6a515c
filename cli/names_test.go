package cli_test

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

// mistakes are the ways in which a name gets mistyped, by the cause that the message gives.
var mistakes = map[string]func(string) string{
	"carriage return":         func(s string) string { return s + "\r" },
	"ends with white space":   func(s string) string { return s + " " },
	"begins with white space": func(s string) string { return "\u00a0" + s },
	"invisible character":     func(s string) string { return "\ufeff" + s },
	"quotes":                  func(s string) string { return `"` + s + `"` },
	"no shell has removed":    func(s string) string { return "'" + s + "'" },
}

func TestAMistypedPathIsNamedAndMakesNoFile(t *testing.T) {
	f := newStoreFile(t)
	f.outage(1)
	t.Chdir(filepath.Dir(f.path))
	// The port cannot be had, so a proxy that is not refused fails in another way.
	proxy := []string{"proxy", "--listen=127.0.0.1:99999", "--upstream=http://127.0.0.1:1", "--shared-scope"}
	for cause, mistake := range mistakes {
		assert.Contains(t, f.run(2, "list", "--db", mistake("once.db")), cause)
		assert.Contains(t, f.run(2, append(proxy, "--db", mistake("once.db"))...), cause)
		assert.Contains(t, f.run(2, "copy", "--to", mistake("other.db")), cause)
		assert.Contains(t, f.run(2, "backup", mistake("other.db")), cause)
	}
	for _, path := range []string{"$STORE", "${STORE}", "%STORE%", "~/other.db", "--json"} {
		f.run(2, "copy", "--to", path)
	}
	out := f.run(2, "list", "--db", `"postgres://me:hunter2@127.0.0.1:1/shop"`)
	assert.Contains(t, out, "quotes")
	assert.NotContains(t, out, "hunter2")
	assert.Contains(t, f.sh(`ONCEWARD_DB="$(printf 'once.db\r')" onceward stats || true`), `ONCEWARD_DB "once.db\r" ends with a carriage return`)

	files, err := os.ReadDir(".")
	require.NoError(t, err)
	assert.Len(t, files, 1)
}

func TestAMistypedNameIsNeverTakenForOneWithNoRecords(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	f.outage(1)
	const key = "order-0000000"
	for cause, mistake := range mistakes {
		assert.Contains(t, f.run(2, "purge", "--yes", "--scope", mistake("acme")), cause)
		assert.Contains(t, f.run(2, "purge", "--dry-run", "--scope", "acme", mistake(key)), cause)
		assert.Contains(t, f.run(2, "purge", "--yes", "--kind", mistake("charge")), cause)
		assert.Contains(t, f.run(2, "list", "--scope", mistake("acme")), cause)
		assert.Contains(t, f.run(2, "list", "--error", mistake("refused")), cause)
		assert.Contains(t, f.run(2, "outbox", "drop", "--yes", "--topic", mistake("mail")), cause)
		assert.Contains(t, f.run(1, "inspect", mistake(key)), cause)
		assert.Contains(t, f.run(1, "resolve", "--as=failed", "--reason=x", "--scope", mistake("acme"), key), cause)
	}
	assert.Contains(t, f.run(2, "purge", "--yes", "--escaped", "--scope", "acme\r"), "carriage return")
	assert.Contains(t, f.run(0, "purge", "--yes", "--scope", "ACME"), "letter case")
	assert.Contains(t, f.run(0, "list"), key)
}

func TestAScopeThatReallyEndsInACarriageReturnCanBePurged(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	store := f.serve()
	_, _, err := onceward.Do(t.Context(), store, keyed("acme\r", "k"), func(context.Context, *onceward.Claim) (int, error) { return 1, nil })
	require.NoError(t, err)
	assert.Contains(t, f.run(0, "list", "--scope", "acme\r"), `"acme\r"`)
	assert.Contains(t, f.run(0, "purge", "--yes", "--escaped", "--scope", `acme\r`), "Deleted 1 record")
}
