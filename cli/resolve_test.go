package cli_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/onceward/onceward"
)

// abandon leaves an unknown record in the scope acme. An empty id is a random one.
func abandon(t *testing.T, store *onceward.Store, key, kind, id string) *onceward.Record {
	req := keyed("acme", key)
	req.Kind, req.OperationID = kind, id
	claim, _, err := store.Reserve(t.Context(), req)
	require.NoError(t, err)
	require.NoError(t, claim.Abandon(t.Context(), onceward.Response{}, errors.New("timed out")))
	rec, err := store.Get(t.Context(), "acme", key)
	require.NoError(t, err)
	return rec
}

// save writes a file beside the store, and returns its path.
func (f storeFile) save(name, text string) string {
	path := filepath.Join(filepath.Dir(f.path), name)
	require.NoError(f, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// resolveListed gives every unknown record to resolve --stdin.
func (f storeFile) resolveListed(status int, args ...string) string {
	f.Helper()
	listed := strings.NewReader(f.run(0, "list", "--state=unknown", "--json"))
	var out strings.Builder
	got := f.execute(f.Context(), onceward.Options{}, listed, &out, append([]string{"resolve", "--stdin", "--reason=x"}, args...)...)
	require.Equal(f, status, got, "%q printed: %s", args, &out)
	return out.String()
}

// keysIn returns the keys of the records in a state.
func keysIn(t *testing.T, store *onceward.Store, state onceward.State) (keys []string) {
	for rec, err := range store.List(t.Context(), onceward.Filter{State: state}) {
		require.NoError(t, err)
		keys = append(keys, rec.Key)
	}
	return keys
}

func TestOnlyWorkThatAnExportRulesOutMayRunAgain(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	store := f.serve()
	paid := abandon(t, store, "paid", "charge", "")
	abandon(t, store, "unsent", "charge", "")
	abandon(t, store, "refund", "refund", "")
	abandon(t, store, "renamed", "charge", "order-1")
	abandon(t, store, "twin-a", "charge", "order-2")
	abandon(t, store, "twin-b", "charge", "ORDER-2")
	export := f.save("charges.csv", paid.OperationID+"\nshop_order_1\norder-2\n")

	out := f.resolveListed(1, "--as=retryable", "--absent-from", export)
	assert.Regexp(t, `refund +the export has no record of its kind`, out)
	assert.Regexp(t, `renamed +the export may have its operation ID in another form`, out)
	assert.Equal(t, []string{"unsent"}, keysIn(t, store, onceward.StateRetryable))

	out = f.resolveListed(1, "--as=completed", "--found-in", export)
	assert.Regexp(t, `twin-a +another record listed has the same operation ID`, out)
	assert.Equal(t, []string{"paid"}, keysIn(t, store, onceward.StateCompleted))
}

func TestAnExportOfOneRouteProvesNothingOfAnother(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"", "proxy"} {
		f := newStoreFile(t)
		store := f.serve()
		for key, label := range map[string]string{"paid": "POST /orders/17/pay", "unsent": "POST /orders/18/pay", "refund": "POST /refunds"} {
			req := keyed("acme", key)
			req.Kind, req.Label, req.OperationID = kind, label, "op-"+key
			claim, _, err := store.Reserve(t.Context(), req)
			require.NoError(t, err)
			require.NoError(t, claim.Abandon(t.Context(), onceward.Response{}, errors.New("timed out")))
		}
		out := f.resolveListed(1, "--as=retryable", "--absent-from", f.save("charges.csv", "op-paid\n"))
		assert.Regexp(t, `refund +the export has no record of its kind and route`, out)
		assert.Equal(t, []string{"unsent"}, keysIn(t, store, onceward.StateRetryable))
	}
}

func TestAnExportOfChildIDsIsSearchedByTheirNames(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	store := f.serve()
	first, second := abandon(t, store, "first", "", ""), abandon(t, store, "second", "", "")
	abandon(t, store, "unsent", "", "")
	plain := abandon(t, store, "plain", "", "")
	export := f.save("charges.csv", plain.OperationID+"\n"+first.ChildID("charge")+"\n"+second.ChildID("charge-1")+"\n")

	assert.Contains(t, f.resolveListed(1, "--as=retryable", "--absent-from", export, "--allow-none-found"), "the export has child IDs")
	assert.Contains(t, f.resolveListed(0, "--as=retryable", "--absent-from", export, "--no-children", "--dry-run"), "Would resolve 3 records")
	assert.Contains(t, f.resolveListed(2, "--as=retryable", "--absent-from", export, "--child=charge", "--child=charge-1\r"), "carriage return")
	f.resolveListed(0, "--as=retryable", "--absent-from", export, "--child=charge", "--child=charge-1")
	assert.Equal(t, []string{"unsent"}, keysIn(t, store, onceward.StateRetryable))
}

func TestAnExportIsAsOldAsItsOldestPart(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	store := f.serve()
	paid := abandon(t, store, "paid", "", "")
	abandon(t, store, "later", "", "")
	fresh, stale := f.save("1.csv", paid.OperationID), f.save("2.csv", "id\n")
	require.NoError(t, os.Chtimes(stale, time.Time{}, time.Now().Add(-time.Minute)))

	assert.Contains(t, f.resolveListed(1, "--as=retryable", "--absent-from", fresh, "--absent-from", stale, "--allow-none-found"), "export again")
	assert.Empty(t, keysIn(t, store, onceward.StateRetryable))
	assert.Contains(t, f.sh(`onceward list --json > listed; cat 1.csv | onceward resolve --stdin --as failed --reason x --absent-from /dev/fd/3 3<&0 < listed || true`),
		"add --exported-at")
}

type receipt struct {
	ID string `json:"id"`
}

func charge[T any](t *testing.T, store *onceward.Store, key string) (T, error) {
	v, _, err := onceward.Do(t.Context(), store, keyed("acme", key), func(context.Context, *onceward.Claim) (none T, _ error) {
		return none, errors.New("timed out")
	})
	return v, err
}

func TestABodySavedOnWindowsIsReplayedAsItsValue(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	store := f.serve()
	const body = "{\"id\":\"pay-é\"}\r\n"
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(body)
	require.NoError(t, err)
	for key, saved := range map[string]string{"marked": "\ufeff" + body, "wide": wide} {
		_, err := charge[receipt](t, store, key)
		require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
		f.run(0, "resolve", "--scope=acme", key, "--as=completed", "--reason=x", "--body-file", f.save(key, saved))
		got, err := charge[receipt](t, store, key)
		require.NoError(t, err)
		assert.Equal(t, "pay-é", got.ID)
	}
}

func TestABodyThatOneRecordCannotTakeGoesToNone(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	store := f.serve()
	_, err := charge[receipt](t, store, "receipt")
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	_, err = charge[int](t, store, "number")
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)

	for _, mode := range []string{"--dry-run", "--dry-run=false"} {
		assert.Contains(t, f.resolveListed(2, "--as=completed", `--body={"id":"pay-1"}`, mode), `key "number"`)
	}
	assert.Empty(t, keysIn(t, store, onceward.StateCompleted))
}
