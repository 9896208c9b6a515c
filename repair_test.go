package onceward_test

import (
	"context"
	"encoding/binary"
	"errors"
	"log/slog"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/packed"
	"github.com/onceward/onceward/outbox"
)

// editBolt changes a closed file as another bbolt program would.
func editBolt(t *testing.T, path string, edit func(*bbolt.Tx) error) {
	db, err := bbolt.Open(path, 0o600, nil)
	require.NoError(t, err)
	require.NoError(t, errors.Join(db.Update(edit), db.Close()))
}

// dropEntry deletes the nth entry of a bucket.
func dropEntry(n int, path ...string) func(*testing.T, string) {
	return func(t *testing.T, file string) {
		editBolt(t, file, func(tx *bbolt.Tx) error {
			b := tx.Cursor().Bucket()
			for _, name := range path {
				b = b.Bucket([]byte(name))
			}
			cur := b.Cursor()
			cur.First()
			for range n {
				cur.Next()
			}
			return cur.Delete()
		})
	}
}

// dropRow deletes the settled row that holds text.
func dropRow(text string) func(*testing.T, string) {
	return func(t *testing.T, path string) {
		editBolt(t, path, func(tx *bbolt.Tx) error {
			cur := tx.Bucket([]byte("settled")).Cursor()
			for _, row := cur.First(); !strings.Contains(string(row), text); _, row = cur.Next() {
				require.NotNil(t, row)
			}
			return cur.Delete()
		})
	}
}

// rootOf returns the number of a top bucket's first page.
func rootOf(t *testing.T, path, bucket string) (root int) {
	editBolt(t, path, func(tx *bbolt.Tx) error {
		b := tx.Bucket([]byte(bucket))
		root = int(b.RootPage())
		return nil
	})
	require.NotZero(t, root)
	return root
}

// spoilRoot changes the number in the header of a top bucket's first page.
func spoilRoot(bucket string) func(*testing.T, string) {
	return func(t *testing.T, path string) {
		root := rootOf(t, path, bucket)
		image := imageOf(t, path)
		image[""][root*pageSize+3] ^= 1
		image.write(t, path)
	}
}

// repeatEntry makes the second element of a top bucket's first leaf point at the first one's bytes.
func repeatEntry(bucket string) func(*testing.T, string) {
	return func(t *testing.T, path string) {
		root := rootOf(t, path, bucket)
		image, native := imageOf(t, path), binary.NativeEndian
		leaf := pageAt(image[""], int(native.Uint64(image[""][root*pageSize+40:]))*pageSize)
		copy(leaf[32:48], leaf[16:32])
		native.PutUint32(leaf[36:], native.Uint32(leaf[20:])-16)
		image.write(t, path)
	}
}

func flipText(text string, offset int) func(*testing.T, string) {
	return func(t *testing.T, path string) { spoil(t, path, text, offset) }
}

func both(first, second func(*testing.T, string)) func(*testing.T, string) {
	return func(t *testing.T, path string) {
		first(t, path)
		second(t, path)
	}
}

// spoilRunning changes the last byte of a running record, and leaves its key alone.
func spoilRunning(t *testing.T, path string) {
	editBolt(t, path, func(tx *bbolt.Tx) error {
		key, value := tx.Bucket([]byte("running")).Cursor().Last()
		value = slices.Clone(value)
		value[len(value)-1] ^= 1
		return tx.Bucket([]byte("running")).Put(key, value)
	})
}

// misname gives the row of order 40 the name of order 41, and spoils its key in the index.
var misname = inFormat1(both(flipText("acme#order-0040", 14), flipText("\x01order-0040", 12)))

