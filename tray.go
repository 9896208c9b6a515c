package onceward

// Keys are random, so in a large store each new one rewrites a page of the index. A busy
// journal's checkpoints put their pointers in the tray instead, which is small and dense.
// Once that holds several checkpoints' worth, they file it in the index a stretch at a
// time, going round, and so with many keys for each page.
//
//   - The tray is part of the index: a key has its pointer in one of the two, and is
//     absent only if both prove so. It moves in one commit, and only towards its scope.
//   - The bucket exists exactly while the file has featureTray. Other checkpoints file
//     it little by little, and Close all of it. A copy of the file has neither.
//   - Postponing and filing neither spread damage nor stop a checkpoint. A commit that
//     meets any while it does so is undone, and from then on checkpoints do neither.

import (
	"context"
	"errors"
	"strings"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/chain"
	"github.com/onceward/onceward/internal/journal"
	"github.com/onceward/onceward/internal/storage"
	"github.com/onceward/onceward/internal/tray"
)

// featureTray means that some records are found only through the tray.
const featureTray = 1 << 1

var trayBucket = []byte("tray")

// appendName gives the tray's keys the order of compareIDs.
func appendName(dst []byte, id storage.ID) []byte {
	return append(append(append(dst, strings.ReplaceAll(id.Scope, "\x00", "\x00\x01")...), 0, 0), id.Key...)
}

func parseName(name []byte) storage.ID {
	scope, key, _ := strings.Cut(string(name), "\x00\x00")
	return storage.ID{Scope: strings.ReplaceAll(scope, "\x00\x01", "\x00"), Key: key}
}

// tray returns nil if there is none. With a nil error, that is certain.
func (t *table) tray() (_ *tray.Tray, err error) {
	if t.kept.tray != nil || t.kept.noTray {
		return t.kept.tray, nil
	}
	defer chain.Unreadable(&err)
	var f format
	if b := t.tx.Bucket(trayBucket); b != nil {
		t.kept.tray = tray.Open(b, trayBucket)
	} else if t.kept.noTray = getHeader(t.tx, formatKey, &f) == nil && f.Features&featureTray == 0; !t.kept.noTray {
		return nil, chain.ErrBroken
	}
	return t.kept.tray, nil
}

// trayKey is runningKey for the tray.
func (t *table) trayKey(id storage.ID) []byte {
	t.kept.key = appendName(t.kept.key[:0], id)
	return t.kept.key
}

func (t *table) inTray(id storage.ID) (pointer []byte, found bool, err error) {
	tr, err := t.tray()
	if tr == nil {
		return nil, false, err
	}
	return tr.Get(t.trayKey(id))
}

// untray removes a key if it can be found. One that damage hides reads as damaged, and not as absent.
func (t *table) untray(id storage.ID) (found bool, err error) {
	if tr, _ := t.tray(); tr != nil {
		if found, err = tr.Delete(t.trayKey(id)); found {
			return true, err
		}
	}
	return false, nil
}

// postpone puts the keys of rows that had no pointer in the tray.
func (t *table) postpone(changes []*journal.Change) error {
	if len(changes) == 0 {
		return nil
	}
	size := 0
	for _, c := range changes {
		size += len(c.Scope) + 2 + len(c.Key) + pointerSize
	}
	b, entries := make([]byte, 0, size), make([]tray.Entry, len(changes))
	for i, c := range changes {
		b = appendPointer(appendName(b[len(b):], c.ID), &c.Row)
		entries[i] = tray.Entry{Key: b[:len(b)-pointerSize], Value: b[len(b)-pointerSize:]}
	}
	tr, err := t.tray()
	if tr == nil && err == nil {
		tr, err = t.createTray()
	}
	if err != nil {
		return err
	}
	return tr.Put(entries)
}

func (t *table) createTray() (*tray.Tray, error) {
	b, err := t.tx.CreateBucket(trayBucket)
	if err != nil {
		return nil, err
	}
	t.kept.tray, err = tray.Create(b, trayBucket)
	t.kept.noTray = false
	return t.kept.tray, errors.Join(err, setFeature(t.tx, featureTray, true))
}

// fileSome files about so many keys while the tray holds more than keep. It starts at
// from, which it moves on, and stops at the end, after which from is nil.
func (t *table) fileSome(from *[]byte, keys, keep int) error {
	tr, err := t.tray()
	if tr == nil {
		return err
	}
	for keys > 0 && (keep == 0 || tr.Len() > uint64(keep)) {
		entries, next, err := tr.Take(*from)
		if err != nil {
			return err
		}
		for i, e := range entries {
			giveWay(i)
			if err := t.point(parseName(e.Key), e.Value); err != nil {
				return err
			}
		}
		if *from, keys = next, keys-max(len(entries), 1); next == nil {
			break
		}
	}
	if !tr.Empty() {
		return nil
	}
	t.kept.tray, *from = nil, nil
	return errors.Join(t.db.DeleteEmptied(t.tx.Cursor().Bucket(), trayBucket), setFeature(t.tx, featureTray, false))
}

// fileInto files an entry of the tray's bucket in a copy that has all the scopes' by now.
func fileInto(to *boltfile.Draft, key, value []byte) error {
	bundle, ok := chain.Parse(key, value)
	if !ok {
		return nil
	}
	t, keys := &table{tx: to.Tx()}, 0
	for e, err := range tray.Entries(bundle.Key, bundle.Payload) {
		if err == nil {
			err = t.point(parseName(e.Key), e.Value)
		}
		if keys++; err != nil {
			return err
		}
	}
	return to.Wrote(keys * indexWeight)
}

// applyWithTray commits a step of a checkpoint, and files up to twice the keys that it links.
func (f *file) applyWithTray(s *journal.Step) error {
	ctx, plainly := context.Background(), func(t *table) error { return t.apply(s) }
	if f.trayShut.Load() {
		return f.update(ctx, plainly)
	}
	err := f.update(ctx, func(t *table) error {
		rest, postponed := *s, []*journal.Change(nil)
		if s.Postpone > 0 {
			rest.Link = nil
			for _, c := range s.Link {
				if c.State > storage.Running && c.Was.State == storage.Absent {
					t.roster.add(c.ID)
					postponed = append(postponed, c)
				} else {
					rest.Link = append(rest.Link, c)
				}
			}
		}
		if err := t.apply(&rest); err != nil {
			return err
		}
		if err := t.postpone(postponed); err != nil {
			return err
		}
		return t.fileSome(&f.filing, 2*len(s.Link), s.Postpone)
	})
	if !errors.Is(err, chain.ErrBroken) && !errors.Is(err, ErrDamaged) {
		return err
	}
	if err := f.update(ctx, plainly); err != nil {
		return err
	}
	f.trayShut.Store(true)
	f.roster.Store(nil)
	f.logger.Error(indexBroken, "error", err.Error())
	return nil
}

// emptyTray leaves a file that releases without the tray can open. If it cannot, no record is the worse.
func (f *file) emptyTray() {
	var from []byte
	for had := false; !had || from != nil; {
		err := f.update(context.Background(), func(t *table) error {
			if tr, err := t.tray(); tr == nil && err == nil {
				return errNothing
			}
			had = true
			return t.fileSome(&from, journal.Default.StepKeys, 0)
		})
		if err != nil {
			if had {
				f.logger.Warn("onceward: the file keeps its tray, so older releases will refuse it", "error", err.Error())
			}
			return
		}
	}
}
