// Package torture holds only tests, which try to break the store's promise with
// kills, power cuts, bad disks, races and wrong clocks. docs/guarantees.md says
// what each one shows.
//
// Plain go test gives a quick run, and ONCEWARD_LONG=1 the long one that
// scripts/prove uses. ONCEWARD_SEED repeats a run's random choices, though not
// the scheduler's.
package torture
