package onceward_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/rig"
)

func orderInSteps(key string) onceward.Request {
	return onceward.Request{Scope: "acme", Key: key, Kind: "order", Fingerprint: onceward.NoFingerprint, InSteps: true}
}

func claimOn(t *testing.T, s *onceward.Store, req onceward.Request) *onceward.Claim {
	t.Helper()
	c, _, err := s.Reserve(t.Context(), req)
	require.NoError(t, err)
	require.NotNil(t, c)
	return c
}

// takeSteps takes so many steps with values of a size, and returns how many of them ran.
func takeSteps(t *testing.T, c *onceward.Claim, count, size int) (ran int) {
	t.Helper()
	for i := range count {
		want := strings.Repeat(fmt.Sprint(i%10), size)
		got, err := onceward.Step(t.Context(), c, fmt.Sprint("step ", i), func(context.Context, string) (string, error) {
			ran++
			return want, nil
		})
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
	return ran
}

func TestAStepCommitsWithItsDataOrNotAtAll(t *testing.T) {
	t.Parallel()
	path, ctx := tempPath(t), t.Context()
	s := openAt(t, path, onceward.Options{})
	// add writes one more "x" under the step's name.
	add := func(c *onceward.Claim, name string, ending error) (string, error) {
		return onceward.StepTx(ctx, c, name, func(_ context.Context, tx *onceward.Tx) (string, error) {
			require.NoError(t, tx.Data().Put([]byte(name), append([]byte("x"), tx.Data().Get([]byte(name))...)))
			return tx.OperationID(), ending
		})
	}
	boom := errors.New("boom")
	for attempt := range 2 {
		c := claimOn(t, s, orderInSteps("k"))
		id, err := add(c, "kept", nil)
		require.NoError(t, err)
		require.Equal(t, c.ChildID("kept"), id)
		_, err = add(c, "refused", onceward.Final(fmt.Errorf("attempt %d", attempt)))
		require.EqualError(t, err, `step "refused": attempt 0`)
		_, err = add(c, "flaky", []error{boom, nil}[attempt])
		require.ErrorIs(t, err, []error{boom, nil}[attempt])
		require.NoError(t, s.Close()) // with the claim open, as in a crash
		s = openAt(t, path, onceward.Options{})
	}
	require.NoError(t, s.View(ctx, func(_ context.Context, tx *onceward.Tx) error {
		for name, want := range map[string]string{"kept": "x", "refused": "", "flaky": "x"} {
			require.Equal(t, want, string(tx.Data().Get([]byte(name))), name)
		}
		return nil
	}))
}

func TestNoTransactionCommitsPastAnUnclearStep(t *testing.T) {
	t.Parallel()
	s, ctx := openStore(t, onceward.Options{}), t.Context()
	c := claimOn(t, s, orderInSteps("k"))
	_, err := onceward.Step(ctx, c, "charge", func(context.Context, string) (int, error) { return 0, errors.New("timeout") })
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	mustNotRun := func(context.Context, *onceward.Tx) (int, error) {
		t.Error("the transaction ran")
		return 0, nil
	}
	_, err = onceward.StepTx(ctx, c, "book", mustNotRun)
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	_, err = onceward.CompleteTx(ctx, c, mustNotRun)
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)

	c = claimOn(t, s, orderInSteps("other"))
	takeSteps(t, c, 1, 1)
	require.NoError(t, c.Release(ctx, nil))
	_, _, err = onceward.DoTx(ctx, s, orderInSteps("other"), mustNotRun)
	require.ErrorIs(t, err, onceward.ErrUnavailable)
}

func TestWithoutAKeyAStepJustRuns(t *testing.T) {
	t.Parallel()
	id, err := onceward.Step(t.Context(), nil, "charge", func(_ context.Context, id string) (string, error) {
		return id, onceward.Final(errors.New("declined"))
	})
	require.NotEmpty(t, id)
	require.ErrorAs(t, err, new(*onceward.FailedError))
}

