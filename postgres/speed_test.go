package postgres

import (
	"context"
	"net"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// countedConn counts round trips: the writes that follow a read.
type countedConn struct {
	net.Conn
	trips    *atomic.Int64
	answered atomic.Bool
}

func (c *countedConn) Read(p []byte) (int, error) {
	defer c.answered.Store(true)
	return c.Conn.Read(p)
}

func (c *countedConn) Write(p []byte) (int, error) {
	if c.answered.Swap(false) {
		c.trips.Add(1)
	}
	return c.Conn.Write(p)
}

// expectNewKeys makes a replica guess that its next key is new.
func (r replica) expectNewKeys() { r.backend.newKeys.Store(minNewKeys) }

func TestANewKeyTakesTwoRoundTripsAndAReplayOne(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	var trips atomic.Int64
	a := d.replicaOn(d.pool(d.url+"&pool_max_conns=1", func(c *pgxpool.Config) {
		dial := c.ConnConfig.DialFunc
		c.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dial(ctx, network, address)
			return &countedConn{Conn: conn, trips: &trips}, err
		}
		c.ShouldPing = func(context.Context, pgxpool.ShouldPingParams) bool { return false }
	}), Options{})
	tripsFor := func(key string) int64 {
		before := trips.Load()
		_, _, err := onceward.Do(d.ctx, a.Store, request(key), func(context.Context, *onceward.Claim) (int, error) { return 1, nil })
		d.NoError(err)
		return trips.Load() - before
	}
	for i := range minNewKeys {
		tripsFor(strconv.Itoa(i))
	}
	d.EqualValues(2, tripsFor("new"))

	const written = `onceward.revisions, generate_series(1, last_value + (SELECT count(*) FROM onceward.receipts))`
	before := d.count(written)
	d.EqualValues(2, tripsFor("new"), "a replay among new keys")
	d.EqualValues(1, tripsFor("new"), "a replay after a replay")
	d.Equal(before, d.count(written), "a replay has written")
}

func TestAWrongGuessGetsTheRecordsAnswer(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, b := d.replica(Options{}), d.replica(Options{Store: onceward.Options{MaxRunning: 1}})
	d.NoError(d.reserve(a, request("completed")).Complete(d.ctx, response))
	d.NoError(d.reserve(a, request("unknown")).Abandon(d.ctx, onceward.Response{}, nil))
	d.NoError(d.reserve(a, request("retryable")).Release(d.ctx, nil))
	d.reserve(a, request("running"))
	other := request("completed")
	other.Fingerprint = onceward.FingerprintBytes([]byte("pay 20"))
	replays := func() {
		t.Helper()
		b.expectNewKeys()
		claim, rec, err := b.Reserve(d.ctx, request("completed"))
		d.NoError(err)
		d.Nil(claim)
		d.Equal(response, rec.Response)
	}

	replays()
	for want, req := range map[error]onceward.Request{
		onceward.ErrOutcomeUnknown: request("unknown"), onceward.ErrInProgress: request("running"), onceward.ErrMismatch: other,
	} {
		b.expectNewKeys()
		d.refused(b, req, want)
	}
	b.expectNewKeys()
	d.Equal(2, d.reserve(b, request("retryable")).Attempt())
	replays() // though the replica may start no more work

	d.lapse(a)
	a.expectNewKeys()
	d.refused(a, request("new"), onceward.ErrUnavailable)
	d.Zero(d.count(`onceward.records WHERE key = 'new'`))
}

func TestAReplayThatWasTakenForANewKeyDoesNotWaitForAStalledWrite(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{Timeout: time.Hour})
	d.NoError(d.reserve(a, request("k")).Complete(d.ctx, response))
	stalled, resume, flush := make(chan struct{}), make(chan struct{}), a.backend.writes.Flush
	a.backend.writes.Flush = func(group [][]*driver.Swap) {
		close(stalled)
		<-resume
		flush(group)
	}
	go a.backend.Swap(d.ctx, swapsOf("stalled")...)
	<-stalled
	defer close(resume)

	a.expectNewKeys()
	ctx, cancel := context.WithTimeout(d.ctx, patience)
	defer cancel()
	_, rec, err := a.Reserve(ctx, request("k"))
	d.NoError(err)
	d.Equal(response, rec.Response)
}

