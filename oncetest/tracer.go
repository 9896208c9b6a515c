package oncetest

import (
	"context"
	"sync/atomic"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// stepTracer puts each step into its context, where the driver finds whose write it is given.
// It passes everything on to the test's own observer.
type stepTracer struct {
	plan     *plan
	observer onceward.Observer // may be nil
}

// A runningStep is one run of a step.
type runningStep struct {
	id            driver.ID
	name          string
	writes        atomic.Int32
	transactional atomic.Bool
}

type stepKey struct{}

// stepIn returns the step that a context is for, or nil.
func stepIn(ctx context.Context) *runningStep {
	step, _ := ctx.Value(stepKey{}).(*runningStep)
	return step
}

func (t stepTracer) Observe(ctx context.Context, e onceward.Event) {
	if t.observer != nil {
		t.observer.Observe(ctx, e)
	}
}

func (t stepTracer) Trace(ctx context.Context) string {
	if tracer, ok := t.observer.(onceward.Tracer); ok {
		return tracer.Trace(ctx)
	}
	return ""
}

func (t stepTracer) Start(ctx context.Context, span onceward.Span) (context.Context, func(onceward.State, error)) {
	end := func(onceward.State, error) {}
	if tracer, ok := t.observer.(onceward.Tracer); ok {
		ctx, end = tracer.Start(ctx, span)
	}
	if span.Type != onceward.SpanStep {
		return ctx, end
	}
	step := &runningStep{id: driver.ID{Scope: span.Scope, Key: span.Key}, name: span.Step}
	return context.WithValue(ctx, stepKey{}, step), func(state onceward.State, err error) {
		// A transactional step stores no start.
		if last := int(step.writes.Load()); last > 1 || step.transactional.Load() {
			t.plan.noteStepEnd(step.name, last)
		}
		end(state, err)
	}
}
