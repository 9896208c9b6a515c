package onceward

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	qtyOfFirstItem  = "i[][sku]=a&i[][qty]=5&i[][sku]=b"
	qtyOfSecondItem = "i[][sku]=a&i[][sku]=b&i[][qty]=5"
)

func pathAndBody(path string, body Fingerprint) Fingerprint {
	return FingerprintParts(Part{"path", FingerprintBytes([]byte(path))}, Part{"body", body})
}

func storedFingerprint(t *testing.T, f Fingerprint) Fingerprint {
	stored, ok := parseStoredFingerprint(f.appendStored(nil))
	require.True(t, ok)
	return stored
}

// Both columns are in users' files. The first is what the release with format 1 wrote.
func TestFingerprintsWhoseRulesChangedMatchTheirRecordsOfFormat1(t *testing.T) {
	hidden, err := FingerprintValue(struct {
		Amount int
		Card   string `json:"-"`
	}{5, "4242"}, JSONRules{})
	require.NoError(t, err)
	for _, c := range []struct {
		fresh            Fingerprint
		format1, format2 string
	}{
		{
			FingerprintForm(qtyOfFirstItem),
			"b0ef177ce31cc49aa529f6cf42c5aa87fd1782d9f6362c1726c037a8a5fa5ee3",
			"02cc892d583b0ad417c3ad646c75883c5de2df356d53fd6acd0d9fc291f9bd5ee9",
		},
		{
			multipartPrint("B", multipartBody("B", formPart("i[][sku]", "a"), formPart("i[][qty]", "5"))),
			"44c31ede150c2fdeee1d521cf5bb394149d029e998f95a771014b17563dfe850",
			"024124c26855d8beef790f87b2b1ed484c4a5c6dd9b239f9048ea443894dbc5530",
		},
		{
			hidden,
			"6ab7176dcfb65568f1f294487441185de013f1a4883ea34776d6a6393855cfe1",
			"026638519c4bf08dad239e5d8a157452a41f682b9e1e7c767e48ac8e1babc386de",
		},
		{
			pathAndBody("/pay", FingerprintForm(qtyOfFirstItem)),
			"704ceeccb910cb2d3c8e5737846a9a5d69bba9406ed43d9e24c8f28c6086fd83c550b726",
			"02ee5270840ed3d5937824c2b4d6c0f53a81f4ac2086da402c36883a7a6b00b42ec5505c14",
		},
	} {
		assert.Equal(t, c.format2, hex.EncodeToString(c.fresh.appendStored(nil)))
		assert.Equal(t, c.format1[:64], c.fresh.Former().String())

		b, err := hex.DecodeString(c.format1)
		require.NoError(t, err)
		stored, ok := parseStoredFingerprint(b)
		require.True(t, ok)
		assert.True(t, c.fresh.Equal(stored))
		assert.True(t, stored.Equal(c.fresh))
		assert.Equal(t, b, stored.appendStored(nil), "a record that is written again keeps its format")
	}
}

func TestFormerRulesApplyOnlyToRecordsOfFormat1(t *testing.T) {
	first, second := FingerprintForm(qtyOfFirstItem), FingerprintForm(qtyOfSecondItem)
	assert.False(t, second.Equal(first))
	assert.False(t, second.Equal(storedFingerprint(t, first)))
	assert.True(t, second.Equal(storedFingerprint(t, first.Former())), "format 1 cannot tell them apart")

	a, b := FingerprintBytes([]byte("a")), FingerprintBytes([]byte("b"))
	assert.False(t, b.WithFormer(a).Equal(storedFingerprint(t, a)))
	assert.False(t, b.WithFormer(a).Equal(storedFingerprint(t, b.Former())))
	assert.False(t, b.WithFormer(NoFingerprint).Equal(storedFingerprint(t, NoFingerprint)))
	assert.True(t, b.WithFormer(NoFingerprint).Equal(storedFingerprint(t, NoFingerprint.Former())))
	assert.True(t, b.WithFormer(Fingerprint{}).isZero())
}

func TestAMismatchNamesAPartOfTheRecordsFormat(t *testing.T) {
	request := func(host, path string) Fingerprint {
		body := FingerprintForm(qtyOfFirstItem)
		current := FingerprintParts(Part{"host", FingerprintBytes([]byte(host))}, Part{"rest", pathAndBody(path, body)})
		return current.WithFormer(pathAndBody(path, body))
	}
	first := request("north", "/pay")
	part, _ := request("south", "/refund").mismatch(storedFingerprint(t, first))
	assert.Equal(t, "host", part)
	part, _ = request("south", "/refund").mismatch(storedFingerprint(t, first.Former()))
	assert.Equal(t, "path", part)
	_, differs := request("south", "/pay").mismatch(storedFingerprint(t, pathAndBody("/pay", FingerprintForm(qtyOfFirstItem)).Former()))
	assert.False(t, differs)
}

func TestAFingerprintKeepsItsFormatAsText(t *testing.T) {
	fresh := FingerprintForm(qtyOfFirstItem)
	for _, stored := range []Fingerprint{storedFingerprint(t, fresh), storedFingerprint(t, fresh.Former())} {
		text, err := stored.MarshalText()
		require.NoError(t, err)
		var got Fingerprint
		require.NoError(t, got.UnmarshalText(text))
		assert.Equal(t, stored, got)
		assert.True(t, fresh.Equal(got))
	}
	for _, text := range []string{"", "abcd", "3:" + fresh.String()} {
		assert.ErrorIs(t, new(Fingerprint).UnmarshalText([]byte(text)), ErrInvalid)
	}
}
