package postgres

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/testing/outboxtest"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/outbox"
)

func TestOutboxBehaviour(t *testing.T) {
	t.Parallel()
	outboxtest.Run(t, func(t *testing.T) outboxtest.Env {
		d := newDatabase(t)
		d.sidePool = d.admin
		return outboxtest.Env{
			Open: func() *onceward.Store { return d.replica(Options{Schema: `Shop's $$ "outbox"`}).Store },
			Transact: func(s *onceward.Store, fn func(outboxtest.Send) error) error {
				return pgx.BeginFunc(d.ctx, d.admin, func(tx pgx.Tx) error {
					return fn(func(m outbox.Message) (string, error) { return Send(d.ctx, s, tx, m) })
				})
			},
		}
	})
}

// note is a message whose key is the first letter of its body.
func note(body string) outbox.Message {
	return outbox.Message{Topic: "t", Key: body[:1], Body: []byte(body)}
}

// sending begins a transaction that has sent some notes.
func (d *database) sending(r replica, level pgx.TxIsoLevel, bodies ...string) pgx.Tx {
	d.t.Helper()
	tx, err := d.admin.BeginTx(d.ctx, pgx.TxOptions{IsoLevel: level})
	d.NoError(err)
	d.t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	d.sendIn(r, tx, bodies...)
	return tx
}

func (d *database) sendIn(r replica, tx pgx.Tx, bodies ...string) {
	d.t.Helper()
	for _, body := range bodies {
		_, err := Send(d.ctx, r.Store, tx, note(body))
		d.NoError(err)
	}
}

func (d *database) sendNotes(r replica, bodies ...string) {
	d.t.Helper()
	d.NoError(d.sending(r, pgx.ReadCommitted, bodies...).Commit(d.ctx))
}

// stepper plays a replica's relay, one call at a time.
type stepper struct {
	*database
	box *backend
	// busy has its deliveries by their keys.
	busy map[string]driver.Message
}

func (d *database) stepper(r replica) *stepper {
	_, err := r.backend.Attach()
	d.NoError(err)
	return &stepper{d, r.backend, map[string]driver.Message{}}
}

func (s *stepper) tryTake() (bodies []string, err error) {
	due, _, err := s.box.Due(s.ctx, 16, func(_, key string) bool { return s.busy[key].ID != "" })
	for _, m := range due {
		s.busy[m.Key], bodies = m, append(bodies, string(m.Body))
	}
	return bodies, err
}

// take starts the deliveries that are due, and returns their bodies.
func (s *stepper) take() []string {
	s.t.Helper()
	bodies, err := s.tryTake()
	s.NoError(err)
	return bodies
}

// finish ends a delivery. A failure parks the message.
func (s *stepper) finish(key string, failure error) {
	s.t.Helper()
	m := s.busy[key]
	s.NoError(s.box.Record(s.ctx, []driver.DeliveryResult{{Number: m.Number, ID: m.ID, Attempts: m.Attempts, Err: failure, Park: true}}))
	delete(s.busy, key)
}

// drain delivers all that it can, and returns the bodies by their keys.
func (s *stepper) drain() map[string][]string {
	got := map[string][]string{}
	for bodies := s.take(); len(bodies) > 0; bodies = s.take() {
		for _, body := range bodies {
			got[body[:1]] = append(got[body[:1]], body)
			s.finish(body[:1], nil)
		}
	}
	return got
}

