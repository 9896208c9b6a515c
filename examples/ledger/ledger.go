package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
	"github.com/onceward/onceward/outbox"
)

type invoice struct {
	Number   string `json:"number"`
	Order    string `json:"order"`
	Customer string `json:"customer"`
	Cents    int32  `json:"cents"`
}

// The ledger's buckets, under the root that the store gives it.
var invoices, balances = []byte("invoices"), []byte("balances")

type ledger struct{ store *onceward.Store }

func (l ledger) routes() (http.Handler, error) {
	guard, err := oncehttp.Middleware(l.store, oncehttp.Options{
		Scope:         oncehttp.SharedScope, // a real service names the authenticated caller
		RequireKey:    true,
		Transactional: true,
	})
	if err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	mux.Handle("POST /invoices", guard(http.HandlerFunc(l.createInvoice)))
	mux.HandleFunc("GET /balances", l.showBalances)
	return mux, nil
}

func (l ledger) createInvoice(w http.ResponseWriter, r *http.Request) {
	var inv invoice
	if err := json.NewDecoder(r.Body).Decode(&inv); err != nil || inv.Cents <= 0 || !isName(inv.Order) || !isName(inv.Customer) {
		http.Error(w, "send JSON with an order and a customer of 1 to 100 bytes, and positive cents", http.StatusBadRequest)
		return
	}
	err := oncehttp.Commit(l.store, w, r, func(w http.ResponseWriter, _ *http.Request, tx *onceward.Tx) error {
		body, err := issue(tx, inv)
		if err != nil {
			return err
		}
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusCreated)
		_, err = w.Write(body)
		return err
	})
	if conflict, ok := errors.AsType[*onceward.ConflictError](err); ok {
		http.Error(w, "the order already has the invoice "+conflict.Holder, http.StatusConflict)
	} else if err != nil {
		fail(w, err)
	}
}

// issue numbers an invoice, books it and announces it. An error undoes all of that,
// the taking of the number included.
func issue(tx *onceward.Tx, inv invoice) ([]byte, error) {
	book, err := tx.Data().CreateBucketIfNotExists(invoices)
	if err != nil {
		return nil, err
	}
	n, err := book.NextSequence()
	if err != nil {
		return nil, err
	}
	inv.Number = fmt.Sprintf("INV-%08d", n)
	if err := tx.Take(onceward.Constraint{Scope: "ledger", Name: "invoice-per-order", Fields: []string{inv.Order}}, inv.Number); err != nil {
		return nil, err
	}
	body, err := json.Marshal(inv)
	if err != nil {
		return nil, err
	}
	// With a key for each invoice, one that the receiver holds up delays no other.
	if _, err := outbox.Send(tx, outbox.Message{Topic: "invoices", Key: inv.Number, Body: body}); err != nil {
		return nil, err
	}
	return body, errors.Join(book.Put([]byte(inv.Number), body), post(tx, "owed:"+inv.Customer, inv.Cents), post(tx, "revenue", -inv.Cents))
}

// post adds cents to an account's balance.
func post(tx *onceward.Tx, account string, cents int32) error {
	accounts, err := tx.Data().CreateBucketIfNotExists(balances)
	if err != nil {
		return err
	}
	var balance int64
	if stored := accounts.Get([]byte(account)); stored != nil {
		if err := json.Unmarshal(stored, &balance); err != nil {
			return err
		}
	}
	return accounts.Put([]byte(account), fmt.Append(nil, balance+int64(cents)))
}

func (l ledger) showBalances(w http.ResponseWriter, r *http.Request) {
	all := map[string]json.Number{}
	err := l.store.View(r.Context(), func(_ context.Context, tx *onceward.Tx) error {
		accounts := tx.Data().Bucket(balances)
		if accounts == nil {
			return nil
		}
		return accounts.ForEach(func(account, balance []byte) error {
			all[string(account)] = json.Number(balance)
			return nil
		})
	})
	if err != nil {
		fail(w, err)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(all) // fails only if the client has gone
}

func isName(s string) bool { return s != "" && len(s) <= 100 }

func fail(w http.ResponseWriter, err error) {
	slog.Error("a request failed", "error", err)
	http.Error(w, "try again", http.StatusInternalServerError)
}
