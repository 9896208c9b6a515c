package torture

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncekey"
)

// A keyring is a run of the tests' encryption keys, which are numbered from 1 and are the same in
// every process. The zero keyring has none.
type keyring struct{ Oldest, Newest int }

func (r keyring) encrypts() bool { return r.Newest > 0 }

func (r keyring) keys() (keys []oncekey.Key) {
	for n := r.Oldest; n <= r.Newest; n++ {
		secret := sha256.Sum256(fmt.Append(nil, "torture key ", n))
		key, err := oncekey.New(secret[:])
		if err != nil {
			panic(err)
		}
		keys = append(keys, key)
	}
	return keys
}

// source is for Options.Keys.
func (r keyring) source() oncekey.Source {
	if !r.encrypts() {
		return nil
	}
	return oncekey.Static(r.keys()...)
}

// encrypt gives the service a key from its next life on. That life's plan must have l.keyring.
func (l *ledger) encrypt() {
	if !l.keyring.encrypts() {
		l.keyring, l.neverPlain = keyring{1, 1}, len(l.keys) == 0
	}
}

// encryptAt has a third of the stores plain, a third encrypted from the start, and a third
// encrypted from the life numbered later. It is called before each life of the nth store.
func (l *ledger) encryptAt(n, life, later int) {
	if n%3 == 0 && life >= later || n%3 == 1 {
		l.encrypt()
	}
}

// countCrash counts a kill or an image, which fell in these phases.
func (l *ledger) countCrash(what string, phases []string) {
	l.mode.count(what, 1)
	if l.keyring.encrypts() {
		l.mode.count(what+" with keys", 1)
	}
	for _, phase := range phases {
		l.mode.count(what+" during "+phase, 1)
	}
}

// rekey is the operator, who adds a key to the service's and then has it used.
func (s *service) rekey(ctx context.Context) {
	_ = s.phase(phaseRekey, func() error {
		s.addedKeys.Add(1)
		_, err := s.store.Rekey(ctx, nil)
		return err
	})
}

// keySource is for the service's Options.Keys.
func (s *service) keySource() oncekey.Source {
	if !s.Keyring.encrypts() {
		return nil
	}
	return oncekey.Func(func(context.Context) ([]oncekey.Key, error) {
		return keyring{s.Keyring.Oldest, s.Keyring.Newest + int(s.addedKeys.Load())}.keys(), nil
	})
}

// finishRekey wants a rekey that a crash has cut short to go on to its end, and to leave a store
// that has no plaintext, and that the newest key alone opens.
func (l *ledger) finishRekey(path string, opts onceward.Options) error {
	err := withStore(path, opts, func(s *onceward.Store) error {
		_, err := s.Rekey(context.Background(), nil)
		return err
	})
	if err := errors.Join(err, showsNoPlaintext(filepath.Dir(path))); err != nil {
		return err
	}
	opts.Keys, opts.ReadOnly = keyring{l.keyring.Newest, l.keyring.Newest}.source(), true
	return withStore(path, opts, l.auditRecords)
}

// showsNoPlaintext looks in a folder's own files for the text of notes, errors and reasons.
func showsNoPlaintext(dir string) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			continue
		}
		data, readErr := os.ReadFile(filepath.Join(dir, entry.Name()))
		if bytes.Contains(data, []byte(" declined")) {
			return fmt.Errorf("%s holds plaintext", entry.Name())
		}
		err = errors.Join(err, readErr)
	}
	return err
}
