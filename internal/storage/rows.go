package storage

import (
	"context"
	"iter"
)

// Rows yields every row of a scan, a page at a time. An error ends it.
func Rows(ctx context.Context, b Backend, q Query) iter.Seq2[Row, error] {
	return func(yield func(Row, error) bool) {
		for q := q; ; {
			page, err := b.Scan(ctx, q)
			if err != nil {
				yield(Row{}, err)
				return
			}
			for _, row := range page.Rows {
				if !yield(row, nil) {
					return
				}
			}
			if q.After = page.Next; q.After == nil {
				return
			}
		}
	}
}
