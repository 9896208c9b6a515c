//go:build !journal_everywhere

package onceward

const journalEverywhere = false
