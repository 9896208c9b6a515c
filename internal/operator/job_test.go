package operator

import (
	"log/slog"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/ownerlock"
)

func TestAJobCanAskAgainWhenAnAnswerIsLost(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "jobs.db")
	store, err := onceward.Open(path, onceward.Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	defer store.Close()
	newJob := func() Job {
		lock, err := ownerlock.Acquire(path)
		require.NoError(t, err)
		t.Cleanup(lock.Release)
		return Job{Scope: "cron", Key: "k", Fingerprint: onceward.NoFingerprint, OwnerLock: lock.Name}
	}
	begin := func(job Job) JobAnswer {
		answer, err := BeginJob.Call(t.Context(), store, job)
		require.NoError(t, err)
		return answer
	}
	end := func(job Job, attempt Attempt, state onceward.State) error {
		receipt, err := EndJob.Call(t.Context(), store, JobEnd{Job: job, Attempt: attempt, Outcome: JobOutcome{State: state}})
		require.NoError(t, err)
		return receipt.Failure.Err()
	}

	first, second := newJob(), newJob()
	attempt := begin(first).Attempt
	require.NotNil(t, attempt)
	assert.Equal(t, attempt, begin(first).Attempt)
	assert.Nil(t, begin(second).Attempt, "another job is not taken for the same one")

	for range 2 {
		require.NoError(t, end(first, *attempt, onceward.StateRetryable))
	}
	require.Equal(t, 2, begin(second).Attempt.Number)
	assert.Error(t, end(first, *attempt, onceward.StateCompleted), "the record is another attempt's")
}
