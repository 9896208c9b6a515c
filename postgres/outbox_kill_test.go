//go:build unix

package postgres_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/outbox"
	"github.com/onceward/onceward/postgres"
)

// asRelayReplica makes the test binary run relayReplica. It has the database's URL and the receiver's.
const asRelayReplica = "ONCEWARD_TEST_AS_RELAY_REPLICA"

const accounts = 4

func init() {
	if db, receiver, ok := strings.Cut(os.Getenv(asRelayReplica), " "); ok {
		fmt.Fprintln(os.Stderr, "the replica has stopped:", relayReplica(db, receiver))
		os.Exit(1)
	}
}

// relayReplica adds to the accounts until they are closed, and relays until it is killed. Each commit
// sends the account's new count, so a lane's bodies must arrive as 1, 2, 3 and so on.
func relayReplica(db, receiver string) error {
	ctx := context.Background()
	s, err := postgres.Connect(ctx, db, postgres.Options{Lease: 2 * time.Second, Store: onceward.Options{Logger: slog.New(slog.DiscardHandler)}})
	if err != nil {
		return err
	}
	for worker := range 2 {
		go func() {
			for i := 0; ; i++ {
				account := (i + worker) % accounts
				_, _, _ = postgres.DoTx(ctx, s, request(fmt.Sprint(os.Getpid(), "/", worker, "/", i)), func(ctx context.Context, tx pgx.Tx, _ *onceward.Claim) (n int, err error) {
					if err := tx.QueryRow(ctx, `UPDATE accounts SET n = n + 1 WHERE id = $1 AND open RETURNING n`, account).Scan(&n); err != nil {
						return 0, err
					}
					_, err = postgres.Send(ctx, s, tx, outbox.Message{Topic: "t", Key: strconv.Itoa(account), Body: fmt.Append(nil, n)})
					return n, err
				})
				time.Sleep(40 * time.Millisecond)
			}
		}()
	}
	return outbox.Relay(ctx, s, func(ctx context.Context, d outbox.Delivery) error {
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, receiver, strings.NewReader(fmt.Sprintln(os.Getpid(), d.Key, string(d.Body), d.ID)))
		if err != nil {
			return err
		}
		resp, err := http.DefaultClient.Do(req)
		if err != nil {
			return err
		}
		return resp.Body.Close()
	}, outbox.Options{Concurrency: 2, MinDelay: time.Millisecond})
}

// countReceiver checks the order of each account's messages.
type countReceiver struct {
	t *testing.T
	// victims takes the process of the next delivery, which is then left unanswered.
	victims chan int

	mu      sync.Mutex
	last    [accounts]int
	lastID  [accounts]string
	repeats int
}

func (c *countReceiver) ServeHTTP(_ http.ResponseWriter, r *http.Request) {
	var pid, account, n int
	var id string
	body, _ := io.ReadAll(r.Body)
	if _, err := fmt.Sscanln(string(body), &pid, &account, &n, &id); err != nil {
		return // its replica was killed
	}
	c.mu.Lock()
	if n == c.last[account] {
		c.repeats++
		assert.Equal(c.t, c.lastID[account], id)
	} else {
		assert.Equal(c.t, c.last[account]+1, n, "account %d is out of order", account)
	}
	c.last[account], c.lastID[account] = n, id
	c.mu.Unlock()
	select {
	case c.victims <- pid:
		<-r.Context().Done()
	default:
	}
}

func TestThreeReplicasKeepEachLanesOrderThroughKillsAndAPooler(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	direct := pgtest.Database(t)
	conn, err := pgx.Connect(t.Context(), direct)
	require.NoError(t, err)
	defer conn.Close(context.Background())
	_, err = conn.Exec(t.Context(), fmt.Sprintf(`CREATE TABLE accounts AS SELECT id, 0 AS n, true AS open FROM generate_series(0, %d) id`, accounts-1))
	require.NoError(t, err)
	pooled := pgtest.Pooler(t, direct, "pool_mode = transaction", "server_round_robin = 1")
	receiver := &countReceiver{t: t, victims: make(chan int)}
	server := httptest.NewServer(receiver)
	t.Cleanup(server.Close)

	self, err := os.Executable()
	require.NoError(t, err)
	replicas := map[int]*exec.Cmd{}
	start := func() {
		cmd := exec.Command(self)
		cmd.Env, cmd.Stderr = append(os.Environ(), asRelayReplica+"="+pooled+" "+server.URL), os.Stderr
		require.NoError(t, cmd.Start())
		replicas[cmd.Process.Pid] = cmd
	}
	kill := func(pid int) {
		_, _ = replicas[pid].Process.Kill(), replicas[pid].Wait()
		delete(replicas, pid)
	}
	t.Cleanup(func() {
		for pid := range replicas {
			kill(pid)
		}
	})
	for range 3 {
		start()
	}
	kills := 3
	if os.Getenv("ONCEWARD_LONG") == "1" {
		kills = 100
	}
	for killed := 0; killed < kills; {
		select {
		case pid := <-receiver.victims:
			if replicas[pid] != nil {
				kill(pid)
				start()
				killed++
			}
		case <-time.After(patience):
			require.FailNow(t, "nothing is delivered")
		}
	}

	var want [accounts]int
	require.NoError(t, conn.QueryRow(t.Context(), `WITH closed AS (UPDATE accounts SET open = false RETURNING *) SELECT array_agg(n ORDER BY id) FROM closed`).Scan(&want))
	require.Eventually(t, func() bool {
		var left int
		return conn.QueryRow(t.Context(), `SELECT count(*) FROM onceward.messages`).Scan(&left) == nil && left == 0
	}, patience, 5*poll, "the lanes of a dead replica are not taken over")
	receiver.mu.Lock()
	defer receiver.mu.Unlock()
	require.Equal(t, want, receiver.last)
	require.GreaterOrEqual(t, receiver.repeats, kills)
	t.Logf("count: %d kills, messages by lane %v, %d repeats", kills, want, receiver.repeats)
}
