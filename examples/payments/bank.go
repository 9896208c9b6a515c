package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
)

const openingBalance = 1000

// A bank stands in for a payment provider. Its charges are lines in a file of
// its own, and it does not deduplicate: every call of charge moves money.
type bank struct {
	afterCharge func() // may be nil

	mu      sync.Mutex
	file    *os.File
	charges []charge
	broken  error // after a failed write, charges may lack what the file has
	outage  *outage
}

// An outage makes each call fail, before or after the money has moved.
type outage struct {
	charges bool
	err     error
}

// setOutage takes nil to end it.
func (b *bank) setOutage(o *outage) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.outage = o
}

type charge struct {
	Operation string
	Payment   payment
}

type payment struct {
	ID     string `json:"id"`
	Amount int32  `json:"amount"`
}

func openBank(path string) (*bank, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	b := &bank{file: file}
	for dec := json.NewDecoder(file); ; {
		var c charge
		if err := dec.Decode(&c); err == io.EOF {
			return b, nil
		} else if err != nil {
			return nil, errors.Join(fmt.Errorf("read %s: %w", path, err), file.Close())
		}
		b.charges = append(b.charges, c)
	}
}

func (b *bank) charge(operation string, amount int32) (payment, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.broken != nil {
		return payment{}, b.broken
	}
	if b.outage != nil && !b.outage.charges {
		return payment{}, b.outage.err
	}
	c := charge{operation, payment{fmt.Sprintf("pay_%d", len(b.charges)+1), amount}}
	b.broken = errors.Join(json.NewEncoder(b.file).Encode(c), b.file.Sync())
	if b.broken != nil {
		return payment{}, b.broken
	}
	b.charges = append(b.charges, c)
	if b.afterCharge != nil {
		b.afterCharge()
	}
	if b.outage != nil {
		return payment{}, b.outage.err
	}
	return c.Payment, nil
}

func (b *bank) find(operation string) (p payment, found bool, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, c := range b.charges {
		if c.Operation == operation {
			return c.Payment, true, nil
		}
	}
	return payment{}, false, b.broken
}

func (b *bank) balance() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	balance := int64(openingBalance)
	for _, c := range b.charges {
		balance -= int64(c.Payment.Amount)
	}
	return balance
}
