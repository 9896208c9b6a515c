package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/outbox"
)

// A demo gives the console something of everything to show: it has things go wrong in each
// way that they can, and then keeps up a trickle of traffic.
type demo struct {
	ctx   context.Context
	store *onceward.Store
	bank  *bank
	url   string
}

var customers = []string{"acme", "globex", "initech"}

// fill ends by saving what the bank has charged, as its export would.
func (d *demo) fill(export string) error {
	for _, stage := range []func() error{d.bankOutage, d.refunds, d.checkouts, d.stuckPayout, d.receipts} {
		if err := stage(); err != nil {
			return err
		}
	}
	charges, err := os.ReadFile(d.bank.file.Name())
	if err != nil {
		return err
	}
	return os.WriteFile(export, charges, 0o600)
}

// pay sends a payment to the service, and returns the status of its answer.
func (d *demo) pay(key string, amount int) (int, error) {
	req, err := http.NewRequestWithContext(d.ctx, http.MethodPost, d.url+"/payments", strings.NewReader(fmt.Sprintf(`{"amount":%d}`, amount)))
	if err != nil {
		return 0, err
	}
	req.Header = http.Header{"Idempotency-Key": {key}, "Content-Type": {"application/json"}}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	_, err = io.Copy(io.Discard, resp.Body)
	return resp.StatusCode, err
}

// bankOutage leaves payments unknown, of which the bank has taken every third.
func (d *demo) bankOutage() error {
	defer d.bank.setOutage(nil)
	for i := range 24 {
		d.bank.setOutage(&outage{charges: i%3 == 0, err: fmt.Errorf("the bank did not answer: read tcp 10.0.4.7:%d: i/o timeout", 50312+i)})
		status, err := d.pay(fmt.Sprintf("order-%d", 1041+i), 100)
		if err != nil {
			return err
		}
		if status != http.StatusBadGateway {
			return fmt.Errorf("a payment in the outage got the status %d", status)
		}
	}
	return nil
}

type refund struct {
	ID string `json:"id"`
}

// refund makes an attempt that ends with failure, which may be nil.
func (d *demo) refund(n int, failure error) error {
	req := onceward.Request{
		Scope: customers[n%len(customers)], Key: fmt.Sprintf("refund-%d", n), Kind: "refund", Label: "POST /orders/{id}/refunds",
		Fingerprint: onceward.NoFingerprint, Notes: map[string]string{"order": fmt.Sprintf("order-%d", 700+n), "amount": "49.00"},
	}
	_, _, err := onceward.Do(d.ctx, d.store, req, func(context.Context, *onceward.Claim) (refund, error) {
		return refund{fmt.Sprintf("re_%d", n)}, failure
	})
	if errors.Is(err, failure) {
		return nil
	}
	return err
}

// refunds leaves some unknown, and others with a history of attempts, verdicts and an amendment.
func (d *demo) refunds() error {
	busy, unclear := onceward.Retryable(errors.New("the provider answered 429")), errors.New("the provider answered 502")
	var errs []error
	for n := 301; n <= 306; n++ {
		errs = append(errs, d.refund(n, busy), d.refund(n, unclear))
	}
	say := func(by string, n int, amend bool, state onceward.State, reason, body string) error {
		_, err := d.store.Resolve(d.ctx, onceward.Resolution{
			Scope: customers[n%len(customers)], Key: fmt.Sprintf("refund-%d", n), By: by, Amend: amend,
			Verdict: onceward.Verdict{State: state, Reason: reason, Response: onceward.Response{Body: []byte(body)}},
		})
		return err
	}
	return errors.Join(append(errs,
		say("maria", 301, false, onceward.StateRetryable, "the provider has no such refund", ""),
		d.refund(301, nil),
		say("maria", 302, false, onceward.StateCompleted, "it is in the provider's dashboard", `{"id":"re_320"}`),
		say("sam", 302, true, onceward.StateCompleted, "two digits of the ID were swapped", `{"id":"re_302"}`),
		say("sam", 303, false, onceward.StateFailed, "the customer has withdrawn it", ""),
	)...)
}

