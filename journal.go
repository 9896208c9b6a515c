package onceward

// This file makes the bbolt file the base of a journal. The invariants are in
// internal/journal.

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"runtime"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/chain"
	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/journal"
	"github.com/onceward/onceward/internal/recent"
	"github.com/onceward/onceward/internal/storage"
)

// featureJournal means that the file is not whole without the log that it names.
const featureJournal = 1 << 0

var journalKey = []byte("journal")

// logMark is absent from a file that never had a journal.
type logMark struct {
	ID                journal.ID
	Applied, Applying uint64
}

// refuseOrphanLog keeps a new file from being made beside the log of a lost one.
func refuseOrphanLog(path string) error {
	// A log is made after its file, so this order is safe beside another creator.
	orphan := journal.Orphan(path + journal.Suffix)
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return orphan
	}
	return nil
}

func (f *file) lacksLog() bool {
	_, err := os.Lstat(f.db.Path() + journal.Suffix)
	return errors.Is(err, fs.ErrNotExist)
}

// readLog reads what the file's log adds to it.
func readLog(tx *bbolt.Tx, path string, saved head) (*journal.Replay, error) {
	var (
		f    format
		mark logMark
	)
	if err := getHeader(tx, formatKey, &f); err != nil {
		return nil, err
	}
	needed := f.Features&featureJournal != 0
	if needed || tx.Bucket(headerBucket).Get(journalKey) != nil {
		if err := getHeader(tx, journalKey, &mark); err != nil {
			return nil, err
		}
	}
	bound := journal.Binding{ID: mark.ID, Needed: needed, Applied: mark.Applied, Applying: mark.Applying}
	return journal.Read(path+journal.Suffix, bound, journal.Head(saved))
}

func bind(tx *bbolt.Tx, b journal.Binding) error {
	return errors.Join(setFeature(tx, featureJournal, b.Needed), putHeader(tx, journalKey, &logMark{b.ID, b.Applied, b.Applying}))
}

// openJournal returns nil if the file needs none and none is wanted.
func openJournal(f *file, replay *journal.Replay, opts Options) (*journal.Journal, error) {
	wanted := (opts.Journal || journalEverywhere) && !opts.ReadOnly
	if !wanted && f.lacksLog() {
		return nil, nil
	}
	path := f.db.Path() + journal.Suffix
	return journal.Open(journalBase{f}, replay, journal.Options{Path: path, ReadOnly: opts.ReadOnly, Log: wanted, Logger: opts.Logger})
}

// front returns the backend that has every acknowledged write.
func (f *file) front() storage.Backend {
	if f.journal != nil {
		return f.recent.Before(f.journal)
	}
	return f.recent.Before(f)
}

// revision returns the last one that was given out.
func (f *file) revision() uint64 {
	if f.journal != nil {
		return f.journal.Revision()
	}
	return f.head.Load().Revision
}

// used returns what counts towards the quota.
func (f *file) used() int64 {
	if f.journal != nil {
		return f.journal.Pending() + f.db.Used()
	}
	return f.db.Used()
}

// detach makes a copy of a snapshot self-contained, given the steps that viewAll said
// were left. The copy forgets the log's ID, so that when it is restored beside that
// log, the two are not taken for a pair.
func detach(tx *bbolt.Tx, left []*journal.Step) error {
	t, err := writeTable(tx)
	if err != nil {
		return err
	}
	for _, step := range left {
		if err := t.apply(step); err != nil {
			return err
		}
	}
	return errors.Join(t.save(), bind(tx, journal.Binding{}), tx.Bucket(headerBucket).Delete(journalKey))
}

// journalBase is a file as its journal sees it.
type journalBase struct{ *file }

var _ journal.Base = journalBase{}

func (b journalBase) Head() journal.Head { return journal.Head(*b.head.Load()) }

func (b journalBase) Failed() error { return b.db.Failed() }

func (b journalBase) Named() error { return b.db.Named() }

func (b journalBase) Recent() *recent.Cache { return b.recent }

func (b journalBase) Get(ctx context.Context, id storage.ID) (storage.Row, error) {
	if b.roster.Load().lacks(id) {
		return storage.Row{ID: id}, nil
	}
	row, err := b.file.Get(ctx, id)
	if err == nil && row.State == storage.Absent {
		b.misses.Add(1)
	}
	return row, err
}

func (b journalBase) Locate(id storage.ID) (v journal.Version, err error) {
	if b.roster.Load().lacks(id) {
		return v, nil
	}
	err = b.readers.Peek(func(t *table) error {
		at, err := t.locate(id)
		if v.State = at.state; at.state != storage.Absent {
			v.Due, v.Revision = parseSlot(at.slot)
		}
		return err
	})
	return v, err
}

func (b journalBase) Apply(s *journal.Step) error { return b.applyWithTray(s) }

func (b journalBase) Bind(to journal.Binding) error {
	return b.update(context.Background(), func(t *table) error { return bind(t.tx, to) })
}

