package main

import "time"

const (
	someCallers = 8
	manyCallers = 64
	manyScopes  = 10_000
	flushDelay  = 2 * time.Millisecond
)

// A setting is what a store is loaded and run under. The cases of one setting share one load.
type setting string

const (
	standard  setting = "standard"
	scoped    setting = "scoped"    // records are spread over manyScopes
	slowFlush setting = "slow disk" // each flush takes flushDelay longer
	large     setting = "large"     // the store holds -large records, and is killed at the end
	vacuumed  setting = "vacuumed"  // a smaller store in PostgreSQL, which autovacuum visits within the run
)

// An operation is what each caller repeats.
type operation int

const (
	opPair operation = iota
	opDo
	opMixed // DoTx once in ten calls, and otherwise Do
	opDoTx
	opReplay
)

// An event is what happens to the store while a case is measured.
type event int

const (
	noEvent    event = iota
	compaction       // Store.Compact runs, and the case lasts until it is done
	massExpiry       // half as many records as the store holds fall due at one instant
)

// A benchCase is one load, which yields one sample from each store that runs it.
type benchCase struct {
	name, title string
	setting     setting
	operation   operation
	callers     int
	paced       bool // requests come at the offered rate, and not as fast as they are answered
	event       event
	share       float64 // of -duration
	runs        func(contender) bool
}

func everyStore(c contender) bool { return c.open != nil }
func mainStores(c contender) bool { return c.main }
func onlyOurs(c contender) bool   { return c.name == ourStore }
func inPostgres(c contender) bool { return c.name == postgresName || c.name == ourPostgres }

// also adds one contender to a choice of them.
func also(name string, others func(contender) bool) func(contender) bool {
	return func(c contender) bool { return c.name == name || others(c) }
}

// The cases that other code refers to.
const (
	caseSteady  = "steady"
	caseOne     = "one"
	caseDo      = "do"
	caseMixed   = "mixed"
	caseDoTx    = "dotx"
	casePaced   = "paced"
	caseCompact = "compact"
	caseReplays = "replays"
	caseMass    = "mass"
	caseScopes  = "scopes"
	caseSlow    = "slow"
	caseSlowOne = "slow-one"
	caseLarge   = "large"

	caseVacuumedOne  = "vacuumed-1"
	caseVacuumedSome = "vacuumed-8"
	caseVacuumedMany = "vacuumed-64"
)

// cases run in this order. One caller goes first, since work left over from 64 would swamp its figures.
// Compaction is the last of those that share a timetable, since it may overrun.
var cases = []benchCase{
	{name: caseOne, title: "One caller", setting: standard, callers: 1, share: 0.15, runs: also(diskName, everyStore)},
	{name: caseSteady, title: "64 callers", setting: standard, callers: manyCallers, share: 1, runs: everyStore},
	{name: casePaced, title: "At the offered rate", setting: standard, callers: manyCallers, paced: true, share: 0.4, runs: mainStores},
	{name: caseDo, title: "Do", setting: standard, operation: opDo, callers: manyCallers, share: 0.15, runs: onlyOurs},
	{name: caseMixed, title: "One DoTx in ten calls", setting: standard, operation: opMixed, callers: manyCallers, share: 0.15, runs: onlyOurs},
	{name: caseDoTx, title: "DoTx", setting: standard, operation: opDoTx, callers: manyCallers, share: 0.15, runs: also(plainBoltName, onlyOurs)},
	{name: caseCompact, title: "At the offered rate, during Store.Compact", setting: standard, callers: manyCallers, paced: true, event: compaction, share: 0.3, runs: onlyOurs},
	{name: caseReplays, title: "Replays of records not read before", setting: standard, operation: opReplay, callers: manyCallers, share: 0.06, runs: everyStore},
	{name: caseMass, title: "At the offered rate, during a mass expiry", setting: standard, callers: manyCallers, paced: true, event: massExpiry, share: 0.3, runs: also(redisName, onlyOurs)},
	{name: caseScopes, title: "10,000 scopes", setting: scoped, callers: manyCallers, share: 0.3, runs: onlyOurs},
	{name: caseSlowOne, title: "A 2 ms flush, one caller", setting: slowFlush, callers: 1, share: 0.07, runs: also(diskName, mainStores)},
	{name: caseSlow, title: "A 2 ms flush, 64 callers", setting: slowFlush, callers: manyCallers, share: 0.15, runs: mainStores},
	{name: caseLarge, title: "A large store", setting: large, callers: manyCallers, share: 0.7, runs: onlyOurs},
	{name: caseVacuumedOne, title: "With autovacuum, one caller", setting: vacuumed, callers: 1, share: 0.8, runs: inPostgres},
	{name: caseVacuumedSome, title: "With autovacuum, 8 callers", setting: vacuumed, callers: someCallers, share: 0.6, runs: inPostgres},
	{name: caseVacuumedMany, title: "With autovacuum, 64 callers", setting: vacuumed, callers: manyCallers, share: 0.7, runs: inPostgres},
}

// length is how long the case is measured on a store.
func (c benchCase) length(store contender, duration time.Duration) time.Duration {
	share := c.share
	// The encrypted store is set against the default one, so both must meet as many checkpoints.
	if !store.main && store.name != encryptedName && c.setting != vacuumed {
		share = min(share, max(share/5, 0.1))
	}
	return time.Duration(share * float64(duration))
}
