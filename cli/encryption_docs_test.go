package cli_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func TestTheManualEncryptsAStoreAndRotatesItsKey(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile("../docs/encryption.md")
	require.NoError(t, err)
	blocks := regexp.MustCompile("(?s)```sh\r?\n(.*?)```").FindAllStringSubmatch(strings.ReplaceAll(string(page), "/etc/onceward/", ""), -1)
	require.Len(t, blocks, 3, "every block must be run")
	makeKey, encrypt, rotate := blocks[0][1], blocks[1][1], blocks[2][1]

	const secret = "account 1234-5678"
	f := newStoreFile(t)
	store := f.open()
	claim, _, err := store.Reserve(t.Context(), keyed("acme", "order-7"))
	require.NoError(t, err)
	require.NoError(t, claim.Complete(t.Context(), onceward.Response{Body: []byte(secret)}))
	require.NoError(t, store.Close())
	stored := func() string {
		file, err := os.ReadFile(f.path)
		require.NoError(t, err)
		return string(file)
	}
	require.Regexp(t, secret, stored())

	f.sh(makeKey + encrypt)
	assert.NotRegexp(t, secret, stored())
	assert.Contains(t, f.sh(rotate), "no longer needs the key")
	assert.Contains(t, f.sh("tail -n 1 once.key > newest.key; chmod 600 newest.key; onceward inspect --key-file newest.key order-7"), secret)
}
