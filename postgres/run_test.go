//go:build unix

package postgres_test

import (
	"bufio"
	"fmt"
	"io"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
)

// job returns onceward run on a command that ends when its input does.
func job(t *testing.T, db, key, flags string) *exec.Cmd {
	return shell(t, t.TempDir(), `exec onceward run --scope cron --key "$KEY" `+flags+` -- sh -c 'echo "attempt $ONCEWARD_ATTEMPT"; cat'`,
		"ONCEWARD_DB="+db, "KEY="+key)
}

func beginJob(t *testing.T, cmd *exec.Cmd) (input io.Closer) {
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	_, err = bufio.NewReader(out).ReadString('\n')
	require.NoError(t, err)
	return in
}

func finishJob(cmd *exec.Cmd) string {
	out, _ := cmd.Output()
	return fmt.Sprintf("%d %s", cmd.ProcessState.ExitCode(), out)
}

func TestJobsShareADatabase(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	db := pgtest.Database(t)
	long := job(t, db, "long", "")
	input := beginJob(t, long)
	killed := job(t, db, "killed", "--lease 2s")
	beginJob(t, killed)
	require.NoError(t, killed.Process.Kill())

	assert.Equal(t, "114 ", finishJob(job(t, db, "long", "")))
	assert.Equal(t, "115 ", finishJob(job(t, db, "killed", "--wait 1m")))
	assert.Equal(t, "0 attempt 2\n", finishJob(job(t, db, "killed", "--reconcile-cmd 'echo retryable certain'")))

	require.NoError(t, input.Close())
	require.NoError(t, long.Wait())
	assert.Equal(t, "0 attempt 1\n", finishJob(job(t, db, "long", "")))
	rec, err := open(t, db).Get(t.Context(), "cron", "long")
	require.NoError(t, err)
	assert.Equal(t, onceward.Forever, rec.TTL)
}

func TestAJobThatLosesItsLeaseIsKilled(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	db := pgtest.Database(t)
	relay := pgtest.NewRelay(t, db)
	cut := job(t, relay.URL, "k", "--lease 2s")
	beginJob(t, cut)
	relay.SetDown(true)

	assert.Equal(t, "115 ", finishJob(job(t, db, "k", "--wait 1m")))

	// The command would wait for its input for ever.
	relay.SetDown(false)
	_ = cut.Wait()
	assert.Equal(t, 115, cut.ProcessState.ExitCode())
	rec, err := open(t, db).Get(t.Context(), "cron", "k")
	require.NoError(t, err)
	assert.Contains(t, rec.Error, "cut short")
}
