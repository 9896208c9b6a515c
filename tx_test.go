package onceward_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncetest"
	"github.com/onceward/onceward/outbox"
)

func txRequest(key string) onceward.Request {
	return onceward.Request{Scope: "acme", Key: key, Fingerprint: onceward.NoFingerprint}
}

func invoicePerOrder(order uint64) onceward.Constraint {
	return onceward.Constraint{Scope: "acme", Name: "invoice-per-order", Fields: []string{fmt.Sprint(order)}}
}

// issueInvoice makes one write of each kind: data, a constraint and a message.
func issueInvoice(_ context.Context, tx *onceward.Tx) (uint64, error) {
	n, err := tx.Data().NextSequence()
	name := fmt.Sprint("invoice-", n)
	_, sendErr := outbox.Send(tx, outbox.Message{Topic: "issued", Key: name, Body: []byte("announcing " + name)})
	return n, errors.Join(err, sendErr, tx.Take(invoicePerOrder(n), "holder-"+name), tx.Data().Put([]byte(name), []byte("data")))
}

func issueAndRespond(ctx context.Context, tx *onceward.Tx) (onceward.Response, error) {
	_, err := issueInvoice(ctx, tx)
	return onceward.Response{Status: 201}, err
}

// assertInvoices checks that s has all that n calls of issueInvoice write, and no more.
func assertInvoices(t *testing.T, s *onceward.Store, n uint64) {
	t.Helper()
	require.NoError(t, s.View(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		assert.Equal(t, n, tx.Data().Sequence())
		for i := uint64(1); i <= n+1; i++ {
			holder, err := tx.Holder(invoicePerOrder(i))
			assert.NoError(t, err)
			assert.Equal(t, i <= n, holder == fmt.Sprint("holder-invoice-", i), "constraint %d", i)
			assert.Equal(t, i <= n, tx.Data().Get(fmt.Append(nil, "invoice-", i)) != nil, "data %d", i)
		}
		return nil
	}))
	var messages uint64
	for m, err := range outbox.List(t.Context(), s, outbox.Filter{}) {
		require.NoError(t, err)
		messages++
		assert.Equal(t, fmt.Sprint("announcing invoice-", messages), string(m.Body))
	}
	assert.Equal(t, n, messages)
}

func TestDoTxRunsOnceAmongManyCallersAndAcrossARestart(t *testing.T) {
	h := oncetest.New(t, onceward.Options{})
	var wg sync.WaitGroup
	var runs, firsts atomic.Int32
	s := h.Store()
	for range 64 {
		wg.Go(func() {
			n, replayed, err := onceward.DoTx(t.Context(), s, txRequest("k"), func(ctx context.Context, tx *onceward.Tx) (uint64, error) {
				runs.Add(1)
				return issueInvoice(ctx, tx)
			})
			assert.NoError(t, err)
			if assert.EqualValues(t, 1, n); !replayed {
				firsts.Add(1)
			}
		})
	}
	wg.Wait()
	assert.EqualValues(t, 1, runs.Load())
	assert.EqualValues(t, 1, firsts.Load())

	h.Crash()
	_, replayed, err := onceward.DoTx(t.Context(), h.Store(), txRequest("k"), issueInvoice)
	require.NoError(t, err)
	assert.True(t, replayed)
	assertInvoices(t, h.Store(), 1)

	h.Advance(25 * time.Hour) // the record expires, and nothing else does
	_, replayed, err = onceward.DoTx(t.Context(), h.Store(), txRequest("k"), issueInvoice)
	require.NoError(t, err)
	assert.False(t, replayed)
	assertInvoices(t, h.Store(), 2)
}

func TestDoTxObeysARecordThatOtherWorkLeft(t *testing.T) {
	s := openStore(t, onceward.Options{})
	try := func(req onceward.Request) error {
		_, _, err := onceward.DoTx(t.Context(), s, req, issueInvoice)
		return err
	}
	req, other := txRequest("k"), txRequest("k")
	other.Kind = "refund"
	claim, _, err := s.Reserve(t.Context(), req)
	require.NoError(t, err)
	require.ErrorIs(t, try(req), onceward.ErrInProgress)
	require.ErrorIs(t, try(other), onceward.ErrMismatch)
	require.NoError(t, claim.Abandon(t.Context(), onceward.Response{}, nil))
	require.ErrorIs(t, try(req), onceward.ErrOutcomeUnknown)
	assertInvoices(t, s, 0)

	require.NoError(t, claim.Release(t.Context(), nil))
	id, _, err := onceward.DoTx(t.Context(), s, req, func(_ context.Context, tx *onceward.Tx) (string, error) { return tx.OperationID(), nil })
	require.NoError(t, err)
	assert.Equal(t, claim.OperationID(), id)
}

