package boltfile

import "os"

// removeIfAbandoned deletes a draft and its owner's file, unless that is open. Windows
// refuses to delete an open file.
func removeIfAbandoned(draft string) {
	if os.Remove(draft+ownerSuffix) == nil {
		_ = os.Remove(draft)
	}
}
