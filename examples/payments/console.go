package main

import (
	"net/http"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/onceui"
)

const consolePath = "/console/"

// withConsole adds the operator's console to a service's routes.
func withConsole(routes http.Handler, store *onceward.Store) (http.Handler, error) {
	console, err := onceui.Handler(store, onceui.Options{
		Name: "payments",
		// The data is made up, so everybody is let in. A real service asks its own sign-in.
		Authorize: func(*http.Request) (string, onceui.Access) { return "demo", onceui.Write },
	})
	if err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	mux.Handle(consolePath, console)
	mux.Handle("/", routes)
	return mux, nil
}
