package onceui_test

import (
	"log"
	"net/http"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/onceui"
)

// session stands in for a service's own sign-in.
type session struct {
	Email  string
	OnCall bool
}

func staffSession(*http.Request) (session, bool) { return session{}, false }

func ExampleHandler() {
	store, err := onceward.Open("keys.db", onceward.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	mux := http.NewServeMux()

	console, err := onceui.Handler(store, onceui.Options{
		Hosts: []string{"ops.example.com"},
		Authorize: func(r *http.Request) (string, onceui.Access) {
			staff, ok := staffSession(r)
			switch {
			case !ok:
				return "", onceui.None
			case staff.OnCall:
				return staff.Email, onceui.Write
			}
			return staff.Email, onceui.Read
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	mux.Handle("/ops/once/", console)
}
