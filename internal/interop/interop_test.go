package interop

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/stripe/stripe-go/v85"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/proxy"
	"github.com/onceward/onceward/oncehttp"
)

// A bank is an upstream that deduplicates nothing, behind a proxy.
type bank struct {
	url     string
	charges atomic.Int32
}

// openBank serves a bank that calls work, if there is any, during each charge.
func openBank(t *testing.T, profile oncehttp.Profile, work func()) *bank {
	return openReconciledBank(t, profile, work, nil)
}

// openReconciledBank is openBank with a reconcile endpoint, unless that is nil.
func openReconciledBank(t *testing.T, profile oncehttp.Profile, work func(), reconcile http.HandlerFunc) *bank {
	b := new(bank)
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if r.URL.Path == "/reconcile" {
			reconcile(w, r)
			return
		}
		amount := r.PostFormValue("amount")
		if strings.HasPrefix(amount, "-") {
			w.WriteHeader(http.StatusBadRequest)
			fmt.Fprint(w, `{"error":{"type":"invalid_request_error","param":"amount"}}`)
			return
		}
		n := b.charges.Add(1)
		if work != nil {
			work()
		}
		fmt.Fprintf(w, `{"id":"ch_%d","object":"charge","amount":%s}`, n, amount)
	}))
	t.Cleanup(upstream.Close)
	target, err := proxy.ParseUpstream(upstream.URL)
	require.NoError(t, err)
	scope, err := proxy.CredentialScope("Authorization")
	require.NoError(t, err)
	var opts onceward.Options
	if reconcile != nil {
		opts.Reconcilers = map[string]onceward.Reconciler{"": proxy.Reconciler(target.JoinPath("reconcile"))}
	}
	store, err := onceward.Open(filepath.Join(t.TempDir(), "keys.db"), opts)
	require.NoError(t, err)
	p, err := proxy.New(store, proxy.Config{
		Upstream: target, Guard: oncehttp.Options{Scope: scope, Profile: profile, Timeout: time.Minute},
		HeaderTimeout: time.Minute, BodyTimeout: time.Minute, SendTimeout: time.Minute,
	})
	require.NoError(t, err)
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	served := make(chan error)
	go func() { served <- p.Serve(t.Context(), l) }()
	t.Cleanup(func() { assert.NoError(t, <-served) })
	b.url = "http://" + l.Addr().String()
	return b
}

// A wire is a client's network. Each connection carries one request, so that any
// retry is the client library's own and not http.Transport's.
type wire struct {
	dials atomic.Int32
	// loseFirst breaks the first connection just as its response arrives.
	loseFirst bool
	// onRetry, if set, is called for each later connection.
	onRetry func()
}

func (w *wire) client(timeout time.Duration) *http.Client {
	dial := func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if first := w.dials.Add(1) == 1; first && w.loseFirst && err == nil {
			conn = deafConn{conn}
		} else if !first && w.onRetry != nil {
			w.onRetry()
		}
		return conn, err
	}
	return &http.Client{Timeout: timeout, Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}
}

type deafConn struct{ net.Conn }

func (c deafConn) Read(p []byte) (int, error) {
	_, _ = c.Conn.Read(p)
	return 0, io.ErrUnexpectedEOF
}

// charge uses the SDK with its default number of retries. An empty key leaves the
// choice of one to the SDK.
func (b *bank) charge(t *testing.T, client *http.Client, key string, amount int64) (*stripe.Charge, error) {
	return b.chargeFor(t, client, "", key, amount)
}

// chargeFor is charge on behalf of a connected account, unless that is empty.
func (b *bank) chargeFor(t *testing.T, client *http.Client, account, key string, amount int64) (*stripe.Charge, error) {
	sdk := stripe.NewClient("sk_test_loopback", stripe.WithBackends(stripe.NewBackendsWithConfig(&stripe.BackendConfig{
		URL: &b.url, HTTPClient: client, EnableTelemetry: new(false), LeveledLogger: &stripe.LeveledLogger{Level: stripe.LevelNull},
	})))
	params := &stripe.ChargeCreateParams{Amount: &amount, Currency: new("eur"), Metadata: map[string]string{"a": "1", "b": "2"}}
	if key != "" {
		params.SetIdempotencyKey(key)
	}
	if account != "" {
		params.SetStripeAccount(account)
	}
	return sdk.V1Charges.Create(t.Context(), params)
}

func TestStripeGoChargesOnceThroughALostResponse(t *testing.T) {
	b, network := openBank(t, oncehttp.Stripe(), nil), &wire{loseFirst: true}
	charge, err := b.charge(t, network.client(time.Minute), "", 500)
	require.NoError(t, err)
	assert.Equal(t, []any{"ch_1", int64(500)}, []any{charge.ID, charge.Amount})
	assert.Equal(t, "true", charge.LastResponse.Header.Get("Idempotent-Replayed"))
	assert.NotEmpty(t, charge.LastResponse.IdempotencyKey)
	assert.EqualValues(t, 2, network.dials.Load())
	assert.EqualValues(t, 1, b.charges.Load())
}