func TestCheckNamesDamageAndRepairRemovesOnlyThat(t *testing.T) {
	needsReplace(t)
	original, truth := stockedFile(t)
	// These leave no checksum that vouches for the lost record's key.
	unsure := []string{
		"a running record's key", "a missing running one", "a response and its bundle",
		"a record whose key in the index has become another's", "a record that has taken another's name",
	}
	for name, c := range map[string]struct {
		harm func(*testing.T, string)
		says string
		lost int
	}{
		"a response":              {flipText("receipt 0042", 9), `key "order-0042`, 1},
		"a running record":        {spoilRunning, "the record is missing", 1},
		"a running record's key":  {flipText("order-0039", 20), `key "order-0039`, 1},
		"a missing record":        {dropEntry(3, "settled"), "the record is missing", 1},
		"a missing running one":   {dropEntry(3, "running"), "1 records are missing", 1},
		"a key in the index":      {inFormat1(flipText("\x01order-0042", 12)), `key "order-0042-kk`, 0},
		"a missing index entry":   {inFormat1(dropEntry(5, "scopes", "acme")), "the record is whole", 0},
		"a bundle":                {spoilBundle("order-0042", false), `key "order-0042-kk`, 0},
		"a bundle's bound":        {spoilBundle("order-0042", true), `key "order-0042-kk`, 0},
		"a missing bundle":        {dropEntry(2, "scopes", "acme"), "the record is whole", 0},
		"a scope's name":          {flipText("\x01globex", 3), "the list of scopes", 0},
		"the root of all records": {spoilRoot("settled"), "has lost its header", 0},
		"a constraint":            {flipText("holder 0042", 0), `"invoice-per-order" in scope "acme"`, 1},
		"a missing constraint":    {dropEntry(5, "unique"), "constraints is broken", 1},
		"a message":               {flipText("notice 0042", 0), "outbox message 43", 1},
		"a missing message":       {dropEntry(5, "messages"), "1 outbox messages are missing", 1},
		"a missing lane entry":    {dropEntry(5, "lanes"), "order of delivery", 0},
		"a missing due message":   {dropEntry(2, "ready"), "order of delivery", 0},
		"the outbox's counts":     {flipText("tally", 12), "counts are wrong", 0},

		"a record whose key in the index has become another's": {
			inFormat1(both(flipText("receipt 0040", 9), flipText("\x01order-0040", 10))), `key "order-0040`, 1,
		},
		"a missing record after a damaged key": {
			inFormat1(both(dropRow("receipt 0041"), flipText("\x01order-0040", 20))), `key "order-0041`, 1,
		},
		"a response and its bundle": {
			both(flipText("receipt 0042", 9), spoilBundle("order-0042", false)), "this name for it may be damaged", 1,
		},
		"a record that has taken another's name": {misname, "this name for it may be damaged", 1},
		"a message that is met twice":            {repeatEntry("messages"), "1 outbox messages are missing", 1},
		"a missing message and the outbox's counts": {
			both(dropEntry(5, "messages"), flipText("tally", 12)), "some messages may be missing", 1,
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			path := imageOf(t, original).write(t, tempPath(t))
			c.harm(t, path)
			before := imageOf(t, path)
			s := openHarmed(t, path, onceward.Options{ReadOnly: true, Salvage: true})
			found := findDamage(t, s)
			require.True(t, slices.ContainsFunc(found, func(d onceward.Damage) bool { return strings.Contains(d.String(), c.says) }), "%v", found)
			require.ErrorIs(t, s.Backup(t.Context(), path+".copy", nil), onceward.ErrDamaged)
			require.NoFileExists(t, path+".copy")
			require.NoError(t, s.Close())
			require.True(t, before.isAt(t, path))

			s = openHarmed(t, path, onceward.Options{Salvage: true})
			require.ErrorIs(t, s.Compact(t.Context(), nil), onceward.ErrDamaged)
			removed, err := s.Repair(t.Context(), nil)
			require.NoError(t, err)
			require.NoError(t, s.Close())
			require.Len(t, removed, c.lost)
			require.Subset(t, found, removed)

			s = openAt(t, path, onceward.Options{})
			requireNothingRunsAgain(t, s, truth)
			_, held := s.Gap()
			require.Equal(t, slices.Contains(unsure, name), held)
			got := survivors(t, s, stockSize)
			require.Subset(t, truth, got)
			require.Len(t, got, len(truth)-c.lost)
		})
	}
}

