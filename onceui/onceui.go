// Package onceui is an operator's console that a service mounts among its own routes. It shows
// what needs attention and each record's story, and takes verdicts. The command "onceward ui"
// serves the same pages with no change to the service.
//
// Keep the console outside the idempotency middleware. It stores nothing between requests, so
// replicas need no sticky sessions. On PostgreSQL, only a mounted console shows requests and
// latency, and they are those of its own replica.
//
// A search looks its text up as a key in every scope, and among the unknown, running and unfinished
// records as part of a key, an ID or a note (name=value). If that finds nothing, it reads every
// record, which is slow in a large store. A batch of verdicts applies only to the records and
// revisions that were previewed.
//
// The console checks access on the server for each request, changes nothing on a GET, and refuses a
// POST from another origin. It loads nothing from elsewhere, works without JavaScript, and sends a
// content security policy that allows only its own files. It shows a response only on request, with
// credentials as ***, and never shows an input.
package onceui

import (
	"context"
	"fmt"
	"net/http"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/console"
	"github.com/onceward/onceward/internal/operator"
)

// Access is what a user may do.
type Access uint8

const (
	// None gets 403 from every page.
	None = Access(console.None)
	// Read sees everything, stored responses included, and changes nothing.
	Read = Access(console.Read)
	// Write can also give verdicts, and retry and drop messages.
	Write = Access(console.Write)
)

// Options says who may use the console, and under which names.
type Options struct {
	// Authorize is required, and is asked about every request. It names the user, as the audit
	// trail will, and says what they may do. Nothing can be changed without a name.
	Authorize func(*http.Request) (user string, access Access)
	// Hosts are the names under which the console is reached, such as "ops.example.com".
	// Requests for any other are refused, so that no site can reach it by DNS rebinding.
	// IP addresses and localhost need not be listed, and ports do not count.
	Hosts []string
	// Name is shown on every page, to tell this store from others. It may be empty.
	Name string
}

// Handler returns the console of a store. Mount it under any prefix that ends with a slash, with
// or without [http.StripPrefix]. It samples the store's counters for a plot until the store closes.
func Handler(store *onceward.Store, opts Options) (http.Handler, error) {
	if store == nil {
		return nil, fmt.Errorf("%w: the console needs a store", onceward.ErrInvalid)
	}
	if opts.Authorize == nil {
		return nil, fmt.Errorf("%w: the console needs Options.Authorize, because it shows every record and can let work run again", onceward.ErrInvalid)
	}
	readOnly := store.Options().ReadOnly
	c, err := console.New(console.Config{
		Name: opts.Name, Hosts: opts.Hosts, HostsSetting: "onceui.Options.Hosts",
		Refusal:    "You have no access to this console. Sign in, or ask whoever runs the service.",
		WithTarget: func(_ context.Context, _ console.Use, fn func(operator.Target) error) error { return fn(store) },
		Authorize: func(r *http.Request) (onceward.Actor, console.Access) {
			user, access := opts.Authorize(r)
			if readOnly && access == Write {
				access = Read
			}
			return onceward.Actor{Name: user, Identity: "console:" + user}, console.Access(access)
		},
	})
	if err != nil {
		return nil, err
	}
	store.Go(c.Watch)
	return c, nil
}
