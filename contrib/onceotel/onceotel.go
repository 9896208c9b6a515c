// Package onceotel sends a store's traces and metrics to OpenTelemetry.
//
// Each attempt, step, call of a reconciler and delivery of a message is a span, and so is each request
// that is answered without running. All link to the span of the operation's first attempt, which is
// stored with its record and so outlasts a restart.
//
// The spans of work are "onceward attempt", "onceward step", "onceward lookup" and "onceward
// delivery". The others are "onceward" followed by replayed, held, in_progress, mismatch, too_old,
// unavailable, resolved or discrepancy. A span has the kind, operation ID, attempt, step and
// resulting state, and never an error's text or a response. The link takes about 60 bytes of each
// record.
//
// The metrics are the counter onceward.events and the histogram onceward.work.duration, each by
// kind and state. [Observer.Watch] adds the gauges onceward.records.*, onceward.oldest.*,
// onceward.outbox.* and onceward.disk.*.
package onceotel

import (
	"context"
	"errors"
	"strings"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/onceward/onceward"
)

const instrumentation = "github.com/onceward/onceward/contrib/onceotel"

// Options configures an [Observer]. The zero value is ready to use.
type Options struct {
	// The defaults are the global providers.
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
	// Keys puts each record's scope and key on its spans. They are left out by default, since they
	// can name a customer. The operation ID is always there, and the console finds a record by it.
	Keys bool
}

// Observer is what to set as onceward.Options.Observer.
type Observer struct {
	keys      bool
	tracer    trace.Tracer
	meter     metric.Meter
	events    metric.Int64Counter
	durations metric.Float64Histogram
}

var _ onceward.Tracer = (*Observer)(nil)

// New returns an observer. An error is that of the meter provider.
func New(opts Options) (*Observer, error) {
	if opts.TracerProvider == nil {
		opts.TracerProvider = otel.GetTracerProvider()
	}
	if opts.MeterProvider == nil {
		opts.MeterProvider = otel.GetMeterProvider()
	}
	meter := opts.MeterProvider.Meter(instrumentation)
	events, eventsErr := meter.Int64Counter("onceward.events", metric.WithUnit("{event}"),
		metric.WithDescription("What happened to records and requests."))
	durations, durationsErr := meter.Float64Histogram("onceward.work.duration", metric.WithUnit("s"),
		metric.WithDescription("How long attempts, steps, look-ups and deliveries took."),
		metric.WithExplicitBucketBoundaries(0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10, 30, 60, 300))
	if err := errors.Join(eventsErr, durationsErr); err != nil {
		return nil, err
	}
	return &Observer{keys: opts.Keys, tracer: opts.TracerProvider.Tracer(instrumentation), meter: meter, events: events, durations: durations}, nil
}

// The attributes. Metrics have only those that the program chooses, so a client cannot add series.
const (
	typeKey        = attribute.Key("onceward.type")
	kindKey        = attribute.Key("onceward.kind")
	stateKey       = attribute.Key("onceward.state")
	operationIDKey = attribute.Key("onceward.operation_id")
	attemptKey     = attribute.Key("onceward.attempt")
	stepKey        = attribute.Key("onceward.step")
	scopeKey       = attribute.Key("onceward.scope")
	keyKey         = attribute.Key("onceward.key")
)

var spanNames = map[onceward.SpanType]string{
	onceward.SpanAttempt: "attempt", onceward.SpanStep: "step", onceward.SpanLookup: "lookup", onceward.SpanDelivery: "delivery",
}

// Start implements [onceward.Tracer].
func (o *Observer) Start(ctx context.Context, s onceward.Span) (context.Context, func(onceward.State, error)) {
	name, began := spanNames[s.Type], time.Now()
	ctx, span := o.start(ctx, name, &s)
	return ctx, func(state onceward.State, err error) {
		end(span, state, err)
		o.durations.Record(ctx, time.Since(began).Seconds(), metric.WithAttributes(labels(name, s.Kind, state)...))
	}
}

// Observe implements [onceward.Observer].
func (o *Observer) Observe(ctx context.Context, e onceward.Event) {
	o.events.Add(ctx, int64(e.Count), metric.WithAttributes(labels(e.Type.String(), e.Kind, e.State)...))
	switch e.Type {
	case onceward.EventReplayed, onceward.EventInProgress, onceward.EventHeld, onceward.EventMismatch, onceward.EventTooOld,
		onceward.EventUnavailable, onceward.EventResolved, onceward.EventDiscrepancy:
		_, span := o.start(ctx, e.Type.String(), &onceward.Span{
			Scope: e.Scope, Key: e.Key, Kind: e.Kind, OperationID: e.OperationID, Attempt: e.Attempt, Step: e.Step, Trace: e.Trace,
		})
		end(span, e.State, e.Err)
	}
}

const traceparent = "traceparent"

// Trace implements [onceward.Tracer]. It returns the span's W3C traceparent.
func (*Observer) Trace(ctx context.Context) string {
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	return carrier[traceparent]
}

func (o *Observer) start(ctx context.Context, name string, s *onceward.Span) (context.Context, trace.Span) {
	attributes := []attribute.KeyValue{text(kindKey, s.Kind), text(operationIDKey, s.OperationID), attemptKey.Int(s.Attempt)}
	if s.Step != "" {
		attributes = append(attributes, text(stepKey, s.Step))
	}
	if o.keys {
		attributes = append(attributes, text(scopeKey, s.Scope), text(keyKey, s.Key))
	}
	options := []trace.SpanStartOption{trace.WithAttributes(attributes...)}
	first := trace.LinkFromContext(propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier{traceparent: s.Trace}))
	if first.SpanContext.IsValid() && first.SpanContext.SpanID() != trace.SpanContextFromContext(ctx).SpanID() {
		options = append(options, trace.WithLinks(first))
	}
	return o.tracer.Start(ctx, "onceward "+name, options...)
}

// end leaves out the error's text, which can quote a request or a secret. The record has it.
func end(span trace.Span, state onceward.State, err error) {
	if state != 0 {
		span.SetAttributes(stateKey.String(state.String()))
	}
	if err != nil {
		span.SetStatus(codes.Error, "")
	}
	span.End()
}

func labels(what, kind string, state onceward.State) []attribute.KeyValue {
	attributes := []attribute.KeyValue{typeKey.String(what), text(kindKey, kind)}
	if state != 0 {
		attributes = append(attributes, stateKey.String(state.String()))
	}
	return attributes
}

// text makes a value valid UTF-8, without which an exporter refuses its whole batch.
func text(key attribute.Key, value string) attribute.KeyValue {
	return key.String(strings.ToValidUTF8(value, "\uFFFD"))
}
