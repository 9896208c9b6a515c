package onceward_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/outbox"
)

// Stock is something of each kind that a file holds, numbered from zero.

var stockFingerprint = onceward.FingerprintBytes([]byte("pay"))

func stockRequest(i int) onceward.Request {
	return onceward.Request{
		Scope:       []string{"acme", "acme", "acme", "globex", fmt.Sprint("tenant-", i%35)}[i%5],
		Key:         fmt.Sprintf("order-%04d-%s", i, strings.Repeat("k", 24)),
		Fingerprint: stockFingerprint,
	}
}

func stockBody(i int) []byte {
	size := 200
	if i%50 == 7 {
		size = 9000 // overflows its page
	}
	return append(fmt.Appendf(nil, "receipt %04d ", i), bytes.Repeat([]byte{'.'}, size)...)
}

func stockConstraint(i int) onceward.Constraint {
	return onceward.Constraint{Scope: "acme", Name: "invoice-per-order", Fields: []string{fmt.Sprintf("field %04d", i)}}
}

// stockRecords makes records in every state. Each twentieth is left running.
func stockRecords(tb testing.TB, s *onceward.Store, from, to int) {
	ctx, declined := tb.Context(), errors.New("declined")
	spread(tb, min(to-from, 32), to-from, func(i int) error {
		i += from
		claim, _, err := s.Reserve(ctx, stockRequest(i))
		switch resp := (onceward.Response{Status: 201, Body: stockBody(i)}); {
		case err != nil || i%20 == 19:
			return err
		case i%20 == 18:
			return claim.Abandon(ctx, resp, declined)
		case i%20 == 17:
			return claim.Fail(ctx, resp, declined)
		case i%20 == 16:
			return claim.Release(ctx, declined)
		default:
			return claim.Complete(ctx, resp)
		}
	})
}

// stockData makes application data in a nested bucket, constraints and messages.
func stockData(tb testing.TB, s *onceward.Store, from, to int) {
	require.NoError(tb, s.Update(tb.Context(), func(_ context.Context, tx *onceward.Tx) error {
		invoices, err := tx.Data().CreateBucketIfNotExists([]byte("invoices"))
		require.NoError(tb, err)
		for i := from; i < to; i++ {
			_, err := invoices.NextSequence()
			require.NoError(tb, err)
			require.NoError(tb, invoices.Put(fmt.Appendf(nil, "invoice %04d", i), bytes.Repeat([]byte{'$'}, i%90)))
			require.NoError(tb, tx.Take(stockConstraint(i), fmt.Sprintf("holder %04d", i)))
			_, err = outbox.Send(tx, outbox.Message{Topic: "invoices", Key: fmt.Sprint(i % 7), Body: fmt.Appendf(nil, "notice %04d", i)})
			require.NoError(tb, err)
		}
		return nil
	}))
}

const stockSize = 200

func stocked(tb testing.TB, path string, opts onceward.Options) *onceward.Store {
	s := openAt(tb, path, opts)
	stockData(tb, s, 0, stockSize/2)
	stockRecords(tb, s, 0, stockSize)
	return s
}

// inventory is what reads show of the stock, by name. What is absent has no entry.
type inventory map[string]string

const unreadable = "ErrDamaged"

func recordName(scope, key string) string { return "record " + scope + " " + key }

// takeInventory shows a running record as unknown, which is how a copy will have it.
func takeInventory(tb testing.TB, s *onceward.Store, size int) inventory {
	ctx, inv := tb.Context(), inventory{}
	note := func(name string, err error, value ...any) {
		if err != nil {
			require.ErrorIs(tb, err, onceward.ErrDamaged, name)
			value = []any{unreadable}
		}
		inv[name] = fmt.Sprint(value...)
	}
	for i := range size {
		req := stockRequest(i)
		switch r, err := s.Get(ctx, req.Scope, req.Key); {
		case errors.Is(err, onceward.ErrNotFound):
		case err != nil:
			note(recordName(req.Scope, req.Key), err)
		case r.State == onceward.StateRunning || r.State == onceward.StateUnknown:
			note(recordName(req.Scope, req.Key), nil, "open ", r.OperationID, string(r.Response.Body))
		default:
			note(recordName(req.Scope, req.Key), nil, r.State, r.Revision, r.OperationID, r.Response.Status, string(r.Response.Body))
		}
	}
	// A transaction reads constraints until one fails, and the next goes on after that one.
	for i := 0; i < size; i++ {
		err := s.View(ctx, func(_ context.Context, tx *onceward.Tx) error {
			for ; ; i++ {
				holder, err := tx.Holder(stockConstraint(i))
				if holder != "" {
					note(fmt.Sprint("constraint ", i), nil, holder)
				}
				if err != nil || i == size-1 {
					return err
				}
			}
		})
		if err != nil {
			note(fmt.Sprint("constraint ", i), err)
		}
	}
	for m, err := range outbox.List(ctx, s, outbox.Filter{}) {
		note("message "+m.ID, err, m.Topic, m.Key, string(m.Body), m.Attempts, m.Parked, m.Error)
	}
	return inv
}