func TestMessagesCommitWithDoTxAStepOrCommit(t *testing.T) {
	d := newShop(t)
	a := d.replica(Options{})
	for _, ending := range []error{errBoom, nil, nil} {
		_, _, err := d.order(a, "k", func(tx pgx.Tx) error { d.sendIn(a, tx, "a by DoTx"); return ending })
		d.ErrorIs(err, ending)
	}
	req := request("steps")
	req.InSteps = true
	c := d.reserve(a, req)
	_, err := StepTx(d.ctx, c, "notify", func(ctx context.Context, tx pgx.Tx, _ string) (string, error) {
		return Send(ctx, a.Store, tx, note("a by a step"))
	})
	d.NoError(err)

	tx := d.sending(a, pgx.RepeatableRead)
	for _, kept := range []bool{false, true} {
		savepoint, err := tx.Begin(d.ctx)
		d.NoError(err)
		d.sendIn(a, savepoint, fmt.Sprint("a by Commit, kept ", kept))
		if !kept {
			_, err = savepoint.Exec(d.ctx, `ROLLBACK TO sp_1`)
			d.NoError(err)
		}
		d.NoError(savepoint.Commit(d.ctx))
	}
	d.NoError(Commit(d.ctx, tx, c, response))
	d.Equal([]string{"a by DoTx", "a by a step", "a by Commit, kept true"}, d.stepper(a).drain()["a"])
}

func TestALaneFollowsCommitsAndSendersNeverWait(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	relay := d.stepper(a)
	for _, level := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable} {
		late, early := d.sending(a, level, "a3"), d.sending(a, level, "b1")
		d.sendIn(a, late, "b2", "a4")
		d.sendIn(a, early, "a1", "a2")
		d.Empty(relay.take())
		d.NoError(early.Commit(d.ctx))
		d.NoError(late.Commit(d.ctx))
		d.Equal(map[string][]string{"a": {"a1", "a2", "a3", "a4"}, "b": {"b1", "b2"}}, relay.drain(), level)
	}
	d.Zero(d.count(`onceward.lanes`))
}

func TestALowerNumberThatShowsLateDoesNotDisplaceTheHead(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	relay := d.stepper(a)
	slow := d.sending(a, pgx.ReadCommitted, "a2")
	_, err := slow.Exec(d.ctx, `SET CONSTRAINTS ALL IMMEDIATE`) // it has its number, as in a commit that is under way
	d.NoError(err)
	d.sendNotes(a, "a1")
	d.Equal([]string{"a1"}, relay.take())
	d.NoError(slow.Commit(d.ctx))
	relay.finish("a", errBoom)
	d.Empty(relay.take())

	d.lapse(a)
	file, err := onceward.Open(filepath.Join(t.TempDir(), "keys.db"), onceward.Options{Logger: a.Options().Logger})
	d.NoError(err)
	defer file.Close()
	_, err = onceward.Copy(d.ctx, a.Store, file, func(onceward.Copied) error { return nil })
	d.NoError(err)
	var copied []string
	for p, err := range outbox.List(d.ctx, file, outbox.Filter{}) {
		d.NoError(err)
		copied = append(copied, fmt.Sprint(string(p.Body), " ", p.Parked))
	}
	d.Equal([]string{"a1 true", "a2 false"}, copied)
}

func TestALaneIsTakenOverOnlyWhenItsLeaseHasLapsed(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, b := d.replica(Options{}), d.replica(Options{})
	first, second := d.stepper(a), d.stepper(b)
	d.sendNotes(a, "a1", "a2", "b1")
	d.Equal([]string{"a1", "b1"}, first.take())
	_, err := outbox.Drop(d.ctx, b.Store, outbox.Filter{Key: "b"})
	d.NoError(err)
	d.sendNotes(b, "b2")
	d.Empty(second.take())

	d.lapse(a)
	d.Equal([]string{"a1", "b2"}, second.take())
	d.Error(a.backend.heartbeat())
	d.Error(first.busy["a"].Held.Err(), "the delivery is cancelled")
	d.NoError(a.backend.heartbeat())
	first.finish("a", errBoom)
	d.Zero(d.count(`onceward.messages WHERE parked`), "a late failure does not count")
	first.finish("b", nil)
	d.Empty(first.take(), "nor does a late result free a lane")
	second.finish("a", nil)
	d.Equal([]string{"a2"}, first.take())
}

