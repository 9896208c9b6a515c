package boltfile

// A draft of NAME is called NAME.draft-NUMBER. For as long as it exists, its writer holds
// the lock on an empty file called NAME.draft-NUMBER.owner. That file shows that the draft
// is ours, and its lock that the writer lives. The draft's own lock would not do, because
// bbolt lets go of it before the draft is flushed and renamed.

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/onceward/onceward/driver"
)

const (
	draftInfix  = ".draft-"
	ownerSuffix = ".owner"
)

// draftFile is the name of a draft, which no other process will use or remove.
type draftFile struct {
	name  string
	owner *os.File
}

// reserveDraft picks a name for a draft of path.
func reserveDraft(path string) (*draftFile, error) {
	for {
		owner, err := os.CreateTemp(folderOf(path), filepath.Base(path)+draftInfix+"*"+ownerSuffix)
		if err != nil {
			return nil, err
		}
		draft := &draftFile{name: strings.TrimSuffix(owner.Name(), ownerSuffix), owner: owner}
		err = lockExclusively(owner)
		if err == nil {
			_, err = os.Lstat(owner.Name())
		}
		if err == nil {
			return draft, nil
		}
		draft.remove()
		// Until it is locked, another process may take the new file for an abandoned one.
		if !errors.Is(err, driver.ErrLocked) && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
}

// remove deletes the draft, unless it has been renamed, and gives up its name.
// What cannot be deleted is left to removeDrafts.
func (d *draftFile) remove() {
	err := os.Remove(d.name)
	_ = d.owner.Close()
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		_ = os.Remove(d.owner.Name())
	}
}

// removeDrafts deletes the drafts in path's folder whose writers have died, whatever they
// were to be called. A draft that stays is harmless, so errors are dropped.
func removeDrafts(path string) {
	folder := folderOf(path)
	entries, _ := os.ReadDir(folder)
	for _, e := range entries {
		name, isOwner := strings.CutSuffix(e.Name(), ownerSuffix)
		target, isDraft := draftTarget(name)
		switch {
		case !isDraft || !e.Type().IsRegular():
		case isOwner:
			removeIfAbandoned(folder + name)
		case target == filepath.Base(path) && vacant(folder+name+ownerSuffix) == nil:
			// With no owner's file, only its name shows that it is ours.
			_ = os.Remove(folder + name)
		}
	}
}

// draftTarget returns the name that a draft was to get.
func draftTarget(name string) (target string, ok bool) {
	numberless := strings.TrimRight(name, "0123456789")
	target, ok = strings.CutSuffix(numberless, draftInfix)
	return target, ok && numberless != name
}
