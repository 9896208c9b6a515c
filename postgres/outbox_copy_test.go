//go:build unix

package postgres_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/message"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/internal/uuid"
	"github.com/onceward/onceward/outbox"
)

// with opens a store for the length of fn.
func with(t *testing.T, db string, fn func(*onceward.Store)) {
	s := open(t, db)
	fn(s)
	require.NoError(t, s.Shutdown(t.Context()))
}

// addNotes adds messages whose key is the first letter of their body.
func addNotes(t *testing.T, s *onceward.Store, bodies ...string) {
	var batch driver.MessageBatch
	for _, body := range bodies {
		batch.Messages = append(batch.Messages, driver.Message{ID: message.ID(uuid.New()), Topic: "t", Key: body[:1], Body: []byte(body), CreatedAt: time.Now()})
	}
	box, err := s.Outbox(t.Context())
	require.NoError(t, err)
	require.NoError(t, box.Import(t.Context(), batch))
}

// relayAll runs a relay until it can do no more. It parks a body that ends in "!", and delays one that ends in "?".
func relayAll(t *testing.T, s *onceward.Store) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go func() {
		defer cancel()
		for busy := true; busy; time.Sleep(poll) {
			busy = false
			for p, err := range outbox.List(ctx, s, outbox.Filter{}) {
				busy = busy || err == nil && !p.NextAttempt.IsZero() && p.Attempts == 0
			}
		}
	}()
	require.NoError(t, outbox.Relay(ctx, s, func(_ context.Context, d outbox.Delivery) error {
		return map[byte]error{'!': onceward.Final(errors.New("refused")), '?': errors.New("down")}[d.Body[len(d.Body)-1]]
	}, outbox.Options{MinDelay: time.Hour}))
}

// backlog describes a store's messages.
func backlog(t *testing.T, s *onceward.Store) (lines []string) {
	for p, err := range outbox.List(t.Context(), s, outbox.Filter{}) {
		require.NoError(t, err)
		lines = append(lines, fmt.Sprintln(string(p.Body), p.ID, p.Topic, p.Key, p.Attempts, p.Parked, p.Error, time.Until(p.NextAttempt) > 20*time.Minute))
	}
	return lines
}

func TestCopyCarriesMessagesThereAndBackAndRevivesNone(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for name, stores := range map[string]func(*testing.T) (string, string){
		"from a file":     func(t *testing.T) (string, string) { return newFile(t), pgtest.Database(t) },
		"from PostgreSQL": func(t *testing.T) (string, string) { return pgtest.Database(t), newFile(t) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			home, away := stores(t)
			var want []string
			with(t, home, func(s *onceward.Store) {
				addNotes(t, s, "a1!", "b1?", "a2", "b2")
				relayAll(t, s)
				addNotes(t, s, "c1", "c2!", "c3")
				want = backlog(t, s)
			})
			copies(t, home, away, 0, `"messages":{"added":7,"replaced":0,"present":0,"removed":0,"conflicts":0,"damaged":0}`)
			with(t, away, func(s *onceward.Store) {
				require.Equal(t, want, backlog(t, s))
				addNotes(t, s, "a3")
				relayAll(t, s)
				want = backlog(t, s)
				require.Len(t, want, 7)
			})
			copies(t, home, away, 0, `"messages":{"added":0,"replaced":0,"present":7,"removed":0,`)
			status, out := command("outbox", "list", "--db", away, "--parked")
			require.Zero(t, status, out)
			require.Equal(t, 2, strings.Count(out, "refused"), out)

			// A store that was never either of them learns what is delivered, too.
			third := newFile(t)
			copies(t, away, third, 0, `"messages":{"added":7,`)
			copies(t, home, third, 0, `"messages":{"added":0,"replaced":0,"present":7,`)

			copies(t, away, home, 0, `"messages":{"added":1,"replaced":1,"present":5,"removed":1,`)
			copies(t, away, home, 0, `"messages":{"added":0,"replaced":0,"present":7,"removed":0,`)
			for _, db := range []string{home, away, third} {
				with(t, db, func(s *onceward.Store) { require.Equal(t, want, backlog(t, s)) })
			}
		})
	}
}

func TestACopyOfMessagesThatIsInterruptedGoesOnWhereItStopped(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	from := open(t, newFile(t))
	bodies := make([]string, 600)
	for i := range bodies {
		bodies[i] = fmt.Sprint("a", i)
	}
	addNotes(t, from, bodies...)
	want, errStop := backlog(t, from), errors.New("stop")
	for _, db := range []string{newFile(t), pgtest.Database(t)} {
		to := open(t, db)
		_, err := onceward.Copy(t.Context(), from, to, func(onceward.Copied) error { return errStop })
		require.ErrorIs(t, err, errStop)
		brought, err := outbox.Drop(t.Context(), to, outbox.Filter{})
		require.NoError(t, err)
		require.True(t, 0 < brought && brought < len(want))

		// A second copy starts while the first is between two commits.
		var second error
		raced := false
		_, err = onceward.Copy(t.Context(), from, to, func(onceward.Copied) error {
			if !raced {
				raced = true
				_, second = onceward.Copy(t.Context(), from, to, func(onceward.Copied) error { return nil })
			}
			return nil
		})
		require.ErrorContains(t, err, "another copy")
		require.NoError(t, second)
		require.Equal(t, want[brought:], backlog(t, to))
	}
}

func TestCopyReportsAMessageThatItsOriginNoLongerHas(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	home, away := newFile(t), pgtest.Database(t)
	with(t, home, func(s *onceward.Store) { addNotes(t, s, "a1") })
	copies(t, home, away, 0, `"added":1`)
	with(t, home, func(s *onceward.Store) { relayAll(t, s) })
	copies(t, home, away, 1, "came from the source, which no longer has it")
	copies(t, away, home, 1, "came from the destination, which no longer has it")
	with(t, home, func(s *onceward.Store) { require.Empty(t, backlog(t, s)) })

	require.NoError(t, os.Remove(home))
	copies(t, away, home, 0, `"messages":{"added":1,`)
}
