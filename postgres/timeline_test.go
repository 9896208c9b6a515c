package postgres

import (
	"context"
	"errors"
	"log/slog"
	"net/url"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/oncekey"
)

func isLong() bool { return os.Getenv("ONCEWARD_LONG") != "" }

// smallServer has only the database "postgres", so that it is quick to copy.
func smallServer(t *testing.T, settings map[string]string) (*database, *pgtest.Server) {
	settings["fsync"], settings["autovacuum"], settings["shared_buffers"] = "off", "off", "8MB"
	settings["min_wal_size"], settings["max_wal_size"] = "32MB", "32MB"
	server := pgtest.Private(t, pgtest.Options{Settings: settings})
	setup := databaseAt(t, server.URL()+"&synchronous_commit=local")
	setup.exec(`UPDATE pg_database SET datistemplate = false`)
	setup.exec(`DROP DATABASE template0`)
	setup.exec(`DROP DATABASE template1`)
	return databaseAt(t, server.URL()), server
}

// service is a store in a schema of its own. Its replicas have only the documented rights, and reach the
// database through a relay. Their leases last an hour, so they wait for each other until stopWaiting.
type service struct {
	*database
	schema string
	relay  *pgtest.Relay
}

func newService(d *database, schema string) *service {
	sql, err := SchemaSQL(schema)
	d.NoError(err)
	d.exec(sql + strings.ReplaceAll(`
		CREATE ROLE NAME LOGIN PASSWORD 'secret';
		GRANT USAGE ON SCHEMA NAME TO NAME;
		GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA NAME TO NAME;
		GRANT USAGE ON SEQUENCE NAME.revisions TO NAME`, "NAME", schema))
	asRole, err := url.Parse(d.url)
	d.NoError(err)
	asRole.User = url.UserPassword(schema, "secret")
	return &service{database: d, schema: schema, relay: pgtest.NewRelay(d.t, asRole.String())}
}

// apart returns the service with a network of its own.
func (s *service) apart() *service {
	own := *s
	own.relay = pgtest.NewRelay(s.t, s.relay.URL)
	return &own
}

func (s *service) start(opts Options) replica {
	opts.Schema, opts.Timeout = s.schema, patience
	return s.replicaOn(s.pool(s.relay.URL), opts)
}

// startAfterWait starts a replica, which finds a change pending, and ends the wait for the others.
func (s *service) startAfterWait(opts Options) replica {
	var waiting sync.WaitGroup
	defer waiting.Wait()
	waiting.Go(func() { s.stopWaiting() })
	return s.start(opts)
}

func (s *service) moveTo(d *database, server *pgtest.Server) {
	s.database = d
	s.relay.Redirect(server)
	s.relay.Cut()
}

// awaitReports has replicas look at the database, as their next heartbeat would.
func (s *service) awaitReports(all ...replica) {
	for _, r := range all {
		s.Eventually(func() bool {
			_ = r.backend.timeline.refused()
			return s.count(s.schema+`.replicas r, `+s.schema+`.timeline t WHERE id = $1 AND reported = base AND pending`, r.backend.receipts.writer) == 1
		}, patience, poll)
	}
}

// stopWaiting lets the time pass for which the replicas wait, once these have reported.
func (s *service) stopWaiting(reporters ...replica) {
	s.awaitReports(reporters...)
	s.Eventually(func() bool { return s.count(s.schema+`.timeline WHERE pending`) == 1 }, patience, poll)
	s.exec(`UPDATE ` + s.schema + `.timeline SET noticed = noticed - interval '1 hour', ` + markWritten)
	for _, r := range reporters {
		s.awaitService(r)
	}
}

// awaitService returns once a replica writes to the present server.
func (s *service) awaitService(r replica) {
	s.Eventually(func() bool {
		t := &r.backend.timeline
		_ = t.refused()
		base, done := t.beginWrite(nil)
		done()
		return s.count(s.schema+`.timeline t WHERE base = $1 AND `+sameServer, base) == 1 && r.Health(s.ctx) == nil
	}, patience, poll)
}

func (d *database) auditActions(r replica) (actions []string, last onceward.AuditEntry) {
	for entry, err := range r.Audit(d.ctx, onceward.AuditFilter{}) {
		d.NoError(err)
		actions, last = append(actions, string(entry.Action)), entry
	}
	return actions, last
}

func (d *database) stats(r replica) onceward.Stats {
	stats, err := r.Stats(d.ctx)
	d.NoError(err)
	return stats
}

