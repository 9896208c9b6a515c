package oncehttp_test

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

func TestBodyCompressedInsideTheGuardIsReplayedAsTheRetryCanReadIt(t *testing.T) {
	t.Parallel()
	plain := strings.Repeat("invoice ", 20_000)
	s := serve(t, setup{handler: func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, []string{"gzip"}, r.Header["Accept-Encoding"], "only what a replay can decode")
		w.Header().Set("Content-Type", "text/plain")
		w.Header().Set("Content-Encoding", "gzip")
		w.Header().Set("Etag", `"1"`)
		zip := gzip.NewWriter(w)
		fmt.Fprint(zip, plain)
		assert.NoError(t, zip.Close())
	}})
	s.client.Transport.(*http.Transport).DisableCompression = true
	first := s.send(payment.with("Accept-Encoding: br, zstd, gzip;q=0.5"))
	require.Equal(t, "gzip", first.header.Get("Content-Encoding"))

	for _, accepted := range []string{"gzip", "deflate, GZIP", "*"} {
		assertReplay(t, first, s.send(payment.with("Accept-Encoding: "+accepted)))
	}
	for _, header := range []string{"Accept-Encoding: identity", "Accept-Encoding: br", "Accept-Encoding: *, gzip; q=0", "Accept: */*"} {
		got := s.send(payment.with(header))
		assert.True(t, plain == got.body, header)
		assert.Empty(t, got.header["Content-Encoding"], header)
		assert.Equal(t, `W/"1"`, got.header.Get("Etag"), header)
	}
	s.ran(1)
}

const credential = "s3cr3t-t0ken"

func credentialHeaders() http.Header {
	return http.Header{"Authorization": {credential}, "x-auth-token": {credential}, "X-Next-Page-Token": {"page-2"}}
}

func assertNoCredentialReplayed(t *testing.T, got reply) {
	t.Helper()
	assert.True(t, got.replayed())
	assert.NotContains(t, fmt.Sprint(got.header, got.trailer), credential)
	assert.Equal(t, "page-2", got.header.Get("X-Next-Page-Token"))
}

func writeCredentials(w http.ResponseWriter) {
	for name, values := range credentialHeaders() {
		w.Header()[name] = values
	}
	w.Header().Set("Trailer", "X-Api-Key")
	fmt.Fprint(w, "signed in")
	w.Header().Set("X-Api-Key", credential)
}

func TestCredentialsInAResponseReachOnlyTheFirstClient(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{handler: func(w http.ResponseWriter, _ *http.Request) { writeCredentials(w) }})
	first := s.send(payment)
	assert.Equal(t, []string{credential, credential}, []string{first.header.Get("Authorization"), first.trailer.Get("X-Api-Key")})
	assertNoCredentialReplayed(t, s.send(payment))
	file, err := os.ReadFile(s.path)
	require.NoError(t, err)
	assert.False(t, strings.Contains(string(file), credential))
}

// Settling by hand stores what an earlier release did.
func TestCredentialsThatWereStoredAreNotReplayed(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{handler: func(_ http.ResponseWriter, r *http.Request) {
		stored := onceward.Response{Status: 200, Header: credentialHeaders(), Body: []byte("x"), Trailer: http.Header{"X-Api-Key": {credential}}}
		stored.Header["Authorization (added)"] = []string{credential}
		assert.NoError(t, oncehttp.ClaimFrom(r.Context()).Complete(r.Context(), stored))
	}})
	s.send(payment)
	assertNoCredentialReplayed(t, s.send(payment))
}

func TestCredentialsInAReconcilersResponseAreNotStored(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{store: onceward.Options{Reconcilers: map[string]onceward.Reconciler{
		"": oncehttp.Reconciler(func(_ context.Context, w http.ResponseWriter, rec *onceward.Record) (onceward.Verdict, error) {
			if rec.Key == "returned" {
				return onceward.Verdict{State: onceward.StateCompleted, Response: onceward.Response{Status: 200, Header: credentialHeaders()}}, nil
			}
			writeCredentials(w)
			return onceward.Verdict{State: onceward.StateCompleted}, nil
		}),
	}}})
	for _, key := range []string{"written", "returned"} {
		req := post("/", "", "Idempotency-Key: "+key, "Answer: 500")
		s.send(req)
		assertNoCredentialReplayed(t, s.send(req))
		assert.NotContains(t, fmt.Sprint(s.recordOf(key).Response), credential)
	}
}

func TestURLInAnErrorLosesItsSecretsInTheRecordAndTheLog(t *testing.T) {
	t.Parallel()
	cause := errors.New(`Post "https://bank.example/pay?api_key=` + credential + `": EOF`)
	s := serve(t, setup{handler: func(w http.ResponseWriter, r *http.Request) {
		oncehttp.SetCause(r.Context(), cause)
		w.WriteHeader(http.StatusBadGateway)
	}})
	s.send(payment)
	for _, text := range []string{s.record().Error, s.logs.String()} {
		assert.Contains(t, text, "bank.example/pay")
		assert.NotContains(t, text, credential)
	}
}