func TestARelayThatLosesItsLeaseCancelsAndRepeats(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	d.sendNotes(a, "a1")
	attempts := make(chan int)
	wait := background(func() error {
		return outbox.Relay(d.ctx, a.Store, func(ctx context.Context, m outbox.Delivery) error {
			attempts <- m.Attempt
			<-ctx.Done()
			return ctx.Err()
		}, outbox.Options{Timeout: time.Hour, MaxAttempts: 1})
	})
	d.Equal(1, <-attempts)
	d.lapse(a)
	d.Error(a.backend.heartbeat())
	d.NoError(a.backend.heartbeat())
	select {
	case attempt := <-attempts:
		d.Equal(1, attempt)
	case <-time.After(patience / 4):
		d.Fail("the delivery was not repeated")
	}
	d.NoError(a.Close())
	d.NoError(wait())
}

func TestAClaimWhoseAnswerIsLostHoldsNothingUp(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, network := d.relayed(Options{})
	relay := d.stepper(a)
	d.sendNotes(a, "a1")
	var bodies []string
	caught, wait := network.Catch("5001ms"), background(func() (err error) { // the lock's timeout
		bodies, err = relay.tryTake()
		return err
	})
	link := <-caught
	link.Deliver()
	d.Eventually(func() bool { return d.count(`onceward.lanes WHERE lease IS NOT NULL`) == 1 }, patience, poll)
	link.HangUp()
	d.ErrorIs(wait(), driver.ErrInDoubt)
	d.Empty(bodies)
	d.Equal([]string{"a1"}, relay.take())
}

func TestASessionThatStallsWithTheOutboxLockedIsEnded(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	relay := d.stepper(a)
	d.sendNotes(a, "a1")
	a.backend.opts.Timeout = time.Second
	_, err := d.sending(a, pgx.ReadCommitted).Exec(d.ctx, `SELECT pg_advisory_xact_lock($1)`, a.backend.schema.lockKey("outbox"))
	d.NoError(err)
	d.Eventually(func() bool {
		bodies, _ := relay.tryTake()
		return len(bodies) == 1
	}, patience, poll)
}

func TestNoMessageIsDeliveredBeforeTheStandbyHasIt(t *testing.T) {
	t.Parallel()
	d, _ := privateDatabase(t)
	a := d.replica(Options{})
	relay := d.stepper(a)
	d.requireStandby()
	_, stop := d.cancelWaits()
	d.sendNotes(a, "a1") // the server reports success
	for range 3 {
		bodies, err := relay.tryTake()
		d.Empty(bodies, "a failover would forget the message")
		d.ErrorIs(err, errUnconfirmed)
	}
	stop()
	d.exec(`ALTER SYSTEM RESET synchronous_standby_names`)
	d.exec(`SELECT pg_reload_conf()`)
	d.Equal([]string{"a1"}, relay.take())
}

func TestADamagedMessageHoldsUpItsKeyUntilARepair(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	relay := d.stepper(a)
	d.sendNotes(a, "a1", "a2", "b1", "c1", "d1")
	d.exec(`UPDATE onceward.messages SET body = 'a9' WHERE body = 'a1'; UPDATE onceward.messages SET topic = 'u' WHERE body = 'c1';
		UPDATE onceward.messages SET id = id || 'x' WHERE body = 'd1'`)
	d.Equal(map[string][]string{"b": {"b1"}}, relay.drain())
	found := 0
	for damage, err := range a.Check(d.ctx, nil) {
		d.NoError(err)
		d.Contains(damage.What, "outbox message")
		found++
	}
	d.Equal(3, found)
	removed, err := a.Repair(d.ctx, nil)
	d.NoError(err)
	d.Len(removed, 3)
	d.Equal(3, d.count(`onceward.audit`))
	d.Equal(map[string][]string{"a": {"a2"}}, relay.drain())
}

