package console

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

const (
	// A store keeps only totals, so the console reads them every sampleEvery, and keeps them for trafficKept.
	sampleEvery = 2 * time.Second
	trafficKept = time.Hour
	trafficBars = 60
)

// barSpans are the lengths of time that one bar can stand for.
var barSpans = []time.Duration{sampleEvery, 5 * time.Second, 10 * time.Second, 30 * time.Second, trafficKept / trafficBars}

// Watch samples the service's counters until ctx ends.
func (c *Console) Watch(ctx context.Context) {
	ticks := time.NewTicker(sampleEvery)
	defer ticks.Stop()
	for {
		c.sample(ctx)
		select {
		case <-ctx.Done():
			return
		case <-ticks.C:
		}
	}
}

// sample reports whether a service answered.
func (c *Console) sample(ctx context.Context) bool {
	return c.config.WithTarget(ctx, Watching, func(t operator.Target) error {
		totals, err := operator.CountTraffic.Call(ctx, t, operator.None{})
		if err == nil {
			c.traffic.add(time.Now(), totals)
		}
		return err
	}) == nil
}

type trafficSample struct {
	at     time.Time
	totals [3]uint64 // in the order of trafficSeries
}

var trafficSeries = [3]string{"runs", "replays", "refusals"}

func seriesOf(t operator.Traffic) [3]uint64 { return [3]uint64{t.Runs, t.Replays, t.Refusals} }

type trafficLog struct {
	mu      sync.Mutex
	samples []trafficSample
}

func (l *trafficLog) add(now time.Time, totals operator.Traffic) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if n := len(l.samples); n > 0 && now.Sub(l.samples[n-1].at) < sampleEvery/2 {
		return
	}
	l.samples = slices.DeleteFunc(l.samples, func(s trafficSample) bool { return now.Sub(s.at) > trafficKept })
	l.samples = append(l.samples, trafficSample{now, seriesOf(totals)})
}

// rates returns the requests a second in each bar, of which the last ends with the last sample.
func (l *trafficLog) rates() (rates [trafficBars][3]float64, end time.Time, span time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.samples) == 0 {
		return rates, end, barSpans[0]
	}
	end = l.samples[len(l.samples)-1].at
	for _, span = range barSpans {
		if end.Sub(l.samples[0].at) <= span*trafficBars {
			break
		}
	}
	start := end.Add(-span * trafficBars)
	for i, to := range l.samples[1:] {
		from := l.samples[i]
		if to.totals[0] < from.totals[0] || to.totals[1] < from.totals[1] || to.totals[2] < from.totals[2] {
			continue // the service has restarted
		}
		// What happened between two samples is shared among the bars that they span.
		first, last := from.at.Sub(start), to.at.Sub(start)
		for left := max(first.Truncate(span), 0); left < last; left += span {
			bar := int(left / span)
			share := float64(min(last, left+span)-max(first, left)) / float64(last-first)
			for series := range trafficSeries {
				rates[bar][series] += share * float64(to.totals[series]-from.totals[series]) / span.Seconds()
			}
		}
	}
	return rates, end, span
}

func (l *trafficLog) plot(totals operator.Traffic) *plot {
	rates, end, span := l.rates()
	peak := 0.0
	for _, r := range rates {
		peak = max(peak, r[0]+r[1]+r[2])
	}
	top := roundUp(peak)
	p := &plot{Top: fmt.Sprintf("%g/s", top)}
	for series, total := range seriesOf(totals) {
		p.Legend = append(p.Legend, legend{trafficSeries[series], number(total)})
	}
	if peak == 0 {
		p.Empty = "No requests since the console began to watch"
	}
	for i, r := range rates {
		at := end.Add(-span * time.Duration(trafficBars-1-i)).Local().Format(time.TimeOnly)
		title := fmt.Sprintf("%s: %.1f runs, %.1f replays and %.1f refusals a second", at, r[0], r[1], r[2])
		below := 0.0
		for series, rate := range r {
			if rate > 0 {
				p.addBar(i, trafficBars, below/top, rate/top, trafficSeries[series], title)
			}
			below += rate
		}
	}
	p.Ticks = []tick{
		{0, human.Span(span*trafficBars) + " ago", "start"}, {50, human.Span(span*trafficBars/2) + " ago", "middle"}, {100, "now", "end"},
	}
	return p
}
