package postgres_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/oncehttp"
)

func TestARandomKeyRunsOnceForCredentialsThatReachTwoReplicasAtOnce(t *testing.T) {
	t.Parallel()
	db := pgtest.Database(t)
	var runs atomic.Int32
	var replicas []http.Handler
	for range 2 {
		guard, err := oncehttp.Middleware(open(t, db), oncehttp.Options{
			Scope: func(r *http.Request) string { return r.Header.Get("Token") }, BindRandomKeys: true,
		})
		require.NoError(t, err)
		replicas = append(replicas, guard(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { runs.Add(1) })))
	}
	const rounds, tokens = 8, 4
	var refusals atomic.Int32
	for round := range rounds {
		var senders sync.WaitGroup
		for token := range tokens {
			senders.Go(func() {
				w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/pay", strings.NewReader("10"))
				r.Header.Set("Token", fmt.Sprint(token))
				r.Header.Set("Idempotency-Key", fmt.Sprint("8e03978e-40d5-43e8-bc93-6894a57f932", round))
				replicas[token%2].ServeHTTP(w, r)
				if w.Code == http.StatusUnprocessableEntity {
					refusals.Add(1)
				}
			})
		}
		senders.Wait()
	}
	assert.EqualValues(t, rounds, runs.Load())
	assert.EqualValues(t, rounds*(tokens-1), refusals.Load())
}