func TestRepairOfAWreckWithAJournalOwnsUpToEachLoss(t *testing.T) {
	needsReplace(t)
	synctest.Test(t, func(t *testing.T) {
		path := tempPath(t)
		s := stocked(t, path, onceward.Options{Journal: true})
		require.Empty(t, findDamage(t, s)) // moves the journal into the file
		mend := func(lost int, harm func(*testing.T, string)) {
			wreck, truth := imageOf(t, path).write(t, tempPath(t)), takeInventory(t, s, stockSize+10)
			both(harm, spoilRoot("lanes"))(t, wreck)
			salvaged := openHarmed(t, wreck, onceward.Options{Salvage: true})
			removed, err := salvaged.Repair(t.Context(), nil)
			require.NoError(t, errors.Join(err, salvaged.Close()))
			require.Len(t, removed, lost)

			repaired := openAt(t, wreck, onceward.Options{})
			requireNothingRunsAgain(t, repaired, truth)
			_, held := repaired.Gap()
			require.Equal(t, lost > 0 && !strings.Contains(removed[0].What, "the record is missing"), held)
			got := survivors(t, repaired, stockSize+10)
			require.Len(t, got, len(truth)-lost)
			requireOwnedUp(t, truth, got, removed)
		}
		mend(1, misname)
		mend(1, flipText("receipt 0042", 9))

		// Until a checkpoint ends, the file's count lacks the rows that it has added and deleted.
		for i := range 4 {
			req := stockRequest(5 * i)
			purged, err := s.Purge(t.Context(), onceward.Filter{Scope: req.Scope, Key: req.Key})
			require.NoError(t, err)
			require.Equal(t, 1, purged.Deleted)
		}
		for _, added := range []int{0, 10} {
			stockRecords(t, s, stockSize, stockSize+added)
			for _, keys := range []int{0, 2} {
				half := func(t *testing.T, path string) { halfApply(t, path, keys) }
				mend(0, half)
				mend(1, both(half, dropEntry(3, "running")))
			}
		}
	})
}

func TestRepairDoesNotCountAnOldCopyOfARecordForAMissingOne(t *testing.T) {
	needsReplace(t)
	path, truth := stockedFile(t)
	older := imageOf(t, path).write(t, tempPath(t))
	require.NoError(t, openAt(t, path, onceward.Options{}).Close()) // which ends what was running
	editBolt(t, older, func(old *bbolt.Tx) error {
		editBolt(t, path, func(tx *bbolt.Tx) error {
			return tx.Bucket([]byte("running")).Put(old.Bucket([]byte("running")).Cursor().Last())
		})
		return nil
	})
	both(dropRow("receipt 0000"), dropEntry(1, "scopes", "acme"))(t, path)
	spoilRoot("lanes")(t, path)

	s := openHarmed(t, path, onceward.Options{Salvage: true})
	removed, err := s.Repair(t.Context(), nil)
	require.NoError(t, errors.Join(err, s.Close()))
	got := survivors(t, openAt(t, path, onceward.Options{}), stockSize)
	require.Len(t, got, len(truth)-1)
	requireOwnedUp(t, truth, got, removed)
}

// shownAsRunning returns a file in which an old page shows an attempt that has completed as
// running, and short of its point of no return.
func shownAsRunning(t *testing.T) (string, onceward.Request) {
	path := tempPath(t)
	s := openAt(t, path, onceward.Options{})
	req := benchRequest("paid")
	req.MarksNoReturn = true
	claim, _, err := s.Reserve(t.Context(), req)
	require.NoError(t, err)
	require.Empty(t, findDamage(t, s)) // moves a journal into the file
	older := imageOf(t, path).write(t, tempPath(t))
	require.NoError(t, errors.Join(claim.MarkNoReturn(t.Context()), claim.Complete(t.Context(), onceward.Response{}), s.Close()))
	editBolt(t, older, func(old *bbolt.Tx) error {
		editBolt(t, path, func(tx *bbolt.Tx) error {
			return old.Bucket([]byte("running")).ForEach(tx.Bucket([]byte("running")).Put)
		})
		return nil
	})
	return path, req
}

func TestOpenPrefersAnOutcomeToAnOldPageThatShowsItRunning(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		path, req := shownAsRunning(t)
		reader := openHarmed(t, path, onceward.Options{ReadOnly: true})
		rec, err := reader.Get(t.Context(), req.Scope, req.Key)
		require.NoError(t, errors.Join(err, reader.Close()))
		require.Equal(t, onceward.StateCompleted, rec.State)

		var log strings.Builder
		opts.Logger = slog.New(slog.NewTextHandler(&log, nil))
		s := openAt(t, path, opts)
		again, rec, err := s.Reserve(t.Context(), req)
		require.NoError(t, errors.Join(err, s.Close()))
		require.Nil(t, again, "it would run again")
		require.Equal(t, onceward.StateCompleted, rec.State)
		require.Contains(t, log.String(), "dropped a write")
	})
}

