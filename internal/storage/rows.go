package storage

import (
	"context"
	"iter"
)

// Rows yields every row of a scan, a page at a time. An error ends it.
func Rows(ctx context.Context, b Backend, q Query) iter.Seq2[Row, error] {
	return func(yield func(Row, error) bool) {
		met := Meter(ctx)
		for q := q; ; {
			page, err := b.Scan(ctx, q)
			if err != nil {
				yield(Row{}, err)
				return
			}
			for _, row := range page.Rows {
				if met(1); !yield(row, nil) {
					return
				}
			}
			if q.After = page.Next; q.After == nil {
				return
			}
		}
	}
}

type meterKey struct{}

// WithMeter has each scan under the context call met with the rows that it comes to,
// whether or not they are wanted. No lock or transaction is held during the call.
func WithMeter(ctx context.Context, met func(rows int)) context.Context {
	return context.WithValue(ctx, meterKey{}, met)
}

// Meter returns what [WithMeter] was given, or a function that does nothing.
func Meter(ctx context.Context) func(rows int) {
	if met, ok := ctx.Value(meterKey{}).(func(int)); ok {
		return met
	}
	return func(int) {}
}
