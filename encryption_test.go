package onceward_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/rig"
	"github.com/onceward/onceward/oncekey"
	"github.com/onceward/onceward/outbox"
)

// secretText is in every value that a vault stores, and in no name.
const secretText = "IBAN-0042"

// vault is a store's file that a test opens with one set of keys after another.
type vault struct {
	*require.Assertions
	*onceward.Store
	t      *testing.T
	ctx    context.Context
	path   string
	file   *rig.File
	opts   onceward.Options
	tuning filestore.Options
	log    bytes.Buffer
	// keys is what the source of the open store gives.
	keys atomic.Pointer[[]oncekey.Key]
}

func newVault(t *testing.T, keys ...oncekey.Key) *vault {
	t.Parallel()
	v := &vault{Assertions: require.New(t), t: t, ctx: t.Context(), path: tempPath(t)}
	v.reopen(keys...)
	t.Cleanup(v.shut)
	return v
}

func (v *vault) shut() {
	if v.Store != nil {
		v.NoError(v.Close())
		v.NoError(v.Shutdown(context.Background()))
		v.Store = nil
	}
}

func (v *vault) tryOpen(keys ...oncekey.Key) (err error) {
	v.shut()
	opts := v.opts
	opts.Logger = slog.New(slog.NewTextHandler(&v.log, nil))
	v.keys.Store(&keys)
	if len(keys) > 0 {
		opts.Keys = oncekey.Func(func(context.Context) ([]oncekey.Key, error) { return *v.keys.Load(), nil })
	}
	v.Store, v.file, err = rig.Open(v.path, opts, v.tuning, nil)
	return err
}

func (v *vault) reopen(keys ...oncekey.Key) {
	v.t.Helper()
	v.NoError(v.tryOpen(keys...))
}

// rotate gives the running store's source these keys.
func (v *vault) rotate(keys ...oncekey.Key) onceward.Rekeyed {
	v.t.Helper()
	v.keys.Store(&keys)
	done, err := v.Rekey(v.ctx, nil)
	v.NoError(err)
	return done
}

func (v *vault) encryption() onceward.Encryption {
	stats, err := v.Stats(v.ctx)
	v.NoError(err)
	return stats.Encryption
}

func secretRequest(key string) onceward.Request {
	return onceward.Request{
		Scope: "acme", Key: key, Fingerprint: onceward.FingerprintBytes([]byte("pay")), Label: secretText,
		Notes: map[string]string{"account": secretText}, OperationID: secretText + key,
	}
}

func (v *vault) claim(key string) *onceward.Claim {
	v.t.Helper()
	claim, _, err := v.Reserve(v.ctx, secretRequest(key))
	v.NoError(err)
	v.NotNil(claim)
	return claim
}

func (v *vault) complete(key string) {
	v.t.Helper()
	v.NoError(v.claim(key).Complete(v.ctx, onceward.Response{Body: []byte(secretText + key)}))
}

func (v *vault) replays(key string) {
	v.t.Helper()
	claim, rec, err := v.Reserve(v.ctx, secretRequest(key))
	v.NoError(err)
	v.Nil(claim, "the work would have run")
	v.Equal(secretText+key, string(rec.Response.Body))
}

var (
	secretConstraint = onceward.Constraint{Scope: "acme", Name: "account", Fields: []string{secretText}}
	longKey          = bytes.Repeat([]byte("k"), 32100)
	// lookalike starts as an encrypted value does.
	lookalike = append([]byte{0xc1}, bytes.Repeat([]byte(secretText), 6)...)
)

// fill stores a value of every kind.
func (v *vault) fill() {
	v.complete("done")
	v.NoError(v.claim("judged").Abandon(v.ctx, onceward.Response{}, errors.New(secretText)))
	verdict := onceward.Verdict{State: onceward.StateFailed, Reason: secretText}
	_, err := v.Resolve(v.ctx, onceward.Resolution{Scope: "acme", Key: "judged", Verdict: verdict, By: secretText})
	v.NoError(err)

	req := secretRequest("archived")
	req.InSteps, req.Input = true, bytes.Repeat([]byte(secretText), 1000)
	claim, _, err := v.Reserve(v.ctx, req)
	v.NoError(err)
	_, err = onceward.Step(v.ctx, claim, "charge", func(context.Context, string) (string, error) { return secretText, nil })
	v.NoError(err)
	v.NoError(claim.Release(v.ctx, nil))

	v.NoError(v.Update(v.ctx, func(_ context.Context, tx *onceward.Tx) error {
		b, err := tx.Data().CreateBucket([]byte("accounts"))
		v.NoError(err)
		_, err = tx.Enqueue("mail", "", lookalike)
		return errors.Join(err, b.Put([]byte("a"), lookalike), b.Put([]byte("empty"), []byte{}), b.Put(longKey, lookalike),
			b.SetSequence(7), tx.Take(secretConstraint, secretText))
	}))
	v.NoError(v.file.Record(v.ctx, []driver.DeliveryResult{{Number: 1, Err: errors.New(secretText), Park: true}}))
}

