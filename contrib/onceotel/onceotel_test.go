package onceotel_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/contrib/onceotel"
	"github.com/onceward/onceward/oncetest"
	"github.com/onceward/onceward/outbox"
)

type telemetry struct {
	*onceotel.Observer
	spans   *tracetest.SpanRecorder
	metrics *sdkmetric.ManualReader
}

func observe(t *testing.T, opts onceotel.Options) telemetry {
	tel := telemetry{spans: tracetest.NewSpanRecorder(), metrics: sdkmetric.NewManualReader()}
	opts.TracerProvider = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(tel.spans))
	opts.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(tel.metrics))
	var err error
	tel.Observer, err = onceotel.New(opts)
	require.NoError(t, err)
	return tel
}

// named returns the spans with a name that have ended.
func (tel telemetry) named(name string) (found []sdktrace.ReadOnlySpan) {
	for _, span := range tel.spans.Ended() {
		if span.Name() == "onceward "+name {
			found = append(found, span)
		}
	}
	return found
}

func attributeOf(span sdktrace.ReadOnlySpan, name attribute.Key) string {
	set := attribute.NewSet(span.Attributes()...)
	value, _ := set.Value(name)
	return value.AsString()
}

var order = onceward.Request{Scope: "acme", Key: "order-\xff", Kind: "order", Fingerprint: onceward.NoFingerprint, InSteps: true}

func TestLaterWorkLinksToTheFirstAttemptAfterARestart(t *testing.T) {
	tel, ctx := observe(t, onceotel.Options{}), t.Context()
	var inCharge, inLookup trace.SpanContext
	h := oncetest.New(t, onceward.Options{Observer: tel.Observer, Reconcilers: map[string]onceward.Reconciler{
		"order/charge": func(ctx context.Context, _ *onceward.Record) (onceward.Verdict, error) {
			inLookup = trace.SpanContextFromContext(ctx)
			return onceward.Completed("ch_1")
		},
	}})
	checkout := func() error {
		_, _, err := onceward.Do(ctx, h.Store(), order, func(ctx context.Context, c *onceward.Claim) (string, error) {
			if _, err := onceward.Step(ctx, c, "charge", func(ctx context.Context, _ string) (string, error) {
				inCharge = trace.SpanContextFromContext(ctx)
				return "", errors.New("timeout at https://bank.test/?secret=1")
			}); err != nil {
				return "", err
			}
			return onceward.StepTx(ctx, c, "receipt", func(_ context.Context, tx *onceward.Tx) (string, error) {
				return outbox.Send(tx, outbox.Message{Topic: "receipts", Body: []byte("paid")})
			})
		})
		return err
	}
	require.ErrorIs(t, checkout(), onceward.ErrOutcomeUnknown)
	for range 2 {
		h.Crash()
		require.NoError(t, checkout())
	}
	relaying, stop := context.WithTimeout(ctx, time.Minute)
	defer stop()
	require.NoError(t, outbox.Relay(relaying, h.Store(), func(_ context.Context, d outbox.Delivery) error {
		stop()
		require.Equal(t, outbox.Message{Topic: "receipts", Body: []byte("paid")}, d.Message)
		return nil
	}, outbox.Options{}))

	attempts, steps := tel.named("attempt"), tel.named("step")
	require.Len(t, attempts, 2)
	require.Len(t, steps, 2)
	first := attempts[0]
	require.Empty(t, first.Links())
	require.Equal(t, "unknown", attributeOf(first, "onceward.state"))
	require.Equal(t, sdktrace.Status{Code: codes.Error}, first.Status())
	require.Equal(t, first.SpanContext(), steps[0].Parent())
	require.Equal(t, steps[0].SpanContext(), inCharge)
	require.Equal(t, "charge", attributeOf(steps[0], "onceward.step"))
	require.Equal(t, "completed", attributeOf(attempts[1], "onceward.state"))
	require.Equal(t, tel.named("lookup")[0].SpanContext(), inLookup)

	for _, span := range []sdktrace.ReadOnlySpan{attempts[1], tel.named("lookup")[0], tel.named("replayed")[0], tel.named("delivery")[0]} {
		require.Len(t, span.Links(), 1, span.Name())
		require.Equal(t, first.SpanContext().WithRemote(true), span.Links()[0].SpanContext, span.Name())
	}
	require.Len(t, tel.spans.Started(), len(tel.spans.Ended()))
	for _, span := range tel.spans.Ended() {
		require.NotRegexp(t, "acme|order-|secret", fmt.Sprint(span.Attributes(), span.Status(), span.Events()))
	}
}

func TestEveryWayOfRunningEndsItsSpan(t *testing.T) {
	tel, ctx := observe(t, onceotel.Options{Keys: true}), t.Context()
	h := oncetest.New(t, onceward.Options{Observer: tel.Observer})
	request := func(key string) onceward.Request {
		req := order
		req.Key, req.InSteps = req.Key+key, false
		return req
	}
	_, _, err := onceward.DoTx(ctx, h.Store(), request("tx"), func(context.Context, *onceward.Tx) (int, error) { return 1, nil })
	require.NoError(t, err)
	claim, _, err := h.Store().Reserve(ctx, request("by hand"))
	require.NoError(t, err)
	require.NoError(t, claim.Release(ctx, nil))
	require.Panics(t, func() {
		_, _ = h.Store().Run(ctx, request("panic"), func(context.Context, *onceward.Claim) error { panic("boom") })
	})
	_, _, err = h.Store().Reserve(ctx, request("lapsed"))
	require.NoError(t, err)
	h.Advance(time.Hour)

	var ended []string
	for _, span := range tel.named("attempt") {
		ended = append(ended, attributeOf(span, "onceward.key")+": "+attributeOf(span, "onceward.state"))
	}
	require.Equal(t, []string{"order-\uFFFDtx: completed", "order-\uFFFDby hand: retryable", "order-\uFFFDpanic: unknown", "order-\uFFFDlapsed: "}, ended)
}

func TestMetricsCountEventsAndWhatIsStored(t *testing.T) {
	tel, ctx := observe(t, onceotel.Options{}), t.Context()
	store := oncetest.New(t, onceward.Options{Observer: tel.Observer}).Store()
	require.NoError(t, tel.Watch(store))
	for range 3 {
		_, _ = store.Run(ctx, order, func(ctx context.Context, c *onceward.Claim) error {
			return errors.Join(c.MarkNoReturn(ctx), errors.New("timeout"))
		})
	}

	var collected metricdata.ResourceMetrics
	require.NoError(t, tel.metrics.Collect(ctx, &collected))
	got := map[string]float64{}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		switch data := m.Data.(type) {
		case metricdata.Sum[int64]:
			for _, point := range data.DataPoints {
				what, _ := point.Attributes.Value("onceward.type")
				got[what.AsString()] = float64(point.Value)
			}
		case metricdata.Gauge[float64]:
			got[m.Name] = data.DataPoints[0].Value
		case metricdata.Histogram[float64]:
			got[m.Name] = float64(data.DataPoints[0].Count)
		}
	}
	require.Subset(t, got, map[string]float64{
		"started": 1, "interrupted": 1, "held": 2, "onceward.work.duration": 1, "onceward.records.unknown": 1, "onceward.records.running": 0,
	})
}
