package oncetest_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"maps"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncetest"
)

func ExampleNew() {
	t := new(exampleT) // in a test, its *testing.T
	defer t.end()

	h := oncetest.New(t, onceward.Options{TTL: time.Hour})
	req := onceward.Request{Scope: "acme", Key: "order-7", Fingerprint: onceward.NoFingerprint}
	charges := 0
	charge := func() error {
		_, _, err := onceward.Do(context.Background(), h.Store(), req, func(context.Context, *onceward.Claim) (string, error) {
			charges++
			return "paid", nil
		})
		return err
	}

	fmt.Println("first:", onceward.Triage(charge()), charges)
	h.Crash()
	fmt.Println("after a crash:", onceward.Triage(charge()), charges)
	h.Advance(2 * time.Hour)
	fmt.Println("after the retention:", onceward.Triage(charge()), charges)
	// Output:
	// first: acknowledge 1
	// after a crash: acknowledge 1
	// after the retention: acknowledge 2
}

func ExampleEachCrash() {
	t := new(exampleT) // in a test, its *testing.T
	defer t.end()

	oncetest.EachCrash(t, func(t *exampleT, point oncetest.CrashPoint) {
		charges, receipts := map[string]int{}, map[string]int{} // by the step's ID
		order := func(ctx context.Context, c *onceward.Claim, _ []byte) (int, error) {
			if _, err := onceward.Step(ctx, c, "charge", func(_ context.Context, id string) (int, error) {
				charges[id]++
				return 1, nil
			}); err != nil {
				return 0, err
			}
			return onceward.Step(ctx, c, "receipt", func(_ context.Context, id string) (int, error) {
				receipts[id]++
				return 1, nil
			}, onceward.Repeatable)
		}
		findCharge := func(_ context.Context, rec *onceward.Record) (onceward.Verdict, error) {
			if charges[rec.Step.ID] == 0 {
				return onceward.Verdict{State: onceward.StateRetryable}, nil
			}
			return onceward.Completed(1)
		}
		h := oncetest.New(t, onceward.Options{
			Reconcilers: map[string]onceward.Reconciler{"order/charge": findCharge},
			Resumers:    map[string]onceward.Resumer{"order": onceward.Resume(order)},
		})
		req := onceward.Request{
			Scope: "acme", Key: "order-7", Kind: "order", Fingerprint: onceward.NoFingerprint, InSteps: true, Input: []byte("one teapot"),
		}

		h.CrashAt(point)
		_, _, _ = onceward.Do(context.Background(), h.Store(), req, func(ctx context.Context, c *onceward.Claim) (int, error) {
			return order(ctx, c, req.Input)
		})
		h.Recover()

		fmt.Printf("%v: charges %v, receipts %v\n", point, slices.Collect(maps.Values(charges)), slices.Collect(maps.Values(receipts)))
	})
	// Output:
	// nowhere: charges [1], receipts [1]
	// before the work: charges [1], receipts [1]
	// before charge: charges [1], receipts [1]
	// in charge, before its effect: charges [1], receipts [1]
	// in charge, after its effect: charges [1], receipts [1]
	// after charge: charges [1], receipts [1]
	// before receipt: charges [1], receipts [1]
	// in receipt, before its effect: charges [1], receipts [1]
	// in receipt, after its effect: charges [1], receipts [2]
	// after receipt: charges [1], receipts [1]
	// after the work: charges [1], receipts [1]
	// after the outcome: charges [1], receipts [1]
}

// exampleT is as much of a test as a harness needs, since an example is given none.
type exampleT struct {
	testing.TB
	cleanups []func()
}

func (*exampleT) Helper()            {}
func (*exampleT) Output() io.Writer  { return io.Discard }
func (t *exampleT) Cleanup(f func()) { t.cleanups = append(t.cleanups, f) }

func (*exampleT) Failed() bool { return false }

func (t *exampleT) Run(_ string, test func(*exampleT)) bool {
	test(t)
	return true
}

func (t *exampleT) TempDir() string {
	folder, err := os.MkdirTemp("", "oncetest")
	if err != nil {
		log.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(folder) })
	return folder
}

func (t *exampleT) end() {
	for _, f := range slices.Backward(t.cleanups) {
		f()
	}
}
