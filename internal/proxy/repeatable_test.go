package proxy

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/onceward/onceward/oncehttp"
)

func TestTheProxySpeaksRepeatableRequestsForItsUpstream(t *testing.T) {
	t.Parallel()
	g := start(t, setup{Config: Config{Guard: oncehttp.Options{Profile: oncehttp.Repeatable()}}, upstream: created})
	send := func(id string, age time.Duration) reply {
		return g.do(g.request(http.MethodPost, "/rooms", "{}",
			"Repeatability-Request-ID", id, "Repeatability-First-Sent", time.Now().Add(-age).UTC().Format(http.TimeFormat)))
	}
	for _, got := range []reply{send("a", 0), send("a", time.Minute)} {
		assert.Equal(t, []any{http.StatusCreated, []string{"accepted"}}, []any{got.status, got.header["Repeatability-Result"]})
	}
	late := send("b", 25*time.Hour)
	assertAnswer(t, late, http.StatusPreconditionFailed, string(oncehttp.CodeTooOld))
	assert.Equal(t, []string{"rejected"}, late.header["Repeatability-Result"])
	assert.EqualValues(t, 1, g.calls.Load())
}
