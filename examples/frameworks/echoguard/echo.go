// Package echoguard shows the middleware under echo v5.
package echoguard

import (
	"net/http"

	"github.com/labstack/echo/v5"
	"github.com/labstack/echo/v5/middleware"

	"github.com/onceward/onceward/oncehttp"
)

// Router guards orders with the result of oncehttp.Middleware.
func Router(authenticate echo.MiddlewareFunc, guard func(http.Handler) http.Handler, orders echo.HandlerFunc) http.Handler {
	e := echo.New()
	e.Use(middleware.Recover(), authenticate)
	e.POST("/shops/:shop/orders", orders, Guard(guard))
	return e
}

// Guard adapts the result of oncehttp.Middleware to echo. It renders a handler's
// error inside the guard, where echo.WrapMiddleware would store an empty 200.
func Guard(guard func(http.Handler) http.Handler) echo.MiddlewareFunc {
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			request, response := c.Request(), c.Response()
			defer func() { // also after a panic, whose 500 must reach the client
				c.SetRequest(request)
				c.SetResponse(response)
			}()
			guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				c.SetRequest(r)
				c.SetResponse(echo.NewResponse(w, c.Logger()))
				if err := next(c); err != nil {
					oncehttp.SetCause(r.Context(), err)
					c.Echo().HTTPErrorHandler(c, err)
				}
			})).ServeHTTP(response, request)
			return nil
		}
	}
}