func TestRepairKeepsAnOutcomeThatAnOldPageShowedAsRunning(t *testing.T) {
	needsReplace(t)
	path, req := shownAsRunning(t)
	// With the index out of date too, Open cannot find the outcome.
	editBolt(t, path, func(tx *bbolt.Tx) error {
		names := tx.Bucket([]byte("names"))
		require.NoError(t, tx.Bucket([]byte("scopes")).DeleteBucket([]byte(req.Scope)))
		require.NoError(t, names.Delete([]byte("\x01"+req.Scope)))
		_, err := chain.Create(names, []byte("names"))
		return err
	})

	s := openHarmed(t, path, onceward.Options{})
	removed, err := s.Repair(t.Context(), nil)
	require.NoError(t, err)
	require.Empty(t, removed)
	again, _, err := s.Reserve(t.Context(), req)
	require.NoError(t, err)
	require.Nil(t, again, "it would run again")
	require.Empty(t, findDamage(t, s))
}

func TestRepairLeavesASoundFileAlone(t *testing.T) {
	path := tempPath(t)
	s := openAt(t, path, onceward.Options{Salvage: true})
	before, err := os.Stat(path)
	require.NoError(t, err)
	removed, err := s.Repair(t.Context(), nil)
	require.NoError(t, err)
	require.Empty(t, removed)
	after, err := os.Stat(path)
	require.NoError(t, err)
	require.True(t, os.SameFile(before, after))
	require.NoError(t, pair(s, "works"))
}

func TestRepairDoesNotGuessAtApplicationData(t *testing.T) {
	needsReplace(t)
	path, _ := stockedFile(t)
	spoilRoot("values")(t, path)
	before := imageOf(t, path)
	s := openHarmed(t, path, onceward.Options{Salvage: true})
	_, _, err := s.Reserve(t.Context(), benchRequest("new"))
	require.ErrorIs(t, err, onceward.ErrDamaged)
	require.ErrorIs(t, s.Health(t.Context()), onceward.ErrDamaged)
	found := findDamage(t, s)[0]
	require.Contains(t, found.What, "application's data")
	require.True(t, found.Irreparable)
	_, err = s.Repair(t.Context(), nil)
	require.ErrorIs(t, err, onceward.ErrDamaged)
	require.NoError(t, s.Close())
	require.True(t, before.equal(imageOf(t, path)))
}

func TestRepairNeverFreesTheKeyOfRunningWork(t *testing.T) {
	needsReplace(t)
	path := tempPath(t)
	s := openAt(t, path, onceward.Options{})
	req := benchRequest("busy")
	req.Kind = "slow refund"
	claim, _, err := s.Reserve(t.Context(), req)
	require.NoError(t, err)
	require.Empty(t, findDamage(t, s))
	spoil(t, path, req.Kind, 0)

	_, err = s.Repair(t.Context(), nil)
	require.ErrorIs(t, err, onceward.ErrInProgress)
	_, _, err = s.Reserve(t.Context(), req)
	require.ErrorIs(t, err, onceward.ErrDamaged)

	_ = claim.Complete(t.Context(), onceward.Response{}) // ends the work, whether or not it can be recorded
	_, err = s.Repair(t.Context(), nil)
	require.NoError(t, err)
}

func TestRepairOfALiveStoreKeepsParkedMessagesParked(t *testing.T) {
	needsReplace(t)
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		path := tempPath(t)
		s := stocked(t, path, opts)
		ctx, stop := context.WithCancel(t.Context())
		relayed := make(chan error)
		go func() {
			relayed <- outbox.Relay(ctx, s, func(context.Context, outbox.Delivery) error { return onceward.Final(errors.New("refused")) }, outbox.Options{})
		}()
		require.Eventually(t, func() bool {
			stats, err := s.Stats(ctx)
			return err == nil && stats.ParkedMessages == 7
		}, time.Minute, time.Millisecond)
		stop()
		<-relayed
		want := takeInventory(t, s, stockSize)
		require.Empty(t, findDamage(t, s))
		spoil(t, path, "receipt 0042", 0)

		removed, err := s.Repair(t.Context(), nil)
		require.NoError(t, err)
		require.Len(t, removed, 1)
		maps.DeleteFunc(want, func(name, _ string) bool { return strings.Contains(name, "order-0042") })
		require.Equal(t, want, survivors(t, s, stockSize))
	})
}

