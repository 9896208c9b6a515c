package postgres

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/oncekey"
	"github.com/onceward/onceward/outbox"
)

var errSecret = errors.New("a secret error")

func (d *database) messagesShowNoSecret() {
	d.t.Helper()
	d.Zero(d.count(`onceward.messages WHERE position('secret' IN body || error) > 0`), "a message shows plaintext")
}

// pending returns the body and last error of each message.
func (d *database) pending(s *onceward.Store) (lines []string) {
	d.t.Helper()
	for m, err := range outbox.List(d.ctx, s, outbox.Filter{}) {
		d.NoError(err)
		lines = append(lines, string(m.Body)+": "+m.Error)
	}
	return lines
}

// park sends a message, and fails its delivery for good.
func (d *database) park(r replica, body string) {
	d.sendNotes(r, body)
	relay := d.stepper(r)
	d.Equal([]string{body}, relay.take())
	relay.finish(body[:1], errSecret)
}

func TestMessagesAreEncryptedAndFollowARekey(t *testing.T) {
	t.Parallel()
	d, first, second := newDatabase(t), oncekey.Generate(), oncekey.Generate()
	plain := d.replica(Options{})
	d.park(plain, "a secret")
	d.sendNotes(plain, "\xc1 secret that starts as an encrypted value does, and is as long as one")
	d.NoError(plain.Shutdown(d.ctx))

	var log bytes.Buffer
	keys := newKeyFile(first)
	a := d.replica(Options{Store: onceward.Options{Keys: keys, Logger: slog.New(slog.NewTextHandler(&log, nil))}})
	before := d.pending(a.Store)
	d.Len(before, 2)
	a.tick()
	d.messagesShowNoSecret()
	d.Equal(before, d.pending(a.Store))
	d.Len(d.stepper(a).drain(), 1)
	a.backend.Detach()
	d.park(a, "b secret")
	d.messagesShowNoSecret()
	d.NotContains(log.String(), "secret")

	keys.set(first, second)
	done, err := a.Rekey(d.ctx, nil)
	d.NoError(err)
	d.EqualValues(2, done.Rewritten)
	b := d.replica(withKeys(oncekey.Static(second)))
	d.Equal([]string{"a secret: a secret error", "b secret: a secret error"}, d.pending(b.Store))
}

func TestARekeyWaitsForATransactionThatHasSentAMessage(t *testing.T) {
	t.Parallel()
	d, first, second := newDatabase(t), oncekey.Generate(), oncekey.Generate()
	keys := newKeyFile(first)
	a := d.replica(withKeys(keys))
	open := d.sending(a, pgx.RepeatableRead, "a secret")
	keys.set(first, second)
	acquired := a.backend.confirmPool.Stat().AcquireCount()
	var done onceward.Rekeyed
	wait := background(func() (err error) {
		done, err = a.Rekey(d.ctx, nil)
		return err
	})
	// The rekey takes this pool for nothing but its look at the open transactions.
	d.Eventually(func() bool {
		return a.backend.confirmPool.Stat().AcquireCount() > acquired+3 || !slices.Contains(d.encryption(a).Needed, first.ID())
	}, patience, poll)
	d.Contains(d.encryption(a).Needed, first.ID(), "the key is retired under an open transaction")
	d.NoError(open.Commit(d.ctx))
	d.NoError(wait())
	d.Equal([]string{first.ID()}, done.Retired)
	d.Equal([]string{"a secret: "}, d.pending(d.replica(withKeys(oncekey.Static(second))).Store))
}

// pausedTx is a transaction whose process is paused before its first statement.
type pausedTx struct {
	pgx.Tx
	pause func()
}

func (p pausedTx) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	p.pause()
	return p.Tx.QueryRow(ctx, sql, args...)
}