// holdsAll reads back what fill has stored.
func (v *vault) holdsAll() {
	v.t.Helper()
	v.replays("done")
	rec, err := v.Get(v.ctx, "acme", "archived")
	v.NoError(err)
	v.Len(rec.Input, 1000*len(secretText))
	v.Contains(string(rec.Steps[0].Value), secretText)
	v.Equal(secretText, v.auditTrail()[0].Reason)
	v.NoError(v.View(v.ctx, func(_ context.Context, tx *onceward.Tx) error {
		b := tx.Data().Bucket([]byte("accounts"))
		v.Equal(lookalike, b.Get([]byte("a")))
		v.Equal(lookalike, b.Get(longKey))
		v.Equal([]byte{}, b.Get([]byte("empty")))
		v.Equal(onceward.BucketStats{KeyN: 3, BucketN: 1}, b.Stats())
		v.EqualValues(7, b.Sequence())
		holder, err := tx.Holder(secretConstraint)
		v.Equal(secretText, holder)
		return err
	}))
	var pending []outbox.Pending
	for m, err := range outbox.List(v.ctx, v.Store, outbox.Filter{}) {
		v.NoError(err)
		pending = append(pending, m)
	}
	v.Len(pending, 1)
	v.Equal(lookalike, pending[0].Body)
	v.Equal(secretText, pending[0].Error)
	v.True(pending[0].Parked)
	v.Empty(findDamage(v.t, v.Store))
}

func (v *vault) auditTrail() (entries []onceward.AuditEntry) {
	for e, err := range v.Audit(v.ctx, onceward.AuditFilter{}) {
		v.NoError(err)
		entries = append(entries, e)
	}
	return entries
}

// folderContents returns all that lies in the folder of a file.
func folderContents(t *testing.T, path string) (all []byte) {
	names, err := filepath.Glob(filepath.Join(filepath.Dir(path), "*"))
	require.NoError(t, err)
	for _, name := range names {
		content, err := os.ReadFile(name)
		require.NoError(t, err)
		all = append(all, content...)
	}
	return all
}

func (v *vault) disk() []byte { return folderContents(v.t, v.path) }

func (v *vault) showsNoSecret() {
	v.t.Helper()
	v.False(bytes.Contains(v.disk(), []byte(secretText)), "the disk shows plaintext")
}

// showsKey reports whether the disk has a value that is encrypted with a key.
func (v *vault) showsKey(key oncekey.Key) bool {
	var id []byte
	_, err := fmt.Sscanf(key.ID(), "%x", &id)
	v.NoError(err)
	return bytes.Contains(v.disk(), append([]byte{0xc1}, id...))
}

func TestAStoreWithKeysShowsNoValue(t *testing.T) {
	key := oncekey.Generate()
	v := newVault(t, key)
	v.Equal(onceward.Encryption{Key: key.ID(), Needed: []string{key.ID()}}, v.encryption())
	v.fill()
	v.NoError(v.Backup(v.ctx, v.path+".backup", nil))
	v.holdsAll()
	v.showsNoSecret()
	v.NotContains(v.log.String(), secretText)
	v.reopen(key)
	v.holdsAll()

	take := func(holder string) error {
		return v.Update(v.ctx, func(_ context.Context, tx *onceward.Tx) error { return tx.Take(secretConstraint, holder) })
	}
	v.ErrorAs(take("another"), new(*onceward.ConflictError))
	v.NoError(v.Update(v.ctx, func(_ context.Context, tx *onceward.Tx) error { return tx.Free(secretConstraint, secretText) }))
	v.NoError(take("another"))
}

