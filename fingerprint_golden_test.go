package onceward

import (
	"encoding/hex"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These values are in users' files. If one changes, an upgrade turns honest
// retries into mismatches: fix the code, not the value.
func TestFingerprintAlgorithmIsPinned(t *testing.T) {
	rules, err := NewJSONRules([]string{"/t", "/l/0"}, map[string]string{"/c": `"usd"`})
	require.NoError(t, err)
	ofValue, err := FingerprintValue(struct {
		At   time.Time
		Data []byte
		For  time.Duration
		Rate float32
		Seen map[int]bool
		Tags []string
		Memo string `json:",omitempty"`
	}{
		At:   time.Date(2026, 1, 2, 3, 4, 5, 6, time.FixedZone("", 3600)),
		Data: []byte{1, 2}, For: time.Second, Rate: 0.1, Seen: map[int]bool{7: true},
	}, JSONRules{})
	require.NoError(t, err)

	for want, got := range map[string]Fingerprint{
		"1b16b1df538ba12dc3f97edbb85caa7050d46c148134290feba80f8236c83db9": NoFingerprint,
		"864943af65c5f775b6ce170fa15fbe6ae56fd35829132118c915de1c65400d70": FingerprintBytes([]byte("pay")),
		"a5c03b102d2e1a1ce074bc6dc2e12702d558fdd56d1af348fd4b1087cb5d9781": jsonPrint(`{"b":[true,false,null,-0,-1.250,1000,7,1e99999999999999999999],"a":"\u00e9\n","c":{}}`),
		"d382b90144ac77578042046855467dfabd6d722f6ace7cb1887104e4e6f261d5": jsonPrint(`{"a":"` + strings.Repeat("x", 251) + `"}`),
		"40f281ba297e0cd8d06761a655c8566afee3901a9a0a1cd7014ce7c8b0eb66ea": jsonPrint(`{"a":"` + strings.Repeat("x", 252) + `"}`),
		"e5dd45225404029276aa601871e8bc5edc9d53cfdbe3fb2d3e0fb4f247046022": FingerprintJSON([]byte(`{"t":1,"l":[1,2],"c":"usd"}`), rules),
		"bde305aa8bfa65214c555448ff6526279d0d8de7a797263fd9aa4bd973aa774e": ofValue,
		"927136acbca453e3e9b98660b434f2d9ab9052d7f8b4d1903e26bec0dec28398": FingerprintForm("b=2&a=x+y&a"),
		"d7bc595131d88c8672a89bbf8eacd7322d265a4baab614f4017744778d3a1975": multipartPrint("B", multipartBody("B", formPart("a", "1"))),
		"5332fb6164602c9d4d4944f2d54da4d7b2c6115b00ac408db6953b4bf51bb253": multipartPrint("B", "--B\r\n"),
	} {
		assert.Equal(t, want, got.String())
		assert.Equal(t, want, got.Former().String())
	}

	parts := FingerprintParts(Part{"method", FingerprintBytes([]byte("POST"))}, Part{"body", NoFingerprint})
	const storedParts = "978abca840ff075acf92d0337669503a37cc03427176c612a2af1fde0860c40fb8f7e217"
	assert.Equal(t, storedParts, hex.EncodeToString(parts.Former().appendStored(nil)))
	assert.Equal(t, "02"+storedParts, hex.EncodeToString(parts.appendStored(nil)))
	assert.Empty(t, NoFingerprint.Former().appendStored(nil))
	assert.Equal(t, []byte{2}, NoFingerprint.appendStored(nil))
}
