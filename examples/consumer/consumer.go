package main

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncequeue"
)

type payment struct {
	Cents int `json:"cents"`
}

type consumer struct{ provider provider }

// handle charges a message's payment. A guard calls it once, however often the message is delivered.
func (c consumer) handle(ctx context.Context, claim *onceward.Claim, m *oncequeue.Message) error {
	var p payment
	if err := json.Unmarshal(m.Body, &p); err != nil {
		return onceward.Final(err)
	}
	crashPoint("before-call")
	chargeID, err := c.provider.charge(claim.OperationID(), p.Cents)
	switch {
	case errors.Is(err, errDeclined):
		return onceward.Final(err)
	case errors.Is(err, errBusy):
		return onceward.Retryable(err) // the provider says that it did nothing
	case err != nil:
		return err // it may have charged, so the record becomes unknown
	}
	crashPoint("after-call")
	if err := claim.Note(ctx, "charge", chargeID); err != nil {
		return err
	}
	crashPoint("after-note")
	return nil
}

// reconcile finds out what became of a charge that was cut short.
func (p provider) reconcile(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
	if chargeID := rec.Notes["charge"]; chargeID != "" {
		return onceward.Verdict{State: onceward.StateCompleted, Reason: "the work noted the charge " + chargeID}, nil
	}
	chargeID, found, err := p.find(rec.OperationID)
	if err != nil {
		return onceward.Verdict{}, err
	} else if !found {
		return onceward.Verdict{State: onceward.StateRetryable, Reason: "the provider has no such charge"}, nil
	}
	return onceward.Verdict{State: onceward.StateCompleted, Reason: "the provider has the charge " + chargeID}, nil
}
