package cli

// This file is --match-stdin, under which all input is read before the command starts.

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/cryptfile"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

// maxInputBytes bounds the temporary file.
const maxInputBytes = 1 << 30

type copiedInput struct {
	file *os.File
	// decrypted reads what file holds, if that is encrypted.
	decrypted   io.Reader
	fingerprint onceward.Fingerprint
}

// copyInput reads all of in into a private file. Through a plain pipe, the command would take the
// death of this process for the end of its input.
func copyInput(in io.Reader, encrypt bool) (_ copiedInput, remove func(), err error) {
	file, err := os.CreateTemp("", "onceward-input-")
	if err != nil {
		return copiedInput{}, nil, err
	}
	// Where an open file can lose its name, not even a kill leaves it behind.
	named := os.Remove(file.Name()) != nil
	remove = func() {
		_ = file.Close()
		if named {
			_ = os.Remove(file.Name())
		}
	}
	copied := copiedInput{file: file}
	if err := copied.fill(in, encrypt); err != nil {
		remove()
		return copiedInput{}, nil, err
	}
	return copied, remove, nil
}

func (c *copiedInput) fill(in io.Reader, encrypt bool) error {
	var to io.Writer = c.file
	if encrypt {
		encrypted, err := cryptfile.New(c.file)
		if err != nil {
			return err
		}
		to, c.decrypted = encrypted, io.NewSectionReader(encrypted, 0, maxInputBytes)
	}
	digest := sha256.New()
	n, err := io.Copy(io.MultiWriter(to, digest), io.LimitReader(in, maxInputBytes+1))
	if n > maxInputBytes {
		return fmt.Errorf("the input is over %s; leave the flag out, and put a digest of the input among the arguments", human.Size(maxInputBytes))
	}
	if err != nil {
		return err
	}
	c.fingerprint = onceward.FingerprintBytes(digest.Sum(nil))
	_, err = c.file.Seek(0, io.SeekStart)
	return err
}

// mayBeEncrypted reports whether the job's store may be. A job that has no keys asks the service
// that holds the store, or else the store itself.
func (r *runner) mayBeEncrypted(ctx context.Context) bool {
	if r.app.opts.Store.Keys != nil {
		return true
	}
	if !server.MatchString(r.db) {
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		if service, err := operator.Dial(ctx, r.db); err == nil {
			defer service.Close()
			stats, err := operator.Stats.Call(ctx, service, operator.None{})
			return err != nil || stats.Encryption.Key != ""
		} else if ctx.Err() != nil {
			return true
		}
	}
	opts := r.app.storeOptions(r.cmd, reading)
	opts.LockWait = 0
	store, err := openStore(ctx, r.db, opts, 0)
	if err == nil {
		_ = store.Close() // it has written nothing
	}
	return errors.Is(err, onceward.ErrKeyNeeded)
}
