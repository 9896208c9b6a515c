//go:build unix

package postgres_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/postgres"
)

// asStuckReplica makes the test binary run stuckReplica. It has the database's URL.
const asStuckReplica = "ONCEWARD_TEST_AS_STUCK_REPLICA"

func init() {
	if db := os.Getenv(asStuckReplica); db != "" {
		fmt.Println("the replica has stopped:", stuckReplica(db))
		os.Exit(1)
	}
}

// stuckReplica has its effect under DoTx, says so, and waits to be killed. Its lease outlasts the test.
func stuckReplica(db string) error {
	ctx := context.Background()
	s, err := postgres.Connect(ctx, db, postgres.Options{Lease: time.Hour, Store: onceward.Options{Logger: slog.New(slog.DiscardHandler)}})
	if err != nil {
		return err
	}
	_, _, err = postgres.DoTx(ctx, s, request("k"), func(ctx context.Context, tx pgx.Tx, c *onceward.Claim) (int, error) {
		if _, err := addEffect(ctx, tx, c); err != nil {
			return 0, err
		}
		fmt.Println("working")
		_, _ = io.Copy(io.Discard, os.Stdin)
		return 0, errors.New("the test has gone")
	})
	return err
}

func addEffect(ctx context.Context, tx pgx.Tx, c *onceward.Claim) (int, error) {
	_, err := tx.Exec(ctx, fmt.Sprintf(`INSERT INTO effects VALUES (%d)`, c.Attempt()))
	return c.Attempt(), err
}

func TestAReplicaThatIsKilledInDoTxHoldsItsKeyForNoLease(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	db := pgtest.Database(t)
	pool := newPool(t, db)
	_, err := pool.Exec(t.Context(), `CREATE TABLE effects (attempt integer)`)
	require.NoError(t, err)
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.Command(self)
	cmd.Env = append(os.Environ(), asStuckReplica+"="+pgtest.Pooler(t, db, "pool_mode = transaction"))
	_, err = cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	said, _ := bufio.NewReader(out).ReadString('\n')
	require.Equal(t, "working\n", said)

	s := open(t, db)
	_, _, err = postgres.DoTx(t.Context(), s, request("k"), addEffect)
	require.ErrorIs(t, err, onceward.ErrInProgress)
	require.NoError(t, cmd.Process.Kill())
	killed := time.Now()
	for errors.Is(err, onceward.ErrInProgress) && time.Since(killed) < patience {
		_, _, err = postgres.DoTx(t.Context(), s, request("k"), addEffect)
	}
	require.NoError(t, err)
	t.Logf("the retry had committed %v after the kill", time.Since(killed).Round(time.Millisecond))
	var attempts []int
	require.NoError(t, pool.QueryRow(t.Context(), `SELECT array_agg(attempt) FROM effects`).Scan(&attempts))
	require.Equal(t, []int{2}, attempts)
}
