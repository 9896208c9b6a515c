//go:build unix

package postgres_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/outbox"
)

const (
	running   = onceward.StateRunning
	completed = onceward.StateCompleted
	failed    = onceward.StateFailed
	retryable = onceward.StateRetryable
	unknown   = onceward.StateUnknown
)

func newFile(t testing.TB) string { return filepath.Join(t.TempDir(), "keys.db") }

func copies(t *testing.T, from, to string, wantStatus int, want string) string {
	t.Helper()
	status, out := command("copy", "--json", "--db", from, "--to", to)
	require.Equal(t, wantStatus, status, out)
	require.Contains(t, out, want)
	return out
}

func get(t *testing.T, s *onceward.Store, key string) *onceward.Record {
	t.Helper()
	rec, err := s.Get(t.Context(), "acme", key)
	require.NoError(t, err)
	return rec
}

func TestCopyKeepsEveryRecordThroughEveryPairOfKinds(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	chain := []string{newFile(t), pgtest.Database(t), pgtest.Database(t), newFile(t), newFile(t)}
	s := open(t, chain[0])
	want := map[string]*onceward.Record{}
	for i, state := range []onceward.State{running, completed, failed, retryable, unknown} {
		req := request(state.String() + "\x00\xff")
		req.TTL, req.Kind, req.Notes = time.Duration(i+1)*time.Hour, "order", map[string]string{"n": "1"}
		put(t, s, req, state, "a")
		want[req.Key] = get(t, s, req.Key)
	}
	brief, forever := request("expired"), request("for ever")
	brief.TTL, forever.TTL = time.Nanosecond, onceward.Forever
	put(t, s, brief, completed, "a")
	put(t, s, forever, completed, "a")
	want[forever.Key] = get(t, s, forever.Key)
	require.NoError(t, s.Close())
	before, err := os.ReadFile(chain[0])
	require.NoError(t, err)

	for i, to := range chain[1:] {
		copies(t, chain[i], to, 0, `{"added":6,"replaced":0,"present":0,"conflicts":0,"damaged":0,"left_behind":[]}`)
		copies(t, chain[i], to, 0, `{"added":0,"replaced":0,"present":6,`)
	}
	after, err := os.ReadFile(chain[0])
	require.NoError(t, err)
	assert.True(t, string(before) == string(after), "the source was changed")

	s = open(t, chain[len(chain)-1])
	for key, was := range want {
		got := get(t, s, key)
		if was.State == running {
			assert.Equal(t, unknown, got.State)
			assert.Equal(t, was.OperationID, got.OperationID)
			continue
		}
		// Each store has its own clock, so all of a record's times move a little, and together.
		moved := got.UpdatedAt.Sub(was.UpdatedAt)
		assert.Less(t, moved.Abs(), 10*time.Second)
		times := []*time.Time{&was.CreatedAt, &was.UpdatedAt, &was.ErrorAt, &was.ExpiresAt}
		for i := range was.History {
			times = append(times, &was.History[i].StartedAt, &was.History[i].At)
		}
		for _, at := range times {
			if !at.IsZero() {
				*at = at.Add(moved)
			}
		}
		was.Revision = got.Revision
		assert.Equal(t, was, got)
	}
}

func TestCopyTakesMoreRecordsThanABatch(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	from := newFile(t)
	s := open(t, from)
	var writers errgroup.Group
	for i := range 2500 {
		writers.Go(func() error {
			_, err := s.Run(t.Context(), request(strconv.Itoa(i)), func(context.Context, *onceward.Claim) error { return nil })
			return err
		})
	}
	require.NoError(t, errors.Join(writers.Wait(), s.Close()))
	db := pgtest.Database(t)
	copies(t, from, db, 0, `"added":2500,`)
	copies(t, db, from, 0, `"present":2500,`)
}

