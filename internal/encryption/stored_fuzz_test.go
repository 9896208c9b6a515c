package encryption

import (
	"encoding/json"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/oncekey"
)

// FuzzEncrypted reads bytes as a stored value, a value from outside the store, and a keyring. Only
// what was written with the key may be accepted.
func FuzzEncrypted(f *testing.F) {
	key, err := oncekey.New(testSecret)
	require.NoError(f, err)
	opts := Options{Source: oncekey.Static(key)}
	keys := must(New(f.Context(), opts))
	id := keys.loaded.Load().newest
	ring := keyring{Version: keyringVersion, Generation: 1, Status: status{Active: id, Retired: []keyID{{9}}}}
	ring.encryptSecrets(keys.held(id).values, &secrets{Digest: [][]byte{testSecret}})
	storedRing := must(json.Marshal(ring))
	require.NoError(f, keys.Accept(storedRing))

	const text = "the only value"
	f.Add(storedRing)
	f.Add(keys.Cipher().Encrypt(testPlace, []byte(text)))
	f.Add(must(keys.EncryptExternal(f.Context(), []byte(text), []string{"a"})))
	f.Add([]byte("\x00plain"))
	f.Add([]byte(`{"version":2}`))
	f.Fuzz(func(t *testing.T, stored []byte) {
		check := func(value []byte, err error) {
			if err == nil {
				require.Equal(t, text, string(value))
			} else {
				require.True(t, errors.Is(err, driver.ErrDamaged) || errors.Is(err, driver.ErrKeyNeeded), "%v", err)
			}
		}
		check(keys.Cipher().Decrypt(testPlace, stored))
		check(keys.DecryptExternal(t.Context(), stored, []string{"a"}))

		other := must(New(t.Context(), opts))
		if other.Accept(stored) == nil && other.Cipher().Encrypts() {
			require.Equal(t, must(json.Marshal(ring.Status)), must(json.Marshal(other.current.Load().ring.Status)))
		}
	})
}