func TestAGuessWhoseAnswerIsLostIsLookedUp(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, relay := d.relayed(Options{})
	a.expectNewKeys()
	caught, wait := relay.Catch(marker), background(func() error {
		_, _, err := a.Reserve(d.ctx, marked("k"))
		return err
	})
	link := <-caught
	link.Deliver()
	link.HangUp()
	d.NoError(wait())
}

// A write that is sent alone gets its rows before its commit.
func TestAWriteWhoseCommitFailsDoesNotCount(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	d.exec(`CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'refused'; END $$;
		CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON onceward.records INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION refuse()`)
	a.expectNewKeys()
	d.refused(a, request("k"), onceward.ErrUnavailable)
}

func TestEveryWriteHasItsSettingsWhateverTheSessionHad(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	d.replica(Options{})
	d.exec(`CREATE FUNCTION inspect() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
			ASSERT current_setting('synchronous_commit') = 'on', 'not durable';
			ASSERT current_setting('transaction_isolation') = 'read committed', 'another isolation level';
			ASSERT current_setting('client_min_messages') = 'warning', 'no warnings';
			RETURN NULL;
		END $$;
		CREATE CONSTRAINT TRIGGER inspect AFTER INSERT OR UPDATE ON onceward.records INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION inspect()`)
	for name, reset := range map[string]func(context.Context, *pgx.Conn) (bool, error){
		"kept": nil,
		"reset": func(ctx context.Context, conn *pgx.Conn) (bool, error) {
			_, err := conn.Exec(ctx, `RESET ALL`)
			return true, err
		},
	} {
		a := d.replicaOn(d.pool(d.url+"&synchronous_commit=off&default_transaction_isolation=serializable&client_min_messages=error",
			func(c *pgxpool.Config) { c.PrepareConn = reset }), Options{})
		d.NoError(d.reserve(a, request(name)).Complete(d.ctx, response))
		group := swapsOf(name+" a", name+" b")
		a.backend.Swap(d.ctx, group...)
		d.NoError(group[0].Err)
	}
}

func TestRecordsThatEndWhenDueAreDeletedUnreadAndNoOthers(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	keys := make([]string, maxExpired+minExpired)
	for i := range keys {
		keys[i] = strconv.Itoa(i)
	}
	swaps := swapsOf(keys...)
	for _, s := range swaps {
		s.Row.Due, s.Row.Expires = a.backend.Now(), true
	}
	a.backend.Swap(d.ctx, swaps...)
	ending := func(key string, ttl time.Duration) *onceward.Claim {
		req := request(key)
		req.TTL, req.ReferenceTTL, req.UnknownTTL = ttl, 100*time.Hour, time.Minute
		return d.reserve(a, req)
	}
	d.NoError(ending("keeps its reference", time.Minute).Complete(d.ctx, response))
	d.NoError(ending("not due", 200*time.Hour).Complete(d.ctx, response))
	d.NoError(ending("unknown", time.Minute).Abandon(d.ctx, onceward.Response{}, nil))
	d.Equal(1, d.count(`onceward.records WHERE key = 'not due' AND expires`))
	d.advance(time.Hour, a)

	unlock := d.lockRow("0")
	_, err := a.backend.Expire(d.ctx, a.backend.Now())
	d.NoError(err, "a locked row is left to the store's sweep")
	unlock()
	_, err = a.backend.Expire(d.ctx, a.backend.Now())
	d.NoError(err)
	d.Equal(3, d.count(`onceward.records`))
}
