//go:build unix

package boltfile

import "os"

// removeIfAbandoned deletes a draft and its owner's file, unless that is locked.
func removeIfAbandoned(draft string) {
	owner, err := os.OpenFile(draft+ownerSuffix, os.O_RDWR, 0)
	if err != nil {
		return
	}
	defer owner.Close()
	if lockExclusively(owner) != nil {
		return
	}
	_ = os.Remove(draft)
	if vacant(draft) == nil {
		_ = os.Remove(owner.Name()) // under the lock, which reserveDraft relies on
	}
}
