//go:build unix

package postgres_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/testing/pgtest"
)

// version1Release is the commit of the release whose schema has version 1.
const version1Release = "6520e5e"

// buildVersion1 builds the command of that release from the repository's history.
func buildVersion1(t *testing.T) string {
	dir := t.TempDir()
	build := exec.Command("sh", "-ec", `git -C .. archive "$1" | tar -x -C "$2"; go -C "$2" build -trimpath -o old ./cmd/onceward`,
		"sh", version1Release, dir)
	out, err := build.CombinedOutput()
	require.NoError(t, err, "%s\nthis needs the repository's history", out)
	return filepath.Join(dir, "old")
}

// rollout is clients who send each of their keys to replicas at random until one answers it, and
// the upstream that they reach.
type rollout struct {
	t *testing.T

	mu       sync.Mutex
	replicas []string
	// effects counts the upstream's calls for each key, and answers has what the client was told.
	effects map[string]int
	answers map[string]string

	sent atomic.Int64
}

func (r *rollout) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	time.Sleep(20 * time.Millisecond) // so that some work is always running
	r.mu.Lock()
	defer r.mu.Unlock()
	r.effects[req.Header.Get("Idempotency-Key")]++
	w.WriteHeader(http.StatusCreated)
	fmt.Fprint(w, "order ", len(r.effects))
}

func (r *rollout) add(p *proxy) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.replicas = append(r.replicas, p.url)
}

func (r *rollout) anyReplica() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.replicas[rand.IntN(len(r.replicas))]
}

// order sends a new key until it is answered, and then once more.
func (r *rollout) order() {
	key := fmt.Sprint("key-", r.sent.Add(1))
	var bodies []string
	for start := time.Now(); len(bodies) < 2; {
		got, err := post(r.t.Context(), r.anyReplica(), key)
		if err == nil && got.status == http.StatusCreated {
			bodies = append(bodies, got.body)
		} else if time.Since(start) > patience {
			r.t.Errorf("%s was never answered: %+v, %v", key, got, err)
			return
		}
	}
	assert.Equal(r.t, bodies[0], bodies[1], key)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.answers[key] = bodies[0]
}

// awaitOrders returns once the clients have begun another hundred orders.
func (r *rollout) awaitOrders() {
	want := r.sent.Load() + 100
	require.Eventually(r.t, func() bool { return r.sent.Load() >= want }, patience, poll, "the service has stopped")
}

func TestTheReleaseOfVersion1IsReplacedUnderLoad(t *testing.T) {
	if os.Getenv("ONCEWARD_LONG") != "1" {
		t.Skip("it builds an old release; set ONCEWARD_LONG=1")
	}
	t.Parallel()
	oldCommand, db := buildVersion1(t), pgtest.Database(t)
	admin := newPool(t, db)
	count := func(from string) (n int) {
		require.NoError(t, admin.QueryRow(t.Context(), `SELECT count(*) FROM `+from).Scan(&n))
		return n
	}
	r := &rollout{t: t, effects: map[string]int{}, answers: map[string]string{}}
	upstream := httptest.NewServer(r)
	defer upstream.Close()
	const arguments = ` proxy --db "$DB" --listen 127.0.0.1:0 --upstream "$UPSTREAM" --scope-header X-Tenant`
	env := []string{"DB=" + db, "UPSTREAM=" + upstream.URL, "OLD=" + oldCommand}
	old := []*proxy{startProxy(t, `"$OLD"`+arguments, env...), startProxy(t, `"$OLD"`+arguments, env...)}
	r.add(old[0])
	r.add(old[1])
	load, stop := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	for range 16 {
		clients.Go(func() {
			for load.Err() == nil {
				r.order()
			}
		})
	}
	r.awaitOrders()

	status, out := command("sweep", "--db", db)
	require.Equal(t, 1, status, "a command has upgraded the schema under the service")
	require.Contains(t, out, "stop them first")

	// A new replica is killed at the last statement of its upgrade.
	tx, err := admin.Begin(t.Context())
	require.NoError(t, err)
	_, err = tx.Exec(t.Context(), `SELECT FROM onceward.store FOR SHARE`)
	require.NoError(t, err)
	killed := shell(t, t.TempDir(), "exec onceward"+arguments, env...)
	require.NoError(t, killed.Start())
	require.Eventually(t, func() bool {
		return count(`pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid' AND query LIKE '%ADD COLUMN%'`) > 0
	}, patience, poll)
	require.NoError(t, killed.Process.Kill())
	require.Error(t, killed.Wait())
	require.NoError(t, tx.Rollback(t.Context()))
	r.awaitOrders()
	require.Equal(t, 1, count(`onceward.store WHERE version = 1`))

	// Both releases then get requests, until the old one's leases have lapsed.
	current := startProxy(t, "onceward"+arguments, env...)
	r.add(current)
	r.add(startProxy(t, "onceward"+arguments, env...))
	require.Eventually(t, func() bool { return count(`onceward.leases WHERE renewed + length > now()`) == 2 }, patience, poll)
	r.awaitOrders()
	stop()
	clients.Wait()

	for key, body := range r.answers {
		require.Equal(t, 1, r.effects[key], key)
		posts(t, current.url, key, answer{http.StatusCreated, body, true})
	}
	assert.Zero(t, count(`onceward.records WHERE state <> 2`), "work was interrupted")
	assert.Contains(t, current.log.String(), "upgraded the schema")
	assert.Contains(t, old[0].log.String(), "the schema has version 2")
	refusal, err := shell(t, t.TempDir(), `"$OLD"`+arguments, env...).CombinedOutput()
	require.Error(t, err)
	assert.Contains(t, string(refusal), "the schema has version 2")
	t.Logf("count: %d keys that each ran once across an upgrade", len(r.answers))
}
