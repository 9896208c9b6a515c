//go:build journal_everywhere

package onceward

// journalEverywhere gives every writable store a journal, so that the whole test
// suite can run in that mode.
const journalEverywhere = true
