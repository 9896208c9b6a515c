// Package bridge lets the project's other packages reach what the root package does
// not export. The root package provides a value of one of these types as it is
// initialised, and a package that imports it looks that value up. The types are
// generic because this package cannot import the root.
package bridge

import (
	"reflect"

	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/storage"
)

// provided is written only during package initialisation.
var provided = map[reflect.Type]any{}

// Provide makes v the result of Lookup for its type.
func Provide[T any](v T) { provided[reflect.TypeFor[T]()] = v }

// Lookup returns what was provided for T.
func Lookup[T any]() T { return provided[reflect.TypeFor[T]()].(T) }

// Checks are a request's own checks, for a package that builds requests and can say
// better than the store whose fault a bad one is.
type Checks struct {
	// Name checks a kind or the like, which the error calls field.
	Name  func(field, value string) error
	Notes func(map[string]string) error
}

// Rig is what tests need to control a store.
type Rig[Store, Options any] struct {
	// Open is onceward.Open with another clock, and a wrapper around the backend if wrap is not nil.
	Open func(path string, opts Options, source clock.Source, wrap func(storage.Backend) storage.Backend) (*Store, error)
	// Tick does one round of all background work, and returns when it is done.
	Tick func(*Store)
	// Still sets options so that background work happens only in Tick.
	Still func(*Options)
}