// meteredFile counts the bytes of the rows that a store writes, and remembers the rows.
type meteredFile struct {
	*rig.File
	bytes int
	rows  map[driver.ID]uint64
}

func (m *meteredFile) Swap(ctx context.Context, swaps ...*driver.Swap) {
	m.File.Swap(ctx, swaps...)
	for _, swap := range swaps {
		m.bytes += len(swap.Row.Data)
		m.rows[swap.Row.ID] = swap.Row.Revision
	}
}

func openMetered(t *testing.T) (*onceward.Store, *meteredFile) {
	m := &meteredFile{rows: map[driver.ID]uint64{}}
	s, _, err := rig.Open(tempPath(t), quietly(onceward.Options{}), filestore.Options{}, func(f *rig.File) driver.Driver {
		m.File = f
		return m
	})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s, m
}

func TestTheCostOfStepsIsLinearUpToTheirLimit(t *testing.T) {
	t.Parallel()
	s, written := openMetered(t)
	cost := func(steps int) (*onceward.Claim, int) {
		req, before := orderInSteps(fmt.Sprint(steps)), written.bytes
		req.Input = make([]byte, 100*steps)
		c := claimOn(t, s, req)
		takeSteps(t, c, steps, 500)
		return c, written.bytes - before
	}
	_, hundred := cost(100)
	c, thousand := cost(1000)
	require.Less(t, thousand, 11*hundred)

	_, err := onceward.Step(t.Context(), c, "one more", func(context.Context, string) (int, error) { panic("it ran") })
	require.ErrorContains(t, err, "1000 steps, which is the limit")
	req := orderInSteps("large")
	req.Input = make([]byte, onceward.MaxInputBytes+1)
	require.ErrorIs(t, req.Validate(), onceward.ErrInvalid)
}

func TestOnlySoManyStepsAreOpenAtOnce(t *testing.T) {
	t.Parallel()
	c := claimOn(t, openStore(t, onceward.Options{}), orderInSteps("k"))
	var nest func(depth int) (int, error)
	nest = func(depth int) (int, error) {
		return onceward.Step(t.Context(), c, fmt.Sprint(depth), func(context.Context, string) (int, error) {
			deepest, err := nest(depth + 1)
			if errors.Is(err, onceward.ErrInvalid) {
				return depth, nil
			}
			return deepest, err
		})
	}
	deepest, err := nest(1)
	require.NoError(t, err)
	require.Equal(t, 100, deepest)
}

func TestAnOperationThatHasLostStepsDoesNotResume(t *testing.T) {
	t.Parallel()
	s, written := openMetered(t)
	ctx, c := t.Context(), claimOn(t, s, orderInSteps("k"))
	takeSteps(t, c, 2, 10<<10)
	require.NoError(t, c.Release(ctx, nil))
	require.Len(t, written.rows, 2)
	for id, revision := range written.rows {
		if id.Scope != "acme" {
			swap := driver.Swap{Row: driver.Row{ID: id}, From: revision}
			written.File.Swap(ctx, &swap)
			require.NoError(t, swap.Err)
		}
	}
	_, _, err := s.Reserve(ctx, orderInSteps("k"))
	require.ErrorIs(t, err, onceward.ErrDamaged)
	_, err = s.Resolve(ctx, onceward.Resolution{Scope: "acme", Key: "k", Verdict: onceward.Verdict{State: onceward.StateFailed, Reason: "refunded"}})
	require.NoError(t, err)
}

func TestAPurgeLeavesNoStepsBehind(t *testing.T) {
	t.Parallel()
	s := openStore(t, onceward.Options{})
	c := claimOn(t, s, orderInSteps("k"))
	takeSteps(t, c, 3, 10<<10)
	require.NoError(t, c.Release(t.Context(), nil))
	purged, err := s.Purge(t.Context(), onceward.Filter{Until: time.Now().Add(time.Hour)})
	require.NoError(t, err)
	require.Equal(t, 1, purged.Deleted)
	usage, err := s.Driver().Usage(t.Context())
	require.NoError(t, err)
	require.Zero(t, usage.Rows)
}

