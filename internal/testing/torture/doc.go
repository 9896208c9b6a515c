// Package torture holds only tests, which try to break the store's promise with
// kills, power cuts, bad disks, races and wrong clocks. docs/internals/testing.md says
// what each one shows.
//
// Plain go test gives a quick run, and ONCEWARD_LONG=1 the long one that
// scripts/prove uses. ONCEWARD_SEED repeats a run's random choices, though not
// the scheduler's. ONCEWARD_KILLS and ONCEWARD_POWER_CUTS set how many of each the
// long run makes at least. If /dev/shm has 1 GiB free, it holds small files whose
// flushes show nothing. A service that is killed or traced runs on the disk.
package torture