// sentAt is a request that says its age.
func sentAt(key string, at time.Time) onceward.Request {
	req := request(key)
	req.FirstSent = at
	return req
}

func marking(key string) onceward.Request {
	req := request(key)
	req.MarksNoReturn = true
	return req
}

// A lossScenario sets a service up. It returns what happens after the standby has stopped
// following, and what is checked once that has taken over.
type lossScenario func(s *service) (lose, check func())

var lossScenarios = map[string]lossScenario{
	"survivors":    survivorsHoldWhatTheyRemember,
	"no_survivor":  aNewReplicaHoldsWhatIsInDoubt,
	"nothing_lost": reportsProveThatNothingWasLost,
	"latecomer":    aLateReportMakesARestore,
	"lost_rekey":   aLostRekeyLeavesTheEarlierKeyInUse,
}

func TestAPromotionThatLosesCommitsRunsNothingTwice(t *testing.T) {
	t.Parallel()
	loseCommits(t, map[string]string{}, func(_ *database, standby *pgtest.Server) error { return standby.Promote(t.Context()) })
}

func TestAPointInTimeRecoveryRunsNothingTwice(t *testing.T) {
	if !isLong() {
		t.Skip("set ONCEWARD_LONG=1")
	}
	t.Parallel()
	settings := map[string]string{"recovery_target_name": "before", "recovery_target_action": "promote"}
	loseCommits(t, settings, func(d *database, standby *pgtest.Server) error {
		d.exec(`SELECT pg_create_restore_point('before'), pg_switch_wal()`)
		recovered := databaseAt(t, standby.URL())
		d.Eventually(func() bool { return recovered.count(`pg_is_in_recovery() r WHERE r`) == 0 }, patience, poll)
		return nil
	})
}

// loseCommits runs every scenario on one pair of servers. fork makes the standby a primary with a history of its own.
func loseCommits(t *testing.T, settings map[string]string, fork func(*database, *pgtest.Server) error) {
	d, primary := smallServer(t, settings)
	services, losses, checks := map[string]*service{}, map[string]func(){}, map[string]func(){}
	for name, scenario := range lossScenarios {
		services[name] = newService(d, name)
		losses[name], checks[name] = scenario(services[name])
	}
	standby := pgtest.Standby(t, primary)
	promoted := databaseAt(t, standby.URL())
	_, err := Open(d.ctx, promoted.admin, Options{Schema: "survivors"})
	d.ErrorContains(err, "connect to the primary")
	for damage, err := range promoted.replica(Options{Schema: "survivors", Store: onceward.Options{ReadOnly: true}}).Check(d.ctx, nil) {
		d.Fail("a standby is not damaged", "%v, %v", damage, err)
	}

	d.NoError(fork(d, standby))
	for _, lose := range losses {
		lose()
	}
	d.NoError(primary.Stop())
	for _, name := range []string{"survivors", "no_survivor", "nothing_lost", "latecomer", "lost_rekey"} {
		t.Log(name)
		services[name].moveTo(promoted, standby)
		checks[name]()
	}
}