func TestOpenRefusesAMissingKeyAndChangesNothing(t *testing.T) {
	key := oncekey.Generate()
	v := newVault(t, key)
	v.fill()
	v.claim("running")
	crashed := t.TempDir()
	v.NoError(os.CopyFS(crashed, os.DirFS(filepath.Dir(v.path))))
	v.shut()
	v.path = filepath.Join(crashed, filepath.Base(v.path))
	before := filesBeside(t, v.path)

	for _, v.opts = range []onceward.Options{{}, {ReadOnly: true}, {Salvage: true}} {
		for _, keys := range [][]oncekey.Key{nil, {oncekey.Generate()}} {
			err := v.tryOpen(keys...)
			v.ErrorIs(err, onceward.ErrKeyNeeded)
			v.NotErrorIs(err, onceward.ErrDamaged)
			v.ErrorContains(err, key.ID())
			v.True(maps.EqualFunc(before, filesBeside(t, v.path), bytes.Equal), "the refused file was changed")
		}
	}
	v.opts = onceward.Options{AllowMissingKeys: true}
	v.ErrorIs(v.tryOpen(), onceward.ErrInvalid)
	v.opts = onceward.Options{}
	v.ErrorIs(v.tryOpen(key, oncekey.Key{}), onceward.ErrInvalid)
	v.reopen(key)
	v.holdsAll()
}

func TestBackupAndCheckNeedNoKeyAndARestoreDoes(t *testing.T) {
	first, second := oncekey.Generate(), oncekey.Generate()
	v := newVault(t, first)
	v.fill()
	v.opts = onceward.Options{ReadOnly: true, AllowMissingKeys: true}
	v.reopen()
	v.Empty(findDamage(t, v.Store))
	v.Equal(first.ID(), v.encryption().Key)
	backup := v.path + ".backup"
	v.NoError(v.Backup(v.ctx, backup, nil))
	for _, key := range []string{"done", "new"} {
		_, _, err := v.Reserve(v.ctx, secretRequest(key))
		v.ErrorIs(err, onceward.ErrKeyNeeded)
	}
	v.ErrorIs(v.View(v.ctx, func(_ context.Context, tx *onceward.Tx) error {
		tx.Data().Bucket([]byte("accounts"))
		return nil
	}), onceward.ErrKeyNeeded)
	v.ErrorIs(v.View(v.ctx, func(_ context.Context, tx *onceward.Tx) error {
		_, err := tx.Holder(secretConstraint)
		return err
	}), onceward.ErrKeyNeeded)
	for _, err := range outbox.List(v.ctx, v.Store, outbox.Filter{}) {
		v.ErrorIs(err, onceward.ErrKeyNeeded)
	}

	v.opts = onceward.Options{}
	v.reopen(first)
	v.rotate(first, second)
	_, err := v.Purge(v.ctx, onceward.Filter{Error: secretText})
	v.NoError(err)
	v.shut()
	before := v.disk()
	restore := func(dryRun bool, keys oncekey.Source) error {
		_, err := onceward.Restore(v.ctx, backup, v.path, onceward.RestoreOptions{DryRun: dryRun, Keys: keys, Logger: slog.New(slog.DiscardHandler)})
		return err
	}
	v.NoError(restore(true, nil))
	v.ErrorIs(restore(false, oncekey.Static(second)), onceward.ErrKeyNeeded)
	v.True(bytes.Equal(before, v.disk()), "a restore that was refused has changed a file")
	v.NoError(restore(false, oncekey.Static(first, second)))
	v.reopen(first)
	v.holdsAll()
	v.Contains(v.auditTrail()[1].Detail, secretText, "the purge since the backup")
	v.showsNoSecret()
}

func TestRestoringAPlainBackupExposesNoLaterAuditEntry(t *testing.T) {
	v, key := newVault(t), oncekey.Generate()
	backup := v.path + ".backup"
	v.NoError(v.Backup(v.ctx, backup, nil))
	v.reopen(key)
	v.fill()
	_, err := v.Purge(v.ctx, onceward.Filter{Error: secretText})
	v.NoError(err)
	v.shut()
	_, err = onceward.Restore(v.ctx, backup, v.path, onceward.RestoreOptions{Keys: oncekey.Static(key), Logger: slog.New(slog.DiscardHandler)})
	v.NoError(err)
	v.False(bytes.Contains(v.disk(), []byte(secretText)), "a file shows plaintext")
}

