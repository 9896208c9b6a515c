// Package ginguard shows the middleware under gin.
package ginguard

import (
	"bufio"
	"net"
	"net/http"

	"github.com/gin-gonic/gin"

	"github.com/onceward/onceward/oncehttp"
)

// Router guards orders with the result of oncehttp.Middleware.
func Router(authenticate gin.HandlerFunc, guard func(http.Handler) http.Handler, orders gin.HandlerFunc) http.Handler {
	r := gin.New()
	r.Use(gin.Recovery(), authenticate)
	r.POST("/shops/:shop/orders", Guard(guard, renderErrors), orders)
	return r
}

// renderErrors stands for the application's own rendering of c.Errors.
func renderErrors(c *gin.Context) {
	status := c.Writer.Status()
	if status < http.StatusBadRequest {
		status = http.StatusInternalServerError
	}
	c.JSON(status, gin.H{"error": http.StatusText(status)})
}

// Guard adapts the result of oncehttp.Middleware to gin. It calls render inside the
// guard for a handler that left errors and no response, or an empty 200 would be stored.
func Guard(guard func(http.Handler) http.Handler, render gin.HandlerFunc) gin.HandlerFunc {
	return func(c *gin.Context) {
		request, outer := c.Request, c.Writer
		request.Pattern = c.FullPath() // the record's label
		defer func() {
			c.Request, c.Writer = request, outer
			c.Abort() // or gin would run the handler after a replay or a refusal
		}()
		guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			inner := &writer{ResponseWriter: outer, to: w, status: outer.Status(), size: -1}
			c.Request, c.Writer = r, inner
			c.Next()
			if err := c.Errors.Last(); err != nil {
				oncehttp.SetCause(r.Context(), err)
				if !inner.Written() {
					render(c)
				}
			}
			if inner.status != http.StatusOK { // a 200 with nothing written is for the guard to judge
				inner.WriteHeaderNow()
			}
		})).ServeHTTP(outer, request)
	}
}

// writer sends what gin writes to the guard. Like gin's own, it holds the status
// back until the first write, because gin sets headers after it.
type writer struct {
	gin.ResponseWriter
	to           http.ResponseWriter
	status, size int
}

func (w *writer) Header() http.Header               { return w.to.Header() }
func (w *writer) Status() int                       { return w.status }
func (w *writer) Size() int                         { return w.size }
func (w *writer) Written() bool                     { return w.size >= 0 }
func (w *writer) WriteString(s string) (int, error) { return w.Write([]byte(s)) }

func (w *writer) WriteHeader(status int) {
	if status > 0 && !w.Written() {
		w.status = status
	}
}

func (w *writer) WriteHeaderNow() {
	if !w.Written() {
		w.size = 0
		w.to.WriteHeader(w.status)
	}
}

func (w *writer) Write(p []byte) (int, error) {
	w.WriteHeaderNow()
	n, err := w.to.Write(p)
	w.size += n
	return n, err
}

func (w *writer) Flush() {
	w.WriteHeaderNow()
	_ = http.NewResponseController(w.to).Flush()
}

// Hijack works only on a request that is not guarded.
func (w *writer) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return http.NewResponseController(w.to).Hijack()
}

// CloseNotify hides a hang-up from a guarded c.Stream, or half a stream would be
// stored as the whole.
func (w *writer) CloseNotify() <-chan bool {
	if unguarded, ok := w.to.(gin.ResponseWriter); ok {
		return unguarded.CloseNotify()
	}
	return nil
}