func TestARecordThatRepairRemovesWaitsForAVerdict(t *testing.T) {
	needsReplace(t)
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		const retention = 90 * 24 * time.Hour
		path, req := tempPath(t), stockRequest(2)
		opts.TTL = retention
		s := openHarmed(t, path, opts)
		stockRecords(t, s, 0, 5)
		require.NoError(t, s.Close())
		spoil(t, path, "receipt 0002", 0)

		opts.TTL = 0 // as in the command, which does not know the service's
		s = openAt(t, path, opts)
		_, err := s.Repair(t.Context(), nil)
		require.NoError(t, err)
		require.NoError(t, s.Health(t.Context()))
		_, rec, err := s.Reserve(t.Context(), req)
		require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
		require.GreaterOrEqual(t, rec.TTL, retention)

		verdict := onceward.Verdict{State: onceward.StateRetryable, Reason: "the provider has no such charge"}
		_, err = s.Resolve(t.Context(), onceward.Resolution{Scope: req.Scope, Key: req.Key, Verdict: verdict})
		require.NoError(t, err)
		stockRecords(t, s, 2, 3)
	})
}

func TestRepairDoesNotTakeAnOldRetryableCopyForALostOutcome(t *testing.T) {
	needsReplace(t)
	path, req := tempPath(t), stockRequest(16)
	s := openHarmed(t, path, onceward.Options{})
	stockRecords(t, s, 16, 17) // which releases it
	require.Empty(t, findDamage(t, s))
	older := imageOf(t, path).write(t, tempPath(t))
	claim, _, err := s.Reserve(t.Context(), req)
	require.NoError(t, err)
	require.NoError(t, errors.Join(claim.Complete(t.Context(), onceward.Response{}), s.Close()))
	dropEntry(0, "settled")(t, path)
	editBolt(t, older, func(old *bbolt.Tx) error {
		editBolt(t, path, func(tx *bbolt.Tx) error {
			return old.Bucket([]byte("settled")).ForEach(tx.Bucket([]byte("settled")).Put)
		})
		return nil
	})

	s = openAt(t, path, onceward.Options{})
	removed, err := s.Repair(t.Context(), nil)
	require.NoError(t, err)
	require.Len(t, removed, 1)
	_, rec, err := s.Reserve(t.Context(), req)
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	require.Equal(t, claim.OperationID(), rec.OperationID)
}

func TestALossWithoutKeysStopsNewWorkUntilItIsAccepted(t *testing.T) {
	needsReplace(t)
	for name, c := range map[string]struct {
		harm      func(*testing.T, string)
		gap       onceward.Gap
		retryable int // the records that may have run since
	}{
		"a record":    {dropEntry(1, "running"), onceward.Gap{LostRecords: true}, 0},
		"the journal": {func(t *testing.T, path string) { require.NoError(t, os.Remove(path+"-journal")) }, onceward.Gap{LostJournal: true}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			live := tempPath(t)
			s := openAt(t, live, onceward.Options{Journal: true})
			stockRecords(t, s, 0, 20)
			require.Empty(t, findDamage(t, s)) // moves the journal into the file
			path := imageOf(t, live).write(t, tempPath(t))
			c.harm(t, path)

			s = openHarmed(t, path, onceward.Options{Salvage: true})
			_, err := s.Repair(t.Context(), nil)
			require.NoError(t, errors.Join(err, s.Close()))
			gap, _ := s.Gap()
			require.Equal(t, c.gap, gap)

			s = openAt(t, path, onceward.Options{})
			require.ErrorIs(t, pair(s, "new"), onceward.ErrGap)
			unknown, err := s.AcceptGap(t.Context())
			require.NoError(t, err)
			require.Equal(t, c.retryable, unknown)
			require.NoError(t, pair(s, "new"))
		})
	}
}

