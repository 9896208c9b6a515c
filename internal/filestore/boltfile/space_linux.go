package boltfile

import (
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// addressSpaceLeft returns what a limit on address space still allows, if there is one.
// To find out by mapping it could starve the heap for that moment, which is fatal.
func addressSpaceLeft() (bytes int64, known bool) {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_AS, &limit) != nil || limit.Cur > math.MaxInt {
		return 0, false
	}
	usage, err := os.ReadFile("/proc/self/statm")
	if err != nil {
		return 0, false
	}
	var pages int64
	if _, err := fmt.Sscan(string(usage), &pages); err != nil {
		return 0, false
	}
	return int64(limit.Cur) - pages*int64(os.Getpagesize()), true
}
