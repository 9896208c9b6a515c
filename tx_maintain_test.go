package onceward_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"runtime"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/outbox"
)

func issueInvoices(t *testing.T, s *onceward.Store, n int) {
	t.Helper()
	require.NoError(t, s.Update(t.Context(), func(ctx context.Context, tx *onceward.Tx) (err error) {
		for i := 0; i < n && err == nil; i++ {
			_, err = issueInvoice(ctx, tx)
		}
		return err
	}))
}

func findingsOf(t *testing.T, s *onceward.Store) (found string) {
	t.Helper()
	for d, err := range s.Check(t.Context(), nil) {
		require.NoError(t, err)
		found += d.String() + "\n"
	}
	return found
}

func backlogOf(t *testing.T, s *onceward.Store) (all []outbox.Pending) {
	t.Helper()
	for m, err := range outbox.List(t.Context(), s, outbox.Filter{}) {
		require.NoError(t, err)
		all = append(all, outbox.Pending{Message: m.Message, ID: m.ID, Attempts: m.Attempts, Error: m.Error, Parked: m.Parked})
	}
	return all
}

// relayUntil runs a relay, one delivery at a time, up to a message with the key last.
func relayUntil(t *testing.T, s *onceward.Store, last string, result error) (keys []string) {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	require.NoError(t, outbox.Relay(ctx, s, func(_ context.Context, d outbox.Delivery) error {
		if keys = append(keys, d.Key); d.Key == last {
			stop()
		}
		return result
	}, outbox.Options{Concurrency: 1}))
	return keys
}

func TestBackupAndCompactKeepDataConstraintsAndMessages(t *testing.T) {
	needsReplace(t)
	s := openStore(t, onceward.Options{})
	issueInvoices(t, s, 500)
	require.NoError(t, s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		outer, _ := tx.Data().CreateBucket([]byte("outer"))
		inner, _ := outer.CreateBucket([]byte("inner"))
		return errors.Join(inner.SetSequence(7), inner.Put([]byte("large"), make([]byte, 100_000)), inner.Put([]byte("empty"), []byte{}))
	}))
	relayUntil(t, s, "invoice-2", onceward.Final(errors.New("refused")))
	before := backlogOf(t, s)
	require.True(t, before[0].Parked)

	copied := tempPath(t)
	require.NoError(t, s.Backup(t.Context(), copied, nil))
	require.NoError(t, s.Compact(t.Context(), nil))
	for _, s := range []*onceward.Store{s, openAt(t, copied, onceward.Options{})} {
		assert.Empty(t, findingsOf(t, s))
		assert.Equal(t, before, backlogOf(t, s))
		require.NoError(t, s.View(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
			inner := tx.Data().Bucket([]byte("outer")).Bucket([]byte("inner"))
			assert.EqualValues(t, 7, inner.Sequence())
			assert.Len(t, inner.Get([]byte("large")), 100_000)
			assert.NotNil(t, inner.Get([]byte("empty")))
			return nil
		}))
		_, err := s.AcceptGap(t.Context())
		require.NoError(t, err)
		issueInvoices(t, s, 1)
		assertInvoices(t, s, 501)
		assert.Equal(t, []string{"invoice-2", "invoice-3"}, relayUntil(t, s, "invoice-3", nil))
		assert.Empty(t, findingsOf(t, s))
	}
}

// damagedInvoices returns a store of 500 invoices whose file spoil has been at.
func damagedInvoices(t *testing.T, spoil func(file []byte) []byte) *onceward.Store {
	t.Helper()
	return spoiltStore(t, func(s *onceward.Store) { issueInvoices(t, s, 500) }, spoil)
}

func spoiltStore(t *testing.T, fill func(*onceward.Store), spoil func(file []byte) []byte) *onceward.Store {
	t.Helper()
	path := tempPath(t)
	s := openAt(t, path, onceward.Options{})
	fill(s)
	require.NoError(t, s.Close())
	file, err := os.ReadFile(path)
	require.NoError(t, err)
	path = tempPath(t)
	require.NoError(t, os.WriteFile(path, spoil(file), 0o600))
	damaged, err := onceward.Open(path, quietly(onceward.Options{Salvage: true}))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, damaged.Close()) })
	return damaged
}

func TestADamagedConstraintIsNeverFreeAndCheckNamesIt(t *testing.T) {
	s := damagedInvoices(t, func(file []byte) []byte {
		return bytes.ReplaceAll(file, []byte("holder-invoice-250"), []byte("holder-invoice-999"))
	})
	require.ErrorIs(t, s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		_ = tx.Take(invoicePerOrder(250), "holder-invoice-999")
		return nil
	}), onceward.ErrDamaged)
	assert.Contains(t, findingsOf(t, s), "invoice-per-order")
}

func TestADamagedMessageIsNeverDeliveredAndCheckNamesIt(t *testing.T) {
	s := damagedInvoices(t, func(file []byte) []byte {
		return bytes.ReplaceAll(file, []byte("announcing invoice-1"), []byte("denouncing invoice-1"))
	})
	assert.Equal(t, []string{"invoice-2", "invoice-3"}, relayUntil(t, s, "invoice-3", nil))
	assert.Contains(t, findingsOf(t, s), "outbox message 1 ")
}

func TestTheRelayWakesWhenRepairRemovesWhatHeldUpAKey(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("a file cannot be replaced while it is open")
	}
	synctest.Test(t, func(t *testing.T) {
		s := spoiltStore(t, func(s *onceward.Store) {
			require.NoError(t, s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
				_, first := outbox.Send(tx, outbox.Message{Topic: "t", Body: []byte("the first")})
				_, second := outbox.Send(tx, outbox.Message{Topic: "t", Body: []byte("the second")})
				return errors.Join(first, second)
			}))
		}, func(file []byte) []byte { return bytes.ReplaceAll(file, []byte("the first"), []byte("the worst")) })
		delivered := make(chan string, 2)
		go func() {
			assert.NoError(t, outbox.Relay(t.Context(), s, func(_ context.Context, d outbox.Delivery) error {
				delivered <- string(d.Body)
				return nil
			}, outbox.Options{}))
		}()
		synctest.Wait()
		require.Empty(t, delivered)
		_, err := s.Repair(t.Context(), nil)
		require.NoError(t, err)
		synctest.Wait()
		require.Len(t, delivered, 1)
		assert.Equal(t, "the second", <-delivered)
	})
}

func TestCheckCoversThePagesOfApplicationData(t *testing.T) {
	s := damagedInvoices(t, func(file []byte) []byte {
		at := bytes.Index(file, []byte("\x01\x01invoice-250")) // behind the chain's prefix and the root bucket's ID
		clear(file[at&^4095:][:4096])
		return file
	})
	assert.Contains(t, findingsOf(t, s), "application")
}