func TestARelayReadsNoBacklog(t *testing.T) {
	// A plan lasts until the statistics change, however the tables grow.
	const analyze = `VACUUM ANALYZE onceward.messages, onceward.lanes`
	for name, when := range map[string]struct{ empty, small, full bool }{
		"planned without statistics": {},
		"planned on empty tables":    {empty: true},
		"planned on one message":     {small: true},
		"planned on the backlog":     {full: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDatabase(t)
			a := d.replica(Options{})
			relay := d.stepper(a)
			if when.empty {
				d.exec(analyze)
			}
			d.sendNotes(a, "a0")
			d.Len(relay.take(), 1)
			if when.small {
				d.exec(analyze)
			}
			relay.finish("a", nil)
			d.sendNotes(a, "b0")
			d.Len(relay.drain(), 1)

			// A third is parked, a third is delayed, and a third waits behind one that is parked.
			// They are queued already, so that no dead rows are counted.
			const each = 300
			d.exec(`INSERT INTO onceward.messages (created, due, attempts, checksum, parked, queued, id, topic, key, trace, error, body)
				SELECT 0, CASE n / $1 WHEN 1 THEN 9e18 ELSE 0 END, 1, 0, n < $1, true, '', 't', CASE n / $1 WHEN 2 THEN '0' ELSE n::text END::bytea, '', '', ''
				FROM generate_series(0, 3 * $1::integer - 1) n`, each)
			d.exec(`INSERT INTO onceward.lanes (head, due, topic, key) SELECT min(number), 9e18, topic, key FROM onceward.messages GROUP BY topic, key`)
			if when.full {
				d.exec(analyze)
			}
			d.sendNotes(a, "a1")

			var heads []int64
			r := a.backend.newRound()
			look := statement{sql: lookSQL, args: r.args()}
			d.readsFewRows(a, append(a.backend.claimStatements(r, 16, &heads), look, statement{sql: headsSQL, args: []any{[]int64{1, 2}}})...)
			due, err := a.backend.readHeads(d.ctx, r, heads)
			d.NoError(err)
			d.Len(due, 1)
			results := []driver.DeliveryResult{{Number: due[0].Number, ID: due[0].ID}}
			lanes := []heldLane{{head: heads[0], lease: r.lease, claim: r.number, topic: "t", key: "a"}}
			d.readsFewRows(a, recordStatement(results, lanes, nil, 0, new([]int64)))
			d.readsFewRows(a, a.backend.claimStatements(a.backend.newRound(), 16, &heads)...)
			d.Equal(3*each, d.count(`onceward.messages`))
		})
	}
}

// readsFewRows runs statements as a relay does, and checks how many rows each reads.
func (d *database) readsFewRows(r replica, statements ...statement) {
	// A session's own counts are exact. Those that it has yet to report stay the same within a transaction.
	const read = `SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relnamespace = 'onceward'::regnamespace`
	counts := make([]int, len(statements)+1)
	counted := []statement{{sql: read, rows: into(&counts[0])}}
	for i, st := range statements {
		counted = append(counted, st, statement{sql: read, rows: into(&counts[i+1])})
	}
	d.NoError(r.backend.writeOutbox(d.ctx, counted...))
	d.Greater(counts[len(statements)], counts[0])
	for i, st := range statements {
		assert.Less(d.t, counts[i+1]-counts[i], 50, "rows read by %s", st.sql)
	}
}

