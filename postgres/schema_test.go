package postgres

import (
	"io/fs"
	"os"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
)

func TestReplicasThatStartTogetherCreateTheSchemaOnce(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	var starts errgroup.Group
	for range 6 {
		starts.Go(func() error {
			s, err := Connect(d.ctx, d.url, Options{})
			if err != nil {
				return err
			}
			return s.Close()
		})
	}
	d.NoError(starts.Wait())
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
	d.ErrorIs(old.backend.keep(), onceward.ErrNewerFile, "a replica that is already running stops renewing")
}

// testdata/version1.sql stands for the databases that users have. Never regenerate
// or edit it: a later version adds a file of its own, and must still pass this test.
func TestADatabaseOfVersion1StillOpens(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	pinned, err := os.ReadFile("testdata/version1.sql")
	d.NoError(err)
	if schemaVersion == 1 {
		d.Contains(string(pinned), Schema(), "a changed schema needs a new version")
	}
	d.exec(string(pinned))
	d.exec(`UPDATE onceward.store SET clock_offset = (SELECT max(since) FROM onceward.records) - ` + serverTime)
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
