package main

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/onceward/onceward"
)

type order struct {
	Item  string
	Cents int
	Email string
}

type shop struct{ provider provider }

// options say how an order that was cut short is finished, with or without its client.
func (s shop) options() onceward.Options {
	return onceward.Options{
		Reconcilers: map[string]onceward.Reconciler{"order/charge": s.findCharge},
		Resumers:    map[string]onceward.Resumer{"order": onceward.Resume(s.fulfil)},
	}
}

// checkout places an order once, however often it is called with the order's ID.
func (s shop) checkout(ctx context.Context, store *onceward.Store, id string, o order) (chargeID string, err error) {
	input, err := json.Marshal(o)
	if err != nil {
		return "", err
	}
	req := onceward.Request{
		Scope: "shop", Key: id, Kind: "order", Fingerprint: onceward.FingerprintBytes(input),
		InSteps: true,  // every effect is inside a step
		Input:   input, // for the resumer
	}
	chargeID, _, err = onceward.Do(ctx, store, req, func(ctx context.Context, c *onceward.Claim) (string, error) {
		return s.fulfil(ctx, c, input)
	})
	return chargeID, err
}

// fulfil runs from the top on every attempt. A step that has finished returns what it did before.
func (s shop) fulfil(ctx context.Context, c *onceward.Claim, input []byte) (chargeID string, err error) {
	var o order
	if err := json.Unmarshal(input, &o); err != nil {
		return "", onceward.Final(err)
	}

	// The stock is in the store's file, so it commits together with the step.
	_, err = onceward.StepTx(ctx, c, "reserve", func(_ context.Context, tx *onceward.Tx) (int, error) {
		return addStock(tx, o.Item, -1)
	})
	if err != nil {
		return "", err
	}

	// A second call would charge again. If this one is cut short, findCharge says what became of it.
	chargeID, err = onceward.Step(ctx, c, "charge", func(_ context.Context, stepID string) (string, error) {
		chargeID, err := s.provider.charge(stepID, o.Cents)
		if errors.Is(err, errDeclined) {
			return "", onceward.Final(err)
		}
		return chargeID, err
	})
	if _, declined := errors.AsType[*onceward.FailedError](err); declined {
		if _, err := onceward.StepTx(ctx, c, "release", func(_ context.Context, tx *onceward.Tx) (int, error) {
			return addStock(tx, o.Item, +1)
		}); err != nil {
			return "", err
		}
	}
	if err != nil {
		return "", err
	}

	// The provider sends one receipt for each ID, so this step may simply run again.
	_, err = onceward.Step(ctx, c, "receipt", func(_ context.Context, stepID string) (struct{}, error) {
		return struct{}{}, s.provider.sendReceipt(stepID, o.Email, chargeID)
	}, onceward.Repeatable)
	return chargeID, err
}

// findCharge judges a charge whose outcome is unknown.
func (s shop) findCharge(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
	chargeID, err := s.provider.findCharge(rec.Step.ID)
	if err != nil {
		return onceward.Verdict{}, err
	}
	if chargeID == "" {
		return onceward.Verdict{State: onceward.StateRetryable, Reason: "the provider has no such charge"}, nil
	}
	return onceward.Completed(chargeID)
}
