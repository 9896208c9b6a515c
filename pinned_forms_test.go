package onceward_test

// These tests hold derived IDs and digests to literals that are in users' records, at their
// providers and at the receivers of their messages. If one fails, mend the code, not the literal.

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/oncekey"
	"github.com/onceward/onceward/outbox"
)

func TestPinnedIDsOfSteps(t *testing.T) {
	t.Parallel()
	const charge, book, ship = "2312d755-89d6-8b37-87a0-c5380839f6ec", "5a6dfa54-eec1-8d35-9ea1-72b436d6333d", "13c6fe8d-8a11-8640-8c94-f0294c7a7d92"
	s, ctx, req := openStore(t, onceward.Options{}), t.Context(), orderInSteps("k")
	req.OperationID = "order-7"
	c := claimOn(t, s, req)

	id, err := onceward.Step(ctx, c, "charge", func(_ context.Context, id string) (string, error) { return id, nil })
	require.NoError(t, err)
	assert.Equal(t, charge, id)
	id, err = onceward.StepTx(ctx, c, "book", func(_ context.Context, tx *onceward.Tx) (string, error) { return tx.OperationID(), nil })
	require.NoError(t, err)
	assert.Equal(t, book, id)

	rec, err := s.Get(ctx, req.Scope, req.Key)
	require.NoError(t, err)
	require.Len(t, rec.Steps, 2)
	assert.Equal(t, []string{charge, book}, []string{rec.Steps[0].ID, rec.Steps[1].ID}, "the IDs that a reconciler gets")

	_, err = onceward.StepIn(ctx, c, "ship", func(_ context.Context, _ driver.Driver, id string) (int, driver.Transaction, error) {
		assert.Equal(t, ship, id)
		return 0, nil, assert.AnError
	})
	require.ErrorIs(t, err, assert.AnError)
}

func TestPinnedIDsOfMessages(t *testing.T) {
	t.Parallel()
	s := openAt(t, unpackPinned(t, "closed"), onceward.Options{})
	ids := map[string]string{}
	for m, err := range outbox.List(t.Context(), s, outbox.Filter{}) {
		require.NoError(t, err)
		ids[string(m.Body)] = m.ID
	}
	assert.Equal(t, "msg_c3a7b1c9-ad51-4d5e-88bc-98e7cfce9cfa", ids["first"])
}

// The secret behind this digest is in the pinned file.
func TestPinnedKeyedDigest(t *testing.T) {
	t.Parallel()
	s := openAt(t, unpackFrom(t, pinnedEncrypted, "rotating"), onceward.Options{Keys: oncekey.Static(pinnedKey(t, 1), pinnedKey(t, 2))})
	keys, err := s.DigestKeys(t.Context())
	require.NoError(t, err)
	assert.Equal(t, "95b65b416c73aec07dc0d25b1da306dc1bfad40b5339d7a2c55fc8b89994e011", keys[0].Digest("acme"))
}

// Each form has one of the rules that decide which fields keep their order.
func TestPinnedOrderOfFormFields(t *testing.T) {
	for form, want := range map[string]string{
		"z=1&b[]=2&b[0]=3&a=4":    "e3b3e3aa7e0529809cbdbf15ecfaa2a079b501b343b77ed9f0c76e723dc3557d",
		"z=1&a[b]=2&a=3":          "5e7fd2ab0e720c63ebe2052a6285b96eee2bb4b8d44b0a19962b180cb855586d",
		"a_b=1&a.b=2&a+b=3":       "f04c3ee5004e856beb19888339aeacf110317b011e61a93628e3896616c71d05",
		"z=1&a[b=2&c=3":           "62fd5e5b501370959c7bcf8b996f1e53fc003cbf0e54832d5f93af8e3e2f9f3b",
		"z=1&a=2&[a]=3":           "a949b22604a1b446e6932806b322f73e7a4cf16863a3e7efcf881d6e37671383",
		"i[1][sku]=b&i[0][sku]=a": "b49ed107fa510491b36feffbf6ed40853dc59e7d3f1ce9364d9b10946808a092",
	} {
		assert.Equal(t, want, onceward.FingerprintForm(form).String(), form)
	}
}

// A larger body counts byte for byte, so another limit would change the fingerprints of those between the two.
func TestPinnedLimitOfParsing(t *testing.T) {
	assert.Equal(t, 10_485_760, onceward.MaxParsedBytes)
}