func TestADamagedRecordIsReportedAndTheRestAreSwept(t *testing.T) {
	path := tempPath(t)
	var log strings.Builder
	synctest.Test(t, func(t *testing.T) {
		s := openHarmed(t, path, onceward.Options{TTL: time.Minute, Logger: slog.New(slog.NewTextHandler(&log, nil))})
		stockRecords(t, s, 0, 1) // the first to expire
		time.Sleep(time.Second)
		stockRecords(t, s, 1, 16)
		require.Empty(t, findDamage(t, s))
		spoil(t, path, "receipt 0000", 0)

		time.Sleep(2 * time.Minute)
		stats, err := s.Stats(t.Context())
		require.NoError(t, err)
		require.EqualValues(t, 15, stats.Swept)
		require.NotZero(t, stats.DamageSeen)
		_, _, err = s.Reserve(t.Context(), stockRequest(0))
		require.ErrorIs(t, err, onceward.ErrDamaged)
	})
	require.Contains(t, log.String(), stockRequest(0).Key)
}

func TestARecordThatACheckpointCannotIndexIsNeverAbsent(t *testing.T) {
	needsReplace(t)
	path := tempPath(t)
	s := openAt(t, path, onceward.Options{Journal: true})
	require.NoError(t, pair(s, "neighbour"))
	require.Empty(t, findDamage(t, s))
	require.NoError(t, pair(s, "next"))
	// The index is broken for the checkpoint alone, as by a key that misleads one search.
	crashed := imageOf(t, path).write(t, tempPath(t))
	spoil(t, crashed, "\x01neighbour", 9)
	require.NoError(t, openHarmed(t, crashed, onceward.Options{}).Close())
	spoil(t, crashed, "\x01neighbous", 9)

	s = openAt(t, crashed, onceward.Options{})
	claim, _, _ := s.Reserve(t.Context(), benchRequest("next"))
	require.Nil(t, claim)
	requireRepairKeeps(t, s, "next")
}

// A write that the disk dropped can leave an old page of one bucket in another's place.
func TestRepairDoesNotTakeAMessageForItsAttempts(t *testing.T) {
	needsReplace(t)
	path := tempPath(t)
	s := openAt(t, path, onceward.Options{})
	issueInvoices(t, s, 1)
	want := backlogOf(t, s)[0]
	require.NoError(t, s.Close())
	editBolt(t, path, func(tx *bbolt.Tx) error {
		key, value := tx.Bucket([]byte("messages")).Cursor().Last()
		return tx.Bucket([]byte("lanes")).Put(key, value)
	})

	s = openAt(t, path, onceward.Options{})
	_, err := s.Repair(t.Context(), nil)
	require.NoError(t, err)
	got := backlogOf(t, s)[0]
	require.Equal(t, want.ID, got.ID)
	require.Zero(t, got.Attempts)
	require.False(t, got.Parked)
	require.Empty(t, got.Error)
}

// unpackIndex gives each key of a scope an entry of its own, and no row the mark that it expires, as in format 1.
func unpackIndex(t *testing.T, tx *bbolt.Tx) error {
	scopes := tx.Bucket(layout.ScopesBucket)
	for _, row := range layout.Open(tx).Scan(driver.Query{Set: driver.RestByKey, Limit: math.MaxInt}).Rows {
		require.NoError(t, row.Damage)
		name := []byte(row.Scope)
		index := chain.Open(scopes.Bucket(name), name)
		if next := index.Ceiling([]byte(row.Key)); next.Key != nil && !packed.Single(next.Payload) {
			require.NoError(t, index.Delete(next.Key))
		}
		row.Expires = false
		stored := layout.PackRow(&row)
		require.NoError(t, tx.Bucket(layout.BucketOf(row.State)).Put(stored[:layout.SlotSize], stored[layout.SlotSize:]))
		require.NoError(t, index.Put([]byte(row.Key), layout.PackPointer(&row)))
	}
	return nil
}

// inFormat1 is harm to an index that is not packed.
func inFormat1(harm func(*testing.T, string)) func(*testing.T, string) {
	return func(t *testing.T, path string) {
		editBolt(t, path, func(tx *bbolt.Tx) error { return unpackIndex(t, tx) })
		harm(t, path)
	}
}

// spoilBundle flips the last bit of the bundle that holds a key of the scope acme, or of its bound.
func spoilBundle(key string, inBound bool) func(*testing.T, string) {
	return func(t *testing.T, path string) {
		var text string
		editBolt(t, path, func(tx *bbolt.Tx) error {
			bound, bundle := tx.Bucket(layout.ScopesBucket).Bucket([]byte("acme")).Cursor().Seek([]byte("\x01" + key))
			text = string(bound)
			if !inBound {
				text += string(bundle)
			}
			return nil
		})
		spoil(t, path, text, len(text)-1)
	}
}
