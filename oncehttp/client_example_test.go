package oncehttp_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

func ExampleNewTransport() {
	server, stop := shopThatLosesAResponse()
	defer stop()

	transport, err := oncehttp.NewTransport(oncehttp.ClientOptions{AttemptTimeout: 10 * time.Second})
	if err != nil {
		log.Fatal(err)
	}
	client := &http.Client{Transport: transport}

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute) // for all attempts together
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, server.URL+"/orders", strings.NewReader(`{"item":7}`))
	if err != nil {
		log.Fatal(err)
	}
	resp, err := client.Do(req)
	if failed, ok := errors.AsType[*oncehttp.OperationError](err); ok {
		log.Fatalf("the order may exist; try again with key %s", failed.Operation.Key)
	} else if err != nil {
		log.Fatal(err)
	}
	defer resp.Body.Close()
	op := oncehttp.OperationOf(resp)
	fmt.Println(resp.Status, "attempts:", op.Attempts, "replayed:", op.Replayed)
	// Output:
	// creating the order
	// 201 Created attempts: 2 replayed: true
}

// shopThatLosesAResponse hangs up on its first client once the order is made.
func shopThatLosesAResponse() (server *httptest.Server, stop func()) {
	store, remove := temporaryStore(onceward.Options{})
	guard, err := oncehttp.Middleware(store, oncehttp.Options{Scope: oncehttp.SharedScope})
	if err != nil {
		log.Fatal(err)
	}
	orders, first := guard(http.HandlerFunc(createOrder)), make(chan bool, 1)
	first <- true
	close(first)
	server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if <-first {
			orders.ServeHTTP(httptest.NewRecorder(), r)
			panic(http.ErrAbortHandler)
		}
		orders.ServeHTTP(w, r)
	}))
	return server, func() {
		server.Close()
		remove()
	}
}
