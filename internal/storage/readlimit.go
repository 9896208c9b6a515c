package storage

import (
	"context"
	"fmt"
)

// LargeRowBytes is the size past which reading a row takes enough memory to be counted.
const LargeRowBytes = 64 << 10

// A LargeRowError is the result of a Get, under [SmallRowsOnly], of a large row.
type LargeRowError struct{ Size int }

func (e *LargeRowError) Error() string { return fmt.Sprintf("the row has %d bytes", e.Size) }

type smallRowsKey struct{}

// SmallRowsOnly returns a context under which a Get may refuse a large row, and so
// need not copy it.
func SmallRowsOnly(ctx context.Context) context.Context {
	return context.WithValue(ctx, smallRowsKey{}, true)
}

// CheckRowSize returns a [*LargeRowError] if ctx does not want a row of this size.
func CheckRowSize(ctx context.Context, size int) error {
	if size > LargeRowBytes && ctx.Value(smallRowsKey{}) != nil {
		return &LargeRowError{Size: size}
	}
	return nil
}
