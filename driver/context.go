package driver

import (
	"context"
	"fmt"
	"iter"
	"time"
)

// Rows yields every row of a scan, a page at a time. An error ends it.
func Rows(ctx context.Context, d Driver, q Query) iter.Seq2[Row, error] {
	return func(yield func(Row, error) bool) {
		met := Meter(ctx)
		q := q
		mark, advanced := resume(ctx, d, &q), false
		for {
			page, err := d.Scan(ctx, q)
			if err != nil {
				yield(Row{}, err)
				return
			}
			for _, row := range page.Rows {
				met(1)
				advanced = mark.advance(&row) || advanced
				if !yield(row, nil) {
					return
				}
			}
			if page.Next == nil {
				return
			}
			if advanced && !time.Now().Before(mark.Until) {
				yield(Row{}, ErrPaused)
				return
			}
			q.After = page.Next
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

// LargeRowBytes is the size past which reading a row takes enough memory to be counted.
const LargeRowBytes = 64 << 10

// A LargeRowError is the result of a Get, under [SmallRowsOnly], of a large row.
type LargeRowError struct{ Size int }

func (e *LargeRowError) Error() string { return fmt.Sprintf("the row has %d bytes", e.Size) }

type smallRowsKey struct{}

// SmallRowsOnly returns a context under which a Get may refuse a large row.
func SmallRowsOnly(ctx context.Context) context.Context {
	return context.WithValue(ctx, smallRowsKey{}, true)
}

// CheckRowSize returns a [*LargeRowError] if ctx does not want a row of this size. A Get
// that knows the size before it copies the row can call it, and save the copy.
func CheckRowSize(ctx context.Context, size int) error {
	if size > LargeRowBytes && ctx.Value(smallRowsKey{}) != nil {
		return &LargeRowError{Size: size}
	}
	return nil
}
