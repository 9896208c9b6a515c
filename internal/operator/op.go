// Package operator holds what an operator can ask of a store, and carries it over
// the admin socket.
//
// Each operation is one function of a store. A caller runs it on a [Target]: here, if
// it could open the store itself, and otherwise in the service that holds the file.
// That is why a command behaves the same live and offline.
package operator

import (
	"context"

	"github.com/onceward/onceward"
)

// Target is where operations run: a [*onceward.Store] that this process has open, or a [*Remote].
type Target interface{ Close() error }

// Sink takes what an operation yields.
type Sink[Out any] struct {
	// Item takes each result in turn, and ends the operation by returning an error. It
	// waits for a slow reader, so an operation calls it with no lock or transaction held.
	Item func(Out) error
	// Progress never waits for the socket. A total of zero is not known. A caller may
	// leave it nil.
	Progress func(done, total int64)
}

// Op is an operation that takes an In and yields any number of Outs. Both are plain
// data with exported fields. Their strings may hold any bytes.
type Op[In, Out any] struct {
	name string
	run  func(context.Context, *onceward.Store, In, Sink[Out]) error
}

// routes is written only during package initialisation.
var routes = map[string]func(context.Context, *onceward.Store, []byte, *replier) error{}

// define makes an operation, which every admin socket then serves. The name and the
// fields of In and Out are the protocol: a CLI may be of another release than the service.
func define[In, Out any](name string, run func(context.Context, *onceward.Store, In, Sink[Out]) error) Op[In, Out] {
	op := Op[In, Out]{name, run}
	routes[name] = op.serve
	return op
}

// last ends an operation with its one result. That is yielded with an error too, because
// it may count what was done before the error.
func (out Sink[Out]) last(result Out, err error) error {
	sendErr := out.Item(result)
	if err != nil {
		return err
	}
	return sendErr
}

// single adapts a quick function with one result to define.
func single[In, Out any](fn func(context.Context, *onceward.Store, In) (Out, error)) func(context.Context, *onceward.Store, In, Sink[Out]) error {
	return func(ctx context.Context, s *onceward.Store, in In, out Sink[Out]) error {
		return out.last(fn(ctx, s, in))
	}
}

// None is the In or Out of an operation that has none.
type None struct{}

// Stream runs the operation. Errors match the root package's on either kind of target.
// The audit trail puts it down to the context's [onceward.Actor].
func (op Op[In, Out]) Stream(ctx context.Context, t Target, in In, out Sink[Out]) error {
	if out.Progress == nil {
		out.Progress = func(int64, int64) {}
	}
	if remote, live := t.(*Remote); live {
		return op.runRemotely(ctx, remote, in, out)
	}
	store := t.(*onceward.Store)
	return op.run(asProcess(ctx, store), store, in, out)
}

// Call runs an operation that has one result.
func (op Op[In, Out]) Call(ctx context.Context, t Target, in In) (Out, error) {
	return op.CallWithProgress(ctx, t, in, nil)
}

// CallWithProgress is Call for a long operation. progress is as in [Sink].
func (op Op[In, Out]) CallWithProgress(ctx context.Context, t Target, in In, progress func(done, total int64)) (result Out, err error) {
	err = op.Stream(ctx, t, in, Sink[Out]{Progress: progress, Item: func(out Out) error {
		result = out
		return nil
	}})
	return result, err
}
