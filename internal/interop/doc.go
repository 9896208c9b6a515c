// Package interop tests other people's HTTP clients against the proxy, on loopback.
// It is a module of its own, so that Onceward does not depend on them.
package interop
