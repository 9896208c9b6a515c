package oncehttp

import (
	"math/rand/v2"
	"strings"
	"testing"
	"unicode"

	"github.com/dunglas/httpsfv"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func FuzzKey(f *testing.F) {
	for _, seed := range []string{"k", ` "a\"b" `, `"k";a=1;b=@2;c=%"x"`, `"`, "", `{"requestId":"k"}`, `{"a":[1],"requestId":1e3}`} {
		f.Add(seed)
	}
	p := Tracer()
	f.Fuzz(func(t *testing.T, input string) {
		storable := func(key string) {
			require.LessOrEqual(t, len(key), onceward.MaxKeyBytes)
			require.False(t, strings.ContainsFunc(key, unicode.IsControl))
		}
		if key, err := p.bodyKey([]byte(input)); err == nil {
			storable(key)
		}
		if key, err := p.formKey(input); err == nil {
			storable(key)
		}
		key, err := p.parseKey(input)
		if err != nil {
			return
		}
		require.NotEmpty(t, key)
		storable(key)
		if quoted, err := httpsfv.Marshal(httpsfv.NewItem(key)); err == nil {
			again, err := p.parseKey(quoted)
			require.NoError(t, err)
			require.Equal(t, key, again, "the quoted form is the same key")
		}
	})
}

func TestRandomKeysAreToldFromChosenOnes(t *testing.T) {
	for _, key := range []string{
		"close-month-2026-12", "CloseMonthDecember2026", "closemonthdecember2026", "invoice-1042-payment-1", "2026-12-01T00:00:00Z",
		"20261201000000000001", "Payroll-Q4-FY2026-Run2", "886313e1-3b8a-5372-9b90-0c9aee199e5d", "k",
	} {
		assert.False(t, isRandom(key), key)
	}
	assert.True(t, isRandom("retry-8E03978E-40D5-43E8-BC93-6894A57F9324"))

	const digits, capitals = "0123456789", "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
	random := rand.New(rand.NewPCG(1, 2))
	for alphabet, length := range map[string]int{
		digits + "abcdef": 32, capitals + "234567": 26, digits + "ABCDEFGHJKMNPQRSTVWXYZ": 26,
		digits + capitals + strings.ToLower(capitals): 27, digits + capitals + strings.ToLower(capitals) + "-_": 21,
	} {
		recognized := 0
		for range 1000 {
			key := make([]byte, length)
			for i := range key {
				key[i] = alphabet[random.IntN(len(alphabet))]
			}
			if isRandom(string(key)) {
				recognized++
			}
		}
		assert.Greater(t, recognized, 950, alphabet)
	}
}
