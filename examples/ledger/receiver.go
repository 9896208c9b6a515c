package main

import (
	"errors"
	"io"
	"net/http"
	"os"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
	"github.com/onceward/onceward/outbox"
)

// receiver mails each invoice that it is told of. No transaction can hold that effect,
// so a kill in the middle of it leaves the webhook unknown, for an operator to resolve.
func receiver(store *onceward.Store, secret outbox.Secret, mailbox string) (http.Handler, error) {
	guard, err := oncehttp.Middleware(store, oncehttp.Options{
		Scope:         oncehttp.SharedScope, // there is one sender
		Profile:       oncehttp.Webhook(),
		MarksNoReturn: true,
	})
	if err != nil {
		return nil, err
	}
	guarded := guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err == nil {
			err = oncehttp.ClaimFrom(r.Context()).MarkNoReturn(r.Context())
		}
		if err == nil {
			err = mail(mailbox, body)
		}
		if err != nil {
			fail(w, err)
		}
	}))
	mux := http.NewServeMux()
	mux.HandleFunc("POST /invoices", func(w http.ResponseWriter, r *http.Request) {
		if err := outbox.Verify(r, secret); err != nil {
			http.Error(w, err.Error(), http.StatusUnauthorized)
			return
		}
		guarded.ServeHTTP(w, r)
	})
	return mux, nil
}

// mail stands in for a mail server, with a line in a file.
func mail(mailbox string, invoice []byte) error {
	file, err := os.OpenFile(mailbox, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(append(invoice, '\n'))
	return errors.Join(err, file.Sync(), file.Close())
}
