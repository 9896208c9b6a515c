package postgres

import (
	"context"
	"fmt"

	"github.com/onceward/onceward"
)

// Setting returns the value that is stored under name, or "" if there is none.
func (b *backend) Setting(ctx context.Context, name string) (string, error) {
	var value []byte
	err := b.fetch(ctx, statement{
		sql:  `SELECT value FROM onceward.settings WHERE name = $1`,
		args: []any{[]byte(name)}, rows: into(&value),
	})
	if b.opts.Store.ReadOnly && abortCode(err) == undefinedTable {
		// A read-only store leaves a schema of version 1 as it is, and that has no settings.
		return "", nil
	}
	if err != nil {
		return "", fmt.Errorf("reading the setting %q: %w", name, err)
	}
	return string(value), nil
}

// SetSetting stores value under name. It is durable if the error is nil.
func (b *backend) SetSetting(ctx context.Context, name, value string) error {
	if b.opts.Store.ReadOnly {
		return onceward.ErrReadOnly
	}
	err := b.repeat(ctx, b.writer, statement{
		sql:  `INSERT INTO onceward.settings (name, value) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = excluded.value`,
		args: []any{[]byte(name), []byte(value)},
	})
	if err != nil {
		return fmt.Errorf("storing the setting %q: %w", name, err)
	}
	return nil
}