func TestKeysEncryptAnExistingStoreInTheBackground(t *testing.T) {
	v, key := newVault(t), oncekey.Generate()
	v.fill()
	v.complete("purged")
	_, err := v.Purge(v.ctx, onceward.Filter{Scope: "acme", Key: "purged"})
	v.NoError(err)
	receipt, err := v.Encrypt(v.ctx, []byte("receipt"), "here")
	v.NoError(err)
	_, err = v.Rekey(v.ctx, nil)
	v.ErrorIs(err, onceward.ErrInvalid)

	v.reopen(key)
	v.Equal(onceward.Encryption{Key: key.ID(), Needed: []string{key.ID()}, Plaintext: true, Unfinished: true}, v.encryption())
	v.holdsAll()
	v.file.Tick()
	v.Equal(onceward.Encryption{Key: key.ID(), Needed: []string{key.ID()}}, v.encryption())
	v.holdsAll()
	v.showsNoSecret()
	value, err := v.Decrypt(v.ctx, receipt, "here")
	v.NoError(err)
	v.Equal("receipt", string(value))
}

func TestRekeyRetiresAKeyAndKeepsClaimsAndRetentions(t *testing.T) {
	first, second := oncekey.Generate(), oncekey.Generate()
	v := newVault(t, first)
	v.fill()
	running, late := v.claim("running"), v.claim("late")
	v.NoError(late.Abandon(v.ctx, onceward.Response{}, nil))
	before, err := v.Get(v.ctx, "acme", "done")
	v.NoError(err)
	receipt, err := v.Encrypt(v.ctx, []byte("receipt"), "a", "b")
	v.NoError(err)
	v.True(v.showsKey(first))

	done := v.rotate(first, second)
	v.Equal(onceward.Encryption{Key: second.ID(), Needed: []string{second.ID()}}, done.Encryption)
	v.Equal([]string{first.ID()}, done.Retired)
	v.EqualValues(6+6+1+1+1, done.Rewritten, "rows, entries of data, a constraint, an audit entry and a message")
	v.False(v.showsKey(first), "the disk has a value under the retired key")
	v.NoError(running.Complete(v.ctx, onceward.Response{}))
	v.NoError(late.Complete(v.ctx, onceward.Response{}))
	v.Zero(v.rotate(second, first).Rewritten, "a retired key is taken up again")

	v.reopen(second)
	v.holdsAll()
	after, err := v.Get(v.ctx, "acme", "done")
	v.NoError(err)
	v.Equal(before.ExpiresAt.Sub(before.CreatedAt), after.ExpiresAt.Sub(after.CreatedAt))
	value, err := v.Decrypt(v.ctx, receipt, "a", "b")
	v.NoError(err)
	v.Equal("receipt", string(value))
	_, err = v.Decrypt(v.ctx, receipt, "ab")
	v.ErrorIs(err, onceward.ErrDamaged)
	_, err = v.Decrypt(v.ctx, []byte("\x00forged"), "a", "b")
	v.ErrorIs(err, onceward.ErrDamaged)
}

func TestAnInterruptedRekeyNeedsBothKeysAndResumes(t *testing.T) {
	first, second := oncekey.Generate(), oncekey.Generate()
	v := newVault(t, first)
	v.fill()
	v.claim("running")
	v.keys.Store(&[]oncekey.Key{first, second})
	ctx, cancel := context.WithCancel(v.ctx)
	done, err := v.Rekey(ctx, func(int64, int64) { cancel() })
	v.ErrorIs(err, context.Canceled)
	v.Equal(onceward.Encryption{Key: second.ID(), Needed: []string{first.ID(), second.ID()}, Unfinished: true}, done.Encryption)
	v.Empty(done.Retired)

	v.ErrorContains(v.tryOpen(second), "needs the key "+first.ID())
	v.ErrorContains(v.tryOpen(first), "needs the key "+second.ID())
	v.reopen(first, second)
	v.holdsAll()
	v.file.Tick()
	v.reopen(second)
	v.holdsAll()
}

