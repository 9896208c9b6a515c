//go:build unix

package postgres_test

import (
	"fmt"
	"net/url"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/postgres"
)

func TestCommandsWorkOnADatabaseThatIsInService(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	db := pgtest.Database(t)
	status, out := command("stats", "--db", db)
	assert.Equal(t, 1, status)
	assert.Contains(t, out, "has no store")

	s := open(t, db)
	put(t, s, request("k"), onceward.StateUnknown, "a")
	addNotes(t, s, "a1!", "a2")
	relayAll(t, s)
	status, out = command("reconcile", "--db", db)
	assert.Equal(t, 1, status, "it had nobody to ask")
	assert.Contains(t, out, "1 not asked about")

	_, rest, _ := strings.Cut(db, "://")
	for _, step := range [][2]string{
		{"stats --json", `"unknown":1`},
		{"scopes", "acme"},
		{"outbox list --parked", "refused"},
		{"stats --json", `"outbox_parked":1`},
		{"outbox retry --parked", "1 message"},
		{"outbox drop --topic t --yes", "2 messages"},
		{"inspect k", "resolve"},
		{"resolve --scope acme k --as completed --status 204 --reason asked", "completed"},
		{"list --state completed --json", `"key":"k"`},
		{"check", "sound"},
		{"sweep", "Swept 0"},
		{"resolve --scope acme k --amend --as completed --status 200 --reason mistyped", "Amended 1"},
		{"purge --scope acme --yes", "1 record"},
		{"audit --action purge --json", `"identity":"postgres:`},
	} {
		status, out := command(append(strings.Fields(step[0]), "--db", " PostgreSQL://"+rest+"\r\n")...)
		assert.Zero(t, status, out)
		assert.Contains(t, out, step[1])
		assert.NotContains(t, out, "://")
	}
	for _, name := range []string{"compact", "backup " + filepath.Join(t.TempDir(), "copy.db")} {
		status, out := command(append(strings.Fields(name), "--db", db)...)
		assert.NotZero(t, status, name)
		assert.Contains(t, out, "SQL", name)
		assert.NotContains(t, out, "://", name)
	}
}

func TestCommandsTakeTheSchemaFromTheURL(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	db := pgtest.Database(t)
	billing := db + "&schema=billing"
	status, sql := command("schema", "--db", billing)
	require.Zero(t, status, sql)
	_, named := command("schema", "--schema", "billing")
	assert.Equal(t, sql, named)
	_, err := newPool(t, db).Exec(t.Context(), sql)
	require.NoError(t, err)
	put(t, open(t, billing), request("k"), onceward.StateUnknown, "a")

	_, out := command("stats", "--json", "--db", billing)
	assert.Contains(t, out, `"unknown":1`)
	_, out = command("stats", "--db", db)
	assert.Contains(t, out, `has no store in the schema "onceward"`)
	for _, name := range []string{"mail", ""} {
		status, out = command("schema", "--db", billing, "--schema", name)
		assert.Equal(t, 2, status, out)
	}
}

func TestADamagedRowIsRepairedAsUnknownAndNeverRunsAgain(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	db := pgtest.Database(t)
	store := open(t, db)
	for _, key := range []string{"edited", "orphaned", "sound"} {
		put(t, store, request(key), onceward.StateCompleted, "a")
	}
	_, err := newPool(t, db).Exec(t.Context(), `
		UPDATE onceward.records SET state = 4 WHERE key = 'edited';
		UPDATE onceward.records SET state = 1 WHERE key = 'orphaned'`)
	require.NoError(t, err)
	for _, step := range []struct {
		line   string
		status int
		says   string
	}{
		{"check", 1, "run purge --damaged"},
		{"purge --scope acme edited --yes", 1, "check says how"},
		{"purge --damaged", 2, "A lost record becomes unknown"},
		{"purge --damaged --yes", 0, "Removed 2 damaged items"},
		{"check", 0, "The store is sound"},
	} {
		status, out := command(append(strings.Fields(step.line), "--db", db)...)
		assert.Equal(t, step.status, status, out)
		assert.Contains(t, out, step.says)
		assert.NotContains(t, out, "SQL", "a row that is deleted by hand lets its key run again")
	}

	for _, key := range []string{"edited", "orphaned"} {
		claim, _, err := store.Reserve(t.Context(), request(key))
		assert.Nil(t, claim)
		assert.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	}
	rec, err := store.Get(t.Context(), "acme", "sound")
	require.NoError(t, err)
	assert.Equal(t, onceward.StateCompleted, rec.State)
}

func TestAPasswordIsNeverPrinted(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	u, err := url.Parse(pgtest.Database(t))
	require.NoError(t, err)
	relay := pgtest.NewRelay(t, u.String())
	relay.SetDown(true)
	down, err := url.Parse(relay.URL)
	require.NoError(t, err)
	file := filepath.Join(t.TempDir(), "keys.db")
	require.NoError(t, open(t, file).Close())

	for _, form := range []string{
		"postgres://nobody:hunter2@%s/x",
		"postgres://%s/x?user=nobody&password=hunter2",
		"postgres://nobody:hunter2@%s/x?sslmode=nonsense",
		"postgres://nobody:hunter2@%s:port/x",
		"postgres://nobody:hunter2%%zz@%s/x",
		"postgres://nobody:hunter2@hunter2@%s/x",
		"postgres://nobody:123/hunter2@%s/x",
		"postgres://nobody:hunter2#hunter2@%s/x",
		"postgres://nobody:hunter2 hunter2@%s/x",
		"postgres://nobody@server:hunter2@%s/x",
		"postgres://%s/x&password=hunter2",
		"postgres//nobody:hunter2@%s/x",
		"postgres:/nobody:hunter2@%s/x",
		"postgress://nobody:hunter2@%s/x",
		"jdbc:postgresql://%s/x?password=hunter2",
		"host=%s password = 'hunter2 hunter2'",
	} {
		for _, host := range []string{u.Host, down.Host} {
			db := fmt.Sprintf(form, host)
			_, err := postgres.Connect(t.Context(), db, postgres.Options{})
			require.Error(t, err)
			assert.NotContains(t, err.Error(), "hunter2")
			for _, args := range [][]string{
				{"stats", "--db", db},
				{"compact", "--db", db},
				{"copy", "--db", db, "--to", file},
				{"copy", "--db", file, "--to", db},
				{"proxy", "--db", db, "--listen", "127.0.0.1:0", "--upstream", "http://" + down.Host, "--shared-scope"},
				{"copy", "--db", file, db},
				{"list", "--db", file, "--state", db},
				{"help", db},
				{db},
			} {
				status, out := command(args...)
				assert.NotZero(t, status, args)
				assert.NotContains(t, out, "hunter2", args)
			}
		}
	}
	// The server quotes a setting that it refuses, once the client has logged in.
	_, err = postgres.Connect(t.Context(), u.String()+"&timezone=UTC?password=hunter2", postgres.Options{})
	require.ErrorIs(t, err, onceward.ErrInvalid)
	assert.NotContains(t, err.Error(), "hunter2")
	status, out := command("copy", "--db", file, "--to", "nobody:hunter2@"+down.Host)
	assert.Equal(t, 2, status, "a URL without its scheme must not name a new file")
	assert.NotContains(t, out, "hunter2")
}
