package onceward_test

// The file in testdata/encrypted pins format 2 with encryption: the form of a value, the places to which
// values are bound, the derivation of keys, the keyed hash of a constraint, and the keyring. Its process
// ended in the middle of a rekey, so it has values under two keys, and some of them in its journal alone.
// If a test here fails, mend the code: never the file.

import (
	"bytes"
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncekey"
)

const pinnedEncrypted = "testdata/encrypted"

func pinnedKey(t *testing.T, fill byte) oncekey.Key {
	key, err := oncekey.New(bytes.Repeat([]byte{fill}, oncekey.SecretSize))
	require.NoError(t, err)
	return key
}

func TestThePinnedEncryptedFileOpensWholeAndFinishesItsRekey(t *testing.T) {
	v, first, second := newVault(t), pinnedKey(t, 1), pinnedKey(t, 2)
	v.shut()
	v.path, v.tuning.Clock = unpackFrom(t, pinnedEncrypted, "rotating"), anHourAfterPinning
	v.showsNoSecret()
	v.True(v.showsKey(first) && v.showsKey(second))
	v.ErrorContains(v.tryOpen(second), "needs the key "+first.ID())

	isWhole := func() {
		v.holdsAll()
		v.replays("later")
		_, _, err := v.Reserve(v.ctx, secretRequest("running"))
		v.ErrorIs(err, onceward.ErrOutcomeUnknown)
		var receipt []byte
		v.NoError(v.View(v.ctx, func(_ context.Context, tx *onceward.Tx) error {
			receipt = bytes.Clone(tx.Data().Get([]byte("receipt")))
			return nil
		}))
		value, err := v.Decrypt(v.ctx, receipt, "receipts", "7")
		v.NoError(err)
		v.Equal(secretText, string(value))
	}
	v.reopen(first, second)
	v.Equal(onceward.Encryption{Key: second.ID(), Needed: []string{first.ID(), second.ID()}, Unfinished: true}, v.encryption())
	isWhole()
	v.file.Tick()
	v.reopen(second)
	isWhole()
}