// checkouts leaves operations of three steps with one step unknown, and others unfinished.
func (d *demo) checkouts() error {
	for n := 81; n <= 85; n++ {
		failing, failure := "charge", errors.New("the connection was reset before the answer")
		if n > 82 {
			failing, failure = "receipt", onceward.Retryable(errors.New("the mail server is unavailable"))
		}
		req := onceward.Request{
			Scope: customers[n%len(customers)], Key: fmt.Sprintf("cart-%d", n), Kind: "checkout", Label: "POST /checkouts",
			Fingerprint: onceward.NoFingerprint, InSteps: true, Notes: map[string]string{"amount": "129.90"},
		}
		_, _, err := onceward.Do(d.ctx, d.store, req, func(ctx context.Context, claim *onceward.Claim) (last string, err error) {
			for _, name := range []string{"reserve", "charge", "receipt"} {
				last, err = onceward.Step(ctx, claim, name, func(context.Context, string) (string, error) {
					if name == failing {
						return "", failure
					}
					return fmt.Sprintf("%s_%d", name, n), nil
				})
				if err != nil {
					return "", err
				}
			}
			return last, nil
		})
		if !errors.Is(err, failure) {
			return fmt.Errorf("a checkout did not fail as it was meant to: %w", err)
		}
	}
	return nil
}

// stuckPayout starts work that ignores its time limit, until the demo ends.
func (d *demo) stuckPayout() error {
	req := onceward.Request{Scope: "acme", Key: "payout-week-52", Kind: "payout", Fingerprint: onceward.NoFingerprint, Timeout: 100 * time.Millisecond}
	began := make(chan error, 2)
	go func() {
		_, _, err := onceward.Do(context.Background(), d.store, req, func(ctx context.Context, _ *onceward.Claim) (string, error) {
			<-ctx.Done()
			began <- nil
			<-d.ctx.Done()
			return "paid", nil
		})
		began <- err
	}()
	return <-began
}

// receipts leaves messages that their receiver has refused, one behind them, and the trace of a drop.
func (d *demo) receipts() error {
	keys := []string{"order-1007", "order-1012", "order-1019"}
	err := d.store.Update(d.ctx, func(_ context.Context, tx *onceward.Tx) error {
		for _, key := range append(keys, keys[0]) {
			if _, err := outbox.Send(tx, outbox.Message{Topic: "receipts", Key: key, Body: fmt.Appendf(nil, `{"order":%q}`, key)}); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	refuse := func(context.Context, outbox.Delivery) error {
		return onceward.Final(errors.New("the webhook answered 410 Gone"))
	}
	d.store.Go(func(ctx context.Context) { _ = outbox.Relay(ctx, d.store, refuse, outbox.Options{}) })
	for {
		stats, err := d.store.Stats(d.ctx)
		if err != nil {
			return err
		}
		if stats.ParkedMessages == int64(len(keys)) {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	_, err = outbox.Drop(onceward.WithActor(d.ctx, onceward.Actor{Name: "sam"}), d.store, outbox.Filter{Key: keys[2]})
	return err
}

// trickle sends new payments, retries and a few mistakes, until the demo ends.
func (d *demo) trickle() {
	start := time.Now()
	for sent := 1; d.ctx.Err() == nil; {
		key, amount := sent, 1
		switch chance := rand.Float64(); {
		case chance < 0.7:
			sent++
		case chance < 0.95: // most retries come soon
			key -= int(float64(sent) * math.Pow(rand.Float64(), 6))
		default:
			key, amount = sent-1, 2
		}
		_, _ = d.pay(fmt.Sprintf("tip-%d", key), amount) // the console shows what became of it
		perSecond := 8 + 4*math.Sin(time.Since(start).Seconds()/12)
		time.Sleep(time.Duration(float64(time.Second) / perSecond))
	}
}