func (journalBase) Order(set storage.Set) func(a, b *storage.Row) int {
	switch set {
	case storage.AllRunning:
		return func(a, b *storage.Row) int {
			var x, y [128]byte
			return bytes.Compare(appendID(x[:0], a.ID), appendID(y[:0], b.ID))
		}
	case storage.RestByKey:
		return func(a, b *storage.Row) int { return compareIDs(a.ID, b.ID) }
	}
	return func(a, b *storage.Row) int {
		return cmp.Or(cmp.Compare(uint64(a.Due), uint64(b.Due)), cmp.Compare(a.Revision, b.Revision))
	}
}

func (journalBase) After(set storage.Set, row *storage.Row) []byte {
	switch set {
	case storage.AllRunning:
		return successor(appendID(nil, row.ID))
	case storage.RestByKey:
		return afterID(row.ID)
	}
	return successor(appendSlot(nil, row.Due, row.Revision))
}

func (b journalBase) Backlog(hidden func(storage.ID) bool) (n int64, err error) {
	end := appendSlot(nil, b.Now().Add(1), 0)
	err = b.db.Peek(func(tx *bbolt.Tx) error {
		for _, name := range [][]byte{settledBucket, unknownBucket} {
			cur := tx.Bucket(name).Cursor()
			for slot, value := cur.First(); slot != nil && bytes.Compare(slot, end) < 0 && n < storage.MaxBacklog; slot, value = cur.Next() {
				if row, _ := unpackRow(slot, value); !hidden(row.ID) {
					n++
				}
			}
		}
		return nil
	})
	return n, err
}

// apply does a step of a checkpoint, which may have been done before. A nil step is none.
func (t *table) apply(s *journal.Step) error {
	if s == nil {
		return nil
	}
	if s.Rows() > 1 {
		t.lower(ordinary) // the journal halves a step that does not fit
	}
	for i, v := range s.Drop {
		giveWay(i)
		if err := t.byDue(v.State).Delete(appendSlot(nil, v.Due, v.Revision)); err != nil {
			return err
		}
	}
	for i, c := range s.Put {
		giveWay(i)
		packed := packRow(&c.Row)
		if err := t.byDue(c.State).Put(packed[:slotSize], packed[slotSize:]); err != nil {
			return err
		}
	}
	for i, c := range s.Link {
		giveWay(i)
		if err := t.link(c); err != nil {
			return err
		}
	}

	var mark logMark
	if err := getHeader(t.tx, journalKey, &mark); err != nil {
		return err
	}
	if mark.Applying = s.Seq; s.Head != nil {
		mark.Applied, t.head = s.Seq, head(*s.Head)
	}
	return putHeader(t.tx, journalKey, &mark)
}

// giveWay lets callers run every so many rows. With few cores they would otherwise wait
// out a checkpoint's time slice, which is as long as dozens of flushes.
func giveWay(row int) {
	if row%32 == 31 {
		runtime.Gosched()
	}
}

// link is the half of replace that goes by key.
//
// The change was acknowledged, so a broken chain can neither refuse it nor hold up the
// rest of the checkpoint. Where the key would then read as absent or as it was before,
// it is barred.
func (t *table) link(c *journal.Change) error {
	t.roster.add(c.ID)
	var running, rest error
	switch {
	case c.State == storage.Running:
		running = t.running().Force(appendID(nil, c.ID), packRow(&c.Row))
	case c.Was.State == storage.Running:
		running = t.unlinkRunning(c.ID)
	}
	switch {
	case c.State > storage.Running:
		// A wrong key may mislead a search only until its page changes, and the chain
		// would then prove this key absent.
		if rest = t.index(&c.Row); errors.Is(rest, chain.ErrBroken) {
			rest = t.bar(c.ID)
		}
	case c.Was.State > storage.Running:
		// Either the pointer has gone already, or it now leads to no row, which a read reports.
		if rest = t.unindex(c.ID); errors.Is(rest, chain.ErrBroken) {
			rest = nil
		}
	}
	return cmp.Or(running, rest)
}

// unlinkRunning removes a running row, which would otherwise hide its outcome.
func (t *table) unlinkRunning(id storage.ID) error {
	running, key := t.running(), appendID(nil, id)
	if err := running.Delete(key); !errors.Is(err, chain.ErrBroken) {
		return err
	}
	if _, found, err := running.Get(key); found || err != nil {
		return t.bar(id)
	}
	return nil // the step was done before
}

// bar makes reads of a key fail until Repair finds its row, with an empty running entry.
func (t *table) bar(id storage.ID) error {
	t.barred++
	return t.running().Force(appendID(nil, id), nil)
}

// laterMark picks the mark to resume from, so that a crash does not set store time back.
func laterMark(a, b clock.Mark) clock.Mark {
	if b.Store > a.Store {
		return b
	}
	return a
}
