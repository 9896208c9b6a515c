package postgres

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncekey"
)

// keyFile is a replica's own source, to which a test adds keys.
type keyFile struct{ keys atomic.Pointer[[]oncekey.Key] }

func newKeyFile(keys ...oncekey.Key) *keyFile {
	f := &keyFile{}
	f.set(keys...)
	return f
}

func (f *keyFile) set(keys ...oncekey.Key) { f.keys.Store(&keys) }

func (f *keyFile) Keys(context.Context) ([]oncekey.Key, error) { return *f.keys.Load(), nil }

func withKeys(keys oncekey.Source) Options {
	return Options{Store: onceward.Options{Keys: keys, Logger: slog.New(slog.DiscardHandler)}}
}

func (d *database) encryption(r replica) onceward.Encryption {
	d.t.Helper()
	stats, err := r.Stats(d.ctx)
	d.NoError(err)
	return stats.Encryption
}

// plaintextRows counts those that show the response or a verdict's reason.
func (d *database) plaintextRows() int {
	return d.count(`(SELECT data FROM onceward.records UNION ALL SELECT data FROM onceward.audit) stored
		WHERE position('made' IN data) > 0 OR position('asked the bank' IN data) > 0`)
}

func (d *database) completeOn(r replica, key string) {
	d.t.Helper()
	d.NoError(d.reserve(r, request(key)).Complete(d.ctx, response))
}

// rekeyBeside runs a rekey on one replica while another does its background work.
func (d *database) rekeyBeside(r, other replica) (done onceward.Rekeyed, err error) {
	err = tickBeside(other, func() (err error) {
		done, err = r.Rekey(d.ctx, nil)
		return err
	})
	return done, err
}

// tickBeside has a replica do its background work for as long as job runs.
func tickBeside(r replica, job func() error) error {
	var over atomic.Bool
	wait := background(func() error {
		defer over.Store(true)
		return job()
	})
	for !over.Load() {
		r.tick()
		time.Sleep(poll)
	}
	return wait()
}

func TestEncryptionStartsOnceEveryReplicaHasTheKey(t *testing.T) {
	t.Parallel()
	d, key := newDatabase(t), oncekey.Generate()
	old := d.replica(Options{})
	d.NoError(d.reserve(old, request("judged")).Abandon(d.ctx, response, nil))
	d.resolve(old, "judged", onceward.StateFailed)

	keyed := d.replica(withKeys(oncekey.Static(key)))
	keyed.tick()
	d.Equal(onceward.Encryption{Plaintext: true, Unfinished: true}, d.encryption(keyed))
	d.completeOn(keyed, "early")
	d.is(old, "early", onceward.StateCompleted)
	d.Equal(3, d.plaintextRows())

	// The old replica is paused past its lease, with work under way.
	late := d.reserve(old, request("late"))
	d.lapse(old)
	keyed.tick()
	d.Equal(onceward.Encryption{Key: key.ID(), Needed: []string{key.ID()}}, d.encryption(keyed))
	d.ErrorIs(late.Complete(d.ctx, response), onceward.ErrKeyNeeded)
	claim, _, err := old.Reserve(d.ctx, request("new"))
	d.Nil(claim)
	d.Error(err)
	d.NoError(old.backend.heartbeat())
	d.refused(old, request("new"), onceward.ErrKeyNeeded)
	d.refused(old, request("early"), onceward.ErrKeyNeeded)
	d.ErrorIs(old.Health(d.ctx), onceward.ErrKeyNeeded)
	old.tick()
	lost, err := old.Repair(d.ctx, nil)
	d.NoError(err)
	d.Empty(lost, "a repair has removed what it could not read")
	_, err = old.Purge(d.ctx, onceward.Filter{Scope: scope})
	d.ErrorIs(err, onceward.ErrKeyNeeded)

	d.Zero(d.plaintextRows())
	d.Equal(response, d.is(keyed, "early", onceward.StateCompleted).Response)
	d.is(keyed, "late", onceward.StateUnknown)
	entries := 0
	for e, err := range keyed.Audit(d.ctx, onceward.AuditFilter{}) {
		d.NoError(err)
		d.Equal("asked the bank", e.Reason)
		d.Contains(e.Identity, "postgres:")
		entries++
	}
	d.Equal(1, entries)

	_, err = Open(d.ctx, d.admin, withKeys(nil))
	d.ErrorIs(err, onceward.ErrKeyNeeded)
	d.ErrorContains(err, key.ID())
}