func survivorsHoldWhatTheyRemember(s *service) (lose, check func()) {
	var log lockedLog
	a := s.start(Options{Store: onceward.Options{Logger: slog.New(slog.NewTextHandler(&log, nil))}})
	b := s.start(Options{})
	s.NoError(s.reserve(a, request("kept")).Complete(s.ctx, response))
	s.NoError(s.reserve(a, request("released")).Release(s.ctx, nil))
	marked, settled := s.reserve(a, marking("marked")), s.reserve(a, request("settled"))
	inSteps := request("steps")
	inSteps.InSteps = true
	stepping := s.reserve(b, inSteps)

	const forgotten = 40
	var (
		operations [forgotten]string
		live       job
		highest    uint64
	)
	lose = func() {
		s.NoError(s.reserve(b, request("released")).Complete(s.ctx, response))
		s.NoError(marked.MarkNoReturn(s.ctx))
		s.NoError(settled.Complete(s.ctx, response))
		_, err := onceward.Step(s.ctx, stepping, "charge", func(context.Context, string) (int, error) { return 1, nil })
		s.NoError(err)
		for i := range forgotten {
			claim := s.reserve([]replica{a, b}[i%2], request(strconv.Itoa(i)))
			operations[i] = claim.OperationID()
			s.NoError(claim.Complete(s.ctx, response))
		}
		live = s.begin(a, "live")
		highest = s.is(a, "live", onceward.StateRunning).Revision
	}
	check = func() {
		// This retry is the first to reach the new primary. It must wait for b, which alone remembers its key.
		var early *onceward.Claim
		retry := background(func() (err error) {
			early, _, err = a.Reserve(s.ctx, request("1"))
			return err
		})
		s.Eventually(func() bool {
			return s.count(s.schema+`.timeline WHERE pending`)+s.count(s.schema+`.records WHERE key = '1'`) > 0
		}, patience, poll)
		s.Zero(s.count(s.schema+`.records WHERE key = '1' AND state = 1`), "the work would have run")
		s.stopWaiting(a, b)
		s.Error(retry())
		s.Nil(early, "the work would have run")

		for i := range forgotten {
			s.refused(a, request(strconv.Itoa(i)), onceward.ErrOutcomeUnknown)
			rec := s.is(b, strconv.Itoa(i), onceward.StateUnknown)
			s.Equal(operations[i], rec.OperationID)
			s.Greater(rec.Revision, highest, "a revision was given out again")
		}
		s.refused(a, request("released"), onceward.ErrOutcomeUnknown)
		s.refused(a, request("settled"), onceward.ErrOutcomeUnknown)
		s.NoError(marked.Abandon(s.ctx, onceward.Response{}, nil))
		s.refused(b, marking("marked"), onceward.ErrOutcomeUnknown)
		s.NoError(stepping.Release(s.ctx, nil))
		s.refused(a, inSteps, onceward.ErrOutcomeUnknown)

		s.ErrorIs(context.Cause(live.ctx), errRestored)
		s.NoError(live.end())
		s.is(b, "live", onceward.StateCompleted)
		s.is(b, "kept", onceward.StateCompleted)
		s.reserve(b, request("new"))

		actions, entry := s.auditActions(a)
		s.Equal([]string{"restore"}, actions)
		s.EqualValues(forgotten+5, entry.Count)
		s.Contains(entry.Detail, "from timeline 1 to 2; it has lost commits")
		s.Contains(log.String(), "may have forgotten work that ran")
		for _, r := range []replica{a, b} {
			s.EqualValues(1, s.stats(r).Restores)
			s.WithinDuration(entry.At, s.stats(r).RestoredAt, patience)
		}
	}
	return lose, check
}

func aNewReplicaHoldsWhatIsInDoubt(s *service) (lose, check func()) {
	doomed := s.apart()
	dead := doomed.start(Options{})
	s.NoError(s.reserve(dead, request("released")).Release(s.ctx, nil))
	marked := s.reserve(dead, marking("marked"))
	s.NoError(s.reserve(dead, request("damaged")).Release(s.ctx, nil))
	s.exec(`UPDATE ` + s.schema + `.records SET checksum = 0 WHERE key = 'damaged'`)
	aged := sentAt("aged", time.Now())
	lose = func() {
		s.NoError(marked.MarkNoReturn(s.ctx))
		for _, req := range []onceward.Request{request("released"), aged, request("ageless")} {
			s.NoError(s.reserve(dead, req).Complete(s.ctx, response))
		}
		doomed.relay.SetDown(true)
	}
	check = func() {
		reader := s.start(Options{Store: onceward.Options{ReadOnly: true}})
		s.ErrorIs(reader.CheckCopySource(s.ctx), onceward.ErrGap)

		r := s.startAfterWait(Options{})
		s.refused(r, request("released"), onceward.ErrOutcomeUnknown)
		s.refused(r, marking("marked"), onceward.ErrOutcomeUnknown)
		s.refused(r, request("damaged"), onceward.ErrDamaged)
		s.reserve(r, request("ageless")) // nothing tells this from a new request
		s.reserve(r, sentAt("new", time.Now().Add(time.Second)))

		later := s.start(Options{})
		s.refused(later, aged, onceward.ErrOutcomeUnknown)
		s.True(s.is(r, "aged", onceward.StateUnknown).OperationIDLost)
		actions, entry := s.auditActions(later)
		s.Equal([]string{"restore"}, actions)
		s.Contains(entry.Detail, "1 of 1 replicas did not report")
		s.EqualValues(1, s.stats(r).Restores)
		s.Zero(s.stats(later).Restores)
		s.NotZero(s.stats(later).RestoredAt)
		s.NotZero(s.stats(reader).RestoredAt)
	}
	return lose, check
}

