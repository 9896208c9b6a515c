package onceward

import (
	"context"
	"fmt"
	"hash/crc32"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/storage"
)

func settingKey(name string) []byte { return []byte("setting:" + name) }

func (f *file) Setting(_ context.Context, name string) (value string, err error) {
	key := settingKey(name)
	err = f.db.View(func(tx *bbolt.Tx) error {
		sealed := tx.Bucket(headerBucket).Get(key)
		body, ok := unseal(key, sealed)
		if sealed != nil && !ok {
			return storage.Damaged(storage.ID{}, fmt.Sprintf("the setting %q fails its checksum", name))
		}
		value = string(body)
		return nil
	})
	return value, err
}

func (f *file) SetSetting(ctx context.Context, name, value string) error {
	key := settingKey(name)
	sealed := seal(key, append(make([]byte, crc32.Size), value...))
	return f.update(ctx, func(t *table) error { return t.tx.Bucket(headerBucket).Put(key, sealed) })
}
