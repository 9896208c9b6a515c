package onceward_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/onceward/onceward"
)

// shop stands for the systems that an order has effects in.
type shop struct {
	charges  map[string]string
	mailDown bool
}

func (s *shop) charge(_ context.Context, stepID string) (string, error) {
	fmt.Println("charging")
	s.charges[stepID] = "ch_1"
	return "ch_1", nil
}

func (s *shop) mail(context.Context, string) (struct{}, error) {
	if s.mailDown {
		return struct{}{}, errors.New("the mail server is down")
	}
	fmt.Println("mailing")
	return struct{}{}, nil
}

func (s *shop) checkout(ctx context.Context, claim *onceward.Claim, order []byte) (string, error) {
	chargeID, err := onceward.Step(ctx, claim, "charge", s.charge)
	if err != nil {
		return "", err
	}
	if _, err := onceward.Step(ctx, claim, "receipt", s.mail, onceward.Repeatable); err != nil {
		return "", err
	}
	return fmt.Sprintf("%s paid by %s", order, chargeID), nil
}

func (s *shop) findCharge(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
	if chargeID, found := s.charges[rec.Step.ID]; found {
		return onceward.Completed(chargeID)
	}
	return onceward.Verdict{State: onceward.StateRetryable, Reason: "the provider has no such charge"}, nil
}

func ExampleStep() {
	folder, err := os.MkdirTemp("", "steps")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(folder)
	ctx, shop := context.Background(), &shop{charges: map[string]string{}, mailDown: true}
	store, err := onceward.Open(filepath.Join(folder, "once.db"), onceward.Options{
		Logger:      slog.New(slog.DiscardHandler),
		Reconcilers: map[string]onceward.Reconciler{"order/charge": shop.findCharge},
		Resumers:    map[string]onceward.Resumer{"order": onceward.Resume(shop.checkout)},
	})
	if err != nil {
		fmt.Println(err)
		return
	}
	defer store.Close()

	order := []byte("order 7")
	for range 2 {
		req := onceward.Request{
			Scope: "acme", Key: "order-7", Kind: "order", Fingerprint: onceward.FingerprintBytes(order),
			InSteps: true, Input: order,
		}
		result, _, err := onceward.Do(ctx, store, req, func(ctx context.Context, claim *onceward.Claim) (string, error) {
			return shop.checkout(ctx, claim, order)
		})
		fmt.Printf("%q, %v\n", result, err)
		shop.mailDown = false
	}
	// Output:
	// charging
	// "", the mail server is down
	// mailing
	// "order 7 paid by ch_1", <nil>
}