func TestRekeyBesideWorkLeavesNothingUnderTheOldKey(t *testing.T) {
	keys := []oncekey.Key{oncekey.Generate()}
	v := newVault(t, keys...)
	var (
		workers sync.WaitGroup
		started atomic.Int64
	)
	ctx, stop := context.WithCancel(v.ctx)
	defer stop()
	for range 4 {
		workers.Go(func() {
			for ctx.Err() == nil && started.Load() < 2000 {
				key := fmt.Sprint(started.Add(1))
				claim, _, err := v.Reserve(v.ctx, secretRequest(key))
				assert.NoError(t, err)
				assert.NoError(t, claim.CompleteTx(v.ctx, func(_ context.Context, tx *onceward.Tx) (onceward.Response, error) {
					return onceward.Response{Body: []byte(secretText + key)}, tx.Data().Put([]byte(key), []byte(key))
				}))
			}
		})
	}
	for range 3 {
		keys = append(keys, oncekey.Generate())
		v.rotate(keys...)
	}
	stop()
	workers.Wait()
	v.reopen(keys[3])
	for i := range started.Load() {
		v.replays(fmt.Sprint(i + 1))
	}
	v.NoError(v.View(v.ctx, func(_ context.Context, tx *onceward.Tx) error {
		v.EqualValues(started.Load(), tx.Data().Stats().KeyN)
		return nil
	}))
}

// stalledSwaps is a driver that holds up a write which has been encrypted already.
type stalledSwaps struct {
	*rig.File
	stall func()
}

func (d stalledSwaps) Swap(ctx context.Context, swaps ...*driver.Swap) {
	d.stall()
	d.File.Swap(ctx, swaps...)
}

func TestRekeyWaitsForAWriteThatHasTheOldKey(t *testing.T) {
	t.Parallel()
	keys := []oncekey.Key{oncekey.Generate()}
	source := oncekey.Func(func(context.Context) ([]oncekey.Key, error) { return keys, nil })
	var rekeyErr error
	var s *onceward.Store
	s, _, err := rig.Open(tempPath(t), quietly(onceward.Options{Keys: source}), filestore.Options{}, func(f *rig.File) driver.Driver {
		return stalledSwaps{f, sync.OnceFunc(func() {
			keys = append(keys, oncekey.Generate())
			ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
			defer cancel()
			_, rekeyErr = s.Rekey(ctx, nil)
		})}
	})
	require.NoError(t, err)
	defer s.Close()
	_, _, err = s.Reserve(t.Context(), secretRequest("slow"))
	require.NoError(t, err)
	require.Error(t, rekeyErr, "a key was retired while a write had it")
	done, err := s.Rekey(t.Context(), nil)
	require.NoError(t, err)
	require.EqualValues(t, 1, done.Rewritten)
}

func TestAListThatARekeyOvertakesFindsNoDamage(t *testing.T) {
	v := newVault(t)
	v.complete("a")
	v.complete("b")
	key := oncekey.Generate()
	v.reopen(key)
	listed := 0
	for _, err := range v.List(v.ctx, onceward.Filter{}) {
		v.NoError(err)
		v.rotate(key)
		listed++
	}
	v.Equal(2, listed)
}

// forge writes a row as somebody with the file could, with a right checksum.
func (v *vault) forge(key string, edit func(*driver.Row)) {
	row, err := v.file.Get(v.ctx, driver.ID{Scope: "acme", Key: key})
	v.NoError(err)
	swap := driver.Swap{Row: row, From: row.Revision}
	edit(&swap.Row)
	v.file.Swap(v.ctx, &swap)
	v.NoError(swap.Err)
}

func (v *vault) storedData(key string) []byte {
	row, err := v.file.Get(v.ctx, driver.ID{Scope: "acme", Key: key})
	v.NoError(err)
	return row.Data
}

func TestAForgedRecordIsDamageAndNeverAbsent(t *testing.T) {
	needsReplace(t)
	v, first, second := newVault(t), oncekey.Generate(), oncekey.Generate()
	forged := []string{"plaintext", "swapped", "another state"}
	for _, key := range append(forged, "sound") {
		v.complete(key)
	}
	plain := v.storedData("plaintext")
	v.reopen(first)
	v.rotate(first)
	v.forge("plaintext", func(row *driver.Row) { row.Data = plain })
	v.forge("swapped", func(row *driver.Row) { row.Data = v.storedData("sound") })
	v.forge("another state", func(row *driver.Row) { row.State = driver.Retryable })
	for _, key := range forged {
		claim, _, err := v.Reserve(v.ctx, secretRequest(key))
		v.Nil(claim, "the work would have run")
		v.ErrorIs(err, onceward.ErrDamaged, key)
	}

	v.keys.Store(&[]oncekey.Key{first, second})
	done, err := v.Rekey(v.ctx, nil)
	v.ErrorIs(err, onceward.ErrDamaged)
	v.Contains(done.Needed, first.ID())
	lost, err := v.Repair(v.ctx, nil)
	v.NoError(err)
	v.Len(lost, len(forged))
	v.Equal([]string{first.ID()}, v.rotate(first, second).Retired)
	v.reopen(second)
	v.replays("sound")
	_, _, err = v.Reserve(v.ctx, secretRequest("swapped"))
	v.ErrorIs(err, onceward.ErrOutcomeUnknown)
}

