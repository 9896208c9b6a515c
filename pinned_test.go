package onceward_test

// The files in testdata/version1 were written by the first release, at pinnedAt, and stand
// for what users have on their disks. If a test here fails, mend the code: never the files.
// Each has the same contents.
//
//	closed   after Close
//	crashed  after the process ended without it
//	journal  the same with Options.Journal; all that followed the transactions is in the log alone
//	tray     crashed, with every record that is not running in the tray

import (
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/rig"
	"github.com/onceward/onceward/oncehttp"
	"github.com/onceward/onceward/oncekey"
	"github.com/onceward/onceward/outbox"
)

var pinnedAt = time.Date(2026, time.December, 26, 0, 0, 0, 0, time.UTC)

// unpackPinned copies a pinned file, with its log if it has one, and returns the copy's path.
func unpackPinned(t *testing.T, name string) string { return unpackFrom(t, "testdata/version1", name) }

func unpackFrom(t *testing.T, folder, name string) string {
	sources, err := filepath.Glob(filepath.Join(folder, name+".db*.gz"))
	require.NoError(t, err)
	dir := t.TempDir()
	for _, source := range sources {
		packed, err := os.Open(source)
		require.NoError(t, err)
		r, err := gzip.NewReader(packed)
		require.NoError(t, err)
		content, err := io.ReadAll(r)
		require.NoError(t, errors.Join(err, packed.Close()))
		require.NoError(t, os.WriteFile(filepath.Join(dir, strings.TrimSuffix(filepath.Base(source), ".gz")), content, 0o600))
	}
	return filepath.Join(dir, name+".db")
}

func anHourAfterPinning() (time.Duration, time.Time) { return 0, pinnedAt.Add(time.Hour) }

// eachPinned opens each file an hour after it was written: as it is, and once it has been encrypted.
func eachPinned(t *testing.T, test func(*testing.T, *onceward.Store)) {
	open := func(t *testing.T, path string, keys oncekey.Source) *onceward.Store {
		opts := quietly(onceward.Options{MustExist: true, Keys: keys})
		s, _, err := rig.Open(path, opts, filestore.Options{Clock: anHourAfterPinning}, nil)
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, s.Close()) })
		return s
	}
	for _, name := range []string{"closed", "crashed", "journal", "tray"} {
		t.Run(name, func(t *testing.T) {
			s := open(t, unpackPinned(t, name), nil)
			test(t, s)
			assert.Empty(t, findDamage(t, s))
		})
		t.Run(name+", encrypted", func(t *testing.T) {
			t.Parallel()
			path := unpackPinned(t, name)
			s := open(t, path, oncekey.Static(oncekey.Generate()))
			_, err := s.Rekey(t.Context(), nil)
			require.NoError(t, err)
			disk := folderContents(t, path)
			for _, text := range []string{"on the statement", "order-7", "no funds", "no route", "largelarge", "c0ffee"} {
				assert.False(t, bytes.Contains(disk, []byte(text)), "the disk shows %q", text)
			}
			test(t, s)
			assert.Empty(t, findDamage(t, s))
		})
	}
}

func pinnedRequest(key string) onceward.Request {
	body := []byte(`{"to": "bob", "amount": 1e2}`)
	return onceward.Request{Scope: "acme", Key: key, Kind: "charge", Fingerprint: onceward.FingerprintJSON(body, onceward.JSONRules{})}
}

func TestUnknownRecordsStoredUnderTheOldDefaultOutliveIt(t *testing.T) {
	d := &device{t: t, path: unpackPinned(t, "crashed")}
	d.boot(pinnedAt)
	defer func() { require.NoError(t, d.store.Close()) }()
	d.pass(31 * 24 * time.Hour)
	for _, key := range []string{"unknown", "running"} {
		_, _, err := d.store.Reserve(t.Context(), pinnedRequest(key))
		require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	}
	d.scanned.Store(0)
	_, err := d.store.Sweep(t.Context())
	require.NoError(t, err)
	require.Zero(t, d.scanned.Load(), "the sweeper does not meet them again")
}

func TestPinnedRecordsReadAsTheyWereWritten(t *testing.T) {
	const day = 24 * time.Hour
	reference := onceward.Response{Status: 201, Header: map[string][]string{"Location": {"/payments/7"}}}
	type summary struct {
		State           onceward.State
		Response        onceward.Response
		Gone            bool
		Notes           map[string]string
		Error, Resolved string
		Kept            time.Duration
	}
	want := map[string]summary{
		"invoiced": {State: onceward.StateCompleted, Kept: day, Response: onceward.Response{Body: []byte(`"invoice 41"`)}},
		"completed": {State: onceward.StateCompleted, Kept: day,
			Response: onceward.Response{Body: []byte(`{"Amount":9007199254740993,"At":"2026-12-25T23:30:00-03:00"}`)}},
		"failed":    {State: onceward.StateFailed, Kept: day, Error: "declined", Response: onceward.Response{Status: 402, Body: []byte("no funds")}},
		"retryable": {State: onceward.StateRetryable, Kept: day, Error: "provider down"},
		"unknown": {State: onceward.StateUnknown, Error: "timed out",
			Notes: map[string]string{"charge": "ch_1"}, Response: onceward.Response{Status: 504}},
		"resolved": {State: onceward.StateCompleted, Kept: day, Error: "timed out", Resolved: "operator" + "on the statement",
			Response: onceward.Response{Status: 200, Body: []byte("paid")}},
		"reference": {State: onceward.StateCompleted, Kept: 2 * day, Gone: true, Response: reference},
		"secret":    {State: onceward.StateCompleted, Kept: day, Gone: true, Response: reference},
		"\x00\xff":  {State: onceward.StateCompleted, Response: onceward.Response{Body: []byte(strings.Repeat("large", 4000))}},
		// These three were running, and Open has ended them.
		"running":  {State: onceward.StateUnknown},
		"marked":   {State: onceward.StateUnknown},
		"unmarked": {State: onceward.StateRetryable, Kept: day + time.Hour},
	}
	eachPinned(t, func(t *testing.T, s *onceward.Store) {
		got := map[string]summary{}
		for r, err := range s.List(t.Context(), onceward.Filter{Scope: "acme"}) {
			require.NoError(t, err)
			assert.Equal(t, fmt.Sprintf("op-%x", r.Key), r.OperationID)
			assert.Equal(t, "charge", r.Kind)
			assert.Equal(t, 1, r.Attempt)
			assert.True(t, r.Fingerprint.Equal(pinnedRequest(r.Key).Fingerprint), r.Key)
			assert.WithinDuration(t, pinnedAt, r.CreatedAt, 0, r.Key)
			sum := summary{State: r.State, Response: r.Response, Gone: r.ResponseGone, Notes: r.Notes, Resolved: r.ResolvedBy + r.Reason}
			if r.ErrorAt.Equal(pinnedAt) {
				sum.Error = r.Error
			}
			if !r.ExpiresAt.IsZero() {
				sum.Kept = r.ExpiresAt.Sub(pinnedAt)
			}
			got[r.Key] = sum
		}
		assert.Equal(t, want, got)
	})
}

