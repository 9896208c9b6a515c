// Package chiguard shows the middleware under chi, which needs no adapter.
package chiguard

import (
	"net/http"

	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"
)

// Router guards orders with the result of oncehttp.Middleware.
func Router(authenticate, guard func(http.Handler) http.Handler, orders http.HandlerFunc) http.Handler {
	r := chi.NewRouter()
	r.Use(middleware.Recoverer, authenticate)
	r.With(guard).Post("/shops/{shop}/orders", orders)
	return r
}