// ending says how fn ended: with its error, a panic's value, or "goexit".
func ending(fn func() error) (how any) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer func() {
			if p := recover(); p != nil {
				how = p
			}
		}()
		how = "goexit"
		how = fn()
	}()
	<-done
	return how
}

type txFunc = func(context.Context, *onceward.Tx) error

// eachWriter has the three ways into a write transaction. Each leaves the key "k" free.
var eachWriter = map[string]func(context.Context, *onceward.Store, txFunc) error{
	"Update": func(ctx context.Context, s *onceward.Store, fn txFunc) error { return s.Update(ctx, fn) },
	"DoTx": func(ctx context.Context, s *onceward.Store, fn txFunc) error {
		_, _, err := onceward.DoTx(ctx, s, txRequest("k"), func(ctx context.Context, tx *onceward.Tx) (int, error) { return 0, fn(ctx, tx) })
		return err
	},
	"CompleteTx": func(ctx context.Context, s *onceward.Store, fn txFunc) error {
		req := txRequest("k")
		req.MarksNoReturn = true
		_, _, err := onceward.Do(ctx, s, req, func(ctx context.Context, c *onceward.Claim) (int, error) {
			return onceward.CompleteTx(ctx, c, func(ctx context.Context, tx *onceward.Tx) (int, error) { return 0, fn(ctx, tx) })
		})
		return err
	},
}

func TestAFailedTransactionLeavesNothingAndHarmsNobody(t *testing.T) {
	// The application's error is one of the store's, to tempt it.
	own := fmt.Errorf("in another file: %w", onceward.ErrDamaged)
	for writer, write := range eachWriter {
		for fault, tc := range map[string]struct {
			end  func(*onceward.Tx) error
			want any
		}{
			"error":  {func(*onceward.Tx) error { return own }, own},
			"panic":  {func(*onceward.Tx) error { panic("boom") }, "boom"},
			"goexit": {func(*onceward.Tx) error { runtime.Goexit(); return nil }, "goexit"},
			"ignored bad message": {func(tx *onceward.Tx) error {
				_, _ = outbox.Send(tx, outbox.Message{})
				return nil
			}, onceward.ErrInvalid},
		} {
			t.Run(writer+"/"+fault, func(t *testing.T) {
				s := openStore(t, onceward.Options{})
				var bystanders sync.WaitGroup
				got := ending(func() error {
					return write(t.Context(), s, func(ctx context.Context, tx *onceward.Tx) error {
						_, err := issueInvoice(ctx, tx)
						assert.NoError(t, err)
						for range 4 {
							bystanders.Go(func() { assert.NoError(t, pair(s, randomKey())) })
						}
						return tc.end(tx)
					})
				})
				bystanders.Wait()
				if want, ok := tc.want.(error); ok {
					require.ErrorIs(t, got.(error), want)
				} else {
					require.Equal(t, tc.want, got)
				}
				assertInvoices(t, s, 0)
				stats, err := s.Stats(t.Context())
				require.NoError(t, err)
				assert.Zero(t, stats.Unknown+stats.Running+stats.Messages)
				assert.Zero(t, stats.DamageSeen)

				_, _, err = onceward.DoTx(t.Context(), s, txRequest("k"), issueInvoice)
				require.NoError(t, err, "the retry runs")
				assertInvoices(t, s, 1)
			})
		}
	}
}

func TestViewCarriesAPanicOutAndCannotWrite(t *testing.T) {
	s := openStore(t, onceward.Options{})
	view := func(fn txFunc) any { return ending(func() error { return s.View(t.Context(), fn) }) }
	assert.Equal(t, "boom", view(func(context.Context, *onceward.Tx) error { panic("boom") }))
	assert.Equal(t, "goexit", view(func(context.Context, *onceward.Tx) error { runtime.Goexit(); return nil }))
	var leaked *onceward.Tx
	require.ErrorIs(t, view(func(_ context.Context, tx *onceward.Tx) error {
		leaked = tx
		return tx.Take(invoicePerOrder(1), "x")
	}).(error), onceward.ErrInvalid)
	_, err := leaked.Holder(invoicePerOrder(1))
	require.ErrorContains(t, err, "has ended")
}