func TestARecordUnderAnUnknownKeyIsNeverDestroyed(t *testing.T) {
	needsReplace(t)
	v := newVault(t, oncekey.Generate())
	v.complete("foreign")
	own := v.storedData("foreign")
	v.forge("foreign", func(row *driver.Row) {
		row.Data, row.Due, row.Expires = bytes.Clone(own), 1, false
		row.Data[1] ^= 1
	})
	_, err := v.Sweep(v.ctx)
	v.NoError(err)
	_, err = v.Purge(v.ctx, onceward.Filter{Scope: "acme"})
	v.ErrorIs(err, onceward.ErrKeyNeeded)
	lost, err := v.Repair(v.ctx, nil)
	v.NoError(err)
	v.Empty(lost, "a repair has removed what it could not read")
	v.NoError(v.Compact(v.ctx, nil))
	elsewhere := openStore(t, onceward.Options{Keys: oncekey.Static(oncekey.Generate())})
	_, err = onceward.Copy(v.ctx, v.Store, elsewhere, func(onceward.Copied) error { return nil })
	v.ErrorIs(err, onceward.ErrKeyNeeded, "a copy takes the record for damaged")
	_, _, err = v.Reserve(v.ctx, secretRequest("foreign"))
	v.ErrorIs(err, onceward.ErrKeyNeeded)
	v.Equal(onceward.Redeliver, onceward.Triage(err))
	v.forge("foreign", func(row *driver.Row) { row.Data = own })
	v.replays("foreign")
}

func TestForgedDataIsDamage(t *testing.T) {
	v := newVault(t, oncekey.Generate())
	v.NoError(v.Update(v.ctx, func(_ context.Context, tx *onceward.Tx) error {
		return errors.Join(tx.Data().Put([]byte("rich"), []byte("100")), tx.Data().Put([]byte("poor"), []byte("1")))
	}))
	v.NoError(v.file.EditFile(v.ctx, func(table *layout.Table) error {
		view := layout.NewView(table.Tx)
		payload, _, err := view.Get(layout.SpaceValues, []byte("\x01rich"))
		v.NoError(err)
		body, _ := layout.Unseal([]byte("\x01rich"), payload)
		view.WriteValue([]byte("\x01poor"), false, body)
		view.WriteValue([]byte("\x01plain"), true, []byte("\x01100"))
		return table.ApplyEdits(view.Edits())
	}))
	for _, key := range []string{"poor", "plain"} {
		v.ErrorIs(v.View(v.ctx, func(_ context.Context, tx *onceward.Tx) error {
			tx.Data().Get([]byte(key))
			return nil
		}), onceward.ErrDamaged, key)
	}
}

func TestRepairRemovesAForgedMessageConstraintAndAuditEntry(t *testing.T) {
	needsReplace(t)
	first, second := oncekey.Generate(), oncekey.Generate()
	v := newVault(t, first)
	v.fill()
	v.NoError(v.file.EditFile(v.ctx, func(table *layout.Table) error {
		view := layout.NewView(table.Tx)
		view.Write(layout.AuditEdit(driver.NewAuditEntry(v.ctx, driver.AuditPurge, time.Now(), 0)))
		return errors.Join(
			view.SetHolder([]byte("\x04acme\x04rule\x01x"), "forger"),
			view.Outbox().Add(&layout.Message{Lane: driver.ID{Scope: "pay"}, Body: []byte("forged")}, layout.DeliveryState{}),
			table.ApplyEdits(view.Edits()))
	}))
	due, _, err := v.file.Due(v.ctx, 10, func(string, string) bool { return false })
	v.NoError(err)
	v.Empty(due, "a forged message would be delivered")
	v.keys.Store(&[]oncekey.Key{first, second})
	_, err = v.Rekey(v.ctx, nil)
	v.ErrorIs(err, onceward.ErrDamaged)
	lost, err := v.Repair(v.ctx, nil)
	v.NoError(err)
	v.Len(lost, 3)
	v.rotate(first, second)
	v.reopen(second)
	v.holdsAll()
}