func TestReplicasChangeKeysOneAtATime(t *testing.T) {
	t.Parallel()
	d, first, second := newDatabase(t), oncekey.Generate(), oncekey.Generate()
	keysA, keysB := newKeyFile(first), newKeyFile(first)
	a, b := d.replica(withKeys(keysA)), d.replica(withKeys(keysB))
	d.Equal(onceward.Encryption{Key: first.ID(), Needed: []string{first.ID()}}, d.encryption(b))
	d.completeOn(b, "done")
	running := d.reserve(b, request("running"))

	keysA.set(first, second)
	done, err := d.rekeyBeside(a, b)
	d.ErrorIs(err, onceward.ErrKeyNeeded, "a key is in use that a replica lacks")
	d.ErrorContains(err, second.ID())
	d.Equal(first.ID(), done.Key)

	keysB.set(first, second)
	done, err = d.rekeyBeside(a, b)
	d.NoError(err)
	d.Equal(onceward.Encryption{Key: second.ID(), Needed: []string{second.ID()}}, done.Encryption)
	d.Equal([]string{first.ID()}, done.Retired)
	d.NoError(running.Complete(d.ctx, response))
	c := d.replica(withKeys(oncekey.Static(second)))
	d.is(c, "done", onceward.StateCompleted)
	d.is(c, "running", onceward.StateCompleted)
	d.Zero(d.plaintextRows())
}

func TestNoKeyIsRetiredWhileAReplicaMayWriteWithIt(t *testing.T) {
	t.Parallel()
	d, first, second := newDatabase(t), oncekey.Generate(), oncekey.Generate()
	keys := newKeyFile(first)
	a := d.replica(withKeys(keys))
	keys.set(first, second)
	b := d.replica(withKeys(keys))

	ctx, cancel := context.WithCancel(d.ctx)
	wait := background(func() error {
		_, err := a.Rekey(ctx, nil)
		return err
	})
	d.Eventually(func() bool { return d.encryption(a).Key == second.ID() }, patience, poll)
	cancel()
	d.Error(wait())
	a.tick()
	d.Contains(d.encryption(a).Needed, first.ID(), "the key is retired, and a replica has not heard of the new one")
	d.completeOn(b, "with the first key")
	b.tick()
	d.Equal([]string{second.ID()}, d.encryption(a).Needed)
	d.is(d.replica(withKeys(oncekey.Static(second))), "with the first key", onceward.StateCompleted)
}

func TestAReplicaThatWasSuspendedDuringARekeyWritesWithTheNewKey(t *testing.T) {
	t.Parallel()
	d, first, second := newDatabase(t), oncekey.Generate(), oncekey.Generate()
	suspended := d.replica(withKeys(oncekey.Static(second, first)))
	claim := d.reserve(suspended, request("late"))
	d.lapse(suspended)
	other := d.replica(withKeys(oncekey.Static(first, second)))
	done, err := other.Rekey(d.ctx, nil)
	d.NoError(err)
	d.Equal([]string{first.ID()}, done.Retired)
	d.NoError(claim.Complete(d.ctx, response))
	d.is(d.replica(withKeys(oncekey.Static(second))), "late", onceward.StateCompleted)
}