func TestPinnedRecordsAnswerTheirRetries(t *testing.T) {
	type receipt struct {
		Amount int64
		At     time.Time
	}
	eachPinned(t, func(t *testing.T, s *onceward.Store) {
		do := func(key string) (receipt, bool, error) {
			return onceward.Do(t.Context(), s, pinnedRequest(key), func(context.Context, *onceward.Claim) (receipt, error) { return receipt{}, nil })
		}
		first, replayed, err := do("completed")
		require.NoError(t, err)
		assert.True(t, replayed)
		assert.Equal(t, "9007199254740993 2026-12-25T23:30:00-03:00", fmt.Sprint(first.Amount, " ", first.At.Format(time.RFC3339)))

		for key, want := range map[string]error{
			"running": onceward.ErrOutcomeUnknown, "unknown": onceward.ErrOutcomeUnknown, "reference": onceward.ErrResponseGone,
			"retryable": nil, "unmarked": nil, "expired": nil, "discarded": nil,
		} {
			_, replayed, err := do(key)
			assert.ErrorIs(t, err, want, key)
			assert.False(t, replayed, key)
		}
	})
}

// The middleware's scopes, fingerprints and derived keys are stored too.
func TestPinnedResponsesAreReplayedOverHTTP(t *testing.T) {
	eachPinned(t, func(t *testing.T, s *onceward.Store) {
		for _, profile := range []oncehttp.Profile{oncehttp.DefaultProfile(), oncehttp.Stripe(), oncehttp.Midaz()} {
			guard, err := oncehttp.Middleware(s, oncehttp.Options{Profile: profile, Scope: func(*http.Request) string { return "shop/" + profile.Name }})
			require.NoError(t, err)
			r := httptest.NewRequest(http.MethodPost, "/v1/organizations/o/ledgers/l/transactions/json?b=2&a=1", strings.NewReader(`{"to": "bob", "amount": 100.0}`))
			r.Header.Set("Content-Type", "application/json")
			if !profile.DeriveKey {
				r.Header.Set("Idempotency-Key", "http")
			}
			w := httptest.NewRecorder()
			guard(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("it ran again under", profile.Name) })).ServeHTTP(w, r)
			resp := w.Result()
			require.NoError(t, resp.Body.Close())
			assert.Equal(t, http.StatusCreated, resp.StatusCode, profile.Name)
			assert.Equal(t, "paid", w.Body.String())
			assert.Equal(t, []string{"<a>", "<b>"}, resp.Header["Link"])
			assert.Equal(t, "c0ffee", resp.Trailer.Get("Checksum"))
		}
	})
}

func TestPinnedDataConstraintsAndMessagesAreWhole(t *testing.T) {
	eachPinned(t, func(t *testing.T, s *onceward.Store) {
		err := s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
			invoices := tx.Data().Bucket([]byte("invoices"))
			assert.EqualValues(t, 41, invoices.Sequence())
			assert.Equal(t, "order-7 for 100", string(invoices.Get([]byte("41"))))
			return tx.Take(onceward.Constraint{Scope: "acme", Name: "invoice-per-order", Fields: []string{"shop", "order-7"}}, "42")
		})
		var conflict *onceward.ConflictError
		require.ErrorAs(t, err, &conflict)
		assert.Equal(t, "41", conflict.Holder)

		var messages []string
		for m, err := range outbox.List(t.Context(), s, outbox.Filter{}) {
			require.NoError(t, err)
			messages = append(messages, fmt.Sprintf("%s/%s %s: %d %q, parked %t, ready %t", m.Topic, m.Key, m.Body, m.Attempts, m.Error, m.Parked, !m.NextAttempt.IsZero()))
		}
		assert.Equal(t, []string{
			`invoices/41 first: 1 "no route", parked true, ready false`,
			`invoices/41 second: 0 "", parked false, ready false`,
			`mail/ third: 0 "", parked false, ready true`,
		}, messages)
	})
}

func TestThePinnedJournalHoldsWhatItsFileLacks(t *testing.T) {
	path := unpackPinned(t, "journal")
	for file, holds := range map[string]bool{path: false, path + "-journal": true} {
		content, err := os.ReadFile(file)
		require.NoError(t, err)
		assert.Equal(t, holds, strings.Contains(string(content), "on the statement"), file)
	}
}