func TestAnEditedKeyringIsRefused(t *testing.T) {
	key := oncekey.Generate()
	v := newVault(t, key)
	keyring, err := v.file.Keyring(v.ctx)
	v.NoError(err)
	v.NoError(v.file.SwapKeyring(v.ctx, keyring, bytes.Replace(keyring, []byte(`"status":{`), []byte(`"status":{"plaintext":true,`), 1)))
	v.ErrorIs(v.tryOpen(key), onceward.ErrDamaged)
}

func TestALostKeyringStopsOpenAndRepair(t *testing.T) {
	key := oncekey.Generate()
	v := newVault(t, key)
	v.NoError(v.file.EditFile(v.ctx, func(table *layout.Table) error {
		return table.Tx.Bucket(layout.HeaderBucket).Delete(layout.KeyringKey)
	}))
	v.ErrorIs(v.tryOpen(), onceward.ErrDamaged)
	needsReplace(t)
	v.opts.Salvage = true
	v.reopen(key)
	_, err := v.Repair(v.ctx, nil)
	v.ErrorIs(err, onceward.ErrDamaged)
}

func TestRepairOfAFileWithoutItsJournalKeepsWhatIsEncrypted(t *testing.T) {
	needsReplace(t)
	key := oncekey.Generate()
	v := newVault(t, key)
	v.fill()
	v.reopen(key)
	content, err := os.ReadFile(v.path)
	v.NoError(err)
	v.shut()
	v.NoError(os.WriteFile(v.path, content, 0o600))

	v.opts.Salvage = true
	v.ErrorIs(v.tryOpen(), onceward.ErrKeyNeeded)
	v.reopen(key)
	_, err = v.Repair(v.ctx, nil)
	v.NoError(err)
	v.opts.Salvage = false
	v.reopen(key)
	v.holdsAll()
	v.Equal(onceward.AuditRepair, v.auditTrail()[1].Action)
}

func TestCopyEncryptsWithTheDestinationsKeyAndNeverWithNone(t *testing.T) {
	v := newVault(t, oncekey.Generate())
	v.complete("done")
	receipt, err := v.Encrypt(v.ctx, []byte("receipt"))
	v.NoError(err)
	ignore := func(onceward.Copied) error { return nil }
	_, err = onceward.Copy(v.ctx, v.Store, openStore(t, onceward.Options{}), ignore)
	v.ErrorIs(err, onceward.ErrKeyNeeded)

	source, key := v.Store, oncekey.Generate()
	defer source.Close()
	v.Store, v.path = nil, tempPath(t)
	v.reopen(key)
	_, err = onceward.Copy(v.ctx, source, v.Store, ignore)
	v.NoError(err)
	v.reopen(key)
	v.replays("done")
	v.showsNoSecret()
	value, err := v.Decrypt(v.ctx, receipt)
	v.NoError(err)
	v.Equal("receipt", string(value))
}

func TestAStoreThatIsOpenForSalvageIsNotEncrypted(t *testing.T) {
	v := newVault(t)
	v.complete("done")
	v.opts.Salvage = true
	v.reopen(oncekey.Generate())
	v.file.Tick()
	v.opts.Salvage = false
	v.reopen()
	v.replays("done")
}

func TestARunningStoreKeepsTheKeysThatItsSourceLoses(t *testing.T) {
	first := oncekey.Generate()
	v := newVault(t, first)
	v.complete("done")
	v.keys.Store(&[]oncekey.Key{})
	done, err := v.Rekey(v.ctx, nil)
	v.ErrorIs(err, onceward.ErrInvalid)
	v.Equal(onceward.Encryption{Key: first.ID(), Needed: []string{first.ID()}}, done.Encryption)
	v.replays("done")

	second := oncekey.Generate()
	v.Equal([]string{first.ID()}, v.rotate(second).Retired, "the old key was taken out of the source too early")
	v.reopen(second)
	v.replays("done")
}
