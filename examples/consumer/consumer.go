package main

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/onceward/onceward"
)

type payment struct {
	Cents int `json:"cents"`
}

type consumer struct {
	store    *onceward.Store
	provider provider
}

// handle charges a message's payment once, however often the message is delivered.
func (c consumer) handle(ctx context.Context, id string, body []byte) (chargeID string, err error) {
	req := onceward.Request{Scope: "payments", Key: id, Kind: "charge", Fingerprint: onceward.FingerprintBytes(body)}
	chargeID, _, err = onceward.Do(ctx, c.store, req, func(ctx context.Context, claim *onceward.Claim) (string, error) {
		var p payment
		if err := json.Unmarshal(body, &p); err != nil {
			return "", onceward.Final(err)
		}
		crashPoint("before-call")
		chargeID, err := c.provider.charge(claim.OperationID(), p.Cents)
		switch {
		case errors.Is(err, errDeclined):
			return "", onceward.Final(err)
		case errors.Is(err, errBusy):
			return "", onceward.Retryable(err) // the provider says that it did nothing
		case err != nil:
			return "", err // it may have charged, so the record becomes unknown
		}
		crashPoint("after-call")
		if err := claim.Note(ctx, "charge", chargeID); err != nil {
			return "", err
		}
		crashPoint("after-note")
		return chargeID, nil
	})
	return chargeID, err
}

// reconcile finds out what became of a charge that was cut short.
func (p provider) reconcile(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
	if chargeID := rec.Notes["charge"]; chargeID != "" {
		return onceward.Completed(chargeID)
	}
	chargeID, found, err := p.find(rec.OperationID)
	if err != nil {
		return onceward.Verdict{}, err
	} else if !found {
		return onceward.Verdict{State: onceward.StateRetryable, Reason: "the provider has no such charge"}, nil
	}
	return onceward.Completed(chargeID)
}
