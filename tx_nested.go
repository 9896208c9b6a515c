package onceward

import (
	"context"

	"github.com/onceward/onceward/internal/storage"
)

// txKey finds, in a context, the transaction on a file that the context was made for.
type txKey struct{ file *file }

var errNested = invalid("the store was called from inside one of its own transactions, which it would wait for; make the call before or after")

// outsideTx refuses a call that could wait for the transaction that makes it. Even a
// read can: behind a writer that is waiting to remap the file. f may be nil.
func (f *file) outsideTx(ctx context.Context) error {
	if tx, ok := ctx.Value(txKey{f}).(*Tx); ok && !tx.ended.Load() {
		return errNested
	}
	return nil
}

// unnested applies outsideTx to all that crosses the storage seam.
type unnested struct {
	storage.Backend
	file *file
}

func (u unnested) Get(ctx context.Context, id storage.ID) (storage.Row, error) {
	if err := u.file.outsideTx(ctx); err != nil {
		return storage.Row{}, err
	}
	return u.Backend.Get(ctx, id)
}

func (u unnested) Swap(ctx context.Context, swaps ...*storage.Swap) {
	if err := u.file.outsideTx(ctx); err != nil {
		storage.Fail(swaps, err)
		return
	}
	u.Backend.Swap(ctx, swaps...)
}

func (u unnested) Scan(ctx context.Context, q storage.Query) (storage.Page, error) {
	if err := u.file.outsideTx(ctx); err != nil {
		return storage.Page{}, err
	}
	return u.Backend.Scan(ctx, q)
}

func (u unnested) Census(ctx context.Context) (storage.Census, error) {
	if err := u.file.outsideTx(ctx); err != nil {
		return storage.Census{}, err
	}
	return u.Backend.Census(ctx)
}

func (u unnested) Health(ctx context.Context) error {
	if err := u.file.outsideTx(ctx); err != nil {
		return err
	}
	return u.Backend.Health(ctx)
}