func TestDoTxStoresAFinalFailureWithoutItsWrites(t *testing.T) {
	s := openStore(t, onceward.Options{})
	var runs atomic.Int32
	var wg sync.WaitGroup
	for range 16 {
		wg.Go(func() {
			_, _, err := onceward.DoTx(t.Context(), s, txRequest("k"), func(ctx context.Context, tx *onceward.Tx) (uint64, error) {
				runs.Add(1)
				n, _ := issueInvoice(ctx, tx)
				return n, onceward.Final(errors.New("no such customer"))
			})
			if failed, ok := errors.AsType[*onceward.FailedError](err); assert.True(t, ok, err) {
				assert.Equal(t, "no such customer", failed.Message)
			}
		})
	}
	wg.Wait()
	assert.EqualValues(t, 1, runs.Load())
	assertInvoices(t, s, 0)
}

func TestTheErrorOfARolledBackDoTxIsSortedAndFreesNoOuterKey(t *testing.T) {
	s := openStore(t, onceward.Options{})
	fail := func(ctx context.Context, cause error) error {
		return eachWriter["DoTx"](ctx, s, func(context.Context, *onceward.Tx) error { return cause })
	}
	assert.Equal(t, onceward.Redeliver, onceward.Triage(fail(t.Context(), errors.New("not yet"))))
	assert.Equal(t, onceward.DeadLetter, onceward.Triage(fail(t.Context(), &onceward.ConflictError{})))
	_, _, err := onceward.Do(t.Context(), s, txRequest("outer"), func(ctx context.Context, _ *onceward.Claim) (int, error) {
		return 0, fail(ctx, onceward.Retryable(errors.New("not yet")))
	})
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
}

func TestAValueThatCannotBeStoredRollsDoTxBack(t *testing.T) {
	s := openStore(t, onceward.Options{})
	_, _, err := onceward.DoTx(t.Context(), s, txRequest("k"), func(ctx context.Context, tx *onceward.Tx) (float64, error) {
		_, err := issueInvoice(ctx, tx)
		return math.NaN(), err
	})
	require.ErrorIs(t, err, onceward.ErrInvalid)
	assertInvoices(t, s, 0)
}

func TestCompleteTxChecksTheFenceBeforeItsFunctionRuns(t *testing.T) {
	s := openStore(t, onceward.Options{})
	former, _, err := s.Reserve(t.Context(), txRequest("k"))
	require.NoError(t, err)
	require.NoError(t, former.Abandon(t.Context(), onceward.Response{}, nil))
	require.NoError(t, resolveRetryable(t.Context(), s, "k"))
	owner, _, err := s.Reserve(t.Context(), txRequest("k"))
	require.NoError(t, err)

	require.ErrorIs(t, former.CompleteTx(t.Context(), func(ctx context.Context, tx *onceward.Tx) (onceward.Response, error) {
		t.Error("a replaced owner's function ran")
		return issueAndRespond(ctx, tx)
	}), onceward.ErrClaimLost)

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.NoError(t, owner.CompleteTx(cancelled, issueAndRespond))
	require.ErrorIs(t, owner.CompleteTx(t.Context(), issueAndRespond), onceward.ErrClaimLost)
	assertInvoices(t, s, 1)
	_, rec, err := s.Reserve(t.Context(), txRequest("k"))
	require.NoError(t, err)
	assert.Equal(t, 201, rec.Response.Status)
}

func resolveRetryable(ctx context.Context, s *onceward.Store, key string) error {
	_, err := s.Resolve(ctx, onceward.Resolution{Scope: "acme", Key: key, Verdict: onceward.Verdict{State: onceward.StateRetryable, Reason: "checked"}})
	return err
}

