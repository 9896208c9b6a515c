package onceward_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// openResuming returns a store, and a function that lets its resumer run and returns every input that it has had.
func openResuming(t *testing.T) (*onceward.Store, *hookedFile, func() []string) {
	var (
		mu     sync.Mutex
		inputs []string
	)
	s, file := openHooked(t, onceward.Options{ReconcileConcurrency: 1, Resumers: map[string]onceward.Resumer{
		"order": func(_ context.Context, _ *onceward.Claim, input []byte) (onceward.Response, error) {
			mu.Lock()
			defer mu.Unlock()
			inputs = append(inputs, strings.TrimSpace(string(input)))
			return onceward.Response{}, nil
		},
	}})
	return s, file, func() []string {
		time.Sleep(time.Minute)
		file.Tick()
		return inputs
	}
}

func orderOf(input string) onceward.Request {
	req := orderInSteps("k")
	req.Input, req.Fingerprint = []byte(input), onceward.FingerprintBytes([]byte(input))
	return req
}

func TestAnOperationThatIsSetAsideIsResumedOnce(t *testing.T) {
	t.Parallel()
	for _, beforeRemoval := range []string{"nothing", "the write fails", "the resumer runs"} {
		t.Run(beforeRemoval, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, file, resumed := openResuming(t)
				req := orderOf("one book")
				req.DerivedKey, req.TTL = true, time.Hour
				require.NoError(t, claimOn(t, s, req).Release(t.Context(), nil))
				time.Sleep(2 * time.Hour)
				file.around = func(swap *driver.Swap, apply func()) {
					if swap.Row.State == driver.Absent {
						file.around = nil
						switch beforeRemoval {
						case "the write fails":
							swap.Err = errors.New("the disk failed")
							return
						case "the resumer runs":
							resumed()
						}
					}
					apply()
				}
				if c, _, _ := s.Reserve(t.Context(), req); c != nil {
					require.NoError(t, c.Complete(t.Context(), onceward.Response{}))
				}
				require.Equal(t, []string{"one book"}, resumed())
				if beforeRemoval != "the write fails" {
					stats, err := s.Stats(t.Context())
					require.NoError(t, err)
					require.Zero(t, stats.Unfinished)
				}
			})
		})
	}
}

func TestAResumerGetsTheInputOfTheRequestThatMadeTheProgress(t *testing.T) {
	t.Parallel()
	for _, padding := range []int{0, 10 << 10} { // in the record, and in its archive
		synctest.Test(t, func(t *testing.T) {
			s, _, resumed := openResuming(t)
			for _, input := range []string{"refused", "corrected", "repeated"} {
				req := orderOf(input + strings.Repeat(" ", padding))
				req.IgnoreMismatch = true
				c := claimOn(t, s, req)
				var ending error
				if input == "refused" {
					ending = onceward.Retryable(errors.New("no such book"))
				}
				_, err := onceward.Step(t.Context(), c, "reserve", stepEnding(ending))
				require.NoError(t, c.Release(t.Context(), err))
			}
			require.Equal(t, []string{"corrected"}, resumed())
		})
	}
}

func TestADiscardedAttemptLeavesNoInputOfItsOwn(t *testing.T) {
	t.Parallel()
	for earlier, want := range map[string][]string{"": nil, "accepted": {"accepted"}} {
		synctest.Test(t, func(t *testing.T) {
			s, _, resumed := openResuming(t)
			req := orderInSteps("k")
			req.Input = []byte(earlier)
			require.NoError(t, claimOn(t, s, req).Release(t.Context(), nil))
			req.Input = []byte("refused")
			require.NoError(t, claimOn(t, s, req).Discard(t.Context()))
			require.Equal(t, want, resumed())
		})
	}
}

func TestAnOperationThatCannotResumeIsNotTriedEverySecond(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s, file, resumed := openResuming(t)
		file.around = func(swap *driver.Swap, apply func()) {
			if swap.Row.Scope == "acme" { // the archive's rows are lost
				apply()
			}
		}
		c := claimOn(t, s, orderOf("one book"))
		takeSteps(t, c, 2, 10<<10)
		require.NoError(t, c.Release(t.Context(), nil))
		require.Empty(t, resumed())
		reads := file.reads
		require.Empty(t, resumed())
		require.Equal(t, reads, file.reads)
	})
}
