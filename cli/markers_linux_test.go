package cli_test

// This file puts a marker in everything that an encrypted store keeps secret, and looks for them.

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncequeue"
	"github.com/onceward/onceward/outbox"
)

// markers are the texts to look for, by the field that each was put in.
type markers map[string][]byte

// of returns a field's marker. It looks random, so that no compression hides it.
func (m markers) of(field string) string {
	text := "MARK" + onceward.FingerprintBytes([]byte(field)).String()[:16]
	m[field] = []byte(text)
	return text
}

// digest adds a marker that the store computes, given in hexadecimal.
func (m markers) digest(field, digits string) {
	m[field], _ = hex.DecodeString(digits)
}

func (m markers) fields() []string { return slices.Sorted(maps.Keys(m)) }

// encodings returns a marker as it is, in hexadecimal, in UTF-16, and in base64 at each alignment.
func encodings(marker []byte) [][]byte {
	digits := hex.AppendEncode(nil, marker)
	var wide []byte
	for _, b := range marker {
		wide = append(wide, b, 0)
	}
	// PostgreSQL dumps text that is already hexadecimal in hexadecimal again.
	all := [][]byte{marker, digits, bytes.ToUpper(digits), hex.AppendEncode(nil, digits), wide[:len(wide)-1]}
	for skip := range 3 {
		whole := marker[skip:][:(len(marker)-skip)/3*3]
		all = append(all, base64.StdEncoding.AppendEncode(nil, whole), base64.URLEncoding.AppendEncode(nil, whole))
	}
	slices.SortFunc(all, bytes.Compare)
	return slices.CompactFunc(all, bytes.Equal)
}

// in returns the fields whose markers are in any of the contents.
func (m markers) in(contents ...[]byte) (found []string) {
	// Most of a file is blocks of zeros, in which no marker lies.
	var data []byte
	for _, content := range contents {
		for block := range slices.Chunk(content, 512) {
			if bytes.Count(block, []byte{0}) < 512 {
				data = append(data, block...)
			}
		}
	}
	for _, field := range m.fields() {
		if slices.ContainsFunc(encodings(m[field]), func(encoded []byte) bool { return bytes.Contains(data, encoded) }) {
			found = append(found, field)
		}
	}
	return found
}

// filesIn returns the contents of every file under a folder.
func filesIn(t *testing.T, folder string) (contents [][]byte) {
	require.NoError(t, filepath.WalkDir(folder, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		data, err := os.ReadFile(path)
		contents = append(contents, data)
		return err
	}))
	return contents
}

// temporaryFilesOf returns the contents of the temporary files that a child has open. They have no names.
func temporaryFilesOf(t *testing.T, pid int) (contents [][]byte) {
	links, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	require.NoError(t, err)
	for _, link := range links {
		if target, _ := os.Readlink(link); strings.HasPrefix(filepath.Base(target), "onceward-") && strings.HasSuffix(target, " (deleted)") {
			data, err := os.ReadFile(link)
			require.NoError(t, err)
			contents = append(contents, data)
		}
	}
	return contents
}

