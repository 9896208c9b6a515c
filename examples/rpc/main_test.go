package main

import (
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A transcript is written by the server and by the client.
type transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

func (t *transcript) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func TestTheCardIsChargedOnceAndTheClientLearnsOfIt(t *testing.T) {
	for name, lib := range libraries {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var out transcript
			require.NoError(t, run(lib, &out))
			want := regexp.MustCompile(`^server: charging 1999 cents, as payment (.+)\nclient: paid 1999 cents, as payment (.+)\n$`)
			ids := want.FindStringSubmatch(out.text.String())
			require.NotNil(t, ids, out.text.String())
			assert.Equal(t, ids[1], ids[2])
		})
	}
}
