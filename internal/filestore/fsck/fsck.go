// Package fsck checks a snapshot of the file, and copies or repairs it into a new one. It reads
// through package pages alone, so no damage can crash or hang it. It takes no locks: the
// caller provides the snapshot, and puts the new file in place.
package fsck

import (
	"context"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/pages"
)

// Job is one check, backup, compaction or repair.
type Job struct {
	Context  context.Context
	Progress driver.Progress
	Records  driver.Records
	// Cipher authenticates the values whose keys it has. The others count as sound if their checksums are.
	Cipher driver.Cipher
	// LogMissing means that the file is open for salvage alone, and has no journal beside it.
	LogMissing bool

	// passed counts the pages of the walks that are over.
	passed int64
	// verbatim means that a copy takes the pending index as it is.
	verbatim bool
}

// walk reads every page. The total that it reports grows if damage calls for another walk.
func (j *Job) walk(from pages.Snapshot, v pages.Visitor) error {
	report := func(done int64) error {
		if j.Progress != nil {
			j.Progress(j.passed+done, j.passed+int64(from.End))
		}
		return context.Cause(j.Context)
	}
	v.Progress = report
	if err := from.Walk(v); err != nil {
		return err
	}
	defer func() { j.passed += int64(from.End) }()
	return report(int64(from.End))
}

// Check returns all that is wrong with a snapshot. unapplied is what its journal could not
// move into it, and the snapshot may be inconsistent about those rows alone.
func (j *Job) Check(from pages.Snapshot, unapplied []*layout.Step) ([]driver.Damage, error) {
	c, err := j.check(from, unapplied, nil)
	if err != nil {
		return nil, err
	}
	return c.found, nil
}

// Copy fills a draft with all that a snapshot holds, if that is sound. With a nil draft it only checks.
func (j *Job) Copy(from pages.Snapshot, unapplied []*layout.Step, to *boltfile.Draft) error {
	c, err := j.check(from, unapplied, to)
	if err != nil {
		return err
	}
	if err := c.err(); err != nil || to == nil {
		return err
	}
	return layout.SetFeature(to.Tx(), layout.FeaturePending, false)
}

// Clone is Copy that changes no bucket and no entry.
func (j *Job) Clone(from pages.Snapshot, unapplied []*layout.Step, to *boltfile.Draft) error {
	j.verbatim = true
	c, err := j.check(from, unapplied, to)
	if err != nil {
		return err
	}
	return c.err()
}

// Backup is Copy for a file that needs no journal, and that starts no work until its gap is accepted.
func (j *Job) Backup(from pages.Snapshot, unapplied []*layout.Step, to *boltfile.Draft, gap driver.Gap) error {
	if err := j.Copy(from, unapplied, to); err != nil {
		return err
	}
	if err := detach(to.Tx(), unapplied); err != nil {
		return err
	}
	return layout.WriteGap(to.Tx(), gap)
}

// detach applies what is left of a journal to a copy. The copy forgets the log's ID, so that
// when it is restored beside that log, the two are not taken for a pair.
func detach(tx *bbolt.Tx, unapplied []*layout.Step) error {
	t, err := layout.OpenForWrite(tx, nil)
	if err != nil {
		return err
	}
	for _, step := range unapplied {
		if err := t.Apply(step); err != nil {
			return err
		}
	}
	if err := t.Save(); err != nil {
		return err
	}
	return layout.WriteBinding(tx, layout.Binding{})
}
