package filestore

// The engine's side of encryption. Checksums cover what is stored, so checks and copies need no key.

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"runtime"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/appdata"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// One transaction of a rekey reads at most so many entries and about so many bytes, since the application's wait for it.
const (
	reencryptEntries = 256
	reencryptBytes   = 1 << 20
)

func (s *Store) cipher() driver.Cipher { return s.config.Keys.Cipher() }

// acceptKeyring fails if the store lacks a key. A file whose keyring is damaged is open for salvage alone.
func (s *Store) acceptKeyring() error {
	keyring, err := s.Keyring(context.Background())
	if err == nil {
		err = s.config.Keys.Accept(keyring)
	}
	if !s.config.Salvage || !errors.Is(err, driver.ErrDamaged) || keyring != nil {
		return err
	}
	if !s.Wrecked() {
		s.db.Condemn(err)
	}
	return nil
}

// Keyring implements driver.Encrypter.
func (s *Store) Keyring(ctx context.Context) (keyring []byte, err error) {
	if wreck, ok := s.db.Wreck(); ok {
		return s.newJob(ctx, nil).SalvageKeyring(wreck)
	}
	err = s.db.View(func(tx *bbolt.Tx) (err error) {
		keyring, err = layout.ReadKeyring(tx)
		return err
	})
	return keyring, err
}

// SwapKeyring implements driver.Encrypter. The keyring goes straight to the file, where Open finds it before any replay.
func (s *Store) SwapKeyring(ctx context.Context, old, next []byte) error {
	return s.write(ctx, func(w *writeTx) error {
		stored, err := layout.ReadKeyring(w.Tx)
		if err != nil {
			return err
		}
		if !bytes.Equal(stored, old) {
			return driver.ErrConflict
		}
		return layout.WriteKeyring(w.Tx, next)
	})
}

// reencrypters has, for each space with users' values, what writes an outdated entry anew and reports whether it did.
var reencrypters = []struct {
	space   layout.Space
	rewrite func(tx *Tx, key, payload []byte) (bool, error)
}{
	{layout.SpaceValues, func(tx *Tx, key, payload []byte) (bool, error) {
		return appdata.Reencrypt(tx.view, tx.cipher, key, payload)
	}},
	{layout.SpaceUnique, (*Tx).reencryptConstraint},
	{layout.SpaceAudit, (*Tx).reencryptAudit},
	{layout.SpaceMessages, (*Tx).reencryptMessage},
}

// Unused implements driver.Encrypter.
func (s *Store) Unused(ctx context.Context) (unused bool, err error) {
	if s.Revision() != 0 || s.txs.unmigrated.Load() {
		return false, nil
	}
	err = s.View(ctx, func(tx *Tx) error {
		for _, r := range reencrypters {
			if first, err := tx.view.Ceiling(r.space, nil, nil); first.Key != nil || err != nil {
				return nil //nolint:nilerr // damage may hide a value
			}
		}
		unused = true
		return nil
	})
	return unused, err
}

// Reencrypt implements driver.Encrypter. Each of its transactions sees all that came before, and
// those that come after have the new cipher.
func (s *Store) Reencrypt(ctx context.Context, rewrote func(values int)) error {
	// An audit entry may be on its way in a commit that is no transaction's.
	if err := s.exclusively(ctx, func() error { return nil }); err != nil {
		return err
	}
	var unreadable error
	for _, r := range reencrypters {
		for from := []byte{}; from != nil; {
			var values int
			err := s.Update(ctx, driver.ID{}, true, func(tx *Tx) error {
				for entries, size := 0, 0; entries < reencryptEntries && size < reencryptBytes; entries++ {
					e, err := tx.view.Ceiling(r.space, nil, from)
					if e.Key == nil {
						from = nil
						return layout.AsDamage(err, "the values that a rekey reads")
					}
					from, size = append(bytes.Clone(e.Key), 0), size+len(e.Payload)
					changed, err := r.rewrite(tx, e.Key, e.Payload)
					if changed && err != nil {
						return layout.AsDamage(err, "a value that a rekey writes")
					}
					unreadable = cmp.Or(unreadable, layout.AsDamage(err, "a value that a rekey reads"))
					if changed {
						values++
					}
				}
				return nil
			})
			if err != nil {
				return err
			}
			rewrote(values)
		}
	}
	if unreadable != nil {
		return unreadable
	}
	// A check reads rows that the log has replaced, and rows that have expired.
	if err := s.discardLog(ctx); err != nil {
		return err
	}
	return s.eraseExpired(ctx)
}

func (tx *Tx) reencryptAudit(key, payload []byte) (bool, error) {
	e := layout.UnpackAudit(key, payload)
	if e.Damage == nil && !tx.cipher.Outdated([]byte(e.Ciphertext)) {
		return false, nil
	}
	if e = e.Decrypt(tx.cipher); e.Damage != nil {
		return false, e.Damage
	}
	tx.view.Write(layout.AuditEdit(e.Encrypt(tx.cipher)))
	return true, nil
}

func (tx *Tx) reencryptMessage(key, payload []byte) (bool, error) {
	o := tx.view.Outbox()
	m, err := layout.UnpackMessage(key, payload)
	if err != nil {
		return false, messageDamage(m.Number, err)
	}
	st, err := o.State(&m)
	if err != nil {
		return false, messageDamage(m.Number, err)
	}
	parts := m.Parts(st.Failure)
	if !parts.Outdated(tx.cipher) {
		return false, nil
	}
	if parts = parts.Decrypt(tx.cipher); parts.Damage != nil {
		return false, parts.Damage
	}
	m.Body, m.Trace, st.Failure = parts.Body, parts.Trace, parts.Error
	m.Encrypt(tx.cipher, &st)
	return true, o.Put(&m, st)
}

// EraseTraces implements driver.Encrypter. A compaction leaves neither free pages nor the log behind.
// Windows does not let it replace the file, so there it only removes the log, and the free pages are wiped.
func (s *Store) EraseTraces(ctx context.Context) (remains string, err error) {
	if err = s.Compact(ctx, nil); runtime.GOOS != "windows" || !errors.Is(err, errors.ErrUnsupported) {
		return "", err
	}
	if err := s.journal.LeftBehind(); err != nil {
		return "", err
	}
	// A commit that grows the mapping waits for every reader.
	s.readers.Pause()
	defer s.readers.Resume()
	return "", s.db.Wipe(ctx, s.roomOwed)
}
