package postgres

import (
	"context"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward"
)

// These are what a replica of version 1 does to begin and to end work, as far as the schema can tell.
const (
	version1Insert = `INSERT INTO onceward.records (revision, since, due, checksum, state, scope, key, data)
		VALUES (nextval('onceward.revisions'), 0, 0, 0, 1, 'acme', $1, '')`
	version1Update = `UPDATE onceward.records SET revision = nextval('onceward.revisions'), state = 2 WHERE key = $1`
)

// hold runs SQL in a transaction that stays open until release is called.
func (d *database) hold(sql string) (release func()) {
	conn, err := pgx.Connect(d.ctx, d.url)
	d.NoError(err)
	release = func() { _ = conn.Close(context.Background()) }
	d.t.Cleanup(release)
	_, err = conn.Exec(d.ctx, `BEGIN; `+sql)
	d.NoError(err)
	return release
}

func TestAfterAnUpgradeAnOlderReplicaCanEndWorkAndBeginNone(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	d.loadVersion1()
	d.exec(version1Insert, []byte("before"))
	d.exec(`CREATE TABLE files AS SELECT pg_relation_filenode('onceward.records') AS node`)
	d.replica(Options{})
	d.Equal(1, d.count(`files WHERE node = pg_relation_filenode('onceward.records')`), "the table was copied")

	_, err := d.admin.Exec(d.ctx, version1Insert, []byte("after"))
	d.ErrorContains(err, "expires")
	d.exec(version1Update, []byte("before"))
}

func TestACommandDoesNotUpgradeASchemaThatAnOlderReleaseServes(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	d.loadVersion1()
	d.exec(`UPDATE onceward.leases SET renewed = now()`)
	_, err := Open(d.ctx, d.admin, Options{Store: onceward.Options{MustExist: true}})
	d.ErrorContains(err, "stop them first")
	d.exec(version1Insert, []byte("k"))
}

func TestAnUpgradeThatIsCutOffChangesNothing(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	d.loadVersion1()
	before := d.layout()
	// The upgrade stops at its last statement.
	d.exec(`CREATE FUNCTION cut_off() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
			PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(60);
		END $$;
		CREATE TRIGGER cut_off AFTER UPDATE ON onceward.store EXECUTE FUNCTION cut_off()`)
	_, err := Open(d.ctx, d.admin, Options{})
	d.ErrorContains(err, "57P01")
	d.Equal(before, d.layout())

	d.exec(`DROP FUNCTION cut_off CASCADE`)
	d.is(d.replica(Options{}), "completed", onceward.StateCompleted)
}

// logLines is a log's destination that a test can wait on.
type logLines chan string

func (l logLines) Write(line []byte) (int, error) {
	select {
	case l <- string(line):
	default:
	}
	return len(line), nil
}

func TestAnUpgradeThatMustWaitSaysSoAndLetsOlderReplicasWork(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	d.loadVersion1()
	endBackup := d.hold(`SELECT FROM onceward.records`)
	_, err := Open(d.ctx, d.admin, Options{Timeout: time.Millisecond})
	d.ErrorIs(err, errRecordsInUse)

	log := make(logLines, 64)
	wait := background(func() error {
		s, err := Open(d.ctx, d.admin, Options{Timeout: patience, Store: onceward.Options{Logger: slog.New(slog.NewTextHandler(log, nil))}})
		if err != nil {
			log <- err.Error()
			return err
		}
		return s.Close()
	})
	d.Contains(<-log, "is waiting")
	d.exec(version1Insert, []byte("k"))
	endBackup()
	d.NoError(wait())
	for !strings.Contains(<-log, "upgraded the schema") {
		d.NotEmpty(log)
	}
}
