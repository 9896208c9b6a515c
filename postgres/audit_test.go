package postgres

import (
	"fmt"
	"log/slog"
	"path/filepath"
	"testing"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/driver"
)

func (d *database) trail(s *onceward.Store) (entries []onceward.AuditEntry) {
	d.t.Helper()
	for e, err := range s.Audit(d.ctx, onceward.AuditFilter{}) {
		d.NoError(err)
		entries = append(entries, e)
	}
	return entries
}

func (d *database) leaveUnknown(r replica, req onceward.Request) {
	d.t.Helper()
	d.NoError(d.reserve(r, req).Abandon(d.ctx, onceward.Response{}, nil))
}

func failedBy(key, by string) onceward.Resolution {
	return onceward.Resolution{Scope: scope, Key: key, By: by, Verdict: onceward.Verdict{State: onceward.StateFailed, Reason: "declined"}}
}

func TestAVerdictAndItsEntryCommitTogether(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, relay := d.relayed(Options{})
	d.leaveUnknown(a, request("k"))

	for _, table := range []string{"audit", "records"} {
		d.exec(`ALTER TABLE onceward.` + table + ` ADD CONSTRAINT refuse CHECK (false) NOT VALID`)
		_, err := a.Resolve(d.ctx, failedBy("k", "ops"))
		d.ErrorContains(err, "refuse")
		d.exec(`ALTER TABLE onceward.` + table + ` DROP CONSTRAINT refuse`)
		d.is(a, "k", onceward.StateUnknown)
		d.Empty(d.trail(a.Store))
	}

	caught, wait := relay.Catch(marker), background(func() error {
		_, err := a.Resolve(d.ctx, failedBy("k", marker))
		return err
	})
	link := <-caught
	link.Deliver()
	link.HangUp()
	d.NoError(wait(), "its answer was lost")
	var role string
	d.NoError(d.admin.QueryRow(d.ctx, `SELECT session_user`).Scan(&role))
	entries := d.trail(a.Store)
	d.Len(entries, 1)
	d.Equal(1, entries[0].Count)
	d.Equal("postgres:"+role, entries[0].Identity)
	d.NoError(admin.Serve(a.Store), "a service need not know which kind of store it has")
}

func TestAnEntryCountsTheSwapsThatWereApplied(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	newEntry := func() *driver.AuditEntry {
		return driver.NewAuditEntry(d.ctx, driver.AuditPurge, a.backend.Epoch(), a.backend.Now())
	}
	shared, stale := newEntry(), newEntry()
	swap := func(key string, from uint64, entry *driver.AuditEntry) *driver.Swap {
		return &driver.Swap{Row: driver.Row{ID: driver.ID{Scope: scope, Key: key}, State: driver.Failed, Due: driver.Never, Data: []byte{0}}, From: from, Audit: entry}
	}
	a.backend.Swap(d.ctx, swap("a", 0, shared), swap("b", 7, shared), swap("c", 0, nil), swap("d", 7, stale), swap("e", 0, shared))
	a.backend.Swap(d.ctx, swap("f", 0, shared))
	entries := d.trail(a.Store)
	d.Len(entries, 1)
	d.Equal(3, entries[0].Count)
}

func TestAnEditedEntryIsDamageAndItsRemovalHasAnEntry(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	for n := range 4 {
		d.leaveUnknown(a, request(fmt.Sprint(n)))
		d.resolve(a, fmt.Sprint(n), onceward.StateFailed)
	}
	second := d.trail(a.Store)[1].ID // it ends the first page
	d.exec(`UPDATE onceward.audit SET data = data || 'x' WHERE id = decode($1, 'hex')`, second)
	d.exec(`UPDATE onceward.records SET checksum = ~checksum WHERE key = '3'`)
	var found []string
	for damage, err := range a.Check(d.ctx, nil) {
		d.NoError(err)
		found = append(found, damage.What)
	}
	d.Len(found, 2)
	d.Contains(found[1], second)

	_, err := a.Repair(d.ctx, nil)
	d.NoError(err)
	var story []string
	for _, e := range d.trail(a.Store) {
		story = append(story, fmt.Sprint(e.Action, ":", e.Key, ":", e.Count))
	}
	d.Equal([]string{"verdict:0:1", "verdict:2:1", "verdict:3:1", "repair:3:1", "repair::1"}, story)
}

func TestCopyCarriesTheTrailToAFileAndBack(t *testing.T) {
	t.Parallel()
	d, back := newDatabase(t), newDatabase(t)
	a := d.replica(Options{})
	d.leaveUnknown(a, request("k"))
	d.resolve(a, "k", onceward.StateFailed)
	want := d.trail(a.Store)
	d.NoError(a.Close())

	file, err := onceward.Open(filepath.Join(t.TempDir(), "once.db"), onceward.Options{Logger: slog.New(slog.DiscardHandler)})
	d.NoError(err)
	defer file.Close()
	source, destination := d.replica(Options{Store: onceward.Options{ReadOnly: true}}), back.replica(Options{})
	for _, stores := range [][2]*onceward.Store{{source.Store, file}, {file, destination.Store}, {file, destination.Store}} {
		_, err := onceward.Copy(d.ctx, stores[0], stores[1], func(onceward.Copied) error { return nil })
		d.NoError(err)
		d.Equal(want, d.trail(stores[1]))
	}
}
