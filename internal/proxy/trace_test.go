package proxy

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/onceward/onceward/oncehttp"
)

func TestATraceIsPassedOnAndIsInNoFingerprint(t *testing.T) {
	const first, second = "00-11111111111111111111111111111111-2222222222222222-01", "00-33333333333333333333333333333333-4444444444444444-01"
	const key = "6f1c0a52-9d3e-4b7a-8c41-2e5f7a9b0d13"
	for _, profile := range oncehttp.Profiles() {
		t.Run(profile.Name, func(t *testing.T) {
			t.Parallel()
			upstream, seen := watching(created)
			g := start(t, setup{Config: Config{Guard: oncehttp.Options{Profile: profile}}, upstream: upstream})
			keyed := []string{"Content-Type", "application/json", "Repeatability-First-Sent", time.Now().UTC().Format(http.TimeFormat)}
			if len(profile.KeyHeaders) > 0 {
				keyed = append(keyed, profile.KeyHeaders[0], key)
			}
			send := func(trace ...string) reply {
				return g.do(g.request(http.MethodPost, "/transactions/json", `{"requestId":"`+key+`"}`, append(trace, keyed...)...))
			}
			send("traceparent", first, "tracestate", "a=1", "tracestate", "b=2")
			got := (<-seen).Header
			assert.Equal(t, []string{first, "a=1", "b=2"}, append(got["Traceparent"], got["Tracestate"]...))

			assert.Equal(t, "paid", send("traceparent", second, "tracestate", "c=3").body)
			assert.EqualValues(t, 1, g.calls.Load())
		})
	}
}