func TestACallBackIntoTheStoreIsRefusedAndDoesNotHang(t *testing.T) {
	for writer, write := range eachWriter {
		t.Run(writer, func(t *testing.T) {
			s, another := openStore(t, onceward.Options{}), openStore(t, onceward.Options{})
			claim, _, err := s.Reserve(t.Context(), txRequest("held"))
			require.NoError(t, err)
			nothing := func(context.Context, *onceward.Tx) error { return nil }
			var inside context.Context
			require.NoError(t, write(t.Context(), s, func(ctx context.Context, _ *onceward.Tx) error {
				inside = context.WithoutCancel(ctx)
				for name, call := range map[string]func() error{
					"Reserve":    func() error { _, _, err := s.Reserve(ctx, txRequest("inner")); return err },
					"Get":        func() error { _, err := s.Get(ctx, "acme", "k"); return err },
					"Stats":      func() error { _, err := s.Stats(ctx); return err },
					"Sweep":      func() error { _, err := s.Sweep(ctx); return err },
					"Reconcile":  func() error { _, err := s.Reconcile(ctx); return err },
					"Retry":      func() error { _, err := outbox.Retry(ctx, s, outbox.Filter{}); return err },
					"Resolve":    func() error { return resolveRetryable(ctx, s, "held") },
					"Health":     func() error { return s.Health(ctx) },
					"Shutdown":   func() error { return s.Shutdown(ctx) },
					"Update":     func() error { return s.Update(ctx, nothing) },
					"View":       func() error { return s.View(ctx, nothing) },
					"DoTx":       func() error { return eachWriter["DoTx"](ctx, s, nothing) },
					"Note":       func() error { return claim.Note(ctx, "a", "b") },
					"Complete":   func() error { return claim.Complete(ctx, onceward.Response{}) },
					"CompleteTx": func() error { return claim.CompleteTx(ctx, issueAndRespond) },
				} {
					assert.ErrorContains(t, call(), "inside one of its own transactions", name)
				}
				return another.Update(ctx, nothing)
			}))
			require.NoError(t, claim.Complete(inside, onceward.Response{}), "the context is harmless afterwards")
		})
	}
}

func TestATransactionDelaysNeitherReadersNorReplaysAndShutdownWaitsForIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := tempPath(t)
		s := openAt(t, path, onceward.Options{})
		_, _, err := onceward.DoTx(t.Context(), s, txRequest("old"), issueInvoice)
		require.NoError(t, err)
		release := make(chan struct{})
		go func() {
			assert.NoError(t, s.Update(t.Context(), func(ctx context.Context, tx *onceward.Tx) error {
				_, err := issueInvoice(ctx, tx)
				<-release
				return err
			}))
		}()
		synctest.Wait()
		assertInvoices(t, s, 1)
		_, replayed, err := onceward.DoTx(t.Context(), s, txRequest("old"), issueInvoice)
		require.NoError(t, err)
		assert.True(t, replayed)

		brief, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		_, _, err = onceward.DoTx(brief, s, txRequest("impatient"), issueInvoice)
		require.ErrorIs(t, err, onceward.ErrUnavailable)
		require.ErrorIs(t, s.Shutdown(brief), context.DeadlineExceeded)
		close(release)
		require.NoError(t, s.Shutdown(t.Context()))
		assertInvoices(t, openAt(t, path, onceward.Options{ReadOnly: true}), 2)
	})
}

func TestCloseCancelsATransactionAndKeepsTheLockWithoutWaiting(t *testing.T) {
	// A claim taken by hand keeps Shutdown waiting, so these two can begin after it.
	byHand := func(ctx context.Context, _ *onceward.Store, c *onceward.Claim, fn txFunc) error {
		return c.CompleteTx(ctx, func(ctx context.Context, tx *onceward.Tx) (onceward.Response, error) {
			return onceward.Response{}, fn(ctx, tx)
		})
	}
	view := func(ctx context.Context, s *onceward.Store, _ *onceward.Claim, fn txFunc) error {
		return s.View(ctx, fn)
	}
	update := func(ctx context.Context, s *onceward.Store, _ *onceward.Claim, fn txFunc) error {
		return s.Update(ctx, fn)
	}
	for name, tc := range map[string]struct {
		run      func(context.Context, *onceward.Store, *onceward.Claim, txFunc) error
		stopping bool
	}{
		"Update": {update, false}, "View": {view, false}, "CompleteTx": {byHand, false},
		"View during Shutdown": {view, true}, "CompleteTx during Shutdown": {byHand, true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				path := tempPath(t)
				s := openAt(t, path, onceward.Options{})
				claim, _, err := s.Reserve(t.Context(), txRequest("k"))
				require.NoError(t, err)
				if tc.stopping {
					gone, cancel := context.WithCancel(t.Context())
					cancel()
					require.ErrorIs(t, s.Shutdown(gone), context.Canceled)
				}
				require.NoError(t, tc.run(t.Context(), s, claim, func(ctx context.Context, _ *onceward.Tx) error {
					assert.NoError(t, s.Close()) // would wait for ever, if it waited
					<-ctx.Done()
					assert.ErrorIs(t, context.Cause(ctx), onceward.ErrClosed)
					assert.False(t, isUnlocked(path))
					return nil
				}))
				require.NoError(t, s.Shutdown(t.Context()))
				assert.True(t, isUnlocked(path))
			})
		})
	}
}