func aLostRekeyLeavesTheEarlierKeyInUse(s *service) (lose, check func()) {
	first, second := oncekey.Generate(), oncekey.Generate()
	keys := newKeyFile(first)
	a := s.start(withKeys(keys))
	s.completeOn(a, "kept")
	s.reserve(a, request("running"))
	lose = func() {
		keys.set(first, second)
		_, err := a.Rekey(s.ctx, nil)
		s.NoError(err)
		s.completeOn(a, "forgotten")
	}
	check = func() {
		s.stopWaiting(a)
		earlier := s.start(withKeys(oncekey.Static(first)))
		s.is(earlier, "kept", onceward.StateCompleted)
		s.is(earlier, "running", onceward.StateUnknown)
		s.is(earlier, "forgotten", onceward.StateUnknown)
		actions, _ := s.auditActions(earlier)
		s.Equal([]string{"restore"}, actions)
	}
	return lose, check
}

func reportsProveThatNothingWasLost(s *service) (lose, check func()) {
	s.NoError(s.start(Options{}).Close())
	a, b := s.start(Options{}), s.start(Options{})
	s.NoError(s.reserve(a, request("released")).Release(s.ctx, nil))
	s.NoError(s.reserve(a, request("discarded")).Discard(s.ctx))
	live, aged := s.begin(a, "live"), sentAt("aged", time.Now())
	return func() {}, func() {
		s.NoError(b.Close()) // it reports as it goes
		s.stopWaiting(a)
		s.NoError(live.ctx.Err())
		s.NoError(live.end())
		s.reserve(a, request("released"))
		s.reserve(a, aged)
		actions, _ := s.auditActions(a)
		s.Equal([]string{"failover"}, actions)
		s.EqualValues(1, s.stats(a).Failovers)
		s.Zero(s.stats(a).RestoredAt)
	}
}

func aLateReportMakesARestore(s *service) (lose, check func()) {
	a, far := s.start(Options{}), s.apart()
	s.NoError(s.reserve(a, request("released")).Release(s.ctx, nil))
	var unseen replica
	lose = func() {
		unseen = far.start(Options{})
		s.NoError(s.reserve(unseen, request("forgotten")).Complete(s.ctx, response))
		far.relay.SetDown(true)
	}
	check = func() {
		s.stopWaiting(a)
		far.relay.SetDown(false)
		s.stopWaiting(unseen, a)
		s.refused(a, request("forgotten"), onceward.ErrOutcomeUnknown)
		s.refused(a, request("released"), onceward.ErrOutcomeUnknown)
		actions, _ := s.auditActions(a)
		s.Equal([]string{"failover", "restore"}, actions)
	}
	return lose, check
}

type lockedLog struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *lockedLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *lockedLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func TestARestartIsHarmlessAndARestoredDumpIsARestore(t *testing.T) {
	t.Parallel()
	d, server := privateDatabase(t)
	s := newService(d, "shop")
	a := s.start(Options{})
	s.NoError(s.reserve(a, request("released")).Release(s.ctx, nil))
	inTx := s.reserve(a, marking("in a transaction"))

	s.NoError(server.Restart(s.ctx))
	s.admin.Reset()
	commit := func() error {
		tx, err := s.admin.Begin(s.ctx)
		s.NoError(err)
		return Commit(s.ctx, tx, inTx, response)
	}
	s.ErrorIs(commit(), errServerChanged)
	s.awaitService(a)
	s.NoError(commit())
	s.exec(`VACUUM (FULL, FREEZE) shop.timeline`)
	s.NoError(s.reserve(a, request("released")).Release(s.ctx, nil))
	actions, _ := s.auditActions(a)
	s.Empty(actions)

	dump, err := server.Dump()
	s.NoError(err)
	s.NoError(s.reserve(a, request("forgotten")).Complete(s.ctx, response))
	s.NoError(server.Restore(dump, "postgres"))
	retry := background(func() error {
		_, _, err := a.Reserve(s.ctx, request("forgotten"))
		return err
	})
	s.stopWaiting(a)
	s.Error(retry(), "the work would have run")
	s.refused(a, request("forgotten"), onceward.ErrOutcomeUnknown)
	s.refused(a, request("released"), onceward.ErrOutcomeUnknown)
	_, entry := s.auditActions(a)
	s.Contains(entry.Detail, "restored from a dump")

	// Without the timeline, a restart cannot be told from a failover.
	s.NoError(s.reserve(a, request("again")).Release(s.ctx, nil))
	s.exec(`REVOKE EXECUTE ON FUNCTION pg_control_system FROM PUBLIC`)
	s.NoError(server.Restart(s.ctx))
	s.admin.Reset()
	s.stopWaiting(a)
	s.reserve(a, request("again"))
	_, entry = s.auditActions(a)
	s.Contains(entry.Detail, "does not show its timeline; every replica found all its commits")
}

