package oncehttp

import (
	"errors"
	"net/http"
	"runtime"
	"strings"
)

var (
	errEchoWrapped = errors.New("the handler wrote nothing under echo.WrapMiddleware, which keeps a handler's error from the guard; " +
		"use the adapter in examples/frameworks")
	errWrittenAround = errors.New("the handler wrote its response around the guard, to the framework's own writer; " +
		"use the adapter in examples/frameworks")
)

// hiddenResponse is called when a handler has written nothing, which net/http takes for
// a 200. It returns an error if a framework may have the real response elsewhere.
func hiddenResponse(w http.ResponseWriter) error {
	if gin, ok := w.(interface{ Written() bool }); ok && gin.Written() {
		return errWrittenAround
	}
	if calledByEchoWrapMiddleware() {
		return errEchoWrapped
	}
	return nil
}

// calledByEchoWrapMiddleware looks at the stack, because the request and the writer
// are the same under that function as under an adapter that renders errors in time.
func calledByEchoWrapMiddleware() bool {
	var callers [64]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(0, callers[:])])
	var callee runtime.Frame
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		if strings.Contains(frame.File, "labstack/echo") {
			// Where it wraps some other middleware, it calls the next of echo's own instead.
			return strings.Contains(frame.Function, "WrapMiddleware") && strings.HasSuffix(callee.Function, ".ServeHTTP")
		}
		callee = frame
	}
	return false
}
