package admin

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/operator"
)

// Client reaches a store through its admin socket. Its methods behave as the store's
// own, and their errors match the same ones. It is safe for concurrent use, and holds
// nothing between calls, so it needs no Close and outlasts a restart of the service.
type Client struct{ remote *operator.Remote }

// Dial finds the service that holds the store's file at path, and waits for it to answer.
func Dial(ctx context.Context, path string) (*Client, error) {
	remote, err := operator.Dial(ctx, path)
	if err != nil {
		return nil, fmt.Errorf("reaching the service that holds %q: %w", path, err)
	}
	return &Client{remote}, nil
}

// Stats is [onceward.Store.Stats].
func (c *Client) Stats(ctx context.Context) (onceward.Stats, error) {
	return operator.Stats.Call(ctx, c.remote, operator.None{})
}

// Get is [onceward.Store.Get].
func (c *Client) Get(ctx context.Context, scope, key string) (*onceward.Record, error) {
	entry, err := operator.Get.Call(ctx, c.remote, operator.Ref{Scope: scope, Key: key})
	return entry.Record, err
}

var errEnough = errors.New("the caller has stopped")

// listing yields what an operation does, and then its error if it has one.
func listing[In any, Item operator.Damageable, T any](ctx context.Context, c *Client, op operator.Op[In, Item], in In, value func(Item) T) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		err := op.Stream(ctx, c.remote, in, operator.Sink[Item]{
			Item: func(item Item) error {
				if !yield(value(item), item.Fault().Err()) {
					return errEnough
				}
				return nil
			},
		})
		if err != nil && !errors.Is(err, errEnough) {
			var none T
			yield(none, err)
		}
	}
}

// List is [onceward.Store.List]. A slow caller holds nothing up in the service.
func (c *Client) List(ctx context.Context, f onceward.Filter) iter.Seq2[*onceward.Record, error] {
	return listing(ctx, c, operator.List, operator.Listing{Filter: f}, func(e operator.Entry) *onceward.Record { return e.Record })
}

// Audit is [onceward.Store.Audit].
func (c *Client) Audit(ctx context.Context, f onceward.AuditFilter) iter.Seq2[onceward.AuditEntry, error] {
	return listing(ctx, c, operator.Audit, operator.AuditListing{Filter: f}, func(i operator.AuditItem) onceward.AuditEntry { return i.Entry })
}

// Resolve is [onceward.Store.Resolve], but does not return the record.
func (c *Client) Resolve(ctx context.Context, r onceward.Resolution) error {
	outcomes, err := operator.Resolve.Call(ctx, c.remote, operator.Batch{
		Records: []operator.Ref{{Scope: r.Scope, Key: r.Key, Revision: r.Revision}}, Verdict: r.Verdict,
		Step: r.Step, Amend: r.Amend, By: r.By, DryRun: r.DryRun,
	})
	if err != nil {
		return err
	}
	return outcomes[0].Refusal.Err()
}