func isUnlocked(path string) bool {
	db, err := bbolt.Open(path, 0, &bbolt.Options{ReadOnly: true, Timeout: time.Nanosecond})
	return err == nil && db.Close() == nil
}

func TestPastTheQuotaAnApplicationCanOnlyDeleteItsWayBack(t *testing.T) {
	s := openStore(t, onceward.Options{MaxBytes: 1 << 20})
	update := func(fn func(*onceward.Tx) error) error {
		return s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error { return fn(tx) })
	}
	require.NoError(t, update(func(tx *onceward.Tx) error { return tx.Data().Put([]byte("big"), make([]byte, 2<<20)) }))
	_, _, err := onceward.DoTx(t.Context(), s, txRequest("k"), issueInvoice)
	require.ErrorIs(t, err, onceward.ErrQuota)
	require.ErrorIs(t, update(func(tx *onceward.Tx) error { return tx.Take(invoicePerOrder(1), "x") }), onceward.ErrQuota)
	require.NoError(t, update(func(tx *onceward.Tx) error { return tx.Data().Delete([]byte("big")) }))
	_, _, err = onceward.DoTx(t.Context(), s, txRequest("k"), issueInvoice)
	require.NoError(t, err)
}

func TestAConstraintHasOneHolderUntilItIsFreed(t *testing.T) {
	s := openStore(t, onceward.Options{})
	alias := func(scope string, fields ...string) onceward.Constraint {
		return onceward.Constraint{Scope: scope, Name: "alias", Fields: fields}
	}
	require.NoError(t, s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		for i, c := range []onceward.Constraint{alias("a", "b", "c"), alias("a", "bc"), alias("a", "bc", ""), alias("a", "", "bc"), alias("z", "b", "c")} {
			assert.NoError(t, tx.Take(c, fmt.Sprint("account-", i)), "parts are never joined")
		}
		return nil
	}))
	require.NoError(t, s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		c := alias("a", "b", "c")
		want := &onceward.ConflictError{Constraint: c, Holder: "account-0"}
		assert.Equal(t, want, tx.Take(c, "rival"))
		assert.Equal(t, want, tx.Free(c, "rival"))
		return errors.Join(tx.Take(c, "account-0"), tx.Free(c, "account-0"), tx.Free(c, "account-0"), tx.Take(c, "rival"))
	}), "a conflict lets the transaction go on")
}

func TestABadConstraintIsRefusedByName(t *testing.T) {
	s := openStore(t, onceward.Options{})
	for want, c := range map[string]onceward.Constraint{
		"Scope is empty":  {Name: "n", Fields: []string{"f"}},
		"Name is empty":   {Scope: "s", Fields: []string{"f"}},
		"0 fields":        {Scope: "s", Name: "n"},
		"17 fields":       {Scope: "s", Name: "n", Fields: make([]string, 17)},
		"1025 bytes":      {Scope: "s", Name: "n", Fields: []string{strings.Repeat("f", 1025)}},
		"holder is empty": invoicePerOrder(1),
	} {
		err := s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
			return tx.Take(c, strings.TrimPrefix(want, "holder is empty"))
		})
		require.ErrorIs(t, err, onceward.ErrInvalid)
		require.ErrorContains(t, err, want)
	}
	long := strings.Repeat("x", 1024)
	require.NoError(t, s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		return tx.Take(onceward.Constraint{Scope: long, Name: long[:255], Fields: strings.Fields(strings.Repeat(long+" ", 16))}, long)
	}), "every limit at once")
}