func TestCopyReplacesOnlyAnEarlierStateOfTheSameOperation(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	type history []onceward.State // how each attempt ended
	cases := map[string]struct {
		source, destination history
		verdict             onceward.State // on the source's last attempt
		alter               func(*onceward.Request)
		want                string
	}{
		"ran again":           {source: history{retryable, completed}, destination: history{retryable}, want: "replaced"},
		"interrupted later":   {source: history{retryable, unknown}, destination: history{retryable}, want: "replaced"},
		"resolved":            {source: history{unknown}, verdict: completed, destination: history{unknown}, want: "replaced"},
		"released by verdict": {source: history{unknown}, verdict: retryable, destination: history{unknown}, want: "replaced"},
		"ran in a backup":     {source: history{completed}, destination: history{unknown}, want: "replaced"},
		"moved on there":      {source: history{retryable}, destination: history{retryable, completed}, want: "present"},
		"running again there": {source: history{retryable}, destination: history{retryable, running}, want: "present"},
		"running there":       {source: history{completed}, destination: history{running}, want: "conflict"},
		"another response":    {source: history{completed}, destination: history{completed}, want: "conflict"},
		"another outcome":     {source: history{completed}, destination: history{failed}, want: "conflict"},
		"past a final state":  {source: history{retryable, retryable}, destination: history{completed}, want: "conflict"},
		"unknown only there":  {source: history{retryable, retryable}, destination: history{unknown}, want: "conflict"},
		"unknown only here":   {source: history{unknown}, destination: history{retryable}, want: "conflict"},
		"another operation":   {source: history{completed}, destination: history{retryable}, want: "conflict", alter: func(r *onceward.Request) { r.OperationID = "" }},
		"another kind":        {source: history{completed}, destination: history{retryable}, want: "conflict", alter: func(r *onceward.Request) { r.Kind = "refund" }},
		"another fingerprint": {source: history{completed}, destination: history{retryable}, want: "conflict", alter: func(r *onceward.Request) { r.Fingerprint = onceward.NoFingerprint }},
	}
	from, to := newFile(t), pgtest.Database(t)
	source, destination := open(t, from), open(t, to)
	was, has := map[string]*onceward.Record{}, map[string]*onceward.Record{}
	for key, c := range cases {
		req := request(key)
		req.OperationID = "op"
		for _, state := range c.source {
			put(t, source, req, state, "the source")
		}
		if c.verdict != 0 {
			_, err := source.Resolve(t.Context(), onceward.Resolution{Scope: req.Scope, Key: key, Verdict: onceward.Verdict{State: c.verdict, Reason: "asked"}})
			require.NoError(t, err)
		}
		if c.alter != nil {
			c.alter(&req)
		}
		for _, state := range c.destination {
			put(t, destination, req, state, "the destination")
		}
		was[key], has[key] = get(t, source, key), get(t, destination, key)
	}
	require.NoError(t, source.Close())

	out := copies(t, from, to, 1, `"added":0,"replaced":5,"present":2,"conflicts":9,`)
	for key, c := range cases {
		got := get(t, destination, key)
		assert.Equal(t, c.want == "conflict", strings.Contains(out, `"key":"`+key+`"`), key)
		if c.want == "replaced" {
			assert.Equal(t, was[key].State, got.State, key)
		} else {
			assert.Equal(t, has[key].Revision, got.Revision, key)
		}
	}
}

func TestCopyRefusesASourceInServiceOrItself(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for _, newSource := range []func(testing.TB) string{newFile, pgtest.Database} {
		from, to := newSource(t), newFile(t)
		copies(t, from, to, 1, "no store")
		s := open(t, from)
		put(t, s, request("k"), completed, "a")
		copies(t, from, to, 1, "in service")
		assert.NoFileExists(t, to)
		require.NoError(t, s.Close())
		copies(t, from, from, 2, "names the source")
		copies(t, from, to, 0, `"added":1,`)
	}
}

func TestCopySaysWhatItLeavesBehind(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	from := newFile(t)
	s := open(t, from)
	require.NoError(t, s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		email := onceward.Constraint{Scope: "acme", Name: "email", Fields: []string{"a@example.com"}}
		_, sendErr := outbox.Send(tx, outbox.Message{Topic: "orders", Body: []byte("made")})
		return errors.Join(sendErr, tx.Data().Put([]byte("order"), []byte("tea")), tx.Take(email, "order"))
	}))
	require.NoError(t, s.Close())
	copies(t, from, newFile(t), 0, "Left behind in the source: application data, unique constraints. ")
}
