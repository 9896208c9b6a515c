package postgres

import (
	"crypto/rand"
	"io/fs"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
)

// startTogether opens and closes several replicas at once, and returns their log.
func (d *database) startTogether() string {
	var log strings.Builder
	logger := slog.New(slog.NewTextHandler(&log, nil))
	var starts errgroup.Group
	for range 6 {
		starts.Go(func() error {
			s, err := Connect(d.ctx, d.url, Options{Lease: time.Hour, Store: onceward.Options{Logger: logger}})
			if err != nil {
				return err
			}
			return s.Close()
		})
	}
	d.NoError(starts.Wait())
	return log.String()
}

func TestReplicasThatStartTogetherCreateTheSchemaOnce(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	d.Equal(1, strings.Count(d.startTogether(), "created a new"))
	d.Equal(1, d.count(`onceward.store`))
	const sessions = `pg_stat_activity WHERE datname = current_database() AND application_name <> 'pgtest'`
	d.Eventually(func() bool { return d.count(sessions) == 1 }, patience, poll, "Close leaves connections open")
}

func TestASchemaThatIsMissingForeignOrNewerIsRefusedUntouched(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	refused := func(opts onceward.Options, want error) {
		t.Helper()
		_, err := Open(d.ctx, d.admin, Options{Store: opts})
		d.ErrorIs(err, want)
	}
	refused(onceward.Options{MustExist: true}, fs.ErrNotExist)
	refused(onceward.Options{ReadOnly: true}, fs.ErrNotExist)
	refused(onceward.Options{MaxBytes: 1 << 30}, onceward.ErrInvalid)
	d.Zero(d.count(`pg_namespace WHERE nspname = 'onceward'`))

	d.exec(`CREATE SCHEMA onceward; CREATE TABLE onceward.records (title text)`)
	refused(onceward.Options{}, onceward.ErrForeignFile)
	d.Equal(1, d.count(`pg_tables WHERE schemaname = 'onceward'`))

	d.exec(`DROP TABLE onceward.records`)
	old := d.replica(Options{})
	d.NoError(d.replica(Options{Store: onceward.Options{ReadOnly: true}}).Close()) // and leaves the pool open
	d.exec(`UPDATE onceward.store SET version = version + 1`)
	refused(onceward.Options{}, onceward.ErrNewerFile)
	d.Equal(1, d.count(`onceward.leases`))
	d.ErrorIs(old.backend.heartbeat(), onceward.ErrNewerFile, "a replica that is already running stops renewing")
}

func (d *database) loadVersion1() { d.loadPinned("testdata/version1.sql") }

// loadPinned applies a dump, and sets store time back to that of its last record.
func (d *database) loadPinned(path string) {
	pinned, err := os.ReadFile(path)
	d.NoError(err)
	d.exec(string(pinned))
	d.exec(`UPDATE onceward.store SET clock_offset = (SELECT max(since) FROM onceward.records) - ` + serverTime)
}

// testdata/version1.sql stands for the databases that users have. Never regenerate
// or edit it: a later version adds a file of its own, and must still pass this test.
func TestADatabaseOfVersion1StillOpens(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	d.loadVersion1()
	a := d.replica(Options{Store: onceward.Options{MustExist: true}})

	claim, rec, err := a.Reserve(d.ctx, request("completed"))
	d.NoError(err)
	d.Nil(claim)
	d.Equal(onceward.Response{Status: 201, Header: map[string][]string{"Location": {"/orders/1"}}, Body: []byte("made\x00\xff")}, rec.Response)
	d.Equal("op-completed", rec.OperationID)
	d.Equal(24*time.Hour, rec.ExpiresAt.Sub(rec.UpdatedAt))
	d.is(a, "k\x00\xff", onceward.StateCompleted)
	d.refused(a, request("gone"), onceward.ErrResponseGone)
	d.Equal("declined", d.is(a, "failed", onceward.StateFailed).Error)
	d.Equal("asked the bank", d.is(a, "resolved", onceward.StateCompleted).Reason)
	d.Equal(map[string]string{"charge": "ch_1"}, d.is(a, "unknown", onceward.StateUnknown).Notes)
	d.refused(a, request("running"), onceward.ErrOutcomeUnknown)
	d.Equal(2, d.reserve(a, request("running, unmarked")).Attempt())
	d.Equal(2, d.reserve(a, request("retryable")).Attempt())
	d.Greater(d.is(a, "retryable", onceward.StateRunning).Revision, d.is(a, "resolved", onceward.StateCompleted).Revision)
}

