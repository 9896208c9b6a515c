package oncehttp

import (
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func TestLargeBodiesTakeTurnsToBeParsedUnderACap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, err := newGuard(new(onceward.Store), Options{Scope: SharedScope, MaxBufferedBytes: 1 << 20})
		require.NoError(t, err)
		done := g.budget.awaitParse(1 << 20)
		var parsed atomic.Int32
		for _, size := range []int{largeBody, largeBody + 1} {
			go func() {
				g.fingerprint(httptest.NewRequest(http.MethodPost, "/", nil), "/", make([]byte, size))
				parsed.Add(1)
			}()
		}
		synctest.Wait()
		assert.EqualValues(t, 1, parsed.Load(), "only the small one")
		done()
		synctest.Wait()
		assert.EqualValues(t, 2, parsed.Load())
	})
}