func TestStripeGoChargesOnceThroughAHandlerSlowerThanItsTimeout(t *testing.T) {
	const timeout = 2 * time.Second
	// The handler ends a while after the retry was sent, which therefore has to wait.
	done := make(chan struct{})
	network := &wire{onRetry: sync.OnceFunc(func() { time.AfterFunc(timeout/4, func() { close(done) }) })}
	b := openBank(t, oncehttp.Stripe(), func() { <-done })
	charge, err := b.charge(t, network.client(timeout), "", 500)
	require.NoError(t, err)
	assert.Equal(t, "ch_1", charge.ID)
	assert.Greater(t, network.dials.Load(), int32(1))
	assert.EqualValues(t, 1, b.charges.Load())
}

func TestStripeGoReportsAChangedAmountAsAnIdempotencyError(t *testing.T) {
	b, client := openBank(t, oncehttp.Stripe(), nil), new(wire).client(time.Minute)
	_, err := b.charge(t, client, "order-1", 500)
	require.NoError(t, err)
	_, err = b.charge(t, client, "order-1", 600)
	var refusal *stripe.Error
	require.ErrorAs(t, err, &refusal)
	assert.Equal(t, stripe.ErrorTypeIdempotency, refusal.Type)
	assert.Equal(t, http.StatusBadRequest, refusal.HTTPStatusCode)
	assert.EqualValues(t, 1, b.charges.Load())
}

func TestStripeGoCanCorrectInvalidParametersUnderTheSameKey(t *testing.T) {
	b, client := openBank(t, oncehttp.Stripe(), nil), new(wire).client(time.Minute)
	_, err := b.charge(t, client, "order-1", -500)
	var refusal *stripe.Error
	require.ErrorAs(t, err, &refusal)
	assert.Equal(t, "amount", refusal.Param)
	charge, err := b.charge(t, client, "order-1", 500)
	require.NoError(t, err)
	assert.Equal(t, "ch_1", charge.ID)
}

func TestStripeGoHasItsOwnKeysForEachConnectedAccount(t *testing.T) {
	b, client := openBank(t, oncehttp.Stripe(), nil), new(wire).client(time.Minute)
	var ids []string
	for _, account := range []string{"acct_north", "acct_south", "acct_north"} {
		charge, err := b.chargeFor(t, client, account, "order-1", 500)
		require.NoError(t, err)
		ids = append(ids, charge.ID)
	}
	assert.Equal(t, []string{"ch_1", "ch_2", "ch_1"}, ids)
}

func crash() { panic(http.ErrAbortHandler) }

func TestStripeGoRetriesWhileAReconcilerIsLooking(t *testing.T) {
	// The first response is lost, and the second is outcome_unknown.
	network := &wire{loseFirst: true}
	b := openReconciledBank(t, oncehttp.Stripe(), crash, func(w http.ResponseWriter, _ *http.Request) {
		if network.dials.Load() < 3 {
			w.Header().Set("Onceward-Verdict", "unknown")
			return
		}
		w.Header().Set("Onceward-Verdict", "completed")
		fmt.Fprint(w, `{"id":"ch_1","object":"charge","amount":500}`)
	})
	charge, err := b.charge(t, network.client(time.Minute), "", 500)
	require.NoError(t, err)
	assert.Equal(t, "ch_1", charge.ID)
	assert.EqualValues(t, 1, b.charges.Load())
}

func TestStripeGoGivesUpOnAnUnknownOutcomeThatNobodyLooksInto(t *testing.T) {
	b, network := openBank(t, oncehttp.Stripe(), crash), &wire{loseFirst: true}
	_, err := b.charge(t, network.client(time.Minute), "", 500)
	var refusal *stripe.Error
	require.ErrorAs(t, err, &refusal)
	assert.EqualValues(t, "outcome_unknown", refusal.Code)
	assert.EqualValues(t, 2, network.dials.Load())
	assert.EqualValues(t, 1, b.charges.Load())
}

func TestRetryableHTTPChargesOnceThroughALostResponse(t *testing.T) {
	b, network := openBank(t, oncehttp.DefaultProfile(), nil), &wire{loseFirst: true}
	client := retryablehttp.NewClient()
	client.HTTPClient, client.Logger, client.RetryWaitMin = network.client(time.Minute), nil, time.Millisecond
	req, err := retryablehttp.NewRequestWithContext(t.Context(), http.MethodPost, b.url+"/charges", strings.NewReader("amount=500"))
	require.NoError(t, err)
	req.Header = http.Header{"Idempotency-Key": {"order-1"}, "Authorization": {"Bearer x"}, "Content-Type": {"application/x-www-form-urlencoded"}}
	resp, err := client.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	assert.JSONEq(t, `{"id":"ch_1","object":"charge","amount":500}`, string(body))
	assert.Equal(t, "true", resp.Header.Get("Idempotent-Replayed"))
	assert.EqualValues(t, 2, network.dials.Load())
	assert.EqualValues(t, 1, b.charges.Load())
}