func TestACopyCarriesStepsAndInputAndTheirVerdicts(t *testing.T) {
	t.Parallel()
	from, to, ctx := openStore(t, onceward.Options{}), openStore(t, onceward.Options{}), t.Context()
	req := orderInSteps("k")
	req.Input = []byte(strings.Repeat("i", 10<<10))
	c := claimOn(t, from, req)
	takeSteps(t, c, 3, 10<<10)
	_, err := onceward.Step(ctx, c, "step 3", func(context.Context, string) (string, error) { return "", errors.New("timeout") })
	require.NoError(t, c.Abandon(ctx, onceward.Response{}, err))
	copyAll := func(from, to *onceward.Store) (results []onceward.CopyResult) {
		_, err := onceward.Copy(ctx, from, to, func(c onceward.Copied) error {
			results = append(results, c.Result)
			return nil
		})
		require.NoError(t, err)
		return results
	}
	require.Equal(t, []onceward.CopyResult{onceward.CopyAdded}, copyAll(from, to))

	found, err := onceward.Completed(strings.Repeat("3", 10<<10))
	require.NoError(t, err)
	found.Reason = "the bank has it"
	_, err = from.Resolve(ctx, onceward.Resolution{Scope: "acme", Key: "k", Step: "step 3", Verdict: found})
	require.NoError(t, err)
	require.Equal(t, []onceward.CopyResult{onceward.CopyPresent}, copyAll(to, from))
	require.Equal(t, []onceward.CopyResult{onceward.CopyReplaced}, copyAll(from, to))

	rec, err := to.Get(ctx, "acme", "k")
	require.NoError(t, err)
	require.Equal(t, req.Input, rec.Input)
	require.Equal(t, 1, takeSteps(t, claimOn(t, to, req), 5, 10<<10))
}

func TestADerivedKeyDoesNotResumeAnOperationFromBeforeTheRetention(t *testing.T) {
	t.Parallel()
	s, req := openStore(t, onceward.Options{}), orderInSteps("k")
	req.DerivedKey, req.TTL = true, time.Nanosecond
	c := claimOn(t, s, req)
	takeSteps(t, c, 2, 10<<10)
	require.NoError(t, c.Release(t.Context(), nil))
	time.Sleep(time.Millisecond)
	require.Equal(t, 2, takeSteps(t, claimOn(t, s, req), 2, 1))

	_, err := s.Sweep(t.Context())
	require.NoError(t, err)
	var aside []*onceward.Record
	for rec, err := range s.List(t.Context(), onceward.Filter{Unfinished: true}) {
		require.NoError(t, err)
		aside = append(aside, rec)
	}
	require.Len(t, aside, 1)
	require.Equal(t, c.OperationID(), aside[0].OperationID)
	require.Len(t, aside[0].Steps, 2)
}

