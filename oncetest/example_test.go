package oncetest_test

import (
	"context"
	"fmt"
	"io"
	"log"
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

// exampleT is as much of a test as a harness needs, since an example is given none.
type exampleT struct {
	testing.TB
	cleanups []func()
}

func (*exampleT) Helper()            {}
func (*exampleT) Output() io.Writer  { return io.Discard }
func (t *exampleT) Cleanup(f func()) { t.cleanups = append(t.cleanups, f) }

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