// loggerIn logs everything to a file in a folder.
func loggerIn(t *testing.T, folder string) *slog.Logger {
	file, err := os.Create(filepath.Join(folder, "log"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return slog.New(slog.NewTextHandler(file, &slog.HandlerOptions{Level: slog.LevelDebug}))
}

// markRecords leaves a marker in each field of a record and of the audit trail.
func (m markers) markRecords(t *testing.T, store *onceward.Store) {
	ctx := t.Context()
	reserve := func(req onceward.Request) *onceward.Claim {
		claim, _, err := store.Reserve(ctx, req)
		require.NoError(t, err)
		return claim
	}
	resolve := func(key string, v onceward.Verdict) {
		_, err := store.Resolve(ctx, onceward.Resolution{Scope: "acme", Key: key, Verdict: v})
		require.NoError(t, err)
	}

	paid := keyed("acme", "paid")
	paid.Fingerprint = onceward.FingerprintBytes([]byte(`{"amount":10}`))
	paid.Notes, paid.OperationID = map[string]string{m.of("a note's name"): m.of("a note")}, m.of("an operation ID")
	m.digest("a fingerprint", paid.Fingerprint.String())
	require.NoError(t, reserve(paid).Complete(ctx, onceward.Response{
		Body:    []byte(m.of("a body")),
		Header:  map[string][]string{m.of("a header's name"): {m.of("a header")}, "Location": {m.of("a location")}},
		Trailer: map[string][]string{"Sum": {m.of("a trailer")}},
	}))
	require.NoError(t, reserve(keyed("acme", "large")).Complete(ctx, onceward.Response{Body: bytes.Repeat([]byte(m.of("a large body")), 10_000)}))
	require.NoError(t, reserve(keyed("acme", "declined")).Fail(ctx, onceward.Response{}, errors.New(m.of("an error"))))

	require.NoError(t, reserve(keyed("acme", "resolved")).Abandon(ctx, onceward.Response{}, errors.New(m.of("an earlier attempt's error"))))
	resolve("resolved", onceward.Verdict{State: onceward.StateRetryable, Reason: m.of("an earlier reason")})
	require.NoError(t, reserve(keyed("acme", "resolved")).Abandon(ctx, onceward.Response{}, errors.New("timed out")))
	resolve("resolved", onceward.Verdict{State: onceward.StateCompleted, Reason: m.of("a reason"), Response: onceward.Response{Body: []byte(m.of("a verdict's body"))}})

	require.NoError(t, reserve(keyed("acme", "purged")).Abandon(ctx, onceward.Response{}, errors.New("timed out")))
	resolve("purged", onceward.Verdict{State: onceward.StateFailed, Reason: m.of("a reason that only the audit trail has")})
	_, err := store.Purge(ctx, onceward.Filter{Scope: "acme", Key: "purged"})
	require.NoError(t, err)

	order := keyed("acme", "order")
	order.InSteps, order.Input, order.Label = true, []byte(m.of("an input")), m.of("a label")
	_, _, err = onceward.Do(ctx, store, order, func(ctx context.Context, claim *onceward.Claim) (string, error) {
		// A large value moves to a row of its own.
		for name, value := range map[string]string{"reserve": m.of("a step's value"), "print": strings.Repeat(m.of("a step's large value"), 5000)} {
			_, err := onceward.Step(ctx, claim, name, func(context.Context, string) (string, error) { return value, nil })
			require.NoError(t, err)
		}
		return onceward.Step(ctx, claim, "charge", func(context.Context, string) (string, error) { return "", errors.New(m.of("a step's error")) })
	})
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)

	require.NoError(t, reserve(keyed("acme", "running")).Note(ctx, "card", m.of("a note of running work")))
}

// markQueue leaves markers in a message that its record keeps, and in what its guard logs.
func (m markers) markQueue(t *testing.T, store *onceward.Store) {
	guard, err := oncequeue.New(store, oncequeue.Options{Scope: "shop", Kind: "mail", KeepHeld: true, DeadLetter: discardLetter})
	require.NoError(t, err)
	message := oncequeue.Message{ID: "m-1", Subject: m.of("a message's subject"), Body: []byte(m.of("a kept message"))}
	guard.Handle(t.Context(), oncequeue.Delivery{Message: message}, func(context.Context, *onceward.Claim, *oncequeue.Message) error {
		return errors.New(m.of("a message handler's error"))
	})
}

func discardLetter(context.Context, oncequeue.Letter) error { return nil }

// queueResumers is what markQueue needs in a store's options.
var queueResumers = map[string]onceward.Resumer{
	"mail": oncequeue.Resumer(func(context.Context, *onceward.Claim, *oncequeue.Message) error { return nil }, discardLetter),
}

// markData leaves markers in what a transaction writes to a file.
func (m markers) markData(t *testing.T, store *onceward.Store) {
	require.NoError(t, store.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		accounts, err := tx.Data().CreateBucket([]byte("accounts"))
		require.NoError(t, err)
		_, err = outbox.Send(tx, outbox.Message{Topic: "paid", Body: []byte(m.of("an outbox body"))})
		return errors.Join(err,
			accounts.Put([]byte("7"), []byte(m.of("the application's value"))),
			tx.Take(onceward.Constraint{Scope: "acme", Name: "email", Fields: []string{m.of("a constraint's field")}}, m.of("a constraint's holder")))
	}))
}

// markDelivery has the outbox's one message parked by an error.
func (m markers) markDelivery(t *testing.T, store *onceward.Store) {
	failure := onceward.Final(errors.New(m.of("a delivery's error")))
	ctx, stop := context.WithCancel(t.Context())
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		_ = outbox.Relay(ctx, store, func(context.Context, outbox.Delivery) error { return failure }, outbox.Options{})
	}()
	require.Eventually(t, func() bool {
		stats, _ := store.Stats(ctx)
		return stats.ParkedMessages == 1
	}, aMinute, aMoment)
	stop()
	<-stopped
}
