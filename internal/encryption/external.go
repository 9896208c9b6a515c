package encryption

// Some of what a store's keys protect is out of a rekey's reach: values that a program keeps
// elsewhere, and keyed hashes that serve as names. The keyring keeps their secrets.

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/onceward/onceward/driver"
)

// plainMarker starts an external value that is not encrypted.
const plainMarker = 0

func externalPlace(names []string) *driver.Place {
	var joined []byte
	for _, name := range names {
		joined = append(binary.AppendUvarint(joined, uint64(len(name))), name...)
	}
	return &driver.Place{Kind: driver.PlaceExternal, Names: [3]string{string(joined)}}
}

// EncryptExternal is as onceward.Store.Encrypt.
func (k *Keys) EncryptExternal(ctx context.Context, value []byte, place []string) ([]byte, error) {
	if err := k.Ready(ctx); err != nil {
		return nil, err
	}
	switch v := k.current.Load(); {
	case !v.Encrypts():
		return append([]byte{plainMarker}, value...), nil
	case v.active == nil:
		return nil, k.lacking(v.ring.Status.Active)
	default:
		return k.held(v.active.id).external.encrypt(externalPlace(place), value), nil
	}
}

// DecryptExternal is as onceward.Store.Decrypt.
func (k *Keys) DecryptExternal(ctx context.Context, stored []byte, place []string) ([]byte, error) {
	id, encrypted := idOf(stored)
	if !encrypted && (len(stored) == 0 || stored[0] != plainMarker) {
		return nil, fmt.Errorf("%w: the value is not one that Encrypt has returned", driver.ErrDamaged)
	}
	decrypt := func(v *view) (value []byte, found bool, err error) {
		if !encrypted {
			return stored[1:], !v.Encrypts() || v.ring.Status.ExternalPlaintext, nil
		}
		key := v.externalKey(id)
		if key == nil {
			return nil, false, nil
		}
		value, err = key.decrypt(externalPlace(place), stored)
		return value, true, err
	}
	if value, found, err := decrypt(k.current.Load()); found {
		return value, err
	}
	k.reload(ctx)
	v, err := k.latest(ctx)
	if err != nil {
		return nil, err
	}
	switch value, found, err := decrypt(v); {
	case found:
		return value, err
	case encrypted:
		return nil, k.lacking(id)
	}
	return nil, errPlaintext
}

// externalKey returns nil if the key is neither held nor remembered.
func (v *view) externalKey(id keyID) *valueKey {
	if key := v.keys.held(id); key != nil {
		return key.external
	}
	for _, e := range v.secrets.External {
		if e.ID == id {
			return newValueKey(id, e.Secret)
		}
	}
	return nil
}

// DigestSecrets returns the secrets for keyed hashes: the store's own, and then those of the stores
// that were copied into it. There are none while it is not encrypted. A replica that is waiting to
// turn encryption on reads the keyring at each call.
func (k *Keys) DigestSecrets(ctx context.Context) (list [][]byte, err error) {
	if err := k.Ready(ctx); err != nil {
		return nil, err
	}
	v := k.current.Load()
	if !v.Encrypts() && k.opts.Source != nil {
		if v, err = k.latest(ctx); err != nil {
			return nil, err
		}
	}
	if v.Encrypts() && v.active == nil {
		return nil, k.lacking(v.ring.Status.Active)
	}
	return v.secrets.Digest, nil
}

// Inherit readies a store for a copy of another's records, by taking over the secrets that go with them.
func (k *Keys) Inherit(ctx context.Context, from *Keys) error {
	source, err := from.latest(ctx)
	if err != nil {
		return err
	}
	if missing := from.missing(source.ring.Status.needed()); len(missing) > 0 {
		return from.lacking(missing...)
	}
	own, err := k.latest(ctx)
	switch {
	case err != nil:
		return err
	case !own.Encrypts() && source.Encrypts():
		return fmt.Errorf("%w: the source is encrypted, and the destination is not; give keys to it and to each of its replicas", driver.ErrKeyNeeded)
	case !own.Encrypts():
		return nil
	case own.active == nil:
		return k.lacking(own.ring.Status.Active)
	}
	err = k.update(ctx, func(v *view) error {
		merged := v.secrets.with(source)
		if len(merged.Digest) > maxDigestSecrets {
			return fmt.Errorf("%w: the destination would hold the records of over %d encrypted stores; copy into another", driver.ErrInvalid, maxDigestSecrets)
		}
		_, err := k.change(ctx, v, func(r *keyring, s *secrets) {
			*s = merged
			r.Status.ExternalPlaintext = r.Status.ExternalPlaintext || !source.Encrypts() || source.ring.Status.ExternalPlaintext
		})
		return err
	})
	if err != nil || !source.Encrypts() {
		return err
	}
	// A replica without the secrets would not find the records, and would run their work again.
	generation := k.current.Load().ring.Generation
	return await(ctx, rekeyPatience, func() error { return k.checkAllFollow(ctx, generation) })
}

// with returns the secrets together with another store's.
func (s secrets) with(other *view) secrets {
	s.Digest = slices.Clone(s.Digest)
	for _, theirs := range other.secrets.Digest {
		if !slices.ContainsFunc(s.Digest, func(ours []byte) bool { return bytes.Equal(ours, theirs) }) {
			s.Digest = append(s.Digest, theirs)
		}
	}
	for _, e := range other.secrets.External {
		s.keepExternal(e)
	}
	if other.active != nil {
		s.keepExternal(externalSecret{ID: other.active.id, Secret: other.externalKey(other.active.id).secret})
	}
	return s
}
