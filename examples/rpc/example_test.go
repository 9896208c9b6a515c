package main

import (
	"context"
	"log"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/oncerpc"
	"github.com/onceward/onceward/examples/rpc/paymentsv1"
)

// findAtBank stands in for a look-up by the key that the handler gave the bank.
func findAtBank(context.Context, string) (*paymentsv1.Payment, error) { return nil, nil }

func Example_reconciler() {
	lookUp := func(ctx context.Context, rec *onceward.Record) (onceward.Verdict, error) {
		payment, err := findAtBank(ctx, rec.OperationID)
		switch {
		case err != nil:
			return onceward.Verdict{}, err
		case payment == nil:
			return onceward.Verdict{State: onceward.StateRetryable}, nil
		}
		return onceward.Completed(payment)
	}
	store, err := onceward.Open("once.db", onceward.Options{
		Reconcilers: map[string]onceward.Reconciler{paymentsv1.Payments_Charge_FullMethodName: lookUp},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
}

func Example_operation() {
	var (
		ctx    context.Context
		client paymentsv1.PaymentsClient
		req    *paymentsv1.ChargeRequest
	)
	op := oncerpc.NewOperation() // save it with the order
	payment, err := client.Charge(oncerpc.WithOperation(ctx, op), req)
	log.Print(payment, err)
}
