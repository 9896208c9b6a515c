package encryption

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
)

var (
	testSecret = bytes.Repeat([]byte{7}, 32)
	testPlace  = driver.Place{Kind: driver.PlaceRow, Variant: 2, Names: [3]string{"ab", "c"}}
)

func testKey() *valueKey { return newValueKey(keyID{1, 2, 3, 4, 5, 6, 7, 8}, testSecret) }

func saltOf(stored []byte) string { return string(stored[1+idSize : headerSize]) }

func TestAValueIsPlainGCMUnderASubkeyFromHKDF(t *testing.T) {
	stored := testKey().encrypt(&testPlace, []byte("hello"))
	require.Len(t, stored, 45+len("hello"))
	require.Equal(t, []byte{0xc1, 1, 2, 3, 4, 5, 6, 7, 8}, stored[:9])

	gcm := must(cipher.NewGCM(must(aes.NewCipher(must(hkdf.Key(sha256.New, testSecret, stored[9:17], "onceward subkey", 32))))))
	value, err := gcm.Open(nil, stored[17:29], stored[29:], []byte("\x01\x02\x02ab\x01c\x00"))
	require.NoError(t, err)
	require.Equal(t, "hello", string(value))
}

func TestAValueDecryptsOnlyWholeAndInItsPlace(t *testing.T) {
	key := testKey()
	stored := key.encrypt(&testPlace, nil)
	value, err := testKey().decrypt(&testPlace, stored)
	require.NoError(t, err)
	require.Equal(t, []byte{}, value)

	for _, elsewhere := range []driver.Place{
		{Kind: driver.PlaceAudit, Variant: 2, Names: testPlace.Names},
		{Kind: driver.PlaceRow, Variant: 3, Names: testPlace.Names},
		{Kind: driver.PlaceRow, Variant: 2, Names: [3]string{"a", "bc"}},
		{Kind: driver.PlaceRow, Variant: 2, Names: [3]string{"ab", "", "c"}},
	} {
		_, err := key.decrypt(&elsewhere, stored)
		require.ErrorIs(t, err, driver.ErrDamaged, "%+v", elsewhere)
	}
	for i := 1 + idSize; i < len(stored); i++ {
		altered := bytes.Clone(stored)
		altered[i] ^= 1
		_, err := key.decrypt(&testPlace, altered)
		require.ErrorIs(t, err, driver.ErrDamaged, "byte %d", i)
	}
}

func TestASubkeyIsNewAtEachOpenAndBeforeItsLimit(t *testing.T) {
	key := testKey()
	first := key.encrypt(&testPlace, nil)
	require.NotEqual(t, saltOf(first), saltOf(testKey().encrypt(&testPlace, nil)))

	key.current.Load().uses.Store(subkeyUses - 2)
	require.Equal(t, saltOf(first), saltOf(key.encrypt(&testPlace, nil)))
	require.NotEqual(t, saltOf(first), saltOf(key.encrypt(&testPlace, make([]byte, useBytes))), "the subkey is used past its limit")
	_, err := key.decrypt(&testPlace, first)
	require.NoError(t, err)
}

func TestTheSubkeysThatAreKeptAreBounded(t *testing.T) {
	reader := testKey()
	for range maxSubkeys + 10 {
		_, err := reader.decrypt(&testPlace, testKey().encrypt(&testPlace, nil))
		require.NoError(t, err)
	}
	require.Len(t, reader.subkeys, maxSubkeys)
}