// applicationData is apart from the inventory, because it has no checksums.
func applicationData(tb testing.TB, s *onceward.Store) (all []string) {
	require.NoError(tb, s.View(tb.Context(), func(_ context.Context, tx *onceward.Tx) error {
		invoices := tx.Data().Bucket([]byte("invoices"))
		all = append(all, fmt.Sprint(invoices.Sequence()))
		return invoices.ForEach(func(k, v []byte) error {
			all = append(all, string(k), string(v))
			return nil
		})
	}))
	return all
}

func findDamage(tb testing.TB, s *onceward.Store) (found []onceward.Damage) {
	for d, err := range s.Check(context.Background(), nil) {
		require.NoError(tb, err)
		found = append(found, d)
	}
	return found
}

// diskImage is the bytes of a file and of its journal, by the ending of their names.
type diskImage map[string][]byte

// imageOf copies the files of an idle store as a crash would leave them.
func imageOf(tb testing.TB, path string) diskImage {
	read := func() diskImage {
		image := diskImage{}
		for _, suffix := range []string{"", "-journal"} {
			b, err := os.ReadFile(path + suffix)
			if !errors.Is(err, fs.ErrNotExist) {
				require.NoError(tb, err)
				image[suffix] = b
			}
		}
		return image
	}
	for { // until no checkpoint comes in between
		if image := read(); image.isAt(tb, path) {
			return image
		}
	}
}

// isAt says whether the files of a store are the image, without making another copy of them.
func (image diskImage) isAt(tb testing.TB, path string) bool {
	buf := make([]byte, 32<<10)
	same := func(suffix string) bool {
		rest, exists := image[suffix]
		file, err := os.Open(path + suffix)
		if errors.Is(err, fs.ErrNotExist) {
			return !exists
		}
		require.NoError(tb, err)
		defer file.Close()
		for exists {
			n, err := file.Read(buf)
			if errors.Is(err, io.EOF) {
				return len(rest) == 0
			}
			require.NoError(tb, err)
			rest, exists = bytes.CutPrefix(rest, buf[:n])
		}
		return false
	}
	return same("") && same("-journal")
}

func (image diskImage) equal(other diskImage) bool { return maps.EqualFunc(image, other, bytes.Equal) }

func (image diskImage) write(tb testing.TB, path string) string {
	for suffix, b := range image {
		require.NoError(tb, os.WriteFile(path+suffix, b, 0o600))
	}
	return path
}

// spoil flips a bit, offset bytes from the start of each copy of text in the file.
func spoil(tb testing.TB, path, text string, offset int) {
	b, err := os.ReadFile(path)
	require.NoError(tb, err)
	require.True(tb, bytes.Contains(b, []byte(text)), "the file has no %q", text)
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(tb, err)
	defer file.Close()
	for at := 0; bytes.Contains(b[at:], []byte(text)); at++ {
		at += bytes.Index(b[at:], []byte(text))
		_, err := file.WriteAt([]byte{b[at+offset] ^ 1}, int64(at+offset))
		require.NoError(tb, err)
	}
}

// openHarmed is openAt without the check at the end of the test.
func openHarmed(tb testing.TB, path string, opts onceward.Options) *onceward.Store {
	tb.Helper()
	s, err := onceward.Open(path, quietly(opts))
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = s.Close() })
	return s
}

// stockedFile returns a closed file with the stock in it, and what reads show of it.
func stockedFile(tb testing.TB) (string, inventory) {
	path := tempPath(tb)
	s := openHarmed(tb, path, onceward.Options{})
	stockData(tb, s, 0, stockSize/2)
	stockRecords(tb, s, 0, stockSize)
	inv := takeInventory(tb, s, stockSize)
	require.NoError(tb, s.Close())
	return path, inv
}