func TestEveryReplicaHasTheSourcesDigestKeysAfterACopy(t *testing.T) {
	t.Parallel()
	d, opts := newDatabase(t), withKeys(oncekey.Static(oncekey.Generate()))
	file, err := onceward.Open(filepath.Join(t.TempDir(), "once.db"), opts.Store)
	d.NoError(err)
	defer file.Close()
	a, b := d.replica(opts), d.replica(opts)
	ctx, cancel := context.WithTimeout(d.ctx, 300*time.Millisecond)
	defer cancel()
	ignore := func(onceward.Copied) error { return nil }
	_, err = onceward.Copy(ctx, file, a.Store, ignore)
	d.Error(err, "a replica would not find the records that have derived keys")
	d.NoError(tickBeside(b, func() error {
		_, err := onceward.Copy(d.ctx, file, a.Store, ignore)
		return err
	}))
	keys, err := b.DigestKeys(d.ctx)
	d.NoError(err)
	d.Len(keys, 3)
}

func TestACheckThatARekeyOvertakesFindsNoDamage(t *testing.T) {
	t.Parallel()
	d, opts := newDatabase(t), withKeys(oncekey.Static(oncekey.Generate()))
	plain := d.replica(Options{})
	d.completeOn(plain, "a")
	d.completeOn(plain, "b")
	d.NoError(plain.Shutdown(d.ctx))
	checking, rekeying := d.replica(opts), d.replica(opts)
	overtake := sync.OnceFunc(func() {
		_, err := rekeying.Rekey(d.ctx, nil)
		d.NoError(err)
		d.False(d.encryption(checking).Plaintext)
	})
	for damage, err := range checking.Check(d.ctx, func(_, _ int64) { overtake() }) {
		d.NoError(err)
		d.Zero(damage)
	}
}

func TestAReplicaThatJoinsWithoutTheWantedKeySpoilsItsActivation(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	witness := d.replica(Options{})
	wanting := []byte(`{"version":1,"generation":1,"wanted":"0123456789abcdef","status":{}}`)
	d.NoError(witness.backend.SwapKeyring(d.ctx, nil, wanting))
	d.completeOn(d.replica(Options{}), "done")
	d.Error(witness.backend.SwapKeyring(d.ctx, wanting, []byte("active")), "the key would be active beside a replica that lacks it")
}

func TestReplicasThatStartTogetherAgreeOnAKeyring(t *testing.T) {
	t.Parallel()
	d, keys := newDatabase(t), oncekey.Static(oncekey.Generate())
	stores := make([]*onceward.Store, 3)
	var starting sync.WaitGroup
	for i := range stores {
		starting.Go(func() {
			var err error
			stores[i], err = Open(d.ctx, d.admin, withKeys(keys))
			assert.NoError(t, err)
		})
	}
	starting.Wait()
	for _, s := range stores {
		defer s.Close()
	}
	d.completeOn(replica{Store: stores[0]}, "done")
	d.Eventually(func() bool { return !d.encryption(replica{Store: stores[1]}).Unfinished }, patience, poll)
	d.Zero(d.plaintextRows())
	_, err := stores[2].Get(d.ctx, scope, "done")
	d.NoError(errors.Join(err, stores[2].Health(d.ctx)))
}

func TestDoTxCommitsAcrossARekey(t *testing.T) {
	d, first, second := newShop(t), oncekey.Generate(), oncekey.Generate()
	keys := newKeyFile(first)
	a := d.replica(withKeys(keys))
	id, _, err := d.order(a, "k", func(pgx.Tx) error {
		keys.set(first, second)
		_, err := a.Rekey(d.ctx, nil)
		return err
	})
	d.NoError(err)
	again, replayed, err := d.order(d.replica(withKeys(oncekey.Static(second))), "k", func(pgx.Tx) error { return errBoom })
	d.NoError(err)
	d.True(replayed)
	d.Equal(id, again)
}

func TestEachSchemaHasItsOwnKeys(t *testing.T) {
	t.Parallel()
	d, keys := newDatabase(t), newKeyFile(oncekey.Generate())
	opts := withKeys(keys)
	opts.Schema = `Shop's $$ "keys"`
	named, plain := d.replica(opts), d.replica(Options{})
	d.completeOn(named, "done")
	keys.set(oncekey.Generate())
	done, err := named.Rekey(d.ctx, nil)
	d.NoError(err)
	d.EqualValues(1, done.Rewritten)
	d.Contains(done.Remains, `"Shop's $$ ""keys""".records`)
	d.Empty(d.encryption(plain).Key)
}
