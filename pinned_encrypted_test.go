package onceward_test

// The file in testdata/encrypted pins format 2 with encryption: the form of a value, the places to which
// values are bound, the derivation of keys, the keyed hash of a constraint, and the keyring. Its process
// ended in the middle of a rekey, so it has values under two keys, and some of them in its journal alone.
// If a test here fails, mend the code. Until format 2 is released, -pin-encrypted writes the file anew.

import (
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"flag"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncekey"
)

const pinnedEncrypted = "testdata/encrypted"

var pinEncrypted = flag.Bool("pin-encrypted", false, "write "+pinnedEncrypted+" anew")

func pinnedKey(t *testing.T, fill byte) oncekey.Key {
	key, err := oncekey.New(bytes.Repeat([]byte{fill}, oncekey.SecretSize))
	require.NoError(t, err)
	return key
}

func (v *vault) writePinned(first, second oncekey.Key) {
	v.shut()
	v.path = filepath.Join(v.t.TempDir(), "rotating.db")
	v.tuning.Clock = func() (time.Duration, time.Time) { return 0, pinnedAt }
	v.reopen(first)
	v.fill()
	receipt, err := v.Encrypt(v.ctx, []byte(secretText), "receipts", "7")
	v.NoError(err)
	v.NoError(v.Update(v.ctx, func(_ context.Context, tx *onceward.Tx) error { return tx.Data().Put([]byte("receipt"), receipt) }))
	v.reopen(first, second)
	ctx, cancel := context.WithCancel(v.ctx)
	_, err = v.Rekey(ctx, func(int64, int64) { cancel() })
	v.ErrorIs(err, context.Canceled)
	v.complete("later")
	v.claim("running")

	v.NoError(os.MkdirAll(pinnedEncrypted, 0o755))
	for _, name := range []string{v.path, v.path + "-journal"} {
		content, err := os.ReadFile(name)
		v.NoError(err)
		var packed bytes.Buffer
		w := gzip.NewWriter(&packed)
		_, err = w.Write(content)
		v.NoError(errors.Join(err, w.Close()))
		v.NoError(os.WriteFile(filepath.Join(pinnedEncrypted, filepath.Base(name)+".gz"), packed.Bytes(), 0o644))
	}
}

func TestThePinnedEncryptedFileOpensWholeAndFinishesItsRekey(t *testing.T) {
	v, first, second := newVault(t), pinnedKey(t, 1), pinnedKey(t, 2)
	if *pinEncrypted {
		v.writePinned(first, second)
	}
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