// layout describes the schema's columns and indexes.
func (d *database) layout() (lines []string) {
	d.NoError(d.admin.QueryRow(d.ctx, `SELECT ARRAY(
		SELECT concat_ws(' ', table_name, ordinal_position, column_name, udt_name, is_nullable, column_default)
		FROM information_schema.columns WHERE table_schema = 'onceward'
		UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'onceward' ORDER BY 1)`).Scan(&lines))
	return lines
}

func TestReplicasThatStartTogetherUpgradeVersion1Once(t *testing.T) {
	t.Parallel()
	d, fresh := newDatabase(t), newDatabase(t)
	d.loadVersion1()
	d.exec(`CREATE TABLE before AS TABLE onceward.records`)
	log := d.startTogether()
	d.Equal(1, strings.Count(log, "upgraded the schema"))
	d.NotContains(log, "created")
	d.Equal(1, d.count(`onceward.store WHERE version = 2`))
	d.Zero(d.count(`(SELECT *, false FROM before EXCEPT TABLE onceward.records) changed`))
	fresh.exec(Schema())
	d.Equal(fresh.layout(), d.layout())
}

func TestAReadOnlyStoreReadsVersion1AsItIs(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	d.loadVersion1()
	reader := d.replica(Options{Store: onceward.Options{ReadOnly: true}})
	d.is(reader, "completed", onceward.StateCompleted)
	d.Empty(d.setting(reader, "name"))
	d.ErrorIs(reader.backend.SetSetting(d.ctx, "name", "value"), onceward.ErrReadOnly)
	d.Equal(1, d.count(`onceward.store WHERE version = 1`))

	d.NoError(d.replica(Options{}).backend.SetSetting(d.ctx, "name", "value"))
	d.Equal("value", d.setting(reader, "name"))
}

func TestARoleThatMayNotUpgradeIsGivenTheSQLAndKeepsItsRights(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	d.loadVersion1()
	name := "Onceward test " + rand.Text()
	role := `"` + name + `"`
	d.exec(`CREATE ROLE ` + role + ` LOGIN PASSWORD '` + name + `';
		GRANT USAGE ON SCHEMA onceward TO ` + role + `;
		GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA onceward TO ` + role + `;
		GRANT USAGE ON SEQUENCE onceward.revisions TO ` + role)
	defer d.exec(`DROP OWNED BY ` + role + `; DROP ROLE ` + role)
	service := d.pool(d.url, func(c *pgxpool.Config) { c.ConnConfig.User, c.ConnConfig.Password = name, name })

	_, err := Open(d.ctx, service, Options{Store: onceward.Options{MustExist: true}})
	d.Error(err)
	d.Equal(1, d.count(`onceward.store WHERE version = 1`))
	_, sql, found := strings.Cut(err.Error(), "have an administrator apply this SQL:")
	d.True(found, err)
	d.exec(sql)

	a := d.replicaOn(service, Options{})
	d.NoError(a.backend.SetSetting(d.ctx, "name", "value"))
	d.is(a, "completed", onceward.StateCompleted)
	d.NoError(a.Close())
}

func (d *database) setting(r replica, name string) string {
	d.t.Helper()
	value, err := r.backend.Setting(d.ctx, name)
	d.NoError(err)
	return value
}

func TestSettingsKeepAnyBytesForEveryReplica(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, b := d.replica(Options{}), d.replica(Options{})
	for _, name := range []string{"", "a", "a\x00\xff", `\x61`} {
		d.Empty(d.setting(b, name))
		for _, value := range []string{"first", "", "'\x00\xfe" + name} {
			d.NoError(a.backend.SetSetting(d.ctx, name, value))
			d.Equal(value, d.setting(b, name))
		}
	}
}