func TestAnUpgradeIsHarmlessAndADumpInAnotherClusterIsARestore(t *testing.T) {
	if !isLong() {
		t.Skip("set ONCEWARD_LONG=1")
	}
	t.Parallel()
	d, old := privateDatabase(t)
	before := d.replica(Options{})
	d.NoError(d.reserve(before, request("released")).Release(d.ctx, nil))
	d.NoError(before.Close())
	d.exec(`UPDATE onceward.timeline SET major = major - 1, ` + markWritten)
	dump, err := old.Dump()
	d.NoError(err)

	upgraded := databaseAt(t, pgtest.Upgrade(t, old).URL())
	after := upgraded.replica(Options{})
	upgraded.reserve(after, request("released"))
	actions, _ := upgraded.auditActions(after)
	d.Empty(actions)

	restored, other := privateDatabase(t)
	d.NoError(other.Restore(dump, "postgres"))
	restored.refused(restored.replica(Options{Lease: 5 * time.Second}), request("released"), onceward.ErrOutcomeUnknown)
}

func TestWhichChangesOfLocationCanLoseCommits(t *testing.T) {
	old := location{cluster: "7", number: "3", major: 15, database: 5, table: 16400}
	for want, now := range map[string]location{
		"from timeline 3 to 4":       {"7", "4", 15, 5, 16400},
		"restored from a dump":       {"8", "1", 16, 5, 16500},
		"copy of its database":       {"7", "3", 15, 6, 16400},
		"is in a copy":               {"8", "3", 15, 5, 16400},
		"does not show its timeline": {"", "", 15, 5, 16400},
	} {
		assert.Contains(t, now.changeFrom(old, false), want)
	}
	upgraded := location{"8", "1", 16, 6, 16400}
	assert.Empty(t, upgraded.changeFrom(old, false))
	assert.NotEmpty(t, upgraded.changeFrom(old, true), "a dump can get the same OIDs")
	assert.Empty(t, old.changeFrom(old, false))
}

func TestAWitnessKeepsItsLatestWritesInBoundedMemory(t *testing.T) {
	var w witness
	const each = 1 << 10
	const writes = 4 * generationBytes / each
	data := make([]byte, each)
	id := func(i int) driver.ID { return driver.ID{Scope: scope, Key: strconv.Itoa(i)} }
	for i := range writes {
		w.remember([]*driver.Swap{{Row: driver.Row{ID: id(i), Revision: 1, State: driver.Running, Data: data}, Lease: 1}})
	}
	w.remember([]*driver.Swap{{Row: driver.Row{ID: id(0), State: driver.Running}, Err: errors.New("refused")}})
	kept, _ := w.since(0)
	assert.Less(t, len(kept)*each, 2*generationBytes)
	assert.Greater(t, len(kept)*each, generationBytes/2)
	assert.Contains(t, kept, id(writes-1))
	assert.NotContains(t, kept, id(0))
	kept, _ = w.since(w.nextBeat())
	assert.Empty(t, kept)
}

// hookedLease calls a function, once it is armed, whenever the store asks for its lease.
type hookedLease struct {
	*manualBackend
	armed  atomic.Bool
	before func()
}

func (h *hookedLease) Lease() (driver.Lease, error) {
	if h.armed.Load() {
		h.before()
	}
	return h.manualBackend.Lease()
}

func TestARequestThatWasJudgedJustBeforeARestoreIsJudgedAgain(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	hooked := &hookedLease{manualBackend: &manualBackend{}}
	s, err := onceward.OpenDriver(func(config driver.Config) (driver.Driver, error) {
		opened, err := connector(d.ctx, d.admin, false, Options{Lease: time.Hour})(config)
		d.NoError(err)
		hooked.backend = opened.(*backend)
		hooked.before = sync.OnceFunc(func() { config.Records.ReportFailover(driver.Failover{Lost: true, Restored: opened.Now()}) })
		return hooked, nil
	}, onceward.Options{Logger: slog.New(slog.DiscardHandler)})
	d.NoError(err)
	defer s.Close()
	hooked.armed.Store(true) // opening asks for the lease too
	d.refused(replica{Store: s}, sentAt("k", time.Now().Add(-time.Minute)), onceward.ErrOutcomeUnknown)
}
