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
	mu   sync.Mutex
	due  []time.Time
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

func TestAStoreOfAnySpeedKeepsItsSizeAndExpiresWhatItWrites(t *testing.T) {
	const records = 4000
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
				var out bytes.Buffer
				start := time.Now()
				w := worker{
					job: job{Dir: dir, Records: records, Duration: 30 * time.Second}, contender: contender{main: true}, out: json.NewEncoder(&out),
					store: &modelStore{pair: func() time.Duration { return pair(time.Since(start)) }},
				}
				steady, err := findCase(caseSteady)
				require.NoError(t, err)
				require.NoError(t, w.runCases(t.Context(), []benchCase{steady}))

				var res result
				require.NoError(t, json.Unmarshal(out.Bytes(), &res))
				s := res.Sample
				require.InEpsilon(t, s.Ops, s.Used.Removed, 0.1)
				require.InEpsilon(t, s.Used.Removed, s.Used.FellDue, 0.01)
				require.InEpsilon(t, records, s.LiveBefore, 0.2)
				require.InEpsilon(t, records, s.LiveAfter, 0.2)
			})
		})
	}
}
