//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"iter"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// modelStore takes a set time for each pair, and remembers only when records fall due.
type modelStore struct {
	pair func() time.Duration
	// crowded is the size past which a load is five times as slow, if it is not zero.
	crowded int
	mu      sync.Mutex
	due     []time.Time
}

func (s *modelStore) add(req request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.due = append(s.due, req.due)
}

func (s *modelStore) reserve(_ context.Context, req request) (completer, []byte, error) {
	time.Sleep(s.pair())
	s.add(req)
	return func(context.Context, []byte) error { return nil }, nil, nil
}

func (s *modelStore) load(_ context.Context, reqs iter.Seq[request]) error {
	for req := range reqs {
		time.Sleep(time.Millisecond)
		if s.crowded > 0 && len(s.due) >= s.crowded {
			time.Sleep(4 * time.Millisecond)
		}
		s.add(req)
	}
	return nil
}

func (s *modelStore) removed(context.Context) (n int, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	for _, due := range s.due {
		if due.Before(now) {
			n++
		}
	}
	return n, nil
}

func (s *modelStore) settle(context.Context) error { return nil }
func (s *modelStore) close() error                 { return nil }

const modelRecords = 4000

func runModel(t *testing.T, dir, name string, model *modelStore) sample {
	var out bytes.Buffer
	w := worker{
		job:       job{Dir: dir, Records: modelRecords, Duration: 30 * time.Second, Offered: 100},
		contender: contender{main: true}, store: model, out: json.NewEncoder(&out),
	}
	c, err := findCase(name)
	require.NoError(t, err)
	require.NoError(t, w.runCases(t.Context(), []benchCase{c}))
	var res result
	require.NoError(t, json.Unmarshal(out.Bytes(), &res))
	return res.Sample
}

func TestAMassExpiryIsMeasuredEvenIfItsLoadIsSlow(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		s := runModel(t, dir, caseMass, &modelStore{pair: func() time.Duration { return time.Millisecond }, crowded: modelRecords})
		require.InEpsilon(t, modelRecords/2+s.Ops, s.Used.Removed, 0.05)
	})
}

func TestAStoreOfAnySpeedKeepsItsSizeAndExpiresWhatItWrites(t *testing.T) {
	for name, pair := range map[string]func(age time.Duration) time.Duration{
		"fast": func(time.Duration) time.Duration { return 200 * time.Millisecond },
		"slow": func(time.Duration) time.Duration { return 2 * time.Second },
		"slower than in its rehearsal": func(age time.Duration) time.Duration {
			if age < 6*time.Second {
				return 150 * time.Millisecond
			}
			return 200 * time.Millisecond
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			synctest.Test(t, func(t *testing.T) {
				start := time.Now()
				s := runModel(t, dir, caseSteady, &modelStore{pair: func() time.Duration { return pair(time.Since(start)) }})
				require.InEpsilon(t, s.Ops, s.Used.Removed, 0.1)
				require.InEpsilon(t, s.Used.Removed, s.Used.FellDue, 0.01)
				require.InEpsilon(t, modelRecords, s.LiveBefore, 0.2)
				require.InEpsilon(t, modelRecords, s.LiveAfter, 0.2)
			})
		})
	}
}
