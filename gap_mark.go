package onceward

// This file keeps a Gap in the file's header bucket.

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/bbolt"
)

// featureGap means that the file has a gap. It keeps out releases that would not see the
// entry, and holds the store even if damage takes the entry away.
const featureGap = 1 << 2

var gapMarkKey = []byte("gap")

// gapMark is a Gap as it is stored.
type gapMark struct {
	// Since is in Unix nanoseconds, or zero if it is not known.
	Since                            int64
	Backup, LostJournal, LostRecords bool
}

// parseGap returns the zero Gap for a file that has none. An entry that is not sound is
// taken for a backup's, which is the gap that calls most into doubt.
func parseGap(feature bool, entry []byte) (gap Gap, sound bool) {
	if !feature && entry == nil {
		return Gap{}, true
	}
	var mark gapMark
	if !parseHeader(gapMarkKey, entry, &mark) {
		return Gap{Backup: true}, false
	}
	gap = Gap{Backup: mark.Backup, LostJournal: mark.LostJournal, LostRecords: mark.LostRecords}
	if mark.Since != 0 {
		gap.Since = time.Unix(0, mark.Since)
	}
	return gap, true
}

func readGap(tx *bbolt.Tx) (Gap, error) {
	var f format
	if err := getHeader(tx, formatKey, &f); err != nil {
		return Gap{}, err
	}
	gap, _ := parseGap(f.Features&featureGap != 0, tx.Bucket(headerBucket).Get(gapMarkKey))
	return gap, nil
}

// writeGap removes the entry if gap is the zero Gap.
func writeGap(tx *bbolt.Tx, gap Gap) error {
	if gap == (Gap{}) {
		return errors.Join(setFeature(tx, featureGap, false), tx.Bucket(headerBucket).Delete(gapMarkKey))
	}
	mark := gapMark{Backup: gap.Backup, LostJournal: gap.LostJournal, LostRecords: gap.LostRecords}
	if !gap.Since.IsZero() {
		mark.Since = gap.Since.UnixNano()
	}
	return errors.Join(setFeature(tx, featureGap, true), putHeader(tx, gapMarkKey, &mark))
}

// loadGap is part of Open. It logs the gap if the store is opened to serve.
func (s *Store) loadGap(ctx context.Context) error {
	err := s.view(ctx, func(tx *bbolt.Tx) error {
		gap, err := readGap(tx)
		s.gap.set(gap)
		return err
	})
	if !s.opts.ReadOnly && !s.opts.still {
		s.logGap()
	}
	return err
}

func (s *Store) saveGap(ctx context.Context, gap Gap) error {
	err := s.update(ctx, func(t *table) error { return writeGap(t.tx, gap) })
	if err == nil {
		s.gap.set(gap)
	}
	return err
}
