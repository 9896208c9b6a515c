package wal

import "os"

// shareAccess has nothing to do, since a log inherits its folder's access list as its file did.
func shareAccess(*os.File, string) {}