func TestAfterARestoreARequestFromBeforeItWaitsForAVerdict(t *testing.T) {
	t.Parallel()
	path, backup, ctx := tempPath(t), tempPath(t), t.Context()
	s := openAt(t, path, onceward.Options{})
	c := claimOn(t, s, orderInSteps("half done"))
	takeSteps(t, c, 1, 1)
	require.NoError(t, s.Backup(ctx, backup, nil))
	before := time.Now()
	require.NoError(t, s.Close())
	_, err := restore(t, backup, path, false)
	require.NoError(t, err)

	var (
		mu      sync.Mutex
		verdict = onceward.Verdict{State: onceward.StateRetryable, Certain: true}
		lost    = map[string]bool{}
	)
	s = openAt(t, path, onceward.Options{Reconcilers: map[string]onceward.Reconciler{"pay": func(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
		mu.Lock()
		defer mu.Unlock()
		lost[rec.Key] = rec.OperationIDLost
		return verdict, nil
	}}})
	pay := func(key string, change func(*onceward.Request)) error {
		req := onceward.Request{Scope: "acme", Key: key, Kind: "pay", Fingerprint: onceward.NoFingerprint}
		change(&req)
		_, _, err := s.Reserve(ctx, req)
		return err
	}
	dated := func(req *onceward.Request) { req.FirstSent = before }
	require.ErrorIs(t, pay("dated", dated), onceward.ErrOutcomeUnknown, "a look-up by a lost ID proves nothing")
	require.ErrorIs(t, pay("aged", func(req *onceward.Request) { req.Age = time.Hour }), onceward.ErrOutcomeUnknown)
	require.NoError(t, pay("own ID", func(req *onceward.Request) { req.FirstSent, req.OperationID = before, "order-7" }))
	require.NoError(t, pay("new", func(req *onceward.Request) { req.FirstSent = time.Now() }))
	mu.Lock()
	require.Equal(t, map[string]bool{"dated": true, "aged": true, "own ID": false}, lost)
	verdict.WithoutID = true
	mu.Unlock()
	require.Eventually(t, func() bool { return pay("dated", dated) == nil }, time.Minute, time.Millisecond)

	// The backup does not know which steps followed it.
	_, _, err = s.Reserve(ctx, orderInSteps("half done"))
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	for _, r := range []onceward.Resolution{
		{Step: "step 1", Verdict: onceward.Verdict{State: onceward.StateCompleted, Response: onceward.Response{Body: []byte(`"1"`)}}},
		{Verdict: onceward.Verdict{State: onceward.StateRetryable}},
	} {
		r.Scope, r.Key, r.Verdict.Reason = "acme", "half done", "looked"
		_, err = s.Resolve(ctx, r)
		require.NoError(t, err)
	}
	require.Equal(t, 1, takeSteps(t, claimOn(t, s, orderInSteps("half done")), 3, 1))
}

func TestACopyNeverLosesAFinishedStep(t *testing.T) {
	t.Parallel()
	for _, size := range []int{1, 10 << 10} { // in the record, and in its archive
		first, second, ctx := openStore(t, onceward.Options{}), openStore(t, onceward.Options{}), t.Context()
		req := orderInSteps("k")
		req.OperationID = "order-7"
		c := claimOn(t, second, req)
		takeSteps(t, c, 1, size)
		_, err := onceward.Step(ctx, c, "charge", stepEnding(onceward.Retryable(errors.New("not sent"))))
		require.NoError(t, c.Release(ctx, err))
		// The service has gone back to the first store, and has made more attempts there.
		for range 3 {
			c := claimOn(t, first, req)
			_, err := onceward.Step(ctx, c, "step 0", stepEnding(onceward.Retryable(errors.New("not sent"))))
			require.NoError(t, c.Release(ctx, err))
		}
		for _, pair := range [][2]*onceward.Store{{first, second}, {second, first}} {
			_, err = onceward.Copy(ctx, pair[0], pair[1], func(c onceward.Copied) error {
				require.Equal(t, onceward.CopyConflict, c.Result)
				return nil
			})
			require.NoError(t, err)
		}
		require.Zero(t, takeSteps(t, claimOn(t, second, req), 1, size))
	}
}

func TestARequestFromBeforeARestoreReplacesARecordWithAnUnknownOne(t *testing.T) {
	t.Parallel()
	path, backup := tempPath(t), tempPath(t)
	s, req := openAt(t, path, onceward.Options{}), orderInSteps("k")
	require.NoError(t, claimOn(t, s, req).Complete(t.Context(), onceward.Response{Status: 307}))
	require.NoError(t, s.Backup(t.Context(), backup, nil))
	require.NoError(t, s.Close())
	_, err := restore(t, backup, path, false)
	require.NoError(t, err)

	s = openAt(t, path, onceward.Options{})
	redirect, err := s.Get(t.Context(), "acme", "k")
	require.NoError(t, err)
	req.Replaces, req.Age = redirect.Revision, time.Hour
	defer time.AfterFunc(20*time.Second, func() { _ = s.Close() }).Stop() // a request that goes round in circles ends only then
	_, _, err = s.Reserve(t.Context(), req)
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
}
