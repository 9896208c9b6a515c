package onceotel

import (
	"context"

	"go.opentelemetry.io/otel/metric"

	"github.com/onceward/onceward"
)

// gauges are the figures of [onceward.Stats] that describe what is stored.
var gauges = []struct {
	name, unit, description string
	read                    func(*onceward.Stats) float64
}{
	{"onceward.records.running", "{record}", "Records whose work is running.", func(s *onceward.Stats) float64 { return float64(s.Running) }},
	{"onceward.records.overdue", "{record}", "Running records that are past their time limit.", func(s *onceward.Stats) float64 { return float64(s.Overdue) }},
	{"onceward.records.unknown", "{record}", "Records that wait for a verdict.", func(s *onceward.Stats) float64 { return float64(s.Unknown) }},
	{"onceward.records.unfinished", "{record}", "Operations that wait to be resumed.", func(s *onceward.Stats) float64 { return float64(s.Unfinished) }},
	{"onceward.oldest.unknown", "s", "The longest that a record has been unknown.", func(s *onceward.Stats) float64 { return s.OldestUnknown.Seconds() }},
	{"onceward.oldest.unfinished", "s", "The age of the oldest unfinished operation.", func(s *onceward.Stats) float64 { return s.OldestUnfinished.Seconds() }},
	{"onceward.outbox.messages", "{message}", "Messages not yet delivered.", func(s *onceward.Stats) float64 { return float64(s.Messages) }},
	{"onceward.outbox.parked", "{message}", "Messages that wait for an operator.", func(s *onceward.Stats) float64 { return float64(s.ParkedMessages) }},
	{"onceward.disk.used", "By", "The part of the file that holds data.", func(s *onceward.Stats) float64 { return float64(s.UsedBytes) }},
	{"onceward.disk.quota", "By", "The used bytes at which new keys are refused.", func(s *onceward.Stats) float64 { return float64(s.QuotaBytes) }},
}

// Watch also reports what a store holds, such as its unknown records, at each collection until the store closes.
func (o *Observer) Watch(store *onceward.Store) error {
	instruments := make([]metric.Observable, len(gauges))
	for i, g := range gauges {
		var err error
		if instruments[i], err = o.meter.Float64ObservableGauge(g.name, metric.WithUnit(g.unit), metric.WithDescription(g.description)); err != nil {
			return err
		}
	}
	registration, err := o.meter.RegisterCallback(func(ctx context.Context, out metric.Observer) error {
		stats, err := store.Stats(ctx)
		if err != nil {
			return err
		}
		for i, g := range gauges {
			out.ObserveFloat64(instruments[i].(metric.Float64Observable), g.read(&stats))
		}
		return nil
	}, instruments...)
	if err != nil {
		return err
	}
	store.Go(func(ctx context.Context) {
		<-ctx.Done()
		if err := registration.Unregister(); err != nil {
			store.Options().Logger.Warn("onceotel: the gauges of a closed store are still registered", "error", err.Error())
		}
	})
	return nil
}
