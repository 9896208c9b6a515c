package onceward_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

type cardPayment struct {
	Amount int
	Card   string `json:"-"`
}

func TestAFieldThatJSONLeavesOutTellsRequestsApart(t *testing.T) {
	t.Parallel()
	s := openStore(t, onceward.Options{})
	pay := func(card string) (bool, error) {
		f, err := onceward.FingerprintValue(cardPayment{5, card}, onceward.JSONRules{})
		require.NoError(t, err)
		_, replayed, err := onceward.Do(t.Context(), s, onceward.Request{Scope: "acme", Key: "k", Fingerprint: f},
			func(context.Context, *onceward.Claim) (string, error) { return "paid", nil })
		return replayed, err
	}
	for _, want := range []bool{false, true} {
		replayed, err := pay("4242")
		require.NoError(t, err)
		assert.Equal(t, want, replayed)
	}
	_, err := pay("5555")
	assert.ErrorIs(t, err, onceward.ErrMismatch)
}

func TestAResultsFieldThatJSONLeavesOutIsNeverEmptiedUnasked(t *testing.T) {
	t.Parallel()
	s := openStore(t, onceward.Options{})
	paid := cardPayment{5, "4242"}
	work := func(context.Context, *onceward.Claim) (cardPayment, error) { return paid, nil }
	workInTx := func(context.Context, *onceward.Tx) (cardPayment, error) { return paid, nil }
	for name, run := range map[string]func(onceward.Request) (cardPayment, bool, error){
		"Do": func(req onceward.Request) (cardPayment, bool, error) { return onceward.Do(t.Context(), s, req, work) },
		"DoTx": func(req onceward.Request) (cardPayment, bool, error) {
			return onceward.DoTx(t.Context(), s, req, workInTx)
		},
	} {
		req := onceward.Request{Scope: "acme", Key: name, Fingerprint: onceward.NoFingerprint}
		first, _, err := run(req)
		require.NoError(t, err)
		assert.Equal(t, paid, first, name)

		_, _, err = run(req)
		require.ErrorIs(t, err, onceward.ErrResponseGone, name)
		assert.ErrorContains(t, err, "Card")

		type withoutCard struct {
			Amount int
			Card   string `json:"-" onceward:"-"`
		}
		rest, replayed, err := onceward.Do(t.Context(), s, req, func(context.Context, *onceward.Claim) (withoutCard, error) {
			return withoutCard{}, assert.AnError
		})
		require.NoError(t, err, name)
		assert.True(t, replayed)
		assert.Equal(t, withoutCard{Amount: 5}, rest)
	}
}