func TestASenderThatIsPausedPastARekeyCannotCommit(t *testing.T) {
	t.Parallel()
	first, second := oncekey.Generate(), oncekey.Generate()
	for name, test := range map[string]struct {
		keys oncekey.Source
		// suspended means that its clock has stood still too, so it takes its lease for live.
		suspended bool
		want      error
	}{
		"without keys":             {nil, false, onceward.ErrKeyNeeded},
		"with both keys":           {oncekey.Static(second, first), false, onceward.ErrUnavailable},
		"suspended without keys":   {nil, true, onceward.ErrKeyNeeded},
		"suspended with both keys": {oncekey.Static(second, first), true, onceward.ErrUnavailable},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDatabase(t)
			paused := d.replica(withKeys(test.keys))
			tx := d.sending(paused, pgx.ReadCommitted)
			_, err := Send(d.ctx, paused.Store, pausedTx{tx, sync.OnceFunc(func() {
				d.lapse(paused)
				if !test.suspended {
					paused.backend.abandonLease(paused.backend.leases.current.Load().id, errUnrenewed)
				}
				_, err := d.replica(withKeys(oncekey.Static(first, second))).Rekey(d.ctx, nil)
				d.NoError(err)
			})}, note("a secret"))
			d.ErrorIs(err, test.want, "a message is left under a retired key")
			d.Error(tx.Commit(d.ctx))
		})
	}
}

func TestASenderWhoseSnapshotIsOlderThanItsLeaseKeepsTheLease(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	d.replica(Options{})
	tx, err := d.admin.BeginTx(d.ctx, pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
	d.NoError(err)
	defer func() { _ = tx.Rollback(d.ctx) }()
	_, err = tx.Exec(d.ctx, `SELECT 1`)
	d.NoError(err)
	later := d.replica(Options{})
	d.sendIn(later, tx, "a note")
	d.NoError(tx.Commit(d.ctx))
	_, err = later.backend.Lease()
	d.NoError(err)
}

func TestAForgedMessageIsNotDeliveredAndAForgedErrorHoldsUpNone(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(withKeys(oncekey.Static(oncekey.Generate())))
	d.sendNotes(a, "a secret", "b secret")
	stored, err := a.backend.storedMessages(d.ctx, 0)
	d.NoError(err)
	stored[0].Body = stored[1].Body
	forged := a.backend.storedMessage(driver.NoKeys{}, &stored[0])
	d.exec(`UPDATE onceward.messages SET body = $1, checksum = $2 WHERE key = 'a'`, forged.body, forged.checksum)
	d.exec(`UPDATE onceward.messages SET error = 'plaintext' WHERE key = 'b'`)
	d.Equal(map[string][]string{"b": {"b secret"}}, d.stepper(a).drain())
	lost, err := a.Repair(d.ctx, nil)
	d.NoError(err)
	d.Len(lost, 1)
}

func TestACopyEncryptsRecordsAndMessagesWithEachStoresOwnKey(t *testing.T) {
	t.Parallel()
	d, keys := newDatabase(t), oncekey.Static(oncekey.Generate())
	file, err := onceward.Open(filepath.Join(t.TempDir(), "once.db"), withKeys(oncekey.Static(oncekey.Generate())).Store)
	d.NoError(err)
	defer file.Close()
	d.completeOn(replica{Store: file}, "done")
	d.NoError(file.Update(d.ctx, func(_ context.Context, tx *onceward.Tx) error {
		_, err := tx.Enqueue("t", "a", []byte("a secret"))
		return err
	}))
	copyAll := func(from, to *onceward.Store) {
		_, err := onceward.Copy(d.ctx, from, to, func(c onceward.Copied) error {
			d.Empty(c.Why)
			return nil
		})
		d.NoError(err)
	}
	a := d.replica(withKeys(keys))
	d.sendNotes(a, "b secret")
	d.NoError(a.Shutdown(d.ctx))
	opts := withKeys(keys)
	opts.Store.ReadOnly = true
	copyAll(d.replica(opts).Store, file)

	// That message's state changes in the file, and the copy back carries it.
	box, err := file.Outbox(d.ctx)
	d.NoError(err)
	d.NoError(box.Record(d.ctx, []driver.DeliveryResult{{Number: 2, Err: errSecret, Park: true}}))
	b := d.replica(withKeys(keys))
	copyAll(file, b.Store)
	d.Equal(response, d.is(b, "done", onceward.StateCompleted).Response)
	d.Equal([]string{"b secret: a secret error", "a secret: "}, d.pending(b.Store))
	d.messagesShowNoSecret()
	d.Zero(d.plaintextRows())
}