func TestWhatAStoreCannotDoIsKnownAtTheStart(t *testing.T) {
	t.Parallel()
	d, other := newDatabase(t), newDatabase(t)
	a := d.replica(Options{})
	reader := d.replica(Options{Store: onceward.Options{ReadOnly: true}})
	file, err := onceward.Open(filepath.Join(t.TempDir(), "keys.db"), onceward.Options{Logger: a.Options().Logger})
	d.NoError(err)
	defer file.Close()
	for _, ability := range []onceward.Ability{onceward.FileTransactions, onceward.FileMaintenance, onceward.OwnerLocks} {
		d.NoError(file.Require(ability, onceward.Writes))
		d.ErrorIs(a.Require(onceward.Writes, ability), errors.ErrUnsupported)
	}
	d.NoError(a.Require(onceward.PostgresTransactions))
	d.ErrorIs(file.Require(onceward.PostgresTransactions), errors.ErrUnsupported)
	d.ErrorIs(reader.Require(onceward.Writes), errors.ErrUnsupported)
	d.ErrorIs(a.Require(0), onceward.ErrInvalid)

	accept := func(context.Context, outbox.Delivery) error { return nil }
	d.ErrorIs(outbox.Relay(d.ctx, reader.Store, accept, outbox.Options{}), onceward.ErrReadOnly)
	role := fmt.Sprint("relay_", newID())
	d.exec(`CREATE ROLE ` + role + `; GRANT USAGE ON SCHEMA onceward TO ` + role + `; GRANT ALL ON ALL TABLES IN SCHEMA onceward TO ` + role +
		`; GRANT USAGE ON SEQUENCE onceward.revisions TO ` + role + `; REVOKE DELETE ON onceward.lanes FROM ` + role)
	defer d.exec(`DROP OWNED BY ` + role + `; DROP ROLE ` + role)
	limited := d.replicaOn(d.pool(d.url, func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["role"] = role }), Options{})
	d.ErrorContains(outbox.Relay(d.ctx, limited.Store, accept, outbox.Options{}), "grant this role")
	d.NoError(limited.Close())

	for store, want := range map[*onceward.Store]error{file: errors.ErrUnsupported, reader.Store: onceward.ErrReadOnly, other.replica(Options{}).Store: onceward.ErrInvalid} {
		tx := d.sending(a, pgx.ReadCommitted)
		_, err := Send(d.ctx, store, tx, note("a"))
		d.ErrorIs(err, want)
		d.Error(tx.Commit(d.ctx))
	}
}

// BenchmarkOutbox sends and delivers messages beside a parked backlog.
func BenchmarkOutbox(b *testing.B) {
	for _, backlog := range []int{0, 100_000} {
		b.Run(fmt.Sprint("backlog=", backlog), func(b *testing.B) {
			ctx := b.Context()
			s, err := Connect(ctx, pgtest.Database(b), Options{Store: onceward.Options{Logger: slog.New(slog.DiscardHandler)}})
			require.NoError(b, err)
			defer s.Close()
			own, err := backendOf(s)
			require.NoError(b, err)
			_, err = own.pool.Exec(ctx, fmt.Sprintf(`INSERT INTO onceward.messages (created, due, attempts, checksum, parked, id, topic, key, trace, error, body)
				SELECT 0, 0, 1, 0, true, '', 'parked', (n / 2)::text::bytea, '', '', '' FROM generate_series(1, %d) n`, backlog))
			require.NoError(b, err)
			delivered := make(chan struct{}, 16)
			go outbox.Relay(ctx, s, func(context.Context, outbox.Delivery) error { delivered <- struct{}{}; return nil }, outbox.Options{}) //nolint:errcheck // nothing would be delivered
			sixteen := func() {
				require.NoError(b, pgx.BeginFunc(ctx, own.pool, func(tx pgx.Tx) (err error) {
					for i := 0; i < cap(delivered) && err == nil; i++ {
						_, err = Send(ctx, s, tx, note(string(rune('a'+i))))
					}
					return err
				}))
				for range cap(delivered) {
					<-delivered
				}
			}
			sixteen()
			_, err = own.pool.Exec(ctx, `VACUUM onceward.messages, onceward.lanes`) // the server has no autovacuum
			require.NoError(b, err)
			for b.Loop() {
				sixteen()
			}
			b.ReportMetric(float64(b.N*cap(delivered))/b.Elapsed().Seconds(), "messages/s")
		})
	}
}
