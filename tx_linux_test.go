package onceward_test

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/outbox"
)

// failFlushes points this process's descriptors of a file at the null device, which
// takes writes and refuses to flush them.
func failFlushes(t *testing.T, path string) {
	file, err := os.Stat(path)
	assert.NoError(t, err)
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	assert.NoError(t, err)
	defer null.Close()
	links, _ := filepath.Glob("/proc/self/fd/*")
	for _, link := range links {
		if info, err := os.Stat(link); err == nil && os.SameFile(file, info) {
			fd, _ := strconv.Atoi(filepath.Base(link))
			assert.NoError(t, unix.Dup3(int(null.Fd()), fd, unix.O_CLOEXEC))
		}
	}
}

func TestAFailedFlushOfATransactionIsReportedAsUnknown(t *testing.T) {
	for writer, write := range eachWriter {
		t.Run(writer, func(t *testing.T) {
			path := tempPath(t)
			s, err := onceward.Open(path, quietly(onceward.Options{Journal: true}))
			require.NoError(t, err)
			defer s.Close()
			err = write(t.Context(), s, func(ctx context.Context, tx *onceward.Tx) error {
				failFlushes(t, path+"-journal")
				_, err := issueInvoice(ctx, tx)
				return err
			})
			require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
			require.NotErrorIs(t, err, onceward.ErrUnavailable)
			assert.Equal(t, onceward.Hold, onceward.Triage(err))
			_, _, err = onceward.DoTx(t.Context(), s, txRequest("other"), issueInvoice)
			require.ErrorIs(t, err, onceward.ErrUnavailable)

			require.ErrorContains(t, s.Close(), "must stay with its file")
			s = openAt(t, path, onceward.Options{})
			_, _, err = onceward.DoTx(t.Context(), s, txRequest("k"), issueInvoice)
			require.NoError(t, err)
			assertInvoices(t, s, 1)
		})
	}
}

func TestARelayThatCannotRecordADeliveryStartsNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := tempPath(t)
		s, err := onceward.Open(path, quietly(onceward.Options{Journal: true}))
		require.NoError(t, err)
		issueInvoices(t, s, 2)
		failFlushes(t, path+"-journal")
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		deliveries := 0
		require.NoError(t, outbox.Relay(ctx, s, func(context.Context, outbox.Delivery) error {
			deliveries++
			return nil
		}, outbox.Options{Concurrency: 1}))
		assert.Equal(t, 1, deliveries)
		_ = s.Close() // it reports the failed flush again
		assertInvoices(t, openAt(t, path, onceward.Options{}), 2)
	})
}
