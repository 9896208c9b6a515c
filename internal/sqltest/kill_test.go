//go:build linux

package sqltest

import (
	"context"
	"database/sql/driver"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/oncesql"
)

const victimVariable = "ONCEWARD_TEST_VICTIM"

// A victim is a process that sends the key "k", and is killed at its commit.
type victim struct {
	Kind, Address, Store, Form string
	AfterCommit                bool
}

// forms send the key "k" in each of the ways that there are, and return its answer.
var forms = map[string]func(context.Context, *onceward.Store, *database, work) (string, error){
	"Do": func(ctx context.Context, store *onceward.Store, db *database, w work) (string, error) {
		return db.do(ctx, store, "k", w)
	},
	"Step": func(ctx context.Context, store *onceward.Store, db *database, w work) (string, error) {
		return db.inSteps(ctx, store, w)
	},
	"Commit": func(ctx context.Context, store *onceward.Store, db *database, w work) (string, error) {
		resp, err := db.post(ctx, store, "k", creating(w))
		if err == nil && (resp.Code != http.StatusCreated || resp.Header().Get("Location") != "/orders/"+resp.Body.String()) {
			err = fmt.Errorf("the response is %d %v %s", resp.Code, resp.Header(), resp.Body)
		}
		return resp.Body.String(), err
	},
}

func runVictim(plan string) error {
	ctx := context.Background()
	var v victim
	if err := json.Unmarshal([]byte(plan), &v); err != nil {
		return err
	}
	store, err := openStore(ctx, v.Store, onceward.Options{})
	if err != nil {
		return err
	}
	db := connect(v.Kind, v.Address)
	if err := oncesql.Attach(ctx, store, db.DB); err != nil {
		return err
	}
	db.onCommit(func(tx driver.Tx) error {
		if v.AfterCommit {
			if err := tx.Commit(); err != nil {
				return err
			}
		}
		return syscall.Kill(os.Getpid(), syscall.SIGKILL)
	})
	_, err = forms[v.Form](ctx, store, db, effect("first"))
	return err
}

func (v victim) run(t *testing.T) {
	self, err := os.Executable()
	require.NoError(t, err)
	plan, err := json.Marshal(v)
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self)
	cmd.Env = append(os.Environ(), victimVariable+"="+string(plan))
	said, err := cmd.CombinedOutput()
	require.EqualError(t, err, "signal: killed", "%s", said)
}

func TestKillsOnBothSidesOfTheCommit(t *testing.T) {
	t.Parallel()
	long := os.Getenv("ONCEWARD_LONG") != ""
	for _, afterCommit := range []bool{false, true} {
		for form, send := range forms {
			for _, shared := range []bool{false, true} {
				if shared && form != "Do" && !long {
					continue // each waits for a lease
				}
				t.Run(fmt.Sprintf("%s,afterCommit=%v,sharedStore=%v", form, afterCommit, shared), func(t *testing.T) {
					eachDatabase(t, func(t *testing.T, db *database) {
						v := victim{Kind: db.kind, Address: db.address, Store: newPath(t), Form: form, AfterCommit: afterCommit}
						if shared {
							v.Store = pgtest.Database(t)
						}
						v.run(t)

						store := storeAt(t, v.Store, onceward.Options{})
						require.NoError(t, oncesql.Attach(t.Context(), store, db.DB))
						if shared {
							await(t, "the record is settled, with no retry to prompt it", func() bool {
								state := stateOf(t, store, "k")
								return state != onceward.StateRunning && state != onceward.StateUnknown
							})
						}
						for range 2 {
							got, err := send(t.Context(), store, db, effect("retry"))
							require.NoError(t, err)
							assert.Equal(t, survivor(afterCommit), got)
							assert.Equal(t, 1, db.count(t, effects))
						}
					})
				})
			}
		}
	}
}

func TestACommitThatReachesPostgreSQLLateCounts(t *testing.T) {
	t.Parallel()
	direct := newDatabase(t, postgreSQL)
	relay := pgtest.NewRelay(t, direct.address)
	db := open(t, postgreSQL, relay.URL)
	store := attached(t, db).Store()

	var caught <-chan *pgtest.Link
	committing, answered := make(chan struct{}), make(chan error, 1)
	db.onCommit(func(tx driver.Tx) error {
		caught = relay.Catch("commit\x00")
		close(committing)
		return tx.Commit()
	})
	go func() {
		got, err := db.do(t.Context(), store, "k", effect("first"))
		if got != "first" {
			err = errors.Join(err, errors.New("the caller did not get its value"))
		}
		answered <- err
	}()
	<-committing
	link := <-caught
	link.HangUp()
	await(t, "the bar waits for the transaction", func() bool {
		return len(answered) > 0 || direct.count(t, `pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`) > 0
	})
	link.Deliver()
	require.NoError(t, <-answered)
	db.requireAnswer(t, store, "first")
}
